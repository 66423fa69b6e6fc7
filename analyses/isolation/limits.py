"""What stays within the host's reach, in the words of a report."""

from collections.abc import Iterator

from iced_x86 import Mnemonic

from analyses.isolation.libc import LONG_JUMPS
from analyses.isolation.plan import Call, Plan, attaching_initialisers
from lifter.decode import shape
from lifter.library import Library

_NAMED = 5
ALWAYS = (
    "Isolation does not stop an attacker who can already run code in the process, or write to its memory.",
    "The host can still read the library's globals and thread-local data, and the contexts and buffers that it owns.",
    "Isolation leaves the registers that may carry a result or a callback's arguments. It takes a vector register for"
    " one only if the function does floating-point arithmetic or has no other use for the value.",
)


def limits(library: Library, plan: Plan) -> Iterator[str]:
    """Where this library's isolation falls short of the rule, or rests on a guess."""

    def named(calls: set[Call] | list[Call]) -> str:
        names = sorted({library.name(function) for function, _ in calls})
        return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")

    if plan.readable:
        yield f"Memory allocated by {named(plan.readable)} stays readable, since it may be handed to the host."
    if plan.callbacks:
        known = f" That is so in {named(plan.lending)}." if plan.lending else ""
        yield f"A callback that is handed a buffer on the library's stack runs with the key open.{known}"
    if plan.doubtful:
        yield (
            f"A stack address left in an argument register by {named(plan.doubtful)} is taken to be no argument:"
            " a callback that uses it faults."
        )
    jumping = [
        (function, call.address)
        for function in plan.inside
        for call, callees in library.calls(library.functions[function])
        if LONG_JUMPS.intersection(callees.imports)
    ]
    if jumping:
        yield f"The key stays open if {named(jumping)} jumps to a context that the host saved."
    if runs_without_key(library):
        yield "Without protection keys, this library only wipes its stack and registers after each call."


def runs_without_key(library: Library) -> bool:
    """Its initialiser hands the runtime the address of a flag that says whether it needs one."""
    flags = (
        library.image.read(each.reference, 1)
        for initialiser in attaching_initialisers(library)
        for address in library.called_by(initialiser)
        for each in library.functions[address].instructions()
        if shape(each.code).decoded.mnemonic == Mnemonic.LEA and each.reference is not None
    )
    return next(flags, None) == b"\0"
