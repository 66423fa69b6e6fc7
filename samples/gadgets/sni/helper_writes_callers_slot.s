# Hand-written: a helper with a frame of its own puts a secret into its caller's.
.intel_syntax noprefix
.globl victim
.type victim, @function
.text

victim:
    sub rsp, 24
    mov qword ptr [rsp], 0
    call load_key
    movzx eax, byte ptr [rsp]
    cmp rsi, 100
    jb 1f
    movzx eax, byte ptr [rcx + rax]
1:  xor eax, eax
    add rsp, 24
    ret

load_key:
    sub rsp, 8
    mov rax, [r8]
    mov [rsp + 16], rax
    add rsp, 8
    ret

.section .note.GNU-stack, "", @progbits
