"""The `sct` flow graph, with one more kind of source: a wrong path that begins while something unknown is held.

A wrong path computes from what it loads, which `sct` follows already, and from what was held when it began. So each
transmitter's operand is traced back, as an expression, to every point where a wrong path may begin: a branch, or a call
that may return on one. Unless the operand is known there, it is exposed. This is Declassiflow's property 1, and a cut
of the graph is a set of fences at or behind the frontiers. A masked value is exposed only where the flag is blind.

What a function needs of its arguments joins its summary, so its callers enforce that, as for a pseudo transmitter.
"""

from collections.abc import Iterator, Mapping

from analyses.sni.equations import PUBLIC, Atom, as_set
from analyses.sni.knowledge import Knowledge
from analyses.sni.outline import Edge, Outline
from analyses.spectre.facts import GLOBALS, WRONG_PATH, Exposed, Fact, Global
from analyses.spectre.flow import OWN_SOURCE, Demand, FlowGraph, Link
from analyses.spectre.skeleton import CallSite, Skeleton
from analyses.spectre.summary import FIRST_INPUT_BIT, OWN, UNCONDITIONAL, Causes, Summary, transient
from lifter.registers import members


class ExposureGraph(FlowGraph):
    def __init__(
        self, skeleton: Skeleton, summaries: Mapping[int, Summary], outline: Outline, knowledge: Knowledge
    ) -> None:
        assert [step.label for step in outline.steps] == [segment.label for segment in skeleton.segments]
        self._outline, self._steps, self._knowledge = outline, outline.steps, knowledge
        self._inputs = {atom: at for at, pieces in outline.inputs.items() for atom, _ in pieces}
        super().__init__(skeleton, summaries)

    def result_links(self) -> dict[int, list[Link]]:
        results = super().result_links()
        for index, step in enumerate(self._steps):
            for location, atom in (step.returns or {}).items():
                results[location] += self._exposed_at_end(index, atom)
        self._grow()
        return results

    def _demands(self) -> Iterator[Demand]:
        yield from super()._demands()
        for index, step in enumerate(self._steps):
            for atom, sites in step.transmits.items():
                yield Demand(index, self._exposed(index, atom), sites)

    def _cause_on_entry(self, fact: Fact) -> Causes:
        if type(fact) is Exposed and fact.atom in self._inputs:
            return transient(self._inputs[fact.atom])
        return super()._cause_on_entry(fact)

    def _arriving(self, index: int, fact: Fact) -> list[tuple[int, list[Link]]]:
        if type(fact) is not Exposed:
            return super()._arriving(index, fact)
        step = self._steps[index]
        parts = self._outline.equations.without(fact.atom, step.changed_on_arrival)
        return [(edge.source, [link for part in parts for link in self._along(edge, part)]) for edge in step.arriving]

    def _along(self, edge: Edge, atom: Atom) -> list[Link]:
        index = edge.source
        segment = self._segments[index]
        if atom in edge.moves:
            atom = edge.moves[atom]
        elif self._steps[edge.target].changed_on_arrival >> atom & 1:
            return []  # a result, which the callee's summary speaks for
        if segment.call is None:
            links = self._exposed_at_end(index, atom)
            if segment.branch is not None and not self._knowledge.despite(edge) >> atom & 1:
                links.append(Link(OWN_SOURCE, segment.branch))
            return links
        summaries = [summary for _, summary in self._callees[index]]
        links = self._exposed_at_end(index, atom) if any(summary.lets_through for summary in summaries) else []
        if any(map(_strays, summaries)) and not self._knowledge.at_end[index] >> atom & 1:
            links.append(Link(OWN_SOURCE, segment.call.address))
        return links

    def _exposed_at_end(self, index: int, atom: Atom | None) -> list[Link]:
        if atom is None:
            return self._at_end(index, WRONG_PATH)
        return [] if self._segments[index].fenced else self._exposed(index, atom)

    def _exposed(self, index: int, atom: Atom) -> list[Link]:
        """In terms of the facts at the start of a segment. What it loads is for `sct` to judge."""
        step, links = self._steps[index], []
        changed = (step.changed | step.masked) & ~as_set(list(step.masks))
        for part in self._outline.equations.without(atom, changed if index else -1) if atom != PUBLIC else ():
            if part in step.masks:
                links.append(Link(self._node(index, self._segments[index].masks[step.masks[part]]), 0))
            elif not changed >> part & 1:
                links.append(Link(self._node(index, Exposed(part)), 0))
            elif self._outline.unexplained >> part & 1:
                links.append(Link(self._node(index, WRONG_PATH), 0))
        return links

    def _leave(self, index: int, fact: Fact) -> list[Link]:
        """A variable is safe to load under `sct`, but what it holds may be a secret."""
        links, branch = super()._leave(index, fact), self._segments[index].branch
        if branch is not None and (fact is GLOBALS or type(fact) is Global):
            return [Link(OWN_SOURCE, branch), *links]
        return links

    def _after_call(self, index: int, call: CallSite, fact: Fact) -> list[Link]:
        step = self._steps[index]
        assert step.call is not None
        location, summaries = call.results.get(fact), [summary for _, summary in self._callees[index]]
        if location in step.call.restored:
            # It has the same atoms as before the call, so only the harm done to it on the stack is of interest.
            return [link for summary in summaries for link in super()._passed(index, summary.result(location))]
        links = super()._after_call(index, call, fact)
        if location is not None and any(_strays(one) and not one.clobbers >> location & 1 for one in summaries):
            return [Link(OWN_SOURCE, call.address), *links]  # one of several callees leaves the old value there
        return links

    def _passed(self, index: int, causes: Causes) -> list[Link]:
        links, call = super()._passed(index, causes), self._steps[index].call
        assert call is not None
        for given in members((causes & UNCONDITIONAL) >> FIRST_INPUT_BIT):
            links += self._exposed_at_end(index, call.arguments[given][0][0] if given in call.arguments else None)
        return links


def _strays(summary: Summary) -> bool:
    """Whether it may return on a wrong path of its own."""
    return bool(summary.states.get(WRONG_PATH, 0) & OWN)
