"""The `sct` checker: no transient value reaches a transmitter.

Summaries are made callees first. Then, callers first, each function is searched from the causes that can really hold
for it: its own wrong paths, whatever a caller in the library passes, and, for an entry, anything at all.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from analyses.findings import Leak, LeakKind, Verdict
from analyses.spectre.assumptions import SHARED
from analyses.spectre.flow import OWN_SOURCE, Link
from analyses.spectre.program import Program
from analyses.spectre.reach import Site, counts, witnesses
from analyses.spectre.summary import FROM_CALLER, OWN, Causes, Summary
from analyses.spectre.upwards import Summaries, upwards
from lifter.decode import shape
from lifter.registers import members
from lifter.solver import settle

_LONGEST_TRACE = 12


class _Story(NamedTuple):
    source: str
    trace: tuple[int, ...]


def check(program: Program) -> Verdict:
    summaries, leaking = summarise_all(program, {})
    inherited: dict[int, dict[Causes, _Story]] = {address: {} for address in program.order}
    for address in program.library.entries & inherited.keys():
        story = _Story("a caller that enters on a wrong path", (address,))
        inherited[address] = {1 << bit: story for bit in members(summaries[address].requires & FROM_CALLER)}
    leaks: dict[int, list[Leak]] = {}

    def visit(address: int) -> Iterator[int]:
        search = _Search(program, summaries, address, inherited[address])
        found: dict[tuple[int, LeakKind], Leak] = {}
        for demand in search.graph.demands:
            story = search.story(demand.links)
            if story is None:
                continue
            for kind, site in demand.sites:
                trace = (*story.trace, site) if story.trace[-1] != site else story.trace
                if demand.callee is None:
                    found.setdefault((site, kind), Leak(kind, address, site, trace, story.source))
                elif demand.cause not in inherited[demand.callee]:
                    inherited[demand.callee][demand.cause] = _Story(
                        story.source, trace[: _LONGEST_TRACE // 2] + trace[_LONGEST_TRACE // 2 :][-3:]
                    )
                    yield demand.callee
        leaks[address] = [found[key] for key in sorted(found)]

    settle(
        program.order[::-1], visit, [address for address in program.order if inherited[address] or address in leaking]
    )
    unknown = {address: skeleton.unknown for address, skeleton in program.skeletons.items() if skeleton.unknown}
    return Verdict([leak for address in sorted(leaks) for leak in leaks[address]], unknown, list(SHARED))


def summarise_all(program: Program, fences: Mapping[int, set[Site]]) -> tuple[dict[int, Summary], set[int]]:
    """Also returns the functions whose own wrong paths reach a transmitter or a callee's."""

    def visit(address: int, summaries: Summaries, leaked: bool | None) -> tuple[Summary, bool]:
        summary = program.summarise(program.graph(address, summaries), fences.get(address, ()))
        return summary, bool(leaked or summary.requires & OWN)

    summaries, leaks = upwards(program, visit)
    return summaries, {address for address in leaks if leaks[address]}


class _Search:
    def __init__(
        self, program: Program, summaries: dict[int, Summary], address: int, inherited: dict[Causes, _Story]
    ) -> None:
        self.graph = program.graph(address, summaries)
        self.untrusted = program.untrusted[address]
        self.steps = witnesses(self.graph, OWN | sum(inherited), self.untrusted)
        self.calls = {i.address for i in program.library.functions[address].instructions() if shape(i.code).is_call}
        self.stories = {node: inherited[cause] for node, cause in self.graph.sources.items() if cause in inherited}
        for node, step in self.steps.items():
            if step is not None:
                self.stories[node] = self._extended(step)

    def story(self, links: list[Link]) -> _Story | None:
        link = next((link for link in links if link.source in self.steps and counts(link, self.untrusted)), None)
        return None if link is None else self._extended(link)

    def _extended(self, link: Link) -> _Story:
        if link.source == OWN_SOURCE:
            called = link.witness in self.calls
            return _Story(
                "a call that may return on a wrong path" if called else "a mispredicted branch", (link.witness,)
            )
        story = self.stories[link.source]
        if not link.witness or link.witness == story.trace[-1]:
            return story
        return _Story(story.source, (*story.trace[: _LONGEST_TRACE - 1], link.witness))
