"""The objects that one call of a function can reach, and loads and stores through abstract pointers.

A function sees memory as its own writes laid over what its caller left. It asks the caller for bytes only when it
needs them and notes what it asked, so its result serves every later call that would give the same answers.
"""

from collections.abc import Hashable, Iterable
from functools import reduce
from typing import NamedTuple, Protocol

from analyses.timing.facts import UNBOUNDED, Region
from analyses.timing.memory import (
    LIMIT,
    UNINITIALISED,
    UNTOUCHED,
    Contents,
    Memory,
    overlay,
    restrict,
    shift,
    shifted,
    span,
    stored,
    view,
)
from analyses.timing.tables import Tables
from analyses.timing.values import (
    DATA,
    FRAME,
    NULL,
    PAGE,
    THREAD,
    UNKNOWN,
    Pointer,
    Value,
    anything,
    conceal,
    join,
    pointer,
    unsigned,
)
from lifter.ir import Op

MARGIN = 256
"""How far below a pointer that it is given a function's accesses are told apart."""
_ANYWHERE = (pointer(UNKNOWN, -UNBOUNDED, UNBOUNDED),)
_FEW = 32
"""A load or store of a word with no more places to go than this is followed to each, in case it moves a pointer."""
_LONGEST_EXACT_COPY = 768


class Caller(Protocol):
    bias: dict[int, int]

    def secrecy(self, base: int, mask: int) -> int: ...

    def detail(self, base: int, mask: int) -> Contents: ...


class Write(NamedTuple):
    by: Op
    base: int
    written: int
    secret: int


def targets(address: Value) -> tuple[Pointer, ...]:
    pointers = address.pointers
    if len(pointers) > 1 or (pointers and pointers[0].base == NULL):
        pointers = tuple(each for each in pointers if each.base != NULL)
    return pointers or _ANYWHERE


def fixed_bias(tables: Tables, frame_bias: int) -> dict[int, int]:
    return {UNKNOWN: 0, DATA: 1 - tables.writable_from, THREAD: PAGE, FRAME: frame_bias}


class Objects:
    """Objects that the function itself creates have negative numbers."""

    def __init__(self, tables: Tables, caller: Caller | None, frame_bias: int = MARGIN) -> None:
        self.tables = tables
        self.caller = caller
        self.bias = caller.bias if caller else fixed_bias(tables, frame_bias)
        """For each object, the number of the byte at its offset 0."""
        self.created: dict[Hashable, int] = {}
        self.regions: dict[int, Region] = {}
        self.several = {UNKNOWN}
        """Those that stand for more than one object, so that no store surely replaces anything."""
        self.ceiling = {FRAME: 0}
        """An offset that no array in the frame crosses: that of the canary or the return address."""
        self.writes: list[Write] = []
        self.loses_pointer = False

    def create(self, key: Hashable, region: Region, bias: int = MARGIN) -> int:
        base = self.created.setdefault(key, -1 - len(self.created))
        self.regions[base], self.bias[base] = region, bias
        return base

    def _inherited(self, base: int, mask: int) -> int:
        if base < 0 or self.caller is None:
            return 0
        return mask & -1 << self.bias[FRAME] + 8 if base == FRAME else mask

    def secrecy(self, memory: Memory, base: int, mask: int) -> int:
        own = memory.get(base, UNTOUCHED)
        asked = self._inherited(base, mask & ~own.replaced)
        return own.secret & mask | (self.caller.secrecy(base, asked) if self.caller and asked else 0)

    def detail(self, memory: Memory, base: int, mask: int) -> Contents:
        """Right for the bytes in `mask`, whatever it says of others."""
        own = memory.get(base, UNTOUCHED)
        older = mask & ~own.replaced
        if not older:
            return own
        asked = self._inherited(base, older)
        if not asked:  # a field that some path leaves uninitialised is not read after that path
            own = own._replace(replaced=own.replaced | own.covered)
        before = self.caller.detail(base, asked) if self.caller and asked else UNINITIALISED
        if asked and asked != older:
            before = overlay(UNINITIALISED, before)
        return overlay(restrict(before, mask), restrict(own, mask)) if own.written & mask else before

    def extent(self, place: Pointer, size: int, end: int = UNBOUNDED) -> int:
        """The bytes that an access of up to `size` may touch, if it stops short of the offset `end`."""
        if place.base == UNKNOWN:
            return -1
        ceiling = self.ceiling.get(place.base)
        if ceiling is not None and place.low < ceiling:
            end = min(end, ceiling)
        bias = self.bias[place.base]
        return span(place.low + bias, min(place.high + size, end) + bias)

    def _starts(self, place: Pointer, size: int) -> range:
        """The bytes at which it may start, or none if they are too many to visit."""
        bias = self.bias[place.base]
        if place.base == UNKNOWN or place.low + bias <= 0 or place.high + bias + size > LIMIT:
            return range(0)
        starts = range(place.low + bias, place.high + bias + 1, place.step or 1)
        return starts if place.low == place.high or (size == 8 <= place.step and len(starts) <= _FEW) else range(0)

    def load(self, memory: Memory, address: Value, size: int, in_detail: bool = True) -> Value:
        value = reduce(join, [self._load(memory, place, size, in_detail) for place in targets(address)])
        return conceal(value) if address.secret else value

    def _load(self, memory: Memory, place: Pointer, size: int, in_detail: bool) -> Value:
        if place.base == DATA and self.tables.is_constant(place, size):
            return self.tables.read(place, size)
        starts = self._starts(place, size)
        if not starts or not (in_detail or memory.get(place.base, UNTOUCHED).replaced >> starts[0] & 1):
            return anything(8 * size, bool(self.secrecy(memory, place.base, self.extent(place, size))))
        contents = self.detail(memory, place.base, sum((1 << size) - 1 << at for at in starts))
        return reduce(join, [view(contents, at, size) for at in starts])

    def bytes_at(self, address: Value, size: int, end: int = UNBOUNDED) -> list[tuple[int, int]]:
        """The objects and masks that a read may touch, constant data apart."""
        places = [place for place in targets(address) if place.base != DATA or not self.tables.is_constant(place, size)]
        return [(place.base, self.extent(place, size, end)) for place in places]

    def holds_secret(self, memory: Memory, address: Value, size: int, end: int = UNBOUNDED) -> bool:
        return any(self.secrecy(memory, base, mask) for base, mask in self.bytes_at(address, size, end))

    def write(self, memory: Memory, base: int, contents: Contents, by: Op) -> None:
        if base in self.several:
            contents = contents._replace(replaced=0)
        memory[base] = overlay(memory.get(base, UNTOUCHED), contents)
        self.writes.append(Write(by, base, contents.written, contents.secret))

    def sharpened(self, memory: Memory, address: Value, size: int, value: Value) -> Memory:
        """`value` says more of what lies there. Only bytes that this function wrote are changed."""
        place, *others = targets(address)
        starts = self._starts(place, size)
        if others or len(starts) != 1 or value.secret:
            return memory
        own, known = memory.get(place.base, UNTOUCHED), stored(starts[0], size, value, True)
        return memory if known.written & ~own.replaced else memory | {place.base: overlay(own, known)}

    def _writable(self, address: Value) -> list[Pointer]:
        return [place for place in targets(address) if place.base != DATA or not self.tables.is_constant(place, 1)]

    def store(
        self, memory: Memory, address: Value, size: int, value: Value, by: Op, spared: Iterable[tuple[int, int]] = ()
    ) -> None:
        """`spared` are ranges of offsets that an indexed store is known to leave alone."""
        places = self._writable(address)
        if address.secret:
            value = conceal(join(value, anything(8 * size)))
        for place in places:
            starts = self._starts(place, size)
            if len(starts) == 1 or (starts and value.pointers):
                for at in starts:
                    surely = len(places) == len(starts) == 1
                    self.write(memory, place.base, stored(at, size, value, surely), by)
            else:
                self.loses_pointer |= any(each.base not in (NULL, UNKNOWN, DATA) for each in value.pointers)
                mask, bias = self.extent(place, size), self.bias[place.base]
                for start, end in spared:
                    mask &= ~span(start + bias, end + bias)
                self.write(memory, place.base, Contents(mask, 0, value.secret and mask, value.maybe and mask), by)

    def fill(self, memory: Memory, address: Value, length: Value, value: Value, by: Op, end: int = UNBOUNDED) -> None:
        places, (least, most) = self._writable(address), unsigned(length)
        for place in places:
            mask = self.extent(place, most, end)
            surely = mask & self._surely(place, least) if len(places) == 1 else 0
            secret = mask if value.secret else mask & ~surely if address.secret or length.secret else 0
            self.write(memory, place.base, Contents(mask, surely, secret, secret | (value.maybe and mask)), by)

    def _surely(self, place: Pointer, length: int) -> int:
        bias = self.bias[place.base]
        return span(place.high + bias, min(place.low + length + bias, LIMIT)) & ~1

    def copy(self, memory: Memory, to: Value, source: Value, length: Value, by: Op, ends: tuple[int, int]) -> None:
        """`ends` are offsets that the write and the read stop short of."""
        (place, *others), (origin, *more) = targets(to), targets(source)
        least, most = unsigned(length)
        exact = not (others or more or to.secret or source.secret or length.secret)
        if not (exact and self._starts(place, 1) and origin.low == origin.high and origin.base != UNKNOWN):
            secret = bool(source.secret) or self.holds_secret(memory, source, most, ends[1])
            self.fill(memory, to, length, anything(8, secret), by, ends[0])
            return
        mask = self.extent(place, most, ends[0])
        copied = self._lifted(memory, origin, most, place.low + self.bias[place.base], ends[1])
        self.write(
            memory, place.base, restrict(copied._replace(written=-1, replaced=self._surely(place, least)), mask), by
        )

    def _lifted(self, memory: Memory, origin: Pointer, size: int, to: int, end: int) -> Contents:
        """What lies at `origin`, moved to the byte `to`."""
        if origin.base == DATA and self.tables.is_constant(origin, size):
            contents = UNINITIALISED
            for at in range(0, min(size, _LONGEST_EXACT_COPY) - 7, 8):
                word = self.tables.read(pointer(DATA, origin.low + at, origin.low + at), 8)
                contents = overlay(contents, stored(to + at, 8, word, True))
            return contents
        mask, by = self.extent(origin, size, end), to - origin.low - self.bias[origin.base]
        secret = shift(self.secrecy(memory, origin.base, mask), by)
        near = mask & self.extent(origin, size) if size <= _LONGEST_EXACT_COPY else 0
        known = shifted(restrict(self.detail(memory, origin.base, near), near), by)
        return overlay(Contents(-1, -1, secret, -1), known)
