"""The code that a secret branch controls, and what must be saved and selected to run both of its sides.

This is the standardisation of SC-Eliminator (5.1) without moving any code: each branch gets the one point at which its
sides surely meet, its join, and an order in which to run them. A side that leads back to the branch runs last.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from analyses.timing.program import only_source
from analyses.timing.repair.site import Subject, Unrepairable
from lifter.decode import shape
from lifter.graphs import postorder
from lifter.ir import Kind, Node, Op, Slot, source_of
from lifter.registers import Location, Mask, members
from lifter.solver import solve

type Join = Node | None
"""None is the function's return."""

_PURE = {Kind.ADD, Kind.SUB, Kind.MUL, Kind.AND, Kind.OR, Kind.XOR, Kind.SHL, Kind.SHR, Kind.SAR, Kind.ROL}
_PURE |= {Kind.LOW, Kind.EXTEND, Kind.INSERT}
_DEEPEST = 200


class Fork(NamedTuple):
    first: Node
    second: Node
    joins: tuple[Join, ...]
    """The last is where the sides meet. One before it is for the secret exits from a loop that lie on the way."""


class Writes(NamedTuple):
    registers: Mask
    slots: tuple[tuple[Slot, int], ...]
    """Fixed places in the frame, each of at most eight bytes."""


class Regions:
    def __init__(self, subject: Subject, secret: Collection[Node]) -> None:
        self.subject, self.secret, self.flow = subject, secret, subject.flow
        self._forks: dict[Node, Fork] = {}

    @cached_property
    def _postdominators(self) -> dict[Node, int]:
        def transfer(node: Node, passed: int) -> Iterator[tuple[Node, int]]:
            return ((each, passed | 1 << node.index) for each in node.predecessors)

        start = dict.fromkeys(self.flow.returns, 0)
        return solve(self.flow.nodes[::-1], start, transfer, lambda _, old, new: old & new)

    def join(self, node: Node) -> Join:
        """Its immediate postdominator. Paths that abort do not count."""
        after = [self.flow.nodes[index] for index in members(self._postdominators.get(node, 0))]
        return max(after, key=lambda each: self._postdominators[each].bit_count(), default=None)

    def outer_join(self, branch: Node) -> Join:
        """The first at which the stack is as deep as at the branch."""
        subject, join = self.subject, self.join(branch)
        while join and subject.stack_at(subject.first(join)) != subject.stack_at(subject.last(branch)):
            join = self.join(join)
        return join

    def between(self, starts: Iterable[Node], stops: Collection[Join]) -> list[Node]:
        return _reach(starts, stops, lambda node: node.successors)

    def controlled(self, branch: Node) -> list[Node]:
        return self.between(branch.successors, [self.outer_join(branch)])

    def fork(self, branch: Node) -> Fork:
        if branch not in self._forks:
            self._forks[branch] = self._fork(branch)
        return self._forks[branch]

    def _fork(self, branch: Node) -> Fork:
        if not self.flow.returning.issuperset(branch.successors):
            raise Unrepairable("one side aborts, which shows the secret whatever is done; accept it in the policy")
        join = self.join(branch)
        if sides := self._ordered(branch, join, lambda node: node.successors):
            return Fork(*sides, (join,))
        for local in sorted(self.between(branch.successors, [join]), key=lambda each: self._extent(branch, each)):
            inside = _reach(branch.successors, [local], self._staying)
            leaves = join in inside or any(node in inside for node in self.flow.returns)
            if local is not branch and not leaves and (sides := self._ordered(branch, local, self._staying)):
                return Fork(*sides, (join, local))
        raise Unrepairable("both sides go round a loop, and leave it by tests of their own")

    def _extent(self, branch: Node, join: Node) -> int:
        return len(_reach(branch.successors, [join], self._staying))

    def _ordered(self, branch: Node, join: Join, onwards: Callable[[Node], list[Node]]) -> tuple[Node, Node] | None:
        first, second = branch.successors
        again = [branch in _reach([side], [join], onwards) for side in (first, second)]
        if all(again):
            return None
        return (second, first) if again[0] or (second is join and not again[1]) else (first, second)

    def _staying(self, node: Node) -> list[Node]:
        """Its successors, but for a secret exit from a loop."""
        if node in self.secret:
            join = self.join(node)
            again = [side for side in node.successors if node in self.between([side], [join])]
            return again or node.successors
        return node.successors

    def writes(self, nodes: Iterable[Node]) -> Writes:
        registers = 0
        slots: dict[tuple[Slot, int], None] = {}
        for node in nodes:
            for instruction in self.subject.function.blocks[node.label].instructions:
                registers |= shape(instruction.code).writes
            for op in node.ops:
                if op.kind is Kind.STORE and op.detail:
                    for at in range(0, op.bits // 8, 8):
                        slots[op.detail._replace(offset=op.detail.offset + at), min(8, op.bits // 8 - at)] = None
        return Writes(registers, tuple(slots))

    def is_steady(self, location: Location, join: Join, branch: Node, inside: Collection[Node]) -> bool:
        """Whether every path through the region computes the register in the same way, so that any may supply it."""
        if join is None:
            ends = [node.ops[-1] for node in self.flow.returns if node in inside]
            values = [end.args[end.detail.index(location)] for end in ends if location in end.detail]
        elif (value := self.subject.body.held[self.subject.first(join)].get(location)) is None:
            values = []
        elif value in join.phis:
            arriving = zip(value.args, join.predecessors, strict=True)
            values = [arg for arg, node in arriving if node in inside or node is branch]
        else:
            values = [value]
        forms = Forms(self.subject, inside)
        found = {forms.of(each) for each in values}
        return len(found) <= 1 and None not in found


class Forms:
    """Names a value by how it is computed from what was there before a region. Equal names mean equal values."""

    def __init__(self, subject: Subject, inside: Collection[Node]) -> None:
        self._home, self._inside = subject.flow.home, set(inside)
        self._earlier = {phi for node in subject.body.nodes if node not in self._inside for phi in node.phis}
        self._known: dict[Op, int | None] = {}
        self._numbers: dict[Hashable, int] = {}

    def of(self, op: Op, depth: int = _DEEPEST) -> int | None:
        op = source_of(op)
        if op not in self._known:
            self._known[op] = None
            self._known[op] = self._form(op, depth - 1) if depth else None
        return self._known[op]

    def _form(self, op: Op, depth: int) -> int | None:
        inside = self._home.get(op) in self._inside
        if op.kind is Kind.PHI and inside and (only := only_source(op, self._earlier)):
            return self.of(only, depth)
        if op.kind is Kind.PHI and inside:
            first, *others = (self.of(arg, depth) for arg in op.args)
            return first if all(other == first for other in others) else None
        args = [self.of(arg, depth) for arg in op.args] if op.kind in _PURE else [None]
        if None not in args:
            return self._numbers.setdefault((op.kind, op.bits, op.detail, *args), len(self._numbers))
        return None if inside else self._numbers.setdefault(op, len(self._numbers))


def _reach(starts: Iterable[Node], stops: Collection[Join], onwards: Callable[[Node], list[Node]]) -> list[Node]:
    def open_ones(nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if node not in stops]

    return postorder(open_ones(starts), lambda node: open_ones(onwards(node)))[::-1]
