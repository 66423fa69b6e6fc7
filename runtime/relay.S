/* What the kernel calls in place of the application's signal handlers: one thunk for each entry of `handlers`. */
#include "macros.h"

internal thunks
    .set offset_in_table, 0
    .rept HANDLER_COUNT
    lea r11, [rip + handlers + offset_in_table]
    jmp receive
    .p2align 4
    .set offset_in_table, offset_in_table + HANDLER_SIZE
    .endr

    /* The kernel has closed the key, so a protected stack cannot be touched yet. All signals are blocked. */
receive:
    mov r10d, [rip + key_bits]
    test r10d, r10d
    jz 1f
    test_inside
    ja 1f
    mov r8, rdx
    zero ecx
    rdpkru
    not r10d
    and eax, r10d
    wrpkru
    mov rdx, r8

    /* A handler that passes a signal on to the one it replaced calls the thunk as a plain function. */
1:  mov rax, [rsp]
    cmp rax, [r11 + HANDLER_RESTORER]
    je 2f
    jmp [r11]

    /* The kernel left the interrupted code's values in the other registers, and will restore them itself. */
2:  zero eax, ecx, edx, ebp, r8d, r9d, r10d, r14d, r15d
    mov r12d, edi
    mov r13, r11
    mov rbx, rsp
    mov rsi, r11
    mov rdx, rsp
    save rax
    call receive_signal
    restore rcx
    mov edi, r12d
    test rax, rax
    jnz 3f
    lea rdx, [rsp + 8]
    lea rsi, [rdx + 304]
    jmp [r13]
3:  mov rsp, rax
    mov rsi, r13
    mov rdx, rax
    mov rcx, rbx
    jmp relay_signal
end_of thunks
