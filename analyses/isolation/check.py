"""Reports the entries that are not isolated, from a library's bytes alone.

An entry is isolated if its first effect is the runtime's gate, if the gate's record asks for all that the level and the
policy need, and if every call out and every private allocation that it reaches goes through the runtime. The runtime is
trusted to do what a record says.
"""

from bisect import bisect_right
from collections.abc import Iterator

from analyses.findings import Leak, LeakKind, Verdict
from analyses.isolation.limits import ALWAYS, limits
from analyses.isolation.plan import Level, Plan, attaching_initialisers, entries_to_isolate, plan_isolation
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

_LFENCE = b"\x0f\xae\xe8"
_LONGEST_WAY_IN = 8
_NO_GATE = "its callers outside the library enter without a gate"


def check_isolation(library: Library, scope: set[int], level: Level, policy: Policy | None, jobs: int) -> Verdict:
    verdict = Verdict(assumptions=list(ALWAYS))
    faults: dict[int, str | None] = dict.fromkeys(sorted(entries_to_isolate(library, scope)), _NO_GATE)
    if attaching_initialisers(library):
        plan = plan_isolation(library, scope, level, policy, jobs)
        verdict.assumptions += limits(library, plan)
        bypasses = dict(_bypasses(library, plan))
        for entry in faults:
            if found := _gate_at(library.image, entry):
                fault = plan.refused.get(entry) or _shortfall(found, plan.gates[entry])
                faults[entry] = fault or _reached(library, entry, bypasses)
    for entry, fault in faults.items():
        if fault:
            verdict.leaks.append(Leak(LeakKind.UNISOLATED_ENTRY, entry, entry, (entry,), fault, entry_points=(entry,)))
    verdict.leaks += _strays(library, scope)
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
        elif instruction.code in (ENDBR64, _LFENCE):
            address = end_of(instruction)
        else:
            break
    return None


def _shortfall(found: Gate, needed: Gate) -> str | None:
    if found.stack_bytes < needed.stack_bytes:
        return "its gate copies too few stack arguments"
    if kept := found.results & ~needed.results | found.forwarded & ~(needed.results | needed.forwarded):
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
    """Each goes to the instruction that holds it, or else to the function before it."""
    functions = sorted(scope)
    for address, name in stray_sequences(library.image):
        holders = (
            (function, each.address)
            for function in functions
            for each in library.functions[function].instructions()
            if 0 <= address - each.address < len(each.code)
        )
        function, start = next(holders, (functions[max(bisect_right(functions, address) - 1, 0)], address))
        source = f"a stray {name} byte sequence at {address:#x}, which could open the key"
        yield Leak(LeakKind.UNISOLATED_ENTRY, function, start, (start,), source)
