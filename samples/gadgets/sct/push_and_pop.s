# Hand-written: the loaded value moves from memory to the stack and through MMX, and the branch is `jrcxz`.
.intel_syntax noprefix
.globl victim
.type victim, @function
.text

victim:
    mov r8, rcx
    xor ecx, ecx
    cmp rdx, rsi
    setb cl
    xor eax, eax
    jrcxz 1f
    push qword ptr [rdi + 8 * rdx]
    movq mm0, [rsp]
    pop rcx
    movd eax, mm0
    emms
    movzx eax, al
    movzx eax, byte ptr [r8 + rax]
1:  ret

.section .note.GNU-stack, "", @progbits
