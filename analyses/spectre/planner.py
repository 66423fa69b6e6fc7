"""Plans `sct` protection for a whole library, callees first.

A function fences the leaks of its own wrong paths. What it needs of its inputs it leaves to its callers, which have
often fenced already, unless that need arises only on paths that seldom run. An entry that needs anything gets an outer
fence.
"""

from typing import NamedTuple

from analyses.spectre.check import record
from analyses.spectre.cut import cost, place_fences
from analyses.spectre.facts import WRONG_PATH
from analyses.spectre.flow import Demand, FlowGraph
from analyses.spectre.plan import Before, OnEdge, Plan, Point, Protection
from analyses.spectre.program import Program
from analyses.spectre.reach import Site
from analyses.spectre.skeleton import Skeleton
from analyses.spectre.summary import FROM_CALLER, OWN, Summary
from lifter.graphs import postorder
from lifter.solver import settle

_SELDOM = 0.2


def plan_fences(program: Program) -> Plan:
    fences, summaries, _ = fence_sites(program)
    plan = {}
    for address, skeleton in program.skeletons.items():
        outer = address in program.library.entries and summaries[address].requires != 0
        if fences[address] or outer:
            plan[address] = Protection(sorted(point_of(skeleton, site) for site in fences[address]), outer)
    return plan


class Sites(NamedTuple):
    fences: dict[int, set[Site]]
    summaries: dict[int, Summary]
    for_callers: dict[int, set[Site]]
    """Those of `fences` that no leak in the function itself needs."""


def fence_sites(program: Program, spare_callers: bool = False) -> Sites:
    """With `spare_callers`, a function that seldom starts a wrong path ends it too, lest its callers always must."""
    found = Sites({}, {}, {})

    def visit(address: int) -> set[int]:
        graph, untrusted = program.graph(address, found.summaries), program.untrusted[address]
        fences = found.fences[address] = choose_fences(graph, untrusted, found.fences.get(address, set()))
        if spare_callers and program.callers[address]:
            graph.demands.append(Demand(0, graph.exit_links(WRONG_PATH), []))
            more = place_fences(graph, OWN, untrusted, fences)
            graph.demands.pop()
            if more and _often_avoided(graph.skeleton, more):
                found.for_callers.setdefault(address, set()).update(more)
                fences |= more
        summary = program.summarise(graph, fences)
        return program.callers[address] if record(found.summaries, address, summary) else set()

    settle(program.order, visit)
    return found


def _often_avoided(skeleton: Skeleton, sites: set[Site]) -> bool:
    """Whether they run about once at most, and a way through the function that does some work passes none."""

    def earlier(index: int) -> list[int]:
        edges = () if index in sites else skeleton.segments[index].predecessors
        return [before for before, _ in edges if (before, index) not in sites]

    exits = (index for index, segment in enumerate(skeleton.segments) if segment.returns is not None)
    working = (at for at in postorder(exits, earlier) if skeleton.segments[at].depth or skeleton.segments[at].call)
    return sum(cost(skeleton, site) for site in sites) < 1.5 and 0 in postorder(working, earlier)


def choose_fences(graph: FlowGraph, untrusted: int, given: set[Site]) -> set[Site]:
    fences = given | place_fences(graph, OWN, untrusted, given)
    if graph.skeleton.segments[1:] and min(segment.weight for segment in graph.skeleton.segments) < _SELDOM:
        more = place_fences(graph, FROM_CALLER, untrusted, fences)
        if more and sum(cost(graph.skeleton, site) for site in more) < _SELDOM:
            return given | place_fences(graph, OWN | FROM_CALLER, untrusted, given)
    return fences


def point_of(skeleton: Skeleton, site: Site) -> Point:
    if isinstance(site, int):
        first = skeleton.segments[site].first
        assert first is not None
        return Before(first)
    return OnEdge(*(skeleton.segments[index].label for index in site))
