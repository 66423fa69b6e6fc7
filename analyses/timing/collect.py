"""Joins what each call of a function was seen to do into facts about its instructions."""

from collections import defaultdict
from functools import partial

from analyses.findings import LeakKind
from analyses.timing.contracts import Contracts
from analyses.timing.entry import Run
from analyses.timing.facts import Context, FunctionFacts, Sensitivity, Term, Witness
from analyses.timing.objects import targets
from analyses.timing.placement import Accesses, Locate, Placement, include, own_placement, rests_on_alignment
from analyses.timing.trails import shortened
from analyses.timing.values import UNKNOWN
from analyses.timing.visits import Entered, Sink, Source, Touch, Trail, Visit
from lifter.graphs import postorder
from lifter.library import Library


def _callees(visit: Visit) -> list[Visit]:
    return [entered.visit for entered in visit.calls]


class Collector:
    def __init__(self, library: Library, contracts: Contracts, runs: dict[str, Run]) -> None:
        self.library, self.contracts, self.runs = library, contracts, runs
        self.names = {run.application: run.names for run in runs.values()}
        self.visits = [visit for visit in postorder(self.names, _callees)[::-1] if visit not in self.names]
        self.callers: dict[Visit, list[tuple[Visit, int]]] = defaultdict(list)
        for caller in (*self.names, *self.visits):
            for index, entered in enumerate(caller.calls):
                self.callers[entered.visit].append((caller, index))
        self.entry_points: dict[Visit, frozenset[int]] = {}
        self.exports: dict[Visit, frozenset[str]] = {}
        for visit in self.visits:
            self._inherit(visit)
        self._placements: dict[tuple[Visit, int], Placement] = {}
        self._assumptions: dict[str, None] = {}

    def _inherit(self, visit: Visit) -> None:
        callers = [caller for caller, _ in self.callers[visit]]
        entries = (self.entry_points.get(caller, {visit.function}) for caller in callers)
        self.entry_points[visit] = frozenset().union(*entries)
        own = self.contracts.export_name(visit.function)
        inherited = (self.exports.get(caller, {self.library.name(visit.function)}) for caller in callers)
        self.exports[visit] = frozenset([own]) if own else frozenset().union(*inherited)

    def collect(self) -> Sensitivity:
        found = Sensitivity()
        by_function = defaultdict(list)
        for visit in self.visits:
            by_function[visit.function].append(visit)
            if visit.unknown:
                found.unknown.setdefault(visit.function, visit.unknown)
        for function, visits in sorted(by_function.items()):
            found.functions[function] = self._facts(visits)
            self._assume(function, visits)
        for name, run in self.runs.items():
            for index, entered in enumerate(run.application.calls):
                locate = partial(self._placement, run.application)
                found.contexts[f"{name}#{index}" if index else name] = self._context(entered, locate)
                if reason := self._lost_pointer(entered.visit):
                    found.unknown.setdefault(entered.visit.function, reason)
        found.assumptions = list(self._assumptions)
        return found

    def _facts(self, visits: list[Visit]) -> FunctionFacts:
        facts = FunctionFacts(
            accesses=Accesses(self.library.image, [(each, partial(self._placement, each)) for each in visits])
        )
        for visit in visits:
            facts.reached |= visit.reached
            for sink, trail in visit.sinks.items():
                _note(facts, sink)
                old = facts.witnesses.get(sink[:2]) or Witness(
                    *self._explain(visit, trail, (sink.instruction,)), frozenset()
                )
                entry_points, exports = old.entry_points | self.entry_points[visit], old.exports | self.exports[visit]
                facts.witnesses[sink[:2]] = old._replace(entry_points=entry_points, exports=exports)
        return facts

    def _explain(self, visit: Visit, trail: Trail, rest: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
        source: Source | None = trail.source
        rest = shortened(trail.addresses + rest)
        if source is None:
            return "a secret", rest
        caller, index = self.callers[visit][0]
        if caller in self.names:
            return self.names[caller][source], rest
        return self._explain(caller, caller.passes[index, source], (caller.calls[index].instruction, *rest))

    def _placement(self, visit: Visit, base: int) -> Placement:
        if (visit, base) not in self._placements:
            placement = own_placement(visit, base) or {}
            for caller, index in () if placement else self.callers[visit]:
                theirs, start = caller.calls[index].links[base]
                include(placement, self._placement(caller, theirs), start)
            self._placements[visit, base] = placement
        return self._placements[visit, base]

    def _context(self, entered: Entered, outer: Locate) -> Context:
        visit = entered.visit

        def locate(base: int) -> Placement:
            placement = own_placement(visit, base) or {}
            if not placement:
                include(placement, outer(entered.links[base][0]), entered.links[base][1])
            return placement

        def callees(instruction: int) -> tuple[Context, ...]:
            return tuple(self._context(each, locate) for each in visit.calls if each.instruction == instruction)

        accesses = Accesses(self.library.image, [(visit, locate)])
        return Context(visit.function, frozenset(visit.reached), accesses, callees, frozenset(visit.foreign))

    def _assume(self, function: int, visits: list[Visit]) -> None:
        name = self.library.name(function)
        foreign = sorted(item for visit in visits for item in visit.foreign.items())
        for instruction, (callee, crosses) in dict(foreign).items():
            crossing = "a secret crosses, and is assumed not to leak there" if crosses else "no secret crosses"
            self._assumptions[f"Boundary: {name} calls {callee} at {instruction:#x}; {crossing}."] = None
        touches = [touch for visit in visits for touch in visit.touches if touch.store or touch.address.secret]
        if any(map(rests_on_alignment, touches)):
            self._assumptions[f"The elements of the tables that {name} is given are aligned to their size."] = None
        if any(touch.store and _is_stray(touch) for touch in touches):
            self._assumptions[f"{name} writes through a pointer of unknown origin, assumed to lead to no argument."] = (
                None
            )

    def _lost_pointer(self, root: Visit) -> str | None:
        """A pointer that went where we cannot follow may come back as one of unknown origin."""
        visits = postorder([root], _callees)
        loser = next((visit for visit in visits if visit.loses_pointer), None)
        if loser and any(_is_stray(touch) for visit in visits for touch in visit.touches):
            return f"{self.library.name(loser.function)} stores a pointer where the timing analysis cannot follow it"
        return None


def _is_stray(touch: Touch) -> bool:
    return any(place.base == UNKNOWN for place in targets(touch.address))


def _hull(old: Term, new: Term) -> Term:
    return Term(min(old.low, new.low), max(old.high, new.high), old.secret | new.secret)


def _note(facts: FunctionFacts, sink: Sink) -> None:
    at = sink.instruction
    if sink.compares:
        facts.compares[at] = sink.compares, _hull(facts.compares.get(at, ("", sink.operands[0]))[1], sink.operands[0])
    elif sink.kind is LeakKind.SECRET_BRANCH:
        facts.branches.add(at)
    elif sink.kind is LeakKind.SECRET_LATENCY:
        facts.latencies[at] = tuple(map(_hull, facts.latencies.get(at, sink.operands), sink.operands))
