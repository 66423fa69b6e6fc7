# Hand-written: the loaded value survives a write to the low byte of its register.
.intel_syntax noprefix
.globl victim
.type victim, @function
.text

victim:
    xor eax, eax
    cmp rdx, rsi
    jae 1f
    movzx eax, word ptr [rdi + 8 * rdx]
    mov al, 0
    shr eax, 2
    movzx eax, byte ptr [rcx + rax]
1:  ret

.section .note.GNU-stack, "", @progbits
