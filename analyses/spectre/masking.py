"""Recognises the typing paper's primitives in machine code.

`set_msf` is a cmov, first thing on an edge, that loads all ones if the branch just taken should have gone the other
way. `protect` is an `or` with the result. Whether the flag is up to date at that point is for the flow analysis to say.
"""

from dataclasses import dataclass, field

from lifter.elf import Image
from lifter.ir import Body, Kind, Node, Op

ALL_ONES = (1 << 64) - 1


@dataclass(slots=True)
class Masking:
    updates: dict[Op, Op] = field(default_factory=dict)
    """Each `set_msf`, with the flag before it."""
    flags: set[Op] = field(default_factory=set)
    """The updates, and the phis that merge them."""
    masks: dict[Op, Op] = field(default_factory=dict)
    """Each `protect`, with the value that it passes on the right path. Its second argument is the flag."""


def find_masking(body: Body, image: Image) -> Masking:
    found = Masking()
    for node in body.nodes:
        found.updates |= _updates(node, image)
    if not found.updates:
        return found
    # A flag is zero on the right path only if it starts as zero and meets nothing but other flags.
    flags = {*found.updates, *(phi for node in body.nodes for phi in node.phis if type(phi.detail) is int)}

    def inputs(op: Op) -> list[Op]:
        return [found.updates[op]] if op in found.updates else op.args

    while impure := {op for op in flags if not all(arg in flags or _is_zero(arg) for arg in inputs(op))}:
        flags -= impure
    found.flags = flags
    found.updates = {op: before for op, before in found.updates.items() if op in flags}
    found.masks = {op: op.args[0] for op in body.ops() if op.kind is Kind.OR and op.bits == 64 and op.args[1] in flags}
    return found


def _is_zero(op: Op) -> bool:
    return op.kind is Kind.CONST and op.detail == 0


def _updates(node: Node, image: Image) -> dict[Op, Op]:
    before = node.predecessors[0] if len(node.predecessors) == 1 else None
    if before is None or not before.ops or before.ops[-1].kind is not Kind.BRANCH:
        return {}
    test = before.ops[-1].args[0]
    if test.kind is not Kind.CONDITION:
        return {}
    holds = test.detail if node is before.successors[0] else test.detail.negated
    updates = {}
    for op in node.ops:
        if op.kind is Kind.CALL:
            break
        if (
            op.kind is Kind.SELECT
            and op.bits == 64
            and op.args[0].kind is Kind.CONDITION
            and op.args[0].args == test.args
        ):
            chosen, if_set, if_clear = op.args
            if chosen.detail is holds.negated and _is_all_ones(if_set, image):
                updates[op] = if_clear
            elif chosen.detail is holds and _is_all_ones(if_clear, image):
                updates[op] = if_set
    return updates


def _is_all_ones(op: Op, image: Image) -> bool:
    if op.kind is Kind.LOAD and op.bits == 64 and op.args[0].kind is Kind.ADDRESS:
        address = op.args[0].detail
        return image.is_read_only(address, 8) and image.read(address, 8) == b"\xff" * 8
    return op.kind is Kind.CONST and op.detail == ALL_ONES
