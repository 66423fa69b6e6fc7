"""A function's control flow: nested loops, dominators, and the code that each branch controls."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lifter.graphs import postorder
from lifter.ir import Body, Kind, Node, Op
from lifter.solver import solve


@dataclass(slots=True, eq=False)
class Loop:
    head: Node
    rest: list["Node | Loop"]
    """In an order in which only edges to a loop's head go backwards."""
    nodes: set[Node]
    is_natural: bool
    """The only way in is through `head`."""


class Divergence(NamedTuple):
    """Where two runs may be after they part at a branch, until they surely meet again."""

    controlled: set[Node]
    joins: set[Node]
    """Reached from both sides by paths that share nothing."""
    cycle: set[Node]
    """The branch decides how often these run."""
    escaping: list[Op]
    """Defined in `cycle` and used outside it."""


def _nest(nodes: list[Node]) -> list[Node | Loop]:
    """Strongly connected components, again and again without their heads (Bourdoncle's weak topological order)."""
    left = set(nodes)
    parts: list[Node | Loop] = []

    def unplaced(neighbours: list[Node]) -> list[Node]:
        return [each for each in neighbours if each in left]

    for node in reversed(postorder(nodes, lambda node: unplaced(node.successors))):
        if node not in left:
            continue
        component = set(postorder([node], lambda node: unplaced(node.predecessors)))
        left -= component
        head, *rest = sorted(component, key=lambda node: node.index)
        if rest or head in head.successors:
            natural = all(component.issuperset(each.predecessors) for each in rest)
            parts.append(Loop(head, _nest(rest), component, natural))
        else:
            parts.append(head)
    return parts


def _heads(parts: list[Node | Loop]) -> Iterator[Node]:
    for part in parts:
        if isinstance(part, Loop):
            yield part.head
            yield from _heads(part.rest)


def _passed(order: list[Node], start: dict[Node, int], after: Callable[[Node], Iterable[Node]]) -> dict[Node, int]:
    """For each node, a mask of those that every path to it has passed."""

    def transfer(node: Node, passed: int) -> Iterator[tuple[Node, int]]:
        return ((each, passed | 1 << node.index) for each in after(node))

    return solve(order, start, transfer, lambda _, old, new: old & new)


class Flow:
    def __init__(self, body: Body) -> None:
        self.nodes = body.nodes
        self.order = _nest(body.nodes)
        self.home = {op: node for node in body.nodes for op in (*node.phis, *node.ops)}
        self.returns = [node for node in body.nodes if node.ops and node.ops[-1].kind is Kind.RETURN]
        self.returning = set(postorder(self.returns, lambda node: node.predecessors))
        self.in_loop = {node for part in self.order if isinstance(part, Loop) for node in part.nodes}
        self.heads = set(_heads(self.order))
        self._escaping: dict[Loop, list[Op]] = {}
        self._divergences: dict[Node, Divergence] = {}

    @cached_property
    def _dominators(self) -> dict[Node, int]:
        return _passed(self.nodes, {self.nodes[0]: 0}, lambda node: node.successors)

    @cached_property
    def _postdominators(self) -> dict[Node, int]:
        """Paths that abort do not count, or an assertion would control all that follows it."""
        return _passed(self.nodes[::-1], dict.fromkeys(self.returns, 0), lambda node: node.predecessors)

    def dominates(self, first: Node, second: Node) -> bool:
        return first is second or bool(self._dominators[second] >> first.index & 1)

    def divergence(self, branch: Node) -> Divergence:
        if branch not in self._divergences:
            self._divergences[branch] = self._diverge(branch)
        return self._divergences[branch]

    def _diverge(self, branch: Node) -> Divergence:
        meetings = self._postdominators.get(branch, 0)

        def onwards(node: Node) -> list[Node]:
            return [] if node is branch or meetings >> node.index & 1 else node.successors

        sides = {node: 1 << len(self.nodes) + side for side, node in enumerate(branch.successors)}
        passed = _passed(self.nodes, sides, onwards)
        controlled = {node for node in passed if not meetings >> node.index & 1}
        joins = {node for node, common in passed.items() if not common}
        if branch not in controlled:
            return Divergence(controlled, joins, set(), [])
        cycle = set(postorder([branch], lambda node: [each for each in node.predecessors if each in controlled]))
        return Divergence(controlled, joins, cycle, self._used_outside(cycle))

    def escaping(self, loop: Loop) -> list[Op]:
        if loop not in self._escaping:
            self._escaping[loop] = self._used_outside(loop.nodes)
        return self._escaping[loop]

    @cached_property
    def _used_in(self) -> dict[Op, list[Node]]:
        """The other nodes that use each value."""
        found: dict[Op, list[Node]] = {}
        for op, node in self.home.items():
            for arg in op.args:
                if self.home.get(arg, node) is not node:
                    found.setdefault(arg, []).append(node)
        return found

    def _used_outside(self, nodes: set[Node]) -> list[Op]:
        ops = (op for node in sorted(nodes, key=lambda node: node.index) for op in (*node.phis, *node.ops))
        return [op for op in ops if not nodes.issuperset(self._used_in.get(op, ()))]
