"""What the right path has revealed, or is bound to reveal, on each edge: Declassiflow's theorems 4 to 7.

Knowledge flows forwards (4, 6) and backwards (5, 7), and through the equations wherever it is. Each pass takes the
greatest fixpoint in one direction, which finds what holds by induction over a loop's turns, as the paper's partial loop
expansion does. That is sound forwards by induction on the time gone, and backwards on the time left, provided that a
loop with an exit ends. It would be circular in both directions at once, so each pass builds only on finished ones.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from analyses.sni.equations import NOTHING, Atoms, as_set
from analyses.sni.outline import Edge, Outline
from lifter.graphs import postorder
from lifter.solver import settle, solve


class Effect(NamedTuple):
    """What a call does to its caller's knowledge."""

    arguments: Atoms
    """It is bound to reveal these."""
    results: Atoms
    """These are known if it returns."""
    returns: bool
    """It always does."""


@dataclass(slots=True)
class Paths:
    """What the symbolic step has proved about the right path."""

    impossible: set[tuple[Edge, Edge]] = field(default_factory=set)
    """The second never comes straight after the first."""
    tied: set[Edge] = field(default_factory=set)
    """Here the two sides of the comparison are a fixed distance apart."""


class Knowledge:
    def __init__(self, outline: Outline, effects: Mapping[int, Effect], paths: Paths, given: Atoms = NOTHING) -> None:
        """`effects` are by step, and `given` is known on entry."""
        self._steps, self._closed = outline.steps, outline.equations.closed
        self._effects, self._paths, self._complete = effects, paths, outline.complete
        self._onward = self._realisable()
        self.on_edge = {edge: NOTHING for edges in self._onward.values() for edge in edges}
        """Only for the edges that the right path may take."""
        self._ending = self._edges_that_end()
        self.ends = len(self._ending) == len(self.on_edge)
        """It has no endless loop."""
        self.at_end = [self._closed(NOTHING, self.revealed(index)) for index in range(len(self._steps))]
        self.at_end[0] = self._closed(NOTHING, given)
        self._forward()
        while self._backward() and self._forward():
            pass

    def despite(self, edge: Edge) -> Atoms:
        """What is known if a branch takes this edge by mistake, so that the right path takes another."""
        known = -1
        for other in self._steps[edge.source].leaving:
            known &= self.on_edge.get(other, -1) if other is not edge else -1
        return known

    def _realisable(self) -> dict[Edge | None, list[Edge]]:
        """The edges that may follow each, where None is the entry."""

        def following(edge: Edge | None) -> list[Edge]:
            leaving = self._steps[edge.target if edge else 0].leaving
            return [after for after in leaving if (edge, after) not in self._paths.impossible]

        return {edge: following(edge) for edge in postorder([None], following)}

    def revealed(self, index: int) -> Atoms:
        """By the step itself, or by its call."""
        return self._steps[index].reveals | (self._effects[index].arguments if index in self._effects else 0)

    def _across(self, edge: Edge, known: Atoms) -> Atoms:
        known = self._closed(self.on_edge[edge], known | edge.reveals)
        if edge.compared and (edge.equal or edge in self._paths.tied):
            sides = as_set(list(edge.compared))
            return self._closed(known, sides) if known & sides else known
        return known

    def _forward(self) -> bool:
        """Says whether it learnt anything."""
        at_end, on_edge = {}, {}

        def transfer(index: int, known: Atoms) -> Iterator[tuple[int, Atoms]]:
            step = self._steps[index]
            at_end[index] = known = self._closed(self.at_end[index], known & ~step.changed)
            for edge in step.leaving:
                if edge in self.on_edge:
                    on_edge[edge] = there = self._across(edge, known)
                    moved = as_set([phi for phi, value in edge.moves.items() if there >> value & 1])
                    returned = self._effects[index].results if index in self._effects else 0
                    kept = there & ~self._steps[edge.target].changed_on_arrival
                    yield edge.target, self._closed(kept, moved | returned)

        solve(range(len(self._steps)), {0: NOTHING}, transfer, lambda _, old, new: old & new)
        return self._adopt(at_end, on_edge)

    def _backward(self) -> bool:
        ending = self._ending
        on_edge = {edge: known for edge, known in self.on_edge.items() if edge not in ending}
        at_end = {}

        def common(index: int, edges: list[Edge]) -> Atoms | None:
            """At the end of a step that goes on by one of these edges. None until one has been visited."""
            stops = not edges or not self._complete or (index in self._effects and not self._effects[index].returns)
            known = NOTHING if stops else -1
            for edge in edges:
                known &= on_edge.get(edge, -1)
            return None if known < 0 else self._closed(self.at_end[index], known)

        def visit(index: int) -> Iterator[int]:
            step = self._steps[index]
            if (known := common(index, [edge for edge in step.leaving if edge in self.on_edge])) is not None:
                at_end[index] = known
            for edge in step.arriving:
                if edge in self.on_edge and (known := common(index, self._onward[edge])) is not None:
                    moved = as_set([value for phi, value in edge.moves.items() if known >> phi & 1])
                    there = self._across(edge, known & ~step.changed & ~step.changed_on_arrival | moved)
                    if edge in ending and there != on_edge.get(edge):
                        on_edge[edge] = there
                        yield edge.source

        settle(range(len(self._steps))[::-1], visit)
        return self._adopt(at_end, on_edge)

    def _edges_that_end(self) -> set[Edge]:
        """The edges from which the function can come to an end. An endless loop is not bound to reveal anything."""
        earlier: dict[Edge, list[Edge]] = {edge: [] for edge in self.on_edge}
        for edge in self.on_edge:
            for after in self._onward[edge]:
                earlier[after].append(edge)
        return set(postorder((edge for edge in self.on_edge if not self._onward[edge]), earlier.__getitem__))

    def _adopt(self, at_end: dict[int, Atoms], on_edge: dict[Edge, Atoms]) -> bool:
        before = self.at_end, self.on_edge
        self.at_end = [at_end.get(index, known) for index, known in enumerate(self.at_end)]
        self.on_edge = self.on_edge | on_edge
        return (self.at_end, self.on_edge) != before
