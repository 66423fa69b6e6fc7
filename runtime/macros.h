/* For the assembly files. */
#include "layout.h"

    .intel_syntax noprefix
    .section .note.GNU-stack, "", @progbits
    .text

.macro exported name
    .globl \name
    .type \name, @function
    .p2align 4
\name:
    .cfi_startproc
.endm

.macro internal name
    .hidden \name
    exported \name
.endm

.macro end_of name
    .cfi_endproc
    .size \name, . - \name
.endm

.macro label name
    .globl \name
    .hidden \name
\name:
.endm

.macro save register
    push \register
    .cfi_adjust_cfa_offset 8
.endm

.macro restore register
    pop \register
    .cfi_adjust_cfa_offset -8
.endm

/* Sets the flags so that `jbe` means that rsp is in the thread's current protected stack. Clobbers rax. */
.macro test_inside
    mov rax, qword ptr [rip + thread@GOTTPOFF]
    mov rax, qword ptr fs:[rax]
    sub rax, rsp
    cmp rax, STACK_SIZE
.endm

.macro store_arguments base
    mov [\base], rdi
    mov [\base + 8], rsi
    mov [\base + 16], rdx
    mov [\base + 24], rcx
    mov [\base + 32], r8
    mov [\base + 40], r9
    mov [\base + REGISTERS_RAX], rax
    mov [\base + REGISTERS_R10], r10
.endm

.macro load_arguments base
    mov rdi, [\base]
    mov rsi, [\base + 8]
    mov rdx, [\base + 16]
    mov rcx, [\base + 24]
    mov r8, [\base + 32]
    mov r9, [\base + 40]
    mov rax, [\base + REGISTERS_RAX]
    mov r10, [\base + REGISTERS_R10]
.endm

.macro zero registers:vararg
    .irp register, \registers
    xor \register, \register
    .endr
.endm

/* Describes the caller of the gate whose frame pointer is in `frame`. */
.macro cfi_gate_frame frame
    .cfi_def_cfa \frame, 24
    .cfi_offset rbp, -24
    .cfi_offset rbx, -32
    .cfi_offset r12, -40
    .cfi_offset r13, -48
    .cfi_offset r14, -56
    .cfi_offset r15, -64
.endm
