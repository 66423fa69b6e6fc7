"""Plans `sct` protection for a whole library, callees first.

A function fences the leaks of its own wrong paths. What it needs of its inputs it leaves to its callers, which have
often fenced already, unless that need arises only on paths that seldom run. An entry that needs anything gets an outer
fence.
"""

from analyses.spectre.check import record
from analyses.spectre.cut import cost, place_fences
from analyses.spectre.flow import FlowGraph
from analyses.spectre.plan import Before, OnEdge, Plan, Point, Protection
from analyses.spectre.program import Program
from analyses.spectre.reach import Site, summarise
from analyses.spectre.skeleton import Skeleton
from analyses.spectre.summary import FROM_CALLER, OWN, Summary
from lifter.solver import settle

_SELDOM = 0.2


def plan_fences(program: Program) -> Plan:
    fences, summaries = fence_sites(program)
    plan = {}
    for address, skeleton in program.skeletons.items():
        outer = address in program.library.entries and summaries[address].requires != 0
        if fences[address] or outer:
            plan[address] = Protection(sorted(_point(skeleton, site) for site in fences[address]), outer)
    return plan


def fence_sites(program: Program) -> tuple[dict[int, set[Site]], dict[int, Summary]]:
    summaries: dict[int, Summary] = {}
    fences: dict[int, set[Site]] = {}

    def visit(address: int) -> set[int]:
        graph, untrusted = program.graph(address, summaries), program.untrusted[address]
        fences[address] = choose_fences(graph, untrusted, fences.get(address, set()))
        summary = summarise(graph, program.library.conventions[address].clobbers, untrusted, fences[address])
        return program.callers[address] if record(summaries, address, summary) else set()

    settle(program.order, visit)
    return fences, summaries


def choose_fences(graph: FlowGraph, untrusted: int, given: set[Site]) -> set[Site]:
    fences = given | place_fences(graph, OWN, untrusted, given)
    if graph.skeleton.segments[1:] and min(segment.weight for segment in graph.skeleton.segments) < _SELDOM:
        more = place_fences(graph, FROM_CALLER, untrusted, fences)
        if more and sum(cost(graph.skeleton, site) for site in more) < _SELDOM:
            return given | place_fences(graph, OWN | FROM_CALLER, untrusted, given)
    return fences


def _point(skeleton: Skeleton, site: Site) -> Point:
    if isinstance(site, int):
        first = skeleton.segments[site].first
        assert first is not None
        return Before(first)
    return OnEdge(*(skeleton.segments[index].label for index in site))
