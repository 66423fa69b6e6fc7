"""One function's flow graph: Blade's def-use graph, with a node for each fact at each segment that needs it.

A path from a source to a sink is a leak, and a fence on any segment or edge along it ends that leak. The graph is grown
backwards from the sinks and the returns, so the bulk of a cipher's arithmetic never appears in it.
"""

from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from analyses.findings import LeakKind
from analyses.spectre.facts import (
    BLIND,
    GLOBALS,
    WAS_BLIND,
    WILD_STORE,
    WRONG_PATH,
    Fact,
    Global,
    Input,
    Origins,
    State,
    Untrusted,
    Written,
)
from analyses.spectre.imports import UNWINDER, import_summary
from analyses.spectre.regions import ANYWHERE, Base, Reach, Region, reach, written_through
from analyses.spectre.skeleton import CallSite, Skeleton
from analyses.spectre.summary import FIRST_CONDITIONAL_BIT, FIRST_INPUT_BIT, ON_ENTRY, OWN, Causes, Summary, transient
from lifter.ranges import UNBOUNDED
from lifter.registers import RSP, members

OWN_SOURCE = 0
"""The node for the function's own wrong paths."""
_STATE_OF_BIT = {causes.bit_length() - 1: state for state, causes in ON_ENTRY.items()}
_ANY_DATA = Region(Base.HEAP)


class Link(Struct, frozen=True, gc=False):
    """A fact depends on the node `source`."""

    source: int
    witness: int
    """The branch, load, store or call that makes it so, or 0."""
    untrusted: Input | None = None
    """Only if the caller cannot vouch for this pointer argument."""


class Demand(Struct):
    """Transmitters, or one thing that a callee requires."""

    segment: int
    links: list[Link]
    sites: list[tuple[LeakKind, int]]
    callee: int | None = None
    """None also for one outside the library."""
    cause: Causes = 0


def summaries_at(call: CallSite, summaries: Mapping[int, Summary]) -> list[tuple[int | None, Summary]]:
    """For each thing that the call may reach: its address if it is ours, and its summary."""
    if call.callees is None:
        return [(None, UNWINDER)]
    outside = (*call.callees.imports, *([None] if call.callees.boundary else []))
    found: list[tuple[int | None, Summary]] = [(None, import_summary(name, call.pushed)) for name in outside]
    return found + [(address, summaries.get(address) or Summary()) for address in call.callees.functions]


def doubt_about(call: CallSite, pointer: Input) -> Input | bool:
    """Whether the caller cannot vouch for a pointer that it passes, or else its own argument on which that rests."""
    region, stack = call.pointers.get(pointer, ANYWHERE), call.pointers.get(RSP, ANYWHERE)
    if region.base is Base.STACK:
        return stack[:2] == region[:2] and region.low < stack.low + 8
    return region.which if region.base is Base.ARGUMENT else region.base is Base.ANYWHERE


class FlowGraph:
    def __init__(self, skeleton: Skeleton, summaries: Mapping[int, Summary]) -> None:
        self.skeleton, self._segments = skeleton, skeleton.segments
        self._callees = {
            index: summaries_at(segment.call, summaries) for index, segment in enumerate(self._segments) if segment.call
        }
        self._writes = {index: list(self._call_writes(index)) for index in self._callees}
        self._numbers: dict[tuple[int, Fact], int] = {}
        self._leaving: dict[tuple[int, Fact], list[Link]] = {}
        self.places: list[tuple[int, Fact]] = [(-1, WRONG_PATH)]
        """For each node, its segment and its fact."""
        self.links: list[list[tuple[int, list[Link]]]] = [[]]
        """For each node, by predecessor segment, what it depends on."""
        self.sources: dict[int, Causes] = {OWN_SOURCE: OWN}
        self.demands = list(self._demands())
        self._grow()

    def exit_links(self, fact: Fact) -> list[Link]:
        """What `fact` depends on when the function returns."""
        exits = (index for index, segment in enumerate(self._segments) if segment.returns is not None)
        links = [link for index in exits for link in self._at_end(index, fact)]
        self._grow()
        return links

    def result_links(self) -> dict[int, list[Link]]:
        results: dict[int, list[Link]] = {}
        for index, segment in enumerate(self._segments):
            for location, origins in (segment.returns or {}).items():
                results.setdefault(location, []).extend(self._linked(index, origins))
        self._grow()
        return results

    def written_extents(self) -> dict[Input, tuple[int, int]]:
        regions = {store.region for segment in self._segments for store in segment.stores}
        regions.update(region for writes in self._writes.values() for region, _ in writes)
        extents: dict[Input, tuple[int, int]] = {}
        for region in regions:
            if (pointer := written_through(region, self.skeleton.frame)) is not None:
                low, high = self.skeleton.frame.from_entry(region) if pointer == RSP else region[2:]
                low = max(low, 8) if pointer == RSP else low
                old = extents.get(pointer, (low, high))
                extents[pointer] = min(low, old[0]), max(high, old[1])
        return dict(sorted(extents.items()))

    def _demands(self) -> Iterator[Demand]:
        for index, segment in enumerate(self._segments):
            for sink in segment.sinks:
                yield Demand(index, self._linked(index, sink.origins), sink.sites)
            for callee, summary in self._callees.get(index, ()):
                assert segment.call is not None
                sites = [(LeakKind.SPECTRE_ADDRESS, segment.call.address)]
                for bit in members(summary.requires):
                    yield Demand(index, self._passed(index, 1 << bit), sites, callee, 1 << bit)

    def _node(self, index: int, fact: Fact) -> int:
        number = self._numbers.setdefault((index, fact), len(self.places))
        if number == len(self.places):
            self.places.append((index, fact))
        return number

    def _grow(self) -> None:
        while len(self.links) < len(self.places):
            index, fact = self.places[len(self.links)]
            if index == 0:
                self.sources[len(self.links)] = self._cause_on_entry(fact)
            self.links.append(self._arriving(index, fact))

    def _arriving(self, index: int, fact: Fact) -> list[tuple[int, list[Link]]]:
        segment, arriving = self._segments[index], []
        merged = segment.phis.get(fact)
        for position, (before, _) in enumerate(segment.predecessors):
            incoming = fact if merged is None else merged[position]
            if incoming is not None:
                links = self._leaving.get((before, incoming))
                if links is None:
                    links = self._leaving[before, incoming] = self._leave(before, incoming)
                arriving.append((before, links))
        return arriving

    def _cause_on_entry(self, fact: Fact) -> Causes:
        if fact in self.skeleton.inputs:
            return transient(self.skeleton.inputs[fact])
        if type(fact) is Written:
            return 0
        return ON_ENTRY[GLOBALS if type(fact) is Global else fact if type(fact) is State else WRONG_PATH]

    def _linked(self, index: int, origins: Origins) -> list[Link]:
        return [
            Link(self._node(index, fact.fact), witness, fact.pointer)
            if type(fact) is Untrusted
            else Link(self._node(index, fact), witness)
            for fact, witness in origins.items()
        ]

    def _at_end(self, index: int, fact: Fact) -> list[Link]:
        segment = self._segments[index]
        if fact in segment.changes:
            return self._linked(index, segment.changes[fact])
        if segment.fenced:
            return []
        links = [Link(self._node(index, fact), 0)]
        if segment.stores and type(fact) is not int:
            hits: Origins = {}
            for (region, public), address in segment.stores.items():
                if (reached := reach(region, fact, self.skeleton.frame, public)) is not Reach.NEVER:
                    hits.setdefault(
                        WRONG_PATH if reached is Reach.ALWAYS else Untrusted(region.which, WRONG_PATH), address
                    )
            links += self._linked(index, hits)
        return links

    def _leave(self, index: int, fact: Fact) -> list[Link]:
        segment = self._segments[index]
        if fact is WAS_BLIND:
            return self._at_end(index, WAS_BLIND if WAS_BLIND in segment.changes else BLIND)
        if segment.call:
            return self._after_call(index, segment.call, fact)
        if segment.branch is not None and (fact is WRONG_PATH or fact is BLIND):
            return [Link(OWN_SOURCE, segment.branch), *self._at_end(index, fact)]
        return self._at_end(index, fact)

    def _after_call(self, index: int, call: CallSite, fact: Fact) -> list[Link]:
        summaries = [summary for _, summary in self._callees[index]]
        if fact in call.results:
            return self._passed(index, _union(summary.result(call.results[fact]) for summary in summaries))
        if fact is BLIND:
            return self._passed(index, _union(summary.states.get(BLIND, 0) for summary in summaries))
        links = self._at_end(index, fact) if any(summary.lets_through for summary in summaries) else []
        if fact is WRONG_PATH:
            return self._passed(index, _union(summary.states.get(WRONG_PATH, 0) for summary in summaries) & OWN) + links
        if type(fact) is not int:
            for region, causes in self._writes[index]:
                reached = reach(region, fact, self.skeleton.frame)
                if reached is Reach.ALWAYS:
                    links += self._passed(index, causes)
        return links

    def _call_writes(self, index: int) -> Iterator[tuple[Region, Causes]]:
        """A store through an untrusted pointer is also among the callee's wild ones, under that condition."""
        call = self._segments[index].call
        assert call is not None
        for _, summary in self._callees[index]:
            for region, state in ((ANYWHERE, WILD_STORE), (_ANY_DATA, GLOBALS)):
                if causes := summary.states.get(state, 0) & ~ON_ENTRY[state]:
                    yield region, causes
            for pointer, (low, high, causes) in summary.writes.items():
                yield call.pointers.get(pointer, ANYWHERE).moved(low, min(high, UNBOUNDED)), causes

    def _passed(self, index: int, causes: Causes) -> list[Link]:
        """A callee's causes in the caller's terms."""
        call = self._segments[index].call
        assert call is not None
        links: list[Link] = []
        for bit in members(causes):
            doubt: Input | bool = True
            if bit >= FIRST_CONDITIONAL_BIT:
                pointer, bit = divmod(bit - FIRST_CONDITIONAL_BIT, 2)
                if (doubt := doubt_about(call, pointer)) is False:
                    continue
            if bit == 0:
                found = [Link(OWN_SOURCE, call.address)]
            elif bit < FIRST_INPUT_BIT:
                found = self._at_end(index, _STATE_OF_BIT[bit])
            elif bit - FIRST_INPUT_BIT in call.inputs:
                found = self._linked(index, call.inputs[bit - FIRST_INPUT_BIT])
            else:
                found = self._at_end(index, WRONG_PATH)  # an argument that we did not see being made
            links += found if doubt is True else (Link(link.source, link.witness, doubt) for link in found)
        return links


def _union(sets: Iterable[Causes]) -> Causes:
    union = 0
    for causes in sets:
        union |= causes
    return union
