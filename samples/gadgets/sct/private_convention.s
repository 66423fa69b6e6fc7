# Hand-written: a local routine takes and returns values in registers that the ABI does not use so.
.intel_syntax noprefix
.globl victim
.type victim, @function
.text

victim:
    mov r10, rdx
    call get
    movzx r11d, r11b
    movzx eax, byte ptr [rcx + r11]
    ret
get:
    xor r11d, r11d
    cmp r10, rsi
    jae 1f
    mov r11, [rdi + 8 * r10]
1:  ret

.section .note.GNU-stack, "", @progbits
