"""One call, seen from both sides: which of the caller's objects each of the callee's stands for.

The callee takes each pointer it is given for an object of its own, so that one result serves all call sites (Wilson
and Lam's partial transfer functions). If it turns out that two of them overlap, it is analysed again with them as one.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import permutations
from typing import NamedTuple

from analyses.timing.facts import UNBOUNDED, Region
from analyses.timing.memory import Contents, Memory, restrict, shift, shifted, span
from analyses.timing.objects import MARGIN, Objects, fixed_bias
from analyses.timing.values import (
    DATA,
    FRAME,
    NULL,
    THREAD,
    UNKNOWN,
    WORD,
    Pointer,
    Value,
    merged,
    pointer,
    sole_pointer,
)
from analyses.timing.visits import Links, Visit
from lifter.ir import Op
from lifter.registers import Location

_SHARED_MARGIN = 1 << 14
_SAME_EVERYWHERE = (NULL, UNKNOWN, DATA, THREAD)
_WORD_ALIGNED, _VECTOR_ALIGNED = 8, 32


class Footprint(NamedTuple):
    """What a callee asked about its caller's memory, as pairs of an object and a mask."""

    discoveries: tuple[tuple[int, int], ...]
    """The questions whose answers led to new objects, in order."""
    secrecy: tuple[tuple[int, int], ...]
    detail: tuple[tuple[int, int], ...]


@dataclass(slots=True, eq=False)
class Summary:
    visit: Visit
    results: dict[Location, Value] | None
    """None if it never returns."""
    effects: Memory
    created: dict[int, tuple[Hashable, Region, bool]] = field(default_factory=dict)
    """Its allocations, each with whether there may be several."""
    related: set[tuple[int, int]] = field(default_factory=set)


class Binding:
    def __init__(self, objects: Objects, memory: Memory, stack: Value, frame_bias: int, shared: frozenset[int]) -> None:
        """All pointers into one of the caller's `shared` objects lead into one object of the callee."""
        self.objects, self.memory, self.shared = objects, memory, shared
        self.bias = fixed_bias(objects.tables, frame_bias)
        top = sole_pointer(stack)
        self.links: Links = {base: (base, 0) for base in _SAME_EVERYWHERE}
        self.links[FRAME] = (top.base, top.low) if top else (UNKNOWN, 0)
        self._parameters: dict[tuple[int, int | None], int] = {}
        self._discoveries: list[tuple[int, int]] = []
        self.secrets: dict[int, tuple[int, int]] = {}
        self.details: dict[int, tuple[int, Contents]] = {}

    def inward(self, value: Value) -> Value:
        if not value.pointers:
            return value
        pointers = merged(map(self._parameter, value.pointers))
        unknown = value.maybe & ~value.ones
        if pointers[-1].base > FRAME and value.maybe <= WORD and unknown & -unknown < _VECTOR_ALIGNED:
            # Where in its frame a caller keeps a buffer should not call for another analysis.
            return Value(
                value.secret, (value.maybe | -_WORD_ALIGNED) & WORD, value.ones % _WORD_ALIGNED, 0, WORD, pointers
            )
        return value._replace(pointers=pointers)

    def _parameter(self, place: Pointer) -> Pointer:
        if place.base in _SAME_EVERYWHERE:
            return place
        start = place.low if place.low > -UNBOUNDED else min(place.high, 0)
        shared = place.base in self.shared
        base = self._parameters.setdefault((place.base, None if shared else start), FRAME + 1 + len(self._parameters))
        _, start = self.links.setdefault(base, (place.base, start))
        self.bias[base] = _SHARED_MARGIN if shared else MARGIN
        return pointer(base, place.low - start, place.high - start, place.step or 1, place.lane)

    def outward(self, value: Value) -> Value:
        if not value.pointers:
            return value
        pointers = []
        for place in value.pointers:
            base, start = self.links.get(place.base, (UNKNOWN, 0))
            moved = pointer(base, place.low + start, place.high + start, place.step or 1, place.lane)
            pointers.append(place if place.base == DATA else moved)
        return value._replace(pointers=merged(pointers))

    def _distance(self, base: int) -> int:
        theirs, start = self.links[base]
        return start + self.objects.bias[theirs] - self.bias[base]

    def callers_bytes(self, base: int, mask: int) -> int:
        theirs, start = self.links[base]
        if theirs == UNKNOWN:
            return -1
        mask = shift(mask, self._distance(base))
        ceiling = self.objects.ceiling.get(theirs)
        return mask & span(0, ceiling + self.objects.bias[theirs]) if ceiling is not None and start < ceiling else mask

    def secrecy(self, base: int, mask: int) -> int:
        asked, secret = self.secrets.get(base, (0, 0))
        if mask & ~asked:
            asked |= mask
            secret = self.objects.secrecy(self.memory, self.links[base][0], self.callers_bytes(base, asked))
            secret = shift(secret, -self._distance(base)) & asked
            self.secrets[base] = asked, secret
        return secret & mask

    def detail(self, base: int, mask: int) -> Contents:
        asked, contents = self.details.get(base) or (0, Contents())
        if mask & ~asked:
            asked |= mask
            known = len(self._parameters)
            contents = self._fetch(base, asked)
            self.details[base] = asked, contents
            if len(self._parameters) > known:
                self._discoveries.append((base, asked))
        return contents

    def _fetch(self, base: int, mask: int) -> Contents:
        theirs, bytes_there = self.links[base][0], self.callers_bytes(base, mask)
        found = shifted(
            restrict(self.objects.detail(self.memory, theirs, bytes_there), bytes_there), -self._distance(base)
        )
        cells = {at: (size, self.inward(value)) for at, (size, value) in sorted(found.cells.items())}
        nonzero = (found.nonzero | ~found.written) & mask
        return Contents(mask, mask, found.secret & mask, nonzero, found.covered, cells)

    def footprint(self) -> Footprint:
        secrecy, detail = (
            tuple((base, each[base][0]) for base in sorted(each)) for each in (self.secrets, self.details)
        )
        return Footprint(tuple(self._discoveries), secrecy, detail)

    def answers(self, footprint: Footprint) -> Hashable:
        """Equal for two calls if the callee could not tell their memory apart."""
        found: list[Hashable] = []
        for base, mask in footprint.discoveries + footprint.detail:
            if base not in self.links:
                return None
            self.detail(base, mask)
        for base, mask in footprint.secrecy:
            if base not in self.links:
                return None
            found.append(self.secrecy(base, mask))
        for base, _ in footprint.detail:
            contents = self.details[base][1]
            found.append((contents.secret, contents.nonzero, *contents.cells.items()))
        return tuple(found)

    def overlaps(self, summary: Summary) -> set[int]:
        """The caller's objects that the callee wrongly took for several."""
        groups = defaultdict(list)
        for base in self._parameters.values():
            groups[self.links[base][0]].append(base)
        return {theirs for theirs, group in groups.items() if len(group) > 1 and self._interfere(group, summary)}

    def _interfere(self, group: list[int], summary: Summary) -> bool:
        written, touched = {}, {}
        for base in group:
            changed = summary.effects[base].written if base in summary.effects else 0
            read = self.secrets.get(base, (0,))[0] | self.details.get(base, (0,))[0]
            written[base], touched[base] = self.callers_bytes(base, changed), self.callers_bytes(base, changed | read)
        return any(
            written[one] & touched[other] or (one, other) in summary.related for one, other in permutations(group, 2)
        )

    def apply(
        self,
        summary: Summary,
        memory: Memory,
        call: Op,
        repeats: bool,
        reach: Callable[[int, int], tuple[int, int]] | None = None,
    ) -> None:
        """Lays the callee's writes over `memory`. If the call `repeats`, so does each allocation in it.

        `reach` gives the offsets between which an indexed write, from a place in an object, must stay.
        """
        for base, (key, region, several) in summary.created.items():
            self.links[base], self.bias[base] = (self.objects.create((call.address, key), region), 0), MARGIN
            if several or repeats:
                self.objects.several.add(self.links[base][0])
        for base, contents in summary.effects.items():
            mask, (theirs, start) = self.callers_bytes(base, contents.written), self.links[base]
            if reach and base > FRAME and theirs not in self.shared and contents.written & ~contents.replaced:
                mask &= span(*(offset + self.objects.bias[theirs] for offset in reach(theirs, start)))
            moved = restrict(shifted(contents, self._distance(base)), mask)
            cells = {at: (size, self.outward(value)) for at, (size, value) in moved.cells.items()}
            self.objects.write(memory, self.links[base][0], moved._replace(cells=cells), call)

    def secret_given(self, base: int) -> int:
        """The bytes that the callee asked about and were secret."""
        return self.secrets.get(base, (0, 0))[1] | (self.details[base][1].secret if base in self.details else 0)

    def secret_inputs(self) -> list[tuple[int, int]]:
        """The secret bytes that the callee read, in the caller's terms."""
        asked = [(base, self.secret_given(base)) for base in self.secrets | self.details]
        return [(self.links[base][0], self.callers_bytes(base, secret)) for base, secret in asked if secret]
