"""What is surely in the data cache: SC-Eliminator's must-hit domain (6.2), for a set-associative LRU cache.

A line is evicted only after `ways` other lines of its set were used, so each resident range has an upper bound on its
age in any set. Two bounds are kept, and the lower counts. One is the paper's: an access ages what is younger than
itself. The other is the footprint: however often they are touched, `sets` consecutive lines cost a set one way.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from analyses.timing.facts import LINE

_MOST_RESIDENTS = 64


class Geometry(NamedTuple):
    sets: int = 64
    ways: int = 8

    def __str__(self) -> str:
        return f"{self.sets * self.ways * LINE / 1024:g} KiB, {self.ways}-way"


class Span(NamedTuple):
    """Bytes `low` to `high` of an object, widened to the `grain` to which its alignment is known."""

    object: int
    low: int
    high: int
    grain: int

    def holds(self, other: "Span") -> bool:
        return self.object == other.object and self.low <= other.low and other.high <= self.high

    def hull(self, other: "Span") -> "Span":
        return self._replace(low=min(self.low, other.low), high=max(self.high, other.high))

    def adjoins(self, other: "Span") -> bool:
        """No whole line fits between them."""
        return self.object == other.object and max(other.low - self.high, self.low - other.high) <= LINE

    def ways(self, sets: int) -> int:
        lines = (self.high - self.low + LINE - self.grain) // LINE + 1
        return -(-lines // sets)


def span(object_: int, low: int, high: int, alignment: int = 1, residue: int = 0) -> Span:
    grain = min(alignment, LINE)
    return Span(object_, (low + residue) & -grain, (high + residue) | grain - 1, grain)


type Footprint = tuple[Span, ...]


class Resident(NamedTuple):
    span: Span
    age: int
    """1 is the youngest."""
    since: Footprint
    """Itself and all that may have been touched since, but for the `strays`."""
    strays: int = 0
    """Ways taken by accesses whose place is not known."""


type State = tuple[Resident, ...]


@lru_cache(1 << 14)
def _with(footprint: Footprint, added: Footprint, sets: int) -> tuple[Footprint, int]:
    """The union, and the ways that it may take in one set."""
    merged: list[Span] = []
    for each in sorted(footprint + added):
        last = merged[-1] if merged and merged[-1].object == each.object else None
        if last and last.hull(each).ways(sets) <= last.ways(sets) + each.ways(sets) - (not last.adjoins(each)):
            merged[-1] = last.hull(each)
        else:
            merged.append(each)
    return tuple(merged), sum(each.ways(sets) for each in merged)


def age_of(state: State, wanted: Span) -> int | None:
    """That of its oldest line, or None if one of its lines may not be in the cache."""
    for age in sorted({each.age for each in state if each.span.object == wanted.object}):
        run = None
        for each in sorted(each.span for each in state if each.age <= age and each.span.object == wanted.object):
            run = run.hull(each) if run and run.adjoins(each) else each
            if run.holds(wanted):
                return age
    return None


def after_access(state: State, geometry: Geometry, places: Sequence[Span], ways: int) -> State:
    """An access that takes at most `ways` in a set, somewhere in one of `places`. If there are none, anywhere."""
    ages = [age_of(state, each) for each in places]
    oldest = max(age or geometry.ways + 1 for age in ages) if ages else geometry.ways + 1
    strays = min(0 if places else ways, geometry.ways)
    aged = []
    for each in state:
        since, taken = _with(each.since, tuple(places), geometry.sets)
        age = min(each.age + (ways if each.age < oldest else 0), taken + each.strays + strays)
        if age <= geometry.ways:
            aged.append(Resident(each.span, age, since, min(each.strays + strays, geometry.ways)))
    return tuple(aged)


def with_resident(state: State, geometry: Geometry, touched: Span) -> State:
    """All of `touched` has just been accessed."""
    new = Resident(touched, touched.ways(geometry.sets), (touched,))
    for each in state:
        is_latest = len(each.since) == 1 and not each.strays and each.span.adjoins(touched)
        if is_latest and not each.span.holds(touched) and geometry.sets > 1:
            new = each._replace(span=each.span.hull(touched), age=max(each.age, new.age))
    return _pruned([new, *state]) if new.age <= geometry.ways else state


def join(first: State, second: State, geometry: Geometry) -> State:
    """What both hold, at the greater age."""
    if first == second:
        return first
    both = []
    for one, other in ((one, other) for one in first for other in second if one.span.object == other.span.object):
        low, high = max(one.span.low, other.span.low), min(one.span.high, other.span.high)
        if low <= high:
            since, _ = _with(one.since, other.since, geometry.sets)
            common = one.span._replace(low=low, high=high)
            both.append(Resident(common, max(one.age, other.age), since, max(one.strays, other.strays)))
    return _pruned(both)


def _pruned(residents: Iterable[Resident]) -> State:
    kept: list[Resident] = []
    for each in sorted(
        residents, key=lambda each: (each.age, each.span.low - each.span.high, each.strays, len(each.since))
    ):
        if not any(other.span.holds(each.span) for other in kept):
            kept.append(each)
    return tuple(sorted(kept[:_MOST_RESIDENTS]))
