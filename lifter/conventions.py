"""How each function really uses registers, from its code and its callers'.

The ABI holds only where code outside may call. Inside, gcc keeps values in scratch registers across calls that it
knows leave them alone, and hand-written helpers take and return values anywhere.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache

from iced_x86 import Code, OpKind, Register

from lifter import registers
from lifter.calls import Callees
from lifter.decode import Flow, locate, shape
from lifter.graphs import postorder
from lifter.ir import Convention
from lifter.listing import Function, Instruction
from lifter.liveness import ABI, Liveness, tail_call
from lifter.registers import RSP, Mask
from lifter.solver import settle


def convention_of(callees: Callees, conventions: Mapping[int, Convention]) -> Convention:
    if callees.direct:
        return conventions[callees.functions[0]]
    return ABI if callees.returns else ABI._replace(returns=False)


def infer_conventions(
    functions: Mapping[int, Function],
    entries: frozenset[int],
    returning: set[int],
    callees: Callable[[Instruction], Callees],
) -> dict[int, Convention]:
    flows = {address: Liveness(function) for address, function in functions.items()}
    sites = {
        address: {part.call: callees(part.call) for parts in flow.stretches.values() for part in parts if part.call}
        for address, flow in flows.items()
    }
    called = {address: {c.functions[0] for c in calls.values() if c.direct} for address, calls in sites.items()}
    callers: dict[int, set[int]] = {address: set() for address in functions}
    for address, targets in called.items():
        for target in targets:
            callers[target].add(address)
    order = postorder(sorted(functions), lambda address: sorted(called[address]))
    tails = {address: [tail_call(block) for block in f.blocks.values()] for address, f in functions.items()}
    # What a function owes its caller, the target of its tail call owes too.
    keep_abi = set(postorder(entries, lambda at: (f for call in tails[at] if call for f in sites[at][call].functions)))
    local = {address: _local_facts(flow) for address, flow in flows.items()}
    found = {address: Convention(1 << RSP, 0, 0, 0, address in returning, False) for address in functions}

    def update_effects(address: int) -> set[int]:
        writes, saved, branches, reaches_up = local[address]
        restores = 0
        for target in sites[address].values():
            callee = convention_of(target, found)
            branches |= callee.branches
            if callee.returns:
                writes, restores = writes | callee.clobbers, restores | callee.restores
        touched = (writes | restores) & ~(1 << RSP)
        kept = saved | (registers.CALLEE_SAVED if address in keep_abi else 0)
        clobbers = writes & touched & ~kept
        results = clobbers & registers.ABI_RESULTS if address in entries else 0
        old = found[address]
        found[address] = Convention(
            old.reads, clobbers, touched & ~clobbers, results, old.returns, branches, reaches_up
        )
        return callers[address] if found[address] != old else set()

    def update_uses(address: int) -> Iterator[int]:
        flow, calls = flows[address], sites[address]

        def callee(call: Instruction) -> Convention:
            return convention_of(calls[call], found)

        flow.solve(found[address], callee)
        if flow.live_in[address] & ~found[address].reads:
            found[address] = found[address]._replace(reads=flow.live_in[address] | found[address].reads)
            yield from callers[address]
        for call, live in flow.after_calls(callee):
            if calls[call].direct and (more := live & (old := callee(call)).clobbers & ~old.results):
                found[calls[call].functions[0]] = old._replace(results=old.results | more)
                yield calls[call].functions[0]

    settle(order, update_effects)
    settle(order, update_uses)
    return found


def _local_facts(flow: Liveness) -> tuple[Mask, Mask, bool, bool]:
    """What it writes, what it saves and reloads, whether it branches, and whether it works in its caller's frame."""
    touched = writes = saved = reloaded = pushed = 0
    branches = has_frame = reaches_up = False
    for label in reversed(flow.order):
        for instruction in flow.function.blocks[label].instructions:
            if instruction.address in flow.masking:
                continue
            found = shape(instruction.code)
            saves, reloads, above = _stack_use(instruction.code)
            saved |= saves & ~touched
            reloaded |= reloads
            touched |= found.writes
            writes |= found.writes
            branches |= found.flow is Flow.BRANCH or (found.flow is Flow.INDIRECT_JUMP and label not in flow.leaving)
            if found.writes >> RSP & 1:
                step = found.decoded.stack_pointer_increment
                pushed, has_frame = pushed + (8 if step < 0 and not found.is_call else 0), has_frame or not step
            reaches_up |= above > pushed
    return writes, saved & reloaded & registers.CALLEE_SAVED, branches, reaches_up and not has_frame


@cache
def _stack_use(code: bytes) -> tuple[Mask, Mask, int]:
    """The register it saves on the stack, the one it reloads, and how far above rsp it may write or point."""
    found = shape(code)
    decoded = found.decoded

    def operand(index: int) -> Mask:
        located = locate(decoded.op_register(index)) if decoded.op_kind(index) == OpKind.REGISTER else None
        return 1 << located[0] if located else 0

    on_stack = decoded.memory_base in (Register.RSP, Register.RBP)
    saves = (
        operand(0)
        if decoded.code == Code.PUSH_R64
        else operand(1)
        if decoded.code == Code.MOV_RM64_R64 and on_stack
        else 0
    )
    reloads = operand(0) if decoded.code in (Code.POP_R64, Code.MOV_R64_RM64) else 0
    if decoded.code == Code.LEAVEQ:
        reloads = 1 << registers.RBP
    exposes = decoded.op_count and (decoded.op0_kind == OpKind.MEMORY or decoded.code == Code.LEA_R64_M)
    above = decoded.memory_displacement if exposes and decoded.memory_base == Register.RSP else 0
    return saves, reloads, above if above < 1 << 31 else 0
