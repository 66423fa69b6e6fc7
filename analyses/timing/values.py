"""The abstract value: which bits are secret, which are known, a range, and the objects it may point into.

A bit is secret if two runs that differ only in the secrets, and have taken the same path, may disagree on it. A known
bit is therefore never secret.
"""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from math import gcd
from typing import NamedTuple

from analyses.timing.facts import UNBOUNDED

# Objects that have the same number in every function. NULL stands for the small numbers that a pointer may also be.
NULL, UNKNOWN, DATA, THREAD, FRAME = range(5)
WORD = (1 << 64) - 1
PAGE = 4096
CACHED = 1 << 16
_FAR = 1 << 46
_MOST_LISTED = 16
_THRESHOLDS = tuple((1 << bits) - 1 for bits in (31, 32, 62, 64, 128, 256, 512))


class Pointer(NamedTuple):
    """Offsets `low`, `low + step`, ... `high` into one object, in one 64-bit lane of a value."""

    lane: int
    base: int
    low: int
    high: int
    step: int
    only: tuple[int, ...] = ()
    """In the library, the few of those offsets that are possible, as when a context holds one of several functions."""


class Value(NamedTuple):
    secret: int
    maybe: int
    """Bits that may be set."""
    ones: int
    """Bits that are set."""
    low: int
    """Negative only if the range runs through zero. It then wraps at the highest bit of `maybe`."""
    high: int
    pointers: tuple[Pointer, ...] = ()
    """With these, the other fields describe the address and not the offset."""
    half: "Value | None" = None
    """The low 32 bits, where more is known of them than of the whole: C leaves the rest of an `int` undefined."""


def number(bits: int, low: int, high: int, secret: int = 0, maybe: int = -1, ones: int = 0) -> Value:
    """The range is taken modulo 2**bits. Range and known bits sharpen each other."""
    mask = (1 << bits) - 1
    maybe &= mask
    ones &= mask
    low, high = _wrapped(bits, low, high)
    if low < 0 and not maybe >> (bits - 1):
        low = 0
    elif low < 0 and ones >> (bits - 1):
        low, high = low & mask, mask
    if low >= 0:
        low, high = max(low, ones), min(high, maybe)
    unknown = maybe & ~ones
    step = unknown & -unknown
    if step > 1:
        low, high = low + (ones - low) % step, high - (high - ones) % step
    if low >= high:
        return constant(min(low, high) & mask)
    if low >= 0:
        varying = (1 << (low ^ high).bit_length()) - 1
        maybe &= low | varying
        ones |= low & ~varying
    return Value(secret & maybe & ~ones, maybe, ones, low, high)


def _wrapped(bits: int, low: int, high: int) -> tuple[int, int]:
    size = 1 << bits
    if 0 <= low <= high < size:
        return low, high
    start = low % size
    end = start + high - low
    if end < size:
        return start, end
    if 2 * start >= size and 2 * (end - size) < size:
        return start - size, end - size
    # Any value at all. Which way it is spelled says whether, as an index, it may be negative.
    return (-size // 2, size // 2 - 1) if bits == 64 and -2 * low > high else (0, size - 1)


@lru_cache(CACHED)
def constant(value: int) -> Value:
    return Value(0, value, value, value, value)


@cache
def anything(bits: int, secret: bool = False) -> Value:
    return number(bits, 0, (1 << bits) - 1, -secret)


ZERO, ONE, PUBLIC, SECRET = constant(0), constant(1), anything(64), anything(64, True)


def pointer(base: int, low: int, high: int, step: int = 1, lane: int = 0) -> Pointer:
    if low <= -_FAR:
        low, step = -UNBOUNDED, 1
    if high >= _FAR:
        low, high = min(low, _FAR), UNBOUNDED
    elif low < high:
        high -= (high - low) % step
    return Pointer(lane, base, low, max(low, high), step if low < high else 0)


def address_of(base: int, offset: int = 0, alignment: int = 1, residue: int = 0) -> Value:
    """A place in an object that starts at `residue` modulo `alignment`."""
    ones = (residue + offset) % alignment
    return pointing((pointer(base, offset, offset),), 0, ones | -alignment, ones)


def pointing(pointers: tuple[Pointer, ...], secret: int, maybe: int, ones: int) -> Value:
    maybe, ones = (maybe | -PAGE) & WORD, ones % PAGE
    return Value(secret & maybe & ~ones, maybe, ones, 0, WORD, pointers)


def library_address(address: int) -> Value:
    return address_of(DATA, address, PAGE)


def merged(pointers: Iterable[Pointer]) -> tuple[Pointer, ...]:
    """One for each lane and object."""
    found: dict[tuple[int, int], Pointer] = {}
    for new in pointers:
        old = found.setdefault(new[:2], new)
        if old != new:
            found[new[:2]] = _spanning(old, new)
    return tuple(sorted(found.values()))


def _spanning(old: Pointer, new: Pointer) -> Pointer:
    step = gcd(old.step, new.step, old.low - new.low)
    both = pointer(new.base, min(old.low, new.low), max(old.high, new.high), step, new.lane)
    if new.base == DATA and (ones := offsets(old)) and (others := offsets(new)):
        only = tuple(sorted({*ones, *others}))
        if len(only) <= min(_MOST_LISTED, (both.high - both.low) // (both.step or 1)):
            return both._replace(only=only)
    return both


def offsets(place: Pointer) -> Sequence[int]:
    """All that it may have, or none if they are many."""
    step = place.step or 1
    return place.only or (
        range(place.low, place.high + 1, step) if place.high - place.low < _MOST_LISTED * step else ()
    )


def anywhere(pointers: Iterable[Pointer]) -> tuple[Pointer, ...]:
    return merged(pointer(each.base, -UNBOUNDED, UNBOUNDED, 1, each.lane) for each in pointers)


def sole_pointer(value: Value) -> Pointer | None:
    """If the value surely points into one known object."""
    return value.pointers[0] if len(value.pointers) == 1 and value.pointers[0].base > UNKNOWN else None


def stride(value: Value) -> int:
    """A number's possible values differ by multiples of this."""
    unknown = value.maybe & ~value.ones
    return unknown & -unknown


def resize(value: Value, bits: int) -> Value:
    """As an operation of that width reads it."""
    if not value.maybe >> bits and (value.low >= 0 or value.maybe >> (bits - 1)):
        return value
    return _resized(value, bits)


@lru_cache(CACHED)
def _resized(value: Value, bits: int) -> Value:
    if not value.maybe >> bits:
        return number(bits, 0, value.maybe, value.secret, value.maybe, value.ones)
    if value.half and bits <= 32:
        return resize(value.half, bits)
    result = number(bits, value.low, value.high, value.secret, value.maybe, value.ones)
    return with_pointers(result, tuple(each for each in value.pointers if each.lane < bits // 64))


def with_pointers(value: Value, pointers: tuple[Pointer, ...]) -> Value:
    if not pointers:
        return value
    if value.maybe <= WORD:
        return pointing(pointers, value.secret, value.maybe, value.ones)
    return value._replace(pointers=pointers)


def unsigned(value: Value) -> tuple[int, int]:
    return (value.low, value.high) if value.low >= 0 else (value.ones, value.maybe)


def signed(value: Value, bits: int) -> tuple[int, int]:
    """Of a value that has been resized to `bits`."""
    half = 1 << (bits - 1)
    if value.high < half:
        return value.low, value.high
    return (value.low - 2 * half, value.high - 2 * half) if value.low >= half else (-half, half - 1)


def join(first: Value, second: Value) -> Value:
    return first if first is second else _join(first, second)


@lru_cache(CACHED)
def _join(first: Value, second: Value) -> Value:
    if first == second:
        return first
    secret, maybe, ones = first.secret | second.secret, first.maybe | second.maybe, first.ones & second.ones
    bits = maybe.bit_length() or 1
    one, other = resize(first, bits), resize(second, bits)
    low, high = min(one.low, other.low), max(one.high, other.high)
    if low < 0 or bits in (32, 64):
        (one_low, one_high), (other_low, other_high) = signed(one, bits), signed(other, bits)
        lowest, highest = min(one_low, other_low), max(one_high, other_high)
        if low < 0 or 4 * (highest - lowest) < high - low:
            low, high = lowest, highest
    result = number(bits, low, high, secret, maybe, ones)
    if first.pointers or second.pointers:
        lanes = {each.lane for each in first.pointers + second.pointers}
        return with_pointers(result, merged(_as_pointers(first, lanes) + _as_pointers(second, lanes)))
    if (first.half or second.half) and maybe >> 32:
        return result._replace(half=join(resize(first, 32), resize(second, 32)))
    return result


def _as_pointers(value: Value, lanes: set[int]) -> tuple[Pointer, ...]:
    """Its pointers, and for each of those lanes that holds a number, where that would lead."""
    pointers = value.pointers
    for lane in lanes - {each.lane for each in pointers}:
        largest = value.maybe >> 64 * lane & WORD
        small = largest < PAGE or largest == value.ones == WORD
        pointers += anywhere([Pointer(lane, NULL if small else UNKNOWN, 0, 0, 0)])
    return pointers


def widen(old: Value, new: Value, bits: int = 64) -> Value:
    """At least their join. Whatever grew is given up in a few large steps."""
    both = join(old, new)
    if both == old:
        return old
    changed = (both.maybe ^ old.maybe) | (both.ones ^ old.ones)
    loose = -(changed & -changed)
    leaked = both.secret ^ old.secret
    secret, maybe, ones = both.secret | -(leaked & -leaked), both.maybe | loose, both.ones & ~loose
    if both.pointers and both.maybe <= WORD:
        return pointing(_widen_pointers(old, both), secret, maybe, ones)
    bits = next(width for width in (32, 64, 128, 256, 512) if width >= bits and not both.maybe >> width)
    both = resize(both, bits)
    low, high = both.low, both.high
    if low < old.low:
        low = 0 if low >= 0 else -(1 << (bits - 1))
    if high > old.high:
        high = (
            next(limit for limit in _THRESHOLDS if limit >= max(high, 1 << bits - 3))
            if low >= 0
            else (1 << (bits - 1)) - 1
        )
    return with_pointers(number(bits, low, high, secret, maybe, ones), _widen_pointers(old, join(old, new)))


def _widen_pointers(old: Value, both: Value) -> tuple[Pointer, ...]:
    before = {each[:2]: each for each in old.pointers}
    widened = []
    for each in both.pointers:
        was = before.get(each[:2], each)
        low, high = -UNBOUNDED if each.low < was.low else each.low, UNBOUNDED if each.high > was.high else each.high
        widened.append(each if each == was else pointer(each.base, low, high, each.step, each.lane))
    return tuple(widened)


def conceal(value: Value) -> Value:
    """The value, if a secret decides which of its possibilities it takes."""
    varying = value.maybe & ~value.ones
    if (only := sole_pointer(value)) and value.maybe <= WORD:
        varying &= -(only.step & -only.step)
    return value._replace(secret=value.secret | varying, half=value.half and conceal(value.half))


def reveal(value: Value) -> Value:
    return value._replace(secret=0, half=None)


def is_telling(value: Value, bits: int) -> bool:
    """Whether it looks like a pointer, length, index or flag. Remembering more than that only costs time."""
    if value.pointers or value.half:
        return True
    low, high = signed(value, bits) if bits >= 32 and value.low else (value.low, value.high)
    if value.secret:
        return max(-low, high) < min(1 << 16, (1 << bits) - 1)
    return value.low == value.high < 1 << 32 or max(-low, high) < min(1 << 48, (1 << bits) - 1)
