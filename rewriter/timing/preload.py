"""Reads one byte of each cache line of a table. Real loads, since a processor may drop a `prefetch`."""

from collections.abc import Iterable

from analyses.spectre.plan import Before
from analyses.timing.facts import LINE
from analyses.timing.repair.preloads import Preload
from lifter.library import Library
from lifter.listing import Function
from lifter.registers import mask_of
from rewriter.edit import Editor
from rewriter.scratch import Occupancy, Scratch, name
from rewriter.timing.lookups import find_start
from rewriter.timing.operands import encoded, load, sum_of

_STAGGER = 20
"""Loads at the same offset in their lines wait for the same bank of the cache."""


def offsets(preload: Preload) -> list[int]:
    """All inside the table. If its alignment is unknown, the last byte may lie in one more line."""
    start, end = preload.table.start, preload.table.last + preload.size - 1
    if start.in_library and not start.terms:
        lines = range(-(start.offset % LINE), end + 1, LINE)
        return [min(max(line + _STAGGER * index % LINE, 0), end) for index, line in enumerate(lines)]
    return [*range(0, end, LINE), end]


def add_preloads(library: Library, function: Function, preloads: Iterable[Preload]) -> Function:
    editor, occupancy = Editor(function), Occupancy(library, function)
    for preload in preloads:
        start, address = preload.table.start, preload.site[1]
        sources = mask_of(*(source for source, _ in start.terms if isinstance(source, int)))
        scratch = Scratch(occupancy.before[address], 2, avoid=sources)
        base, sink = scratch.general
        reads = [load(sink, sum_of([name(base)], offset), 1) for offset in offsets(preload)]
        code = [*scratch.enter(), *find_start(start, base, scratch.depth), *reads, *scratch.leave()]
        editor.insert(Before(address), encoded([*code]))
    return editor.finish()
