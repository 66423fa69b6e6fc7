# Hand-written: the unwind entry stops after a call that does return.
.intel_syntax noprefix
.globl victim
.type victim, @function
.text

victim:
    .cfi_startproc
    call helper
    .cfi_endproc
    xor eax, eax
    cmp rdx, rsi
    jae 1f
    movzx eax, byte ptr [rdi + 8 * rdx]
    movzx eax, byte ptr [rcx + rax]
1:  ret

helper:
    ret

.section .note.GNU-stack, "", @progbits
