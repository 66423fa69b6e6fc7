# The imports that samples may use. They are loops, so that they too can overrun or return early on a wrong path.
.intel_syntax noprefix
.globl memcpy, memset, abort, __stack_chk_fail, oracle_resolver, oracle_caller
.text

memcpy:
    xor ecx, ecx
1:  cmp rcx, rdx
    je 2f
    movzx eax, byte ptr [rsi + rcx]
    mov [rdi + rcx], al
    inc rcx
    jmp 1b
2:  mov rax, rdi
    ret

memset:
    xor ecx, ecx
1:  cmp rcx, rdx
    je 2f
    mov [rdi + rcx], sil
    inc rcx
    jmp 1b
2:  mov rax, rdi
    ret

abort:
__stack_chk_fail:
    ud2

# The emulator acts on reaching these two, and never runs them.
oracle_resolver:
    ud2
oracle_caller:
    ud2

.section .note.GNU-stack, "", @progbits
