"""Says which region a value points into, on a wrong path as on the right one."""

from collections.abc import Callable

from analyses.spectre.facts import Input, stack_word
from analyses.spectre.imports import returns_fresh_memory
from analyses.spectre.regions import ANYWHERE, FARTHEST, Base, Region
from lifter.ir import Body, Kind, Op, Slot
from lifter.library import Callees
from lifter.ranges import UNBOUNDED, Ranges, stack_extent
from lifter.registers import RAX


def input_of(entry: Op) -> Input:
    return stack_word(entry.detail.offset // 8 - 1) if isinstance(entry.detail, Slot) else int(entry.detail)


class Pointers:
    def __init__(self, body: Body, callees: Callable[[Op], Callees | None]) -> None:
        self._body, self._callees = body, callees
        self._ranges = Ranges(body)
        self.anchors = {
            anchor: number for number, anchor in enumerate(dict.fromkeys(p.anchor for p in body.frame.values()))
        }
        self.extents = {number: stack_extent(self._ranges, body, anchor) for anchor, number in self.anchors.items()}

    def region(self, pointer: Op) -> Region:
        """`high` is the highest offset that it may have, so `moved(0, size)` is what an access covers."""
        base, low, high, down, up, _ = self._ranges.of(pointer)
        if max(-low, high) > FARTHEST:
            return ANYWHERE
        high = UNBOUNDED if up else high
        if base in self.anchors and base is not None:
            return ANYWHERE if down else Region(Base.STACK, self.anchors[base], low, high)
        if down:
            return ANYWHERE
        if base is None:
            return Region(Base.HEAP, 0, 0, high) if low >= 0 else ANYWHERE  # next to a null pointer
        if base.kind is Kind.ADDRESS:
            return Region(Base.LIBRARY, 0, base.detail + low, base.detail + high)
        if base.kind is Kind.ENTRY:
            return Region(Base.ARGUMENT, input_of(base), low, high) if low >= 0 else ANYWHERE
        if base.kind is Kind.RESULT and base.detail == RAX and returns_fresh_memory(self._callees(base.args[0])):
            return Region(Base.HEAP, 0, low, high) if low >= 0 else ANYWHERE
        return ANYWHERE

    def longest(self, count: Op) -> int:
        """A `rep` prefix only moves upwards, whatever its count."""
        found = self._ranges.of(count)
        return found.high if found.is_small_number and not found.up else UNBOUNDED
