"""Turns a finished walk into what its callers and the report need."""

from analyses.timing.binding import Binding, Summary
from analyses.timing.facts import Space
from analyses.timing.memory import Memory, restrict
from analyses.timing.objects import Objects
from analyses.timing.trails import Step, Trails
from analyses.timing.values import FRAME, NULL
from analyses.timing.visits import Visit
from analyses.timing.walk import Walk
from lifter.ir import Op


def export_effects(summary: Summary, objects: Objects, memory: Memory) -> None:
    """Its own frame dies with it, but for what lies above the return address."""
    for key, base in objects.created.items():
        if objects.regions[base].space is Space.HEAP:
            summary.created[base] = key, objects.regions[base], base in objects.several
    for base, contents in memory.items():
        if base == FRAME:
            contents = restrict(contents, -1 << objects.bias[FRAME] + 8)
        if contents.written and (base >= 0 or base in summary.created):
            summary.effects[base] = contents


def visit_of(walk: Walk, binding: Binding) -> Visit:
    body, objects = walk.program.body, walk.interpreter.objects
    visit = Visit(body.function.address, regions=objects.regions, loses_pointer=objects.loses_pointer)
    visit.unknown = body.function.unknown or body.unknown
    trails = None
    for node in body.nodes[1:]:
        if (record := walk.records.get(node)) is None:
            continue
        visit.reached.add(node.label)
        visit.foreign |= record.foreign
        visit.unknown = visit.unknown or record.unknown
        visit.touches += [touch for _, touch in record.touches]
        for sink, ends in record.sinks:
            trails = trails or Trails(walk, binding)
            visit.sinks[sink] = trails.to(ends)
        for call, entered, inner in record.calls:
            for source in entered.visit.sources():
                trails = trails or Trails(walk, binding)
                visit.passes[len(visit.calls), source] = trails.to([_at_call(call, inner, *source)])
            visit.calls.append(entered)
    return visit


def _at_call(call: Op, binding: Binding, base: int, place: int) -> Step:
    if base == NULL:
        index: int = call.detail.registers.index(place)
        return call.args[1 + index]
    return binding.links[base][0], binding.callers_bytes(base, 1 << max(place + binding.bias[base], 0))
