"""Declassiflow's symbolic step: paths that the control-flow graph has and no run takes.

The paper executes the whole function for each variable and region. We look only at a function that would be left with
protection in a loop, and ask two small questions about a branch, once for each way into its block:

- Can it go this way, given the branches before? If not, knowledge need not hold there (figures 4 and 11).
- Where it leaves a loop, are the two sides it compared a fixed distance apart? Then one reveals the other, as the turns
  of `for (i = 0; i < n; i++)` reveal `n`.

Each value is seen at two times at most, before and after arriving in a block, which is the paper's partial loop
expansion. Whatever is not simple arithmetic is left free, so every proof holds for the real code. The budget counts
questions and the solver's steps, never time, so the answers are the same on every machine.
"""

from collections.abc import Iterator
from functools import reduce
from operator import or_
from typing import NamedTuple

from analyses.sni.comparisons import Comparison, branch_comparison
from analyses.sni.equations import Atoms, as_set
from analyses.sni.formulas import Case, can_hold, unknowns
from analyses.sni.knowledge import Knowledge, Paths
from analyses.sni.outline import Edge, Outline
from lifter.ir import Body, Condition, Node
from lifter.registers import members
from lifter.solver import solve

MOST_QUESTIONS = 200
"""For one function. If it has more, none is asked, so that the order of its blocks cannot matter."""
_MOST_CONDITIONS = 6
_DISTANCES = {Condition.AE: 0, Condition.BE: 0, Condition.GE: 0, Condition.LE: 0}
_DISTANCES |= {Condition.A: 1, Condition.G: 1, Condition.B: -1, Condition.L: -1}


class _Question(NamedTuple):
    """Whether `edge` is never taken in these cases or, given a `distance`, only with its sides that far apart."""

    edge: Edge
    outcome: Comparison
    cases: list[Case]
    after: list[Edge]
    distance: int | None = None


def is_worth_asking(outline: Outline, knowledge: Knowledge) -> bool:
    """Whether a wrong path can stay in a loop and transmit what is not known. Fences in the code make no difference."""
    steps, exposing = outline.steps, []

    def before(atoms: Atoms, changed: Atoms) -> list[int]:
        return [part for atom in members(atoms) for part in outline.equations.without(atom, changed)]

    def transfer(index: int, wanted: Atoms) -> Iterator[tuple[int, Atoms]]:
        step = steps[index]
        parts = before(as_set(before(wanted, step.changed)) & ~step.changed, step.changed_on_arrival)
        for edge in step.arriving:
            if steps[edge.source].in_loop:
                there = as_set([edge.moves.get(part, part) for part in parts])
                there &= ~step.changed_on_arrival | as_set(list(edge.moves.values()))
                exposing.append(there & ~knowledge.despite(edge))
                yield edge.source, there

    wanted = {index: knowledge.revealed(index) for index, step in enumerate(steps) if step.in_loop}
    solve(range(len(steps))[::-1], wanted, transfer, lambda _, old, new: old | new)
    return any(exposing)


def explore(body: Body, outline: Outline) -> Paths:
    questions, paths = list(_Asker(body, outline).questions()), Paths()
    for edge, outcome, cases, after, distance in questions if len(questions) <= MOST_QUESTIONS else ():
        if not any(can_hold(case, outcome, distance) for case in cases):
            if distance is None:
                paths.impossible |= {(earlier, edge) for earlier in after}
            else:
                paths.tied.add(edge)
    return paths


class _Asker:
    def __init__(self, body: Body, outline: Outline) -> None:
        self.body, self.steps = body, outline.steps
        self.last = {step.label: step for step in outline.steps}
        self.dominator = _immediate_dominators(body)
        self.homes = {op: node for node in body.nodes for op in (*node.phis, *node.ops)}

    def questions(self) -> Iterator[_Question]:
        for node in self.body.nodes:
            compared, step = branch_comparison(node), self.last[node.label]
            if compared and len(step.leaving) == 2:
                for edge, after, outcome in zip(
                    step.leaving, node.successors, (compared, compared.negated()), strict=True
                ):
                    yield from self._about_feasibility(node, edge, outcome)
                    if outcome.relation in _DISTANCES and self._leaves_a_loop(node, after):
                        yield from self._about_distance(node, edge, outcome)

    def _leaves_a_loop(self, node: Node, after: Node) -> bool:
        return any(node in loop and after not in loop for loop in self.body.loops.values())

    def _about_feasibility(self, node: Node, edge: Edge, outcome: Comparison) -> Iterator[_Question]:
        arriving = self.steps[edge.source].arriving
        if len(arriving) > 1:
            ways = [(case, [earlier]) for case, earlier in zip(self._cases(node, node, outcome), arriving, strict=True)]
        else:
            ways = [(Case({}, set(), _related(self._holding(node), outcome), []), arriving)]
        for case, after in ways:
            # Unless something is known of its unknowns, a comparison can go either way.
            left = case.unknowns(outcome)
            if case.before or not left or len(left) < len(unknowns(outcome)):
                yield _Question(edge, outcome, [case], after)

    def _about_distance(self, node: Node, edge: Edge, outcome: Comparison) -> Iterator[_Question]:
        homes = {self.homes.get(leaf) for leaf in unknowns(outcome)}
        headers = [header for header, loop in self.body.loops.items() if header in homes and node in loop]
        if headers and edge.compared:
            header = max(headers, key=lambda header: header.index)
            yield _Question(edge, outcome, self._cases(header, node, outcome), [], _DISTANCES[outcome.relation])

    def _cases(self, merge: Node, node: Node, outcome: Comparison) -> list[Case]:
        """One for each way into `merge`, which dominates `node`."""
        since = _related(self._holding(node, merge), outcome)
        leaves = reduce(or_, map(unknowns, since), unknowns(outcome))
        fresh = {leaf for leaf in leaves if leaf in self.homes and self.homes[leaf].index >= merge.index}
        cases = []
        for position, before in enumerate(merge.predecessors):
            case = Case({phi: phi.args[position] for phi in merge.phis}, fresh, [], since)
            holding = [*_outcome(before, merge), *self._holding(before)]
            cases.append(case._replace(before=_related(holding, outcome, case)))
        return cases

    def _holding(self, node: Node, top: Node | None = None) -> list[Comparison]:
        """What the branches between `top` and `node` must have found, the latest first."""
        holding: list[Comparison] = []
        while node is not top and node.predecessors:
            if len(node.predecessors) == 1:
                holding += _outcome(node.predecessors[0], node)
            node = self.dominator[node]
        return holding


def _outcome(node: Node, after: Node) -> list[Comparison]:
    compared = branch_comparison(node)
    return [] if compared is None else [compared if after is node.successors[0] else compared.negated()]


def _related(holding: list[Comparison], outcome: Comparison, case: Case | None = None) -> list[Comparison]:
    wanted = case.unknowns(outcome) if case else unknowns(outcome)
    return [compared for compared in holding if unknowns(compared) & wanted][:_MOST_CONDITIONS]


def _immediate_dominators(body: Body) -> dict[Node, Node]:
    def transfer(node: Node, above: int) -> Iterator[tuple[Node, int]]:
        return ((after, above | 1 << node.index) for after in node.successors)

    dominators = solve(body.nodes, {body.nodes[0]: 0}, transfer, lambda _, old, new: old & new)
    return {node: body.nodes[above.bit_length() - 1] for node, above in dominators.items() if above}
