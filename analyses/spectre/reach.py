"""Questions about a flow graph, given some fences that are not in the code yet."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator

from analyses.spectre.facts import Written
from analyses.spectre.flow import FlowGraph, Link
from analyses.spectre.summary import FIRST_CONDITIONAL_BIT, ON_ENTRY, UNCONDITIONAL, Causes, Summary, if_untrusted
from lifter.registers import Mask, members
from lifter.solver import settle

type Site = int | tuple[int, int]
"""Where a fence can go: the start of a segment, or the edge between two."""


def onward(graph: FlowGraph, fences: Collection[Site] = ()) -> list[list[tuple[int, Link]]]:
    """For each node, the nodes that depend on it. A fenced segment's nodes depend on nothing."""
    users: list[list[tuple[int, Link]]] = [[] for _ in graph.links]
    for node, arriving in enumerate(graph.links):
        index = graph.places[node][0]
        if index not in fences:
            for before, links in arriving:
                if (before, index) not in fences:
                    for link in links:
                        users[link.source].append((node, link))
    return users


def counts(link: Link, untrusted: int) -> bool:
    """`untrusted` has a bit for each pointer argument that some caller cannot vouch for."""
    return link.untrusted is None or bool(untrusted >> link.untrusted & 1)


def witnesses(
    graph: FlowGraph, causes: Causes, untrusted: int, fences: Collection[Site] = (), ended: Collection[int] = ()
) -> dict[int, Link | None]:
    """The nodes that hold for one of `causes`, each with its last step on a shortest path from a source.

    The `ended` nodes are taken not to hold.
    """
    users = onward(graph, fences)
    steps: dict[int, Link | None] = {node: None for node, cause in graph.sources.items() if cause & causes}
    queue = deque(steps)
    while queue:
        for node, link in users[queue.popleft()]:
            if node not in steps and node not in ended and counts(link, untrusted):
                steps[node] = link
                queue.append(node)
    return steps


def summarise(graph: FlowGraph, clobbers: Mask, untrusted: int, fences: Collection[Site], called: bool) -> Summary:
    """What it leaves behind matters only if it is `called` from the library."""
    results = graph.result_links() if called else {}
    states = {state: graph.exit_links(state) for state in ON_ENTRY if called}
    extents = graph.written_extents() if called else {}
    writes = {pointer: (extent, graph.exit_links(Written(pointer))) for pointer, extent in extents.items()}
    causes = _causes(graph, fences)

    def of(links: Iterable[Link]) -> Causes:
        union = 0
        for link in links:
            held = causes[link.source]
            union |= held if link.untrusted is None else if_untrusted(held, link.untrusted)
        return union

    required = of(link for demand in graph.demands for link in demand.links)
    for pointer in members(untrusted):
        required |= required >> FIRST_CONDITIONAL_BIT + 2 * pointer & 3
    return Summary(
        required & UNCONDITIONAL,
        {location: of(links) for location, links in results.items()},
        clobbers,
        {state: of(links) for state, links in states.items()},
        {pointer: (*extent, found) for pointer, (extent, links) in writes.items() if (found := of(links))},
    )


def _causes(graph: FlowGraph, fences: Collection[Site]) -> list[Causes]:
    users = onward(graph, fences)
    causes = [graph.sources.get(node, 0) for node in range(len(users))]

    def visit(source: int) -> Iterator[int]:
        held = causes[source]
        for node, link in users[source]:
            more = held if link.untrusted is None else if_untrusted(held, link.untrusted)
            if more & ~causes[node]:
                causes[node] |= more
                yield node

    settle(sorted(range(len(users)), key=lambda node: graph.places[node][0]), visit, graph.sources)
    return causes
