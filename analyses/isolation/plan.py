"""What isolation asks of the rewriter: a gate on each entry, and which calls go through the runtime.

This is RoboCop's wrapper (section 5.1), worked out from machine code instead of from annotations.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from iced_x86 import Mnemonic

from analyses.isolation.escape import Escapes
from analyses.isolation.frames import Frames
from analyses.isolation.libc import ALLOCATORS
from analyses.isolation.records import NO_ARGUMENT, Gate, Results, Scratch, Site
from analyses.isolation.signatures import Signatures
from analyses.policy import FunctionPolicy, Policy
from lifter.decode import shape
from lifter.elf import Binding
from lifter.gates import ATTACH
from lifter.library import Callees, Library
from lifter.listing import Function, Instruction

type Level = Literal["read", "speculative", "concurrent"]
type Call = tuple[int, int]
"""A function, and the address of a call in it."""

_ABI_RESULTS = Results.RAX | Results.RDX | Results.XMM0 | Results.XMM1
_CALL_THROUGH_RAX = b"\xff\x10"
_CHOOSE_TARGET = bytes.fromhex("4d0f44da")  # cmove r11, r10


@dataclass(slots=True)
class Plan:
    gates: dict[int, Gate] = field(default_factory=dict)
    refused: dict[int, str] = field(default_factory=dict)
    """Entries that can have no gate, with the reason."""
    inside: set[int] = field(default_factory=set)
    """The functions that may run behind a gate."""
    callbacks: dict[Call, Site] = field(default_factory=dict)
    lending: list[Call] = field(default_factory=list)
    """Callbacks that are handed a buffer in the caller's frame."""
    doubtful: list[Call] = field(default_factory=list)
    """Callbacks that may or may not be."""
    private: set[Call] = field(default_factory=set)
    """Allocations that provably stay in the library."""
    declared: set[Call] = field(default_factory=set)
    """Other allocations that a function with `private_heap` reaches."""
    readable: set[Call] = field(default_factory=set)


def entries_to_isolate(library: Library, scope: set[int]) -> set[int]:
    """All that code outside may call, but for what the loader runs before the runtime is ready."""
    image = library.image
    handed_out = {symbol.address for symbol in image.exports} | set(image.initialisers)
    handed_out |= {each.target for each in image.relocations.values() if each.target is not None}
    for function in library.functions.values():
        # A copy takes the address of another's inner entry only to call it.
        handed_out |= {
            each.reference
            for each, following in pairwise(function.instructions())
            if each.reference in library.entries and following.code != _CHOOSE_TARGET
            if shape(each.code).decoded.mnemonic == Mnemonic.LEA and each.reference is not None
        }
    return (scope & library.entries & handed_out) - image.resolvers - attaching_initialisers(library)


def attaching_initialisers(library: Library) -> set[int]:
    def attaches(address: int) -> bool:
        return any(ATTACH in callees.imports for _, callees in library.calls(library.functions[address]))

    return {each for each in library.image.initialisers if any(map(attaches, library.called_by(each)))}


def plan_isolation(library: Library, scope: set[int], level: Level, policy: Policy | None, jobs: int) -> Plan:
    everything = set(library.functions)
    signatures, frames = Signatures(library, everything), Frames(library, scope, jobs)
    listed = policy.functions if policy else {}
    declarations = {symbol.address: listed[symbol.name] for symbol in library.image.exports if symbol.name in listed}
    plan = Plan()
    for entry in sorted(entries_to_isolate(library, scope)):
        gate = _gate(entry, level, declarations.get(entry), signatures, frames)
        if gate is None:
            why = library.functions[entry].unknown or "it is variadic, or takes the address of a stack argument"
            plan.refused[entry] = f"its stack arguments cannot be counted, as {why}; a policy's `args` can count them"
        else:
            plan.gates[entry] = gate
    plan.inside = library.reachable(plan.gates)
    entries = entries_to_isolate(library, everything)
    escapes = Escapes(library, signatures, entries, whole=entries == plan.gates.keys())
    declared = library.reachable(entry for entry, gate in plan.gates.items() if gate.private_heap)
    for address in sorted(plan.inside):
        function = library.functions[address]
        for instruction, callees in library.calls(function):
            call, name = (address, instruction.address), imported_name(callees)
            if _is_callback(library, function, instruction, callees):
                _add_callback(plan, call, signatures, frames)
            elif name in ALLOCATORS and escapes.is_private(*call, name):
                plan.private.add(call)
            elif name in ALLOCATORS:
                (plan.declared if address in declared else plan.readable).add(call)
    return plan


def imported_name(callees: Callees) -> str:
    """The import that a call reaches by name, or else nothing."""
    return callees.imports[0] if callees.imports and callees.slot is not None and not callees.functions else ""


def _gate(
    entry: int, level: Level, declared: FunctionPolicy | None, signatures: Signatures, frames: Frames
) -> Gate | None:
    found = frames.argument_bytes(entry)
    if found is None and declared is None:
        return None
    stack_bytes = max(found or 0, 8 * (len(declared.args) - 6) if declared else 0)
    results, forwarded = signatures.results(entry), signatures.forwarded(entry)
    if declared and declared.result_registers is not None:
        results, forwarded = Results(sum({Results[name.upper()] for name in declared.result_registers})), Results(0)
    elif level == "read":
        results |= _ABI_RESULTS
    scratch = tuple(_scratch(declared, name) for name in declared.scratch) if declared and level == "concurrent" else ()
    private_heap = bool(declared and declared.private_heap)
    return Gate(stack_bytes, frames.largest_frame(entry), results, private_heap, scratch, forwarded)


def _scratch(declared: FunctionPolicy, name: str) -> Scratch:
    pointer, size = declared.args.index(name), declared.size[name]
    return (
        Scratch(pointer, NO_ARGUMENT, size) if isinstance(size, int) else Scratch(pointer, declared.args.index(size), 0)
    )


def _is_callback(library: Library, function: Function, call: Instruction, callees: Callees) -> bool:
    if not callees.boundary or callees.slot is not None or function.unknown:
        return False
    if call.code != _CALL_THROUGH_RAX:
        return True
    # A call through a TLS descriptor goes to the loader, and must keep every register.
    block = next(block for block in function.blocks.values() if call in block.instructions)
    writes = [each for each in block.instructions[: block.instructions.index(call)] if shape(each.code).writes & 1]
    relocation = library.image.relocations.get(writes[-1].reference or 0) if writes else None
    return relocation is None or relocation.binding is not Binding.OTHER


def _add_callback(plan: Plan, call: Call, signatures: Signatures, frames: Frames) -> None:
    possible, certain, vectors, forwarded = signatures.arguments(*call)
    stack_bytes, pointers = frames.outgoing_bytes(*call, may_forward=possible == 6), frames.frame_pointers(*call)
    if stack_bytes and possible == 6:
        certain = 6
    plan.callbacks[call] = Site(possible, certain, vectors, forwarded, stack_bytes)
    if pointers % (1 << certain):
        plan.lending.append(call)
    elif pointers % (1 << possible):
        plan.doubtful.append(call)
