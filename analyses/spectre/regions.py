"""What a store can reach on a wrong path: the typing paper's SAFE-STORE rule, for pointers instead of arrays.

A store whose base is known and whose offset is bounded without trusting a branch taints only what lies in that range.
One that creeps upwards can run over everything above its base, but not below. Stacks grow down, so neither can reach
the frames of the function that was handed the pointer, provided the caller can vouch for it.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from analyses.spectre.facts import GLOBALS, WILD_STORE, Fact, Global, Input, StackSlot, Written
from lifter.ranges import UNBOUNDED
from lifter.registers import RSP

FARTHEST = 1 << 20
"""An offset beyond this could lead from one mapping into another."""


class Base(Enum):
    STACK = auto()  # `which` numbers the anchor
    ARGUMENT = auto()  # `which` is the Input
    LIBRARY = auto()  # offsets are addresses
    HEAP = auto()  # or anything else that is surely not the stack
    ANYWHERE = auto()

    __hash__ = object.__hash__


class Region(NamedTuple):
    """Offsets from `low` up to, but not including, `high`."""

    base: Base
    which: int = 0
    low: int = 0
    high: int = 0

    def moved(self, low: int, high: int) -> "Region":
        """What `[low, high)` behind a pointer into this region covers."""
        if self.base is Base.ANYWHERE or (self.low + low < 0 and self.base is not Base.STACK):
            return ANYWHERE
        return Region(self.base, self.which, self.low + low, min(self.high + high, UNBOUNDED))


ANYWHERE = Region(Base.ANYWHERE)


class Frame(NamedTuple):
    extents: Mapping[int, tuple[int, int]]
    """How low and how high each anchor can be, relative to rsp at entry."""
    sizes: Mapping[StackSlot, int]

    def from_entry(self, region: Region) -> tuple[int, int]:
        low, high = self.extents[region.which]
        return low + region.low, min(high + region.high, UNBOUNDED)


class Reach(Enum):
    NEVER = auto()
    ALWAYS = auto()
    IF_UNTRUSTED = auto()


def reach(region: Region, fact: Fact, frame: Frame, public: bool = False) -> Reach:
    """Whether a wrong-path store to `region` makes `fact` true. A `public` one stores a constant."""
    base = region.base
    if type(fact) is StackSlot or fact is WILD_STORE:
        # Even a constant does harm here: it could move a pointer that a safe store relies on.
        if base is Base.ARGUMENT:
            return Reach.IF_UNTRUSTED
        hit = base is Base.ANYWHERE or (
            base is Base.STACK and type(fact) is StackSlot and _overlap(region, fact, frame)
        )
    elif type(fact) is Global or fact is GLOBALS:
        apart = type(fact) is Global and (region.high <= fact.address or fact.address + fact.size <= region.low)
        hit = not public and base is not Base.STACK and not (base is Base.LIBRARY and apart)
    elif type(fact) is Written:
        hit = written_through(region, frame) == fact.pointer
    else:
        hit = False
    return Reach.ALWAYS if hit else Reach.NEVER


def written_through(region: Region, frame: Frame) -> Input | None:
    """The input by which the caller knows this memory."""
    if region.base is Base.STACK:
        return RSP if frame.from_entry(region)[1] > 8 else None
    return region.which if region.base is Base.ARGUMENT else None


def _overlap(region: Region, slot: StackSlot, frame: Frame) -> bool:
    other = Region(Base.STACK, slot.anchor, slot.offset, slot.offset + frame.sizes[slot])
    if region.which == slot.anchor:
        return region.low < other.high and other.low < region.high
    (low, high), (other_low, other_high) = frame.from_entry(region), frame.from_entry(other)
    return low < other_high and other_low < high
