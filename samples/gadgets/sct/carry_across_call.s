# Hand-written: a carry outlives a call of a helper that leaves the flags alone.
.intel_syntax noprefix
.globl victim
.type victim, @function
.text

victim:
    xor eax, eax
    cmp rdx, rsi
    jae 1f
    mov r10, -1
    add r10, 1
    call fetch
    adc rax, 0
1:  ret

fetch:
    movzx eax, byte ptr [rdi + 8 * rdx]
    movzx eax, byte ptr [rcx + rax]
    ret

.section .note.GNU-stack, "", @progbits
