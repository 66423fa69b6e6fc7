"""Whether a load or store may run on the side of a branch that the original would have skipped.

It may if the original surely makes the same access anyway: before the branch, or on both of its sides. Otherwise the
analysis of the linearised code, where no range rests on the branch any more, must find it inside its object.
"""

from collections.abc import Iterable
from typing import NamedTuple

from analyses.timing.facts import Access, FunctionFacts, Space
from analyses.timing.repair.regions import Forms, Regions
from lifter.elf import Image
from lifter.ir import Kind, Node, Op


class Risk(NamedTuple):
    """An instruction of linearised code that the next analysis must clear."""

    address: int
    origin: int
    branch: int
    aborts: bool = False
    """It starts a block that never returns, and so must be out of reach."""


class Evidence:
    def __init__(self, regions: Regions, branch: Node) -> None:
        subject = regions.subject
        self._forms = Forms(subject, regions.controlled(branch))
        join = regions.join(branch)
        one, other = (self._made(self._surely_run(regions, side, join)) for side in branch.successors)
        # A call might have freed the memory since.
        calls = [
            op for op in subject.body.ops() if op.kind is Kind.CALL and subject.flow.home[op] in subject.flow.returning
        ]
        earlier = [branch] if calls else subject.dominators(branch)
        ops = [op for node in earlier for op in node.ops]
        since_call = max((at + 1 for at, op in enumerate(ops) if op.kind is Kind.CALL), default=0)
        self._sure = one & other | self._made(ops[since_call:])

    def _surely_run(self, regions: Regions, node: Node | None, join: Node | None) -> list[Op]:
        ops = []
        while node and node is not join:
            ops += node.ops
            node = regions.join(node)
        return ops

    def _made(self, ops: Iterable[Op]) -> set[tuple[int, int, bool]]:
        """Each address and size, as something readable and, if so, as something writable."""
        made = set()
        for op in ops:
            if op.kind in (Kind.LOAD, Kind.STORE) and (form := self._forms.of(op.args[0])) is not None:
                made |= {(form, op.bits, False), (form, op.bits, op.kind is Kind.STORE)}
        return made

    def covers(self, op: Op) -> bool:
        pointer = op.args[0]
        is_sure = (self._forms.of(pointer), op.bits, op.kind is Kind.STORE) in self._sure
        return bool(op.detail) or _is_thread_local(pointer) or is_sure


def _is_thread_local(pointer: Op) -> bool:
    return pointer.kind is Kind.ADD and [arg.kind for arg in pointer.args] == [Kind.THREAD, Kind.CONST]


def why_unsafe(image: Image, access: Access) -> str | None:
    """None if it may be made at any of its addresses."""
    for region, low, _, _, in_bounds in access.targets:
        if not in_bounds and region.space is Space.ARGUMENT and region.name.isidentifier():
            return f"give a `size` for `{region.name}` in the policy that covers it"
        if not in_bounds:
            return "it may lie outside its object"
        if access.store and region.space is Space.DATA and image.is_read_only(low, 1):
            return "it may lie in read-only data"
    return None


def objection(image: Image, facts: FunctionFacts, risk: Risk) -> str | None:
    if risk.aborts:
        is_reached = risk.address in facts.reached
        return f"running both sides might reach the abort at {risk.origin:#x}" if is_reached else None
    for access in facts.accesses.get(risk.address, ()):
        if advice := why_unsafe(image, access):
            what = f"the {'store' if access.store else 'load'} at {risk.origin:#x}"
            return f"running both sides is not proven safe for {what}: {advice}"
    return None
