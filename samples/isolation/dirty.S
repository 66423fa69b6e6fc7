/* The part of the vault that leaves a secret in registers: eight bytes of it, in every lane. */
    .intel_syntax noprefix
    .section .note.GNU-stack, "", @progbits
    .text

/* Each value is used, as a cipher's would be, so that none looks like an argument or a result. */
.macro dirty general:vararg
    movabs r11, 0xa5a5a5a5a5a5a5a5
    xor r11, [rdi + 64]
    movq xmm15, r11
    vpbroadcastq ymm15, xmm15
    cmp byte ptr [rip + has_avx512], 0
    je 1f
    vpbroadcastq zmm15, r11
    .irp n, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
    vpbroadcastq zmm\n, r11
    .endr
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    kmovq k\n, r11
    .endr
1:  .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14
    vmovdqa ymm\n, ymm15
    vptest ymm\n, ymm\n
    .endr
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movq mm\n, r11
    .endr
    emms
    .irp register, \general
    mov \register, r11
    test \register, \register
    .endr
.endm

.macro function name
    .globl \name
    .type \name, @function
\name:
.endm

function vault_dirty
    dirty rcx, rsi, r8, r9, r10, rdi
    ret

function vault_dirty_call
    push rbx
    push r12
    push r15
    mov rbx, rdi
    mov r12, rsi
    call getpid@PLT
    mov rdi, rbx
    mov rax, r12
    dirty rbx, r12, r15, rcx, r8, r9, r10
    mov edi, 1
    call rax
    pop r15
    pop r12
    pop rbx
    ret

function vault_dirty_wait
    push rbx
    dirty rbx, rax, rdx, rcx, r8, r9, r10, rdi
    mov dword ptr [rsi], 1
2:  cmp dword ptr [rsi], 2
    jne 2b
    xor eax, eax
    xor edx, edx
    pop rbx
    ret

detect:
    push rbx
    mov eax, 7
    xor ecx, ecx
    cpuid
    bt ebx, 30
    setc byte ptr [rip + has_avx512]
    pop rbx
    ret

    .section .init_array, "aw"
    .quad detect
    .lcomm has_avx512, 1
