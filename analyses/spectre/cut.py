"""Blade's min-cut, with each place weighted by how often it runs.

Blade protects one value at a time, but a fence ends every fact at its place. So the facts that meet there share its
cost, the most expensive fences are settled first and the rest cut again, and any fence that turns out needless goes.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

import numpy as np
from msgspec import Struct
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from analyses.spectre.flow import FlowGraph
from analyses.spectre.reach import Site, counts, witnesses
from analyses.spectre.skeleton import Skeleton
from analyses.spectre.summary import Causes
from lifter.graphs import postorder

_SOURCE, _SINK = -1, -2
_UNCUTTABLE = 1 << 30
_TOTAL_CAPACITY = 1 << 28
_LEAST_COST = 1e-3
"""Even a fence that never runs takes room."""
_EDGE_SURCHARGE = 1.05
"""A fence on an edge may need a jump as well."""


class _Arc(Struct, frozen=True, gc=False):
    source: int
    target: int
    site: Site | None


def cost(skeleton: Skeleton, site: Site) -> float:
    if isinstance(site, int):
        return _LEAST_COST + skeleton.segments[site].weight
    before, index = site
    return _LEAST_COST + dict(skeleton.segments[index].predecessors)[before] * _EDGE_SURCHARGE


def place_fences(graph: FlowGraph, causes: Causes, untrusted: int, given: Collection[Site] = ()) -> set[Site]:
    """Fences that, with those `given`, keep `causes` from every sink."""
    arcs = all_arcs = _leaking_arcs(graph, causes, untrusted, given)
    chosen: set[Site] = set()
    while arcs:
        costs = {site: cost(graph.skeleton, site) for site in _minimum_cut(graph.skeleton, arcs)}
        dearest = max(costs.values(), default=0)
        settled = {site for site, price in costs.items() if dearest < 2 or price >= dearest / 2}
        if not settled:
            break  # no fence can end this leak; the self-check reports it
        chosen |= settled
        arcs = _on_a_path([arc for arc in arcs if arc.site not in chosen])
    return _pruned(graph.skeleton, all_arcs, chosen) if len(chosen) > 1 else chosen


def _leaking_arcs(graph: FlowGraph, causes: Causes, untrusted: int, fences: Collection[Site]) -> list[_Arc]:
    """Node n becomes 2n, where its fact arrives, and 2n + 1, past a fence at the start of its segment."""
    holding = witnesses(graph, causes, untrusted, fences)
    segments = graph.skeleton.segments
    needed = {
        link.source
        for demand in graph.demands
        for link in demand.links
        if link.source in holding and counts(link, untrusted)
    }
    arcs = [_Arc(2 * node + 1, _SINK, None) for node in sorted(needed)]
    stack = sorted(needed)
    while stack:
        node = stack.pop()
        index = graph.places[node][0]
        if node in graph.sources:
            arcs.append(_Arc(_SOURCE, 2 * node + 1, None))
            continue
        segment = segments[index]
        arcs.append(_Arc(2 * node, 2 * node + 1, None if segment.first is None else index))
        for before, links in graph.links[node]:
            on_edge = segments[before].label != segment.label or before >= index
            site = (before, index) if on_edge and (len(segment.predecessors) > 1 or segment.first is None) else None
            for source in {link.source for link in links if link.source in holding and counts(link, untrusted)}:
                if (before, index) not in fences:
                    arcs.append(_Arc(2 * source + 1, 2 * node, site))
                    if source not in needed:
                        needed.add(source)
                        stack.append(source)
    return arcs


def _reached(arcs: Iterable[tuple[int, int]], start: int) -> set[int]:
    onward = defaultdict(list)
    for source, target in arcs:
        onward[source].append(target)
    return set(postorder([start], onward.__getitem__))


def _on_a_path(arcs: list[_Arc]) -> list[_Arc]:
    forward = _reached(((arc.source, arc.target) for arc in arcs), _SOURCE)
    if _SINK not in forward:
        return []
    backward = _reached(((arc.target, arc.source) for arc in arcs), _SINK)
    return [arc for arc in arcs if arc.source in forward and arc.target in backward]


def _minimum_cut(skeleton: Skeleton, arcs: list[_Arc]) -> set[Site]:
    sharing = Counter(arc.site for arc in arcs if arc.site is not None)
    if len(sharing) <= 1:
        return set(sharing)
    costs = {site: cost(skeleton, site) for site in sharing}
    scale = _TOTAL_CAPACITY / sum(costs.values())
    shares: dict[Site | None, int] = {site: int(price * scale / sharing[site]) + 1 for site, price in costs.items()}
    numbers = {_SOURCE: 0, _SINK: 1}
    capacities: dict[tuple[int, int], int] = defaultdict(int)
    for arc in arcs:
        pair = numbers.setdefault(arc.source, len(numbers)), numbers.setdefault(arc.target, len(numbers))
        capacities[pair] = min(capacities[pair] + shares.get(arc.site, _UNCUTTABLE), _UNCUTTABLE - 1)
    ends = np.array(list(capacities), dtype=np.int32).T
    network = csr_array((np.array(list(capacities.values()), dtype=np.int32), tuple(ends)), shape=(len(numbers),) * 2)
    residual = network - maximum_flow(network, 0, 1).flow
    # Of equally cheap cuts, the one nearest the sinks leaves the least for callers to worry about.
    sink_side = set(breadth_first_order((residual > 0).T, 1, return_predecessors=False).tolist())
    crossing = (arc for arc in arcs if numbers[arc.target] in sink_side and numbers[arc.source] not in sink_side)
    return {arc.site for arc in crossing if arc.site is not None}


def _pruned(skeleton: Skeleton, arcs: list[_Arc], chosen: set[Site]) -> set[Site]:
    """Drops each fence, the dearest first, that no leak needs once the others are there."""
    onward, backward, at = defaultdict(list), defaultdict(list), defaultdict(list)
    for arc in arcs:
        if arc.site in chosen:
            at[arc.site].append(arc)
        else:
            onward[arc.source].append(arc.target)
            backward[arc.target].append(arc.source)
    from_source, to_sink = set(postorder([_SOURCE], onward.__getitem__)), set(postorder([_SINK], backward.__getitem__))
    kept = set()
    for site in sorted(chosen, key=lambda site: (-cost(skeleton, site), str(site))):
        starts = [arc.target for arc in at[site] if arc.source in from_source]
        for arc in at[site]:
            onward[arc.source].append(arc.target)
        gained = _beyond(starts, onward, from_source)
        if to_sink.isdisjoint(starts) and to_sink.isdisjoint(gained):
            from_source |= gained
            for arc in at[site]:
                backward[arc.target].append(arc.source)
            to_sink |= _beyond([arc.source for arc in at[site] if arc.target in to_sink], backward, to_sink)
        else:
            kept.add(site)
            for arc in at[site]:
                onward[arc.source].pop()
    return kept


def _beyond(starts: list[int], onward: dict[int, list[int]], known: set[int]) -> set[int]:
    new = [start for start in starts if start not in known]
    return set(postorder(new, lambda node: (after for after in onward[node] if after not in known)))
