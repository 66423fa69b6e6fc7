# Hand-written: the loaded value lives only in the carry flag, across an instruction that keeps it.
.intel_syntax noprefix
.globl victim
.type victim, @function
.text

victim:
    xor eax, eax
    cmp rdx, rsi
    jae 1f
    bt qword ptr [rdi + 8 * rdx], 0
    inc rsi
    sbb eax, eax
    and eax, 64
    movzx eax, byte ptr [rcx + rax]
1:  ret

.section .note.GNU-stack, "", @progbits
