# Hand-written: no unwind entry, a table among the instructions, and a stack realigned by a computed amount.
.intel_syntax noprefix
.globl victim
.type victim, @function
.text

victim:
    mov r11, rsp
    and r11, 31
    add r11, 64
    sub rsp, r11
    mov [rsp], r11
    lea r10, [rip + table]
    xor eax, eax
    cmp rdx, rsi
    jae 1f
    mov rax, [rdi + 8 * rdx]
    mov [rsp + 8], rax
    jmp 2f
table:
    .byte 0x0f, 0xff, 0xe8, 0x06, 0xc3, 0x62, 0x70, 0x9a
2:  mov eax, [rsp + 8]
    and eax, 7
    movzx eax, byte ptr [r10 + rax]
1:  add rsp, [rsp]
    ret

.section .note.GNU-stack, "", @progbits
