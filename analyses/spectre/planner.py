"""Plans `sct` protection for a whole library, callees first.

A function fences the leaks of its own wrong paths. What it needs of its inputs it leaves to its callers, which have
often fenced already, unless that need arises only on paths that seldom run. An entry that needs anything gets an outer
fence.
"""

from typing import NamedTuple

from analyses.spectre.cut import cost, place_fences
from analyses.spectre.facts import WRONG_PATH
from analyses.spectre.flow import Demand, FlowGraph
from analyses.spectre.plan import Before, OnEdge, Plan, Point, Protection
from analyses.spectre.program import Program
from analyses.spectre.reach import Site
from analyses.spectre.skeleton import Skeleton
from analyses.spectre.summary import FROM_CALLER, OWN, Summary
from analyses.spectre.upwards import Summaries, upwards
from lifter.graphs import postorder

_SELDOM = 0.2

type _Chosen = tuple[set[Site], set[Site]]
"""One function's `fences` and `for_callers`."""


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

    def visit(address: int, summaries: Summaries, earlier: _Chosen | None) -> tuple[Summary, _Chosen]:
        graph, untrusted = program.graph(address, summaries), program.untrusted[address]
        given, for_callers = earlier or (set(), set())
        fences = choose_fences(graph, untrusted, given)
        if spare_callers and program.callers[address]:
            graph.demands.append(Demand(0, graph.exit_links(WRONG_PATH), []))
            more = place_fences(graph, OWN, untrusted, fences)
            graph.demands.pop()
            if more and _often_avoided(graph.skeleton, more):
                fences, for_callers = fences | more, for_callers | more
        return program.summarise(graph, fences), (fences, for_callers)

    summaries, chosen = upwards(program, visit)
    for_callers = {address: sites for address, (_, sites) in chosen.items() if sites}
    return Sites({address: fences for address, (fences, _) in chosen.items()}, summaries, for_callers)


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
