"""Reports the entries that are not isolated, from a library's bytes alone.

An entry is isolated if its first effect is the runtime's gate, if the gate's record asks for all that the level and the
policy need, and if every call out and every private allocation that it reaches goes through the runtime. The runtime is
trusted to do what a record says.
"""

from bisect import bisect_right
from collections.abc import Iterator

from iced_x86 import Mnemonic

from analyses.findings import Leak, LeakKind, Verdict
from analyses.isolation.libc import LONG_JUMPS
from analyses.isolation.plan import Call, Level, Plan, attaching_initialisers, plan_isolation
from analyses.isolation.records import Gate, read_gate
from analyses.isolation.stray import stray_sequences
from analyses.policy import Policy
from lifter.calls import ENDBR64
from lifter.decode import Flow, decode, end_of, shape
from lifter.elf import Image
from lifter.gates import CALL_OUT, CALL_THROUGH_SLOT, ENTER, imported_through
from lifter.graphs import postorder
from lifter.library import Library
from lifter.listing import Instruction

POINT_AT_RECORD = b"\x0f\x1f\x05\0\0\0\0"
"""`nop [rip + record]`, which follows a gate's call."""

_LONGEST_WAY_IN = 6
_NAMED = 5
_ASSUMPTIONS = (
    "Isolation does not stop an attacker who can already run code in the process, or write to its memory.",
    "The host can still read the library's globals and thread-local data, and the contexts and buffers that it owns.",
    "Isolation leaves the registers that may carry a result or a callback's arguments. It takes a vector register for"
    " one only if the function does floating-point arithmetic or has no other use for the value.",
)


def check_isolation(library: Library, scope: set[int], level: Level, policy: Policy | None, jobs: int) -> Verdict:
    plan = plan_isolation(library, scope, level, policy, jobs)
    verdict = Verdict(assumptions=[*_ASSUMPTIONS, *exceptions(library, plan), *_fallback(library)])
    bypasses = dict(_bypasses(library, plan))
    attached = bool(attaching_initialisers(library))
    for entry in sorted(plan.gates.keys() | plan.refused.keys()):
        found = _gate_at(library.image, entry) if attached else None
        if found is None:
            fault = "its callers outside the library enter without a gate"
        else:
            fault = (
                plan.refused.get(entry) or _shortfall(found, plan.gates[entry]) or _reached(library, entry, bypasses)
            )
        if fault:
            verdict.leaks.append(Leak(LeakKind.UNISOLATED_ENTRY, entry, entry, (entry,), fault, entry_points=(entry,)))
    verdict.leaks += _strays(library, scope)
    verdict.unknown = {address: why for address in sorted(scope) if (why := library.functions[address].unknown)}
    return verdict


def _instruction_at(image: Image, address: int) -> Instruction:
    return next(decode(image.read(address, 15), address), Instruction(address, b"\x0f\x0b", None, address))


def _gate_at(image: Image, address: int) -> Gate | None:
    for _ in range(_LONGEST_WAY_IN):
        instruction = _instruction_at(image, address)
        if instruction.code == CALL_THROUGH_SLOT and imported_through(image, instruction) == ENTER:
            pointer = _instruction_at(image, end_of(instruction))
            return read_gate(image, pointer.reference or 0) if pointer.code == POINT_AT_RECORD else None
        if shape(instruction.code).flow is Flow.JUMP and instruction.reference is not None:
            address = instruction.reference
        elif instruction.code == ENDBR64:
            address = end_of(instruction)
        else:
            break
    return None


def _shortfall(found: Gate, needed: Gate) -> str | None:
    if found.stack_bytes < needed.stack_bytes:
        return "its gate copies too few stack arguments"
    if kept := found.results & ~needed.results:
        return f"its gate does not clear {(kept.name or '').lower().replace('|', ' or ')}"
    if needed.private_heap and not found.private_heap:
        return "its gate does not protect the allocations that the policy declares private"
    if not set(needed.scratch) <= set(found.scratch):
        return "its gate does not protect its scratch buffers"
    return None


def _bypasses(library: Library, plan: Plan) -> Iterator[tuple[int, str]]:
    """Functions with a call that should go through the runtime and does not."""
    for calls, prefix, what in (
        (plan.callbacks, CALL_OUT, "the callback at {:#x} runs with the key open"),
        (plan.private, "stanch_private_", "the allocation at {:#x} is not protected"),
        (plan.declared, ("stanch_private_", "stanch_declared_"), "the allocation at {:#x} is not protected"),
    ):
        for function, address in sorted(calls):
            if not (imported_through(library.image, _instruction_at(library.image, address)) or "").startswith(prefix):
                yield function, what.format(address)


def _reached(library: Library, entry: int, bypasses: dict[int, str]) -> str | None:
    reached = postorder([entry], library.called_by) if bypasses else ()
    return next((bypasses[function] for function in reached if function in bypasses), None)


def _strays(library: Library, scope: set[int]) -> Iterator[Leak]:
    """Each goes to the function that holds it, or else to the one before it."""
    functions = sorted(scope)
    for address, name in stray_sequences(library.image) if functions else ():
        holders = (
            function
            for function in functions
            for each in library.functions[function].instructions()
            if 0 <= address - each.address < len(each.code)
        )
        function = next(holders, functions[max(bisect_right(functions, address) - 1, 0)])
        source = f"a stray {name} byte sequence, which could open the key"
        yield Leak(LeakKind.UNISOLATED_ENTRY, function, address, (address,), source)


def exceptions(library: Library, plan: Plan) -> Iterator[str]:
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


def _fallback(library: Library) -> Iterator[str]:
    for initialiser in attaching_initialisers(library):
        for address in library.called_by(initialiser):
            for each in library.functions[address].instructions():
                is_flag = shape(each.code).decoded.mnemonic == Mnemonic.LEA and each.reference is not None
                if is_flag and library.image.read(each.reference or 0, 1) == b"\0":
                    yield "Without protection keys, this library only wipes its stack and registers after each call."
