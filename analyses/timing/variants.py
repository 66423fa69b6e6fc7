"""CPU variants that must be analysed one at a time.

A library that picks a table of functions at start-up calls `init` and `update` from the same table, and their state
need not have the same layout in another. So where a call reaches several entries of one table, it is analysed once for
each table that the global pointer may hold.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import product
from math import prod

from analyses.timing.program import called_pointer
from analyses.timing.programs import Programs
from lifter.decode import Flow, shape
from lifter.graphs import postorder
from lifter.ir import Kind, Op, source_of
from lifter.library import Library

type Variant = dict[int, int]
"""Words of the library's data, and the addresses that they hold."""

_MOST_COMBINATIONS = 16


def _table_entry(target: Op) -> tuple[int, int] | None:
    """For `global->entry`, the global's address and the entry's offset."""
    if target.kind is not Kind.LOAD:
        return None
    table, offset = source_of(target.args[0]), 0
    if table.kind is Kind.ADD and table.args[1].kind is Kind.CONST:
        table, offset = source_of(table.args[0]), table.args[1].detail
    return (table.args[0].detail, offset) if table.kind is Kind.LOAD and table.args[0].kind is Kind.ADDRESS else None


class Variants:
    def __init__(self, library: Library, programs: Programs) -> None:
        self.library, self.programs = library, programs
        self._places: dict[int | None, list[int]] = defaultdict(list)
        for place, relocation in library.image.relocations.items():
            self._places[relocation.target].append(place)
        self.pinned: set[int] = set()
        """Words that some variant fixes. They are set at start-up, and no call changes them."""
        self._callees: dict[int, list[int]] = {}
        self._dispatches: dict[int, dict[tuple[int, int], tuple[int, ...]]] = {}

    def of(self, roots: Iterable[int]) -> list[Variant]:
        entries: dict[int, dict[int, tuple[int, ...]]] = defaultdict(dict)
        for function in postorder(roots, self._scan):
            for (pointer, offset), callees in self._dispatches[function].items():
                entries[pointer][offset] = callees
        choices = [self._tables(pointer, used) for pointer, used in sorted(entries.items()) if len(used) > 1]
        if prod(map(len, choices)) > _MOST_COMBINATIONS:
            return [{}]
        self.pinned.update(word for tables in choices for table in tables for word in table)
        return [{at: target for each in chosen for at, target in each.items()} for chosen in product(*choices)]

    def _scan(self, function: int) -> list[int]:
        if function not in self._callees:
            calls = self.library.calls(self.library.functions[function])
            self._callees[function] = [target for _, callees in calls for target in callees.functions]
            indirect = (Flow.INDIRECT_CALL, Flow.INDIRECT_JUMP)
            several = {
                call.address: to.functions
                for call, to in calls
                if shape(call.code).flow in indirect and len(to.functions) > 1
            }
            ops = (
                [op for op in self.programs[function].flow.home if op.kind is Kind.CALL and op.address in several]
                if several
                else []
            )
            self._dispatches[function] = {}
            for op in ops:
                target, originals = called_pointer(op)
                if entry := _table_entry(target):
                    self._dispatches[function][entry] = tuple(originals.get(each, each) for each in several[op.address])
        return self._callees[function]

    def _tables(self, pointer: int, used: dict[int, tuple[int, ...]]) -> list[Variant]:
        """They must account for every function that the calls may reach, or else nothing is pinned."""
        starts = [
            {place - offset for callee in callees for place in self._places[callee]} for offset, callees in used.items()
        ]
        relocations = self.library.image.relocations
        tables = [
            {pointer: start} | {start + offset: relocations[start + offset].target or 0 for offset in used}
            for start in sorted(set.intersection(*starts))
        ]
        covered = all(
            set(callees) == {table[table[pointer] + offset] for table in tables} for offset, callees in used.items()
        )
        return tables if covered else [{}]
