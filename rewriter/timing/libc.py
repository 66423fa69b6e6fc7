"""Loops in place of calls to the C library: a compare that never stops early, and copies that can be predicated."""

from analyses.timing.repair.site import Unrepairable
from lifter.decode import shape
from lifter.library import Library
from lifter.listing import Instruction
from rewriter.timing.operands import Text

_COMPARE = """
    movzx r8d, byte ptr [rdi + rcx]
    movzx r9d, byte ptr [rsi + rcx]
    sub r8d, r9d
    test eax, eax
    cmove eax, r8d
"""
_COPY = "movzx r8d, byte ptr [rsi + rcx]; mov byte ptr [rdi + rcx], r8b"
_LOOPS = {
    "memcmp": ("xor eax, eax", _COMPARE),
    "bcmp": ("xor eax, eax", _COMPARE),
    "__memcmpeq": ("xor eax, eax", _COMPARE),
    "memcpy": ("mov rax, rdi", _COPY),
    "memset": ("mov rax, rdi", "mov byte ptr [rdi + rcx], sil"),
}


def has_loop(library: Library, call: Instruction) -> bool:
    callees = library.callees(call)
    return len(callees.imports) == 1 and not callees.functions and callees.imports[0] in _LOOPS


def loop_for(library: Library, call: Instruction) -> Text:
    """It uses only registers that the call would have clobbered. `memcmp` may read every byte, so the loop may too."""
    if not has_loop(library, call):
        raise Unrepairable("the call stops at a secret byte, and nothing says that the bytes after it can be read")
    result, step = _LOOPS[library.callees(call).imports[0]]
    loop = f"{result}; xor ecx, ecx; test rdx, rdx; je done; next: {step}; add rcx, 1; cmp rcx, rdx; jne next; done:"
    return [loop if shape(call.code).is_call else f"{loop} ret"]
