# Hand-written: a helper spills rbx, but returns a secret in it.
.intel_syntax noprefix
.globl victim
.type victim, @function
.text

victim:
    push rbx
    xor ebx, ebx
    call add_key
    cmp rsi, 100
    jb 1f
    movzx eax, bl
    movzx eax, byte ptr [rcx + rax]
1:  xor eax, eax
    pop rbx
    ret

add_key:
    mov [rsp - 8], rbx
    mov rbx, [r8]
    add rbx, [rsp - 8]
    ret

.section .note.GNU-stack, "", @progbits
