"""Turns an access in one function's own terms into one on real objects, and says whether its cache line is secret."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, reduce
from math import gcd

from analyses.timing.facts import LINE, UNBOUNDED, Access, Part, Region, Space, Target
from analyses.timing.objects import targets
from analyses.timing.values import DATA, PAGE, THREAD, UNKNOWN, Pointer, Value, pointer, sole_pointer
from analyses.timing.visits import Touch, Visit
from lifter.elf import Image

type Placement = dict[Region, tuple[int, int, int]]
"""Where an object's offset 0 may lie: for each region the least and greatest offset, and a step between them."""
type Locate = Callable[[int], Placement]

FIXED = {
    UNKNOWN: Region(Space.UNKNOWN),
    DATA: Region(Space.DATA, alignment=PAGE),
    THREAD: Region(Space.THREAD, alignment=LINE),
}
_LARGEST_ALIGNMENT = 8
"""The most that the ABI gives an integer."""
_HUGE = 1 << 31


def own_placement(visit: Visit, base: int) -> Placement | None:
    region = FIXED.get(base) or visit.regions.get(base)
    return region and {region: (0, 0, 0)}


def include(placement: Placement, other: Placement, by: int) -> None:
    for region, (low, high, step) in other.items():
        low, high = low + by, high + by
        old_low, old_high, old_step = placement.get(region, (low, high, step))
        placement[region] = min(low, old_low), max(high, old_high), gcd(step, old_step, low - old_low)


def rests_on_alignment(touch: Touch) -> bool:
    """Whether only the ABI's alignment of a caller's array keeps the access from straddling two lines."""
    return bool(touch.address.secret) and not line_is_secret(touch) and _may_straddle(touch.address, touch.size, False)


def line_is_secret(touch: Touch) -> bool:
    address, size = touch.address, touch.size
    if not address.secret:
        return False
    only = sole_pointer(address)
    if only and only.base == DATA and only.low // LINE == (only.high + size - 1) // LINE:
        return False
    return address.secret >= LINE or _may_straddle(address, size, True)


def _may_straddle(address: Value, size: int, trust_alignment: bool) -> bool:
    last_start = address.maybe % LINE
    if trust_alignment and size <= _LARGEST_ALIGNMENT and size.bit_count() == 1:
        last_start &= -size | address.secret | address.ones
    return last_start + size > LINE


def access(image: Image, touch: Touch, locate: Locate) -> Access:
    found = tuple(
        _target(image, touch, place, region, start)
        for place in targets(touch.address)
        for region, start in locate(place.base).items()
    )
    return Access(touch.store, touch.size, found, touch.address.secret, line_is_secret(touch), touch.parts)


def _target(image: Image, touch: Touch, place: Pointer, region: Region, start: tuple[int, int, int]) -> Target:
    _, _, low, high, step, _ = pointer(0, place.low + start[0], place.high + start[1], gcd(place.step, start[2]) or 1)
    end = high + touch.size
    if touch.proven is not None:
        in_bounds = touch.proven
    elif region.space is Space.DATA:
        segment = image.segment_at(low)
        in_bounds = segment is not None and end <= segment.address + segment.size
    elif region.space is Space.FRAME:
        in_bounds = low == high or (low > -_HUGE and (end <= 0 or (bool(region.site) and end <= PAGE)))
    else:
        in_bounds = region.size is not None and low >= 0 and end <= region.size
    return Target(region, low, high, step & -step or 1, in_bounds)


def combined(accesses: Iterable[Access]) -> tuple[Access, ...]:
    """One load and one store that cover them all."""
    by_kind: dict[bool, list[Access]] = {}
    for each in accesses:
        by_kind.setdefault(each.store, []).append(each)
    return tuple(same[0] if len(same) == 1 else _cover(same) for _, same in sorted(by_kind.items()))


def _cover(accesses: list[Access]) -> Access:
    hulls: dict[Region, Target] = {}
    secret = 0
    for each in accesses:
        secret |= each.secret
        for new in each.targets:
            old = hulls.get(new.region, new)
            step = gcd(*(one.stride for one in (old, new) if one.low < one.high), old.low - new.low)
            in_bounds = old.in_bounds and new.in_bounds
            hulls[new.region] = Target(
                new.region, min(old.low, new.low), max(old.high, new.high), step & -step or 1, in_bounds
            )
    distinct = dict.fromkeys(each.parts for each in accesses)
    parts = tuple(reduce(Part.joined, same) for same in zip(*distinct, strict=False))
    size, line = min(max(each.size for each in accesses), UNBOUNDED), any(each.line_is_secret for each in accesses)
    return Access(accesses[0].store, size, tuple(hulls.values()), secret, line, parts)


class Accesses(Mapping[int, tuple[Access, ...]]):
    """By instruction, worked out on request: most are public, and nobody asks about them."""

    def __init__(self, image: Image, visits: list[tuple[Visit, Locate]]) -> None:
        self._image, self._visits = image, visits
        self._known: dict[int, tuple[Access, ...]] = {}

    @cached_property
    def _touches(self) -> dict[int, list[tuple[Touch, Locate]]]:
        found: dict[int, list[tuple[Touch, Locate]]] = {}
        for visit, locate in self._visits:
            for touch in visit.touches:
                found.setdefault(touch.instruction, []).append((touch, locate))
        return found

    def __getitem__(self, instruction: int) -> tuple[Access, ...]:
        if instruction not in self._known:
            self._known[instruction] = combined(access(self._image, *each) for each in self._touches[instruction])
        return self._known[instruction]

    def __iter__(self) -> Iterator[int]:
        return iter(self._touches)

    def __len__(self) -> int:
        return len(self._touches)
