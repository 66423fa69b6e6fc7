"""What each pure operation does to abstract values: the data-dependence rule of SC-Eliminator (4.1), bit by bit.

A result bit is secret if it can depend on a secret bit of an argument, given the bits that are known. Results are
cached, so the long runs of all-secret arithmetic in a cipher cost one look-up each.
"""

from collections.abc import Callable
from functools import lru_cache
from math import gcd

from analyses.timing.values import (
    CACHED,
    NULL,
    WORD,
    ZERO,
    Pointer,
    Value,
    anything,
    anywhere,
    constant,
    merged,
    number,
    pointer,
    pointing,
    resize,
    signed,
    sole_pointer,
    stride,
    unsigned,
    with_pointers,
)
from lifter.ir import Kind, Opaque

_COUNTS_BITS = {"popcnt", "lzcnt", "tzcnt"}


def _sum_bits(left: Value, maybe: int, ones: int, secret: int, carry: int) -> tuple[int, int, int]:
    """The secret, possible and set bits of a sum. A secret spreads upwards for as long as the carry is unknown."""
    least = left.ones + ones + carry
    uncertain = ((left.maybe + maybe + carry) ^ left.maybe ^ maybe) ^ (least ^ left.ones ^ ones)
    unknown = uncertain | (left.maybe ^ left.ones) | (maybe ^ ones)
    secret |= left.secret
    start = secret << 1 & uncertain
    return secret | start | ((uncertain + start) ^ uncertain) & uncertain, least | unknown, least & ~unknown


def _as_index(value: Value) -> tuple[int, int]:
    """A number that is wholly unknown, and did not come from a subtraction, is taken not to be negative."""
    return signed(value, 64) if value.low >> 63 > 0 else (value.low, value.high)


def moved(pointers: tuple[Pointer, ...], low: int, high: int, step: int) -> tuple[Pointer, ...]:
    return tuple(pointer(each.base, each.low + low, each.high + high, gcd(each.step, step)) for each in pointers)


def _mixed(*values: Value) -> tuple[Pointer, ...]:
    """Pointers that went through an operation that we cannot follow still lead into the same objects."""
    pointers = [each for value in values for each in value.pointers]
    return anywhere(pointers + [Pointer(each.lane, NULL, 0, 0, 0) for each in pointers])


@lru_cache(CACHED)
def add(left: Value, right: Value, bits: int) -> Value:
    left, right = resize(left, bits), resize(right, bits)
    if right.pointers:
        left, right = right, left
    known = _sum_bits(left, right.maybe, right.ones, right.secret, 0)
    if right.pointers:
        return pointing(_mixed(left, right), *known)
    if left.pointers:
        return pointing(moved(left.pointers, *_as_index(right), stride(right)), *known)
    low, high = signed(right, bits) if right.low == right.high else (right.low, right.high)
    return number(bits, left.low + low, left.high + high, *known)


@lru_cache(CACHED)
def subtract(left: Value, right: Value, bits: int) -> Value:
    left, right = resize(left, bits), resize(right, bits)
    mask = (1 << bits) - 1
    known = _sum_bits(left, mask ^ right.ones, mask ^ right.maybe, right.secret, 1)
    one, other = sole_pointer(left), sole_pointer(right)
    if one and other and one.base == other.base:
        step = gcd(one.step, other.step)
        step &= -step
        rest = (one.low - other.low) & (step - 1)
        return number(bits, one.low - other.high, one.high - other.low, known[0], rest | -step, rest)
    if left.pointers and right.pointers:
        return pointing(_mixed(left), *known)
    if left.pointers:
        low, high = _as_index(right)
        return pointing(moved(left.pointers, -high, -low, stride(right)), *known)
    low, high = signed(right, bits) if right.low == right.high else (right.low, right.high)
    return number(bits, left.low - high, left.high - low, *known)


def _trailing_zeros(value: Value) -> int:
    return (value.maybe & -value.maybe).bit_length() - 1


@lru_cache(CACHED)
def multiply(left: Value, right: Value, bits: int) -> Value:
    left, right = resize(left, bits), resize(right, bits)
    if not left.maybe or not right.maybe:
        return ZERO
    if right.low == right.high and right.low.bit_count() == 1:
        return shift_left(left, constant(right.low.bit_length() - 1), bits)
    ranges = [signed(each, bits) if each.low == each.high else (each.low, each.high) for each in (left, right)]
    products = [one * other for one in ranges[0] for other in ranges[1]]
    secret = left.secret << _trailing_zeros(right) | right.secret << _trailing_zeros(left)
    maybe = -1 << _trailing_zeros(left) + _trailing_zeros(right)
    return number(bits, min(products), max(products), -(secret & -secret), maybe)


@lru_cache(CACHED)
def bitwise_and(left: Value, right: Value, bits: int) -> Value:
    left, right = resize(left, bits), resize(right, bits)
    if right.pointers or left.low == left.high:
        left, right = right, left
    maybe, ones = left.maybe & right.maybe, left.ones & right.ones
    secret = left.secret & right.maybe | right.secret & left.maybe
    cleared = left.maybe & ~right.ones
    if left.pointers and bits == 64 and not right.pointers and not cleared >> 32:
        least = left.ones & ~right.maybe
        varying = cleared & ~least
        return pointing(moved(left.pointers, -cleared, -least, varying & -varying), secret, maybe, ones)
    (low, high), limit = unsigned(left), unsigned(right)[1]
    if right.low == right.high and right.low | (right.low - 1) == (1 << bits) - 1:
        low, high = left.low & (right.low - (1 << bits)), left.high & right.low  # rounding down keeps the order
    else:
        low, high = max(low - cleared, 0), min(high, limit)
    return with_pointers(number(bits, low, high, secret, maybe, ones), _mixed(left, right) if maybe >> 47 else ())


@lru_cache(CACHED)
def bitwise_or(left: Value, right: Value, bits: int) -> Value:
    left, right = resize(left, bits), resize(right, bits)
    if right.pointers or not left.maybe:
        left, right = right, left
    if not right.maybe:
        return left
    maybe, ones = left.maybe | right.maybe, left.ones | right.ones
    secret = left.secret & ~right.ones | right.secret & ~left.ones
    if left.pointers and bits == 64 and not right.maybe >> 32:
        least, most = right.ones & ~left.maybe, right.maybe & ~left.ones
        varying = most & ~least
        return pointing(moved(left.pointers, least, most, varying & -varying), secret, maybe, ones)
    (left_low, left_high), (right_low, right_high) = unsigned(left), unsigned(right)
    result = number(bits, max(left_low, right_low), min(left_high + right_high, maybe), secret, maybe, ones)
    return with_pointers(result, _mixed(left, right))


@lru_cache(CACHED)
def bitwise_xor(left: Value, right: Value, bits: int) -> Value:
    left, right = resize(left, bits), resize(right, bits)
    unknown = (left.maybe ^ left.ones) | (right.maybe ^ right.ones)
    ones = (left.ones ^ right.ones) & ~unknown
    low, high = (~left.high, ~left.low) if right.ones == (1 << bits) - 1 else (0, ones | unknown)
    result = number(bits, low, high, left.secret | right.secret, ones | unknown, ones)
    return with_pointers(result, _mixed(left, right))


def _by_any_count(value: Value, count: Value, bits: int, low: int, high: int) -> Value:
    return number(bits, low, high, -bool(value.secret or count.secret))


@lru_cache(CACHED)
def shift_left(value: Value, count: Value, bits: int) -> Value:
    value, (least, most) = resize(value, bits), unsigned(resize(count, 8))
    if least != most:
        return _by_any_count(value, count, bits, value.low << (least if value.low >= 0 else most), value.high << most)
    known = value.secret << least, value.maybe << least, value.ones << least
    return number(bits, value.low << least, value.high << least, *known)


@lru_cache(CACHED)
def shift_right(value: Value, count: Value, bits: int) -> Value:
    value, (least, most) = resize(value, bits), unsigned(resize(count, 8))
    low, high = unsigned(value)
    if least != most:
        return _by_any_count(value, count, bits, low >> most, high >> least)
    return number(bits, low >> least, high >> least, value.secret >> least, value.maybe >> least, value.ones >> least)


def _sign_extended(value: Value, bits: int) -> tuple[int, int, int]:
    sign = 1 << (bits - 1)
    return (value.secret ^ sign) - sign, (value.maybe ^ sign) - sign, (value.ones ^ sign) - sign


@lru_cache(CACHED)
def shift_signed(value: Value, count: Value, bits: int) -> Value:
    value, (least, most) = resize(value, bits), unsigned(resize(count, 8))
    low, high = signed(value, bits)
    if least != most:
        return _by_any_count(value, count, bits, min(low, 0), max(high, 0))
    return number(bits, low >> least, high >> least, *(mask >> least for mask in _sign_extended(value, bits)))


@lru_cache(CACHED)
def rotate(value: Value, count: Value, bits: int) -> Value:
    value = resize(value, bits)
    if count.low != count.high:
        return anything(bits, bool(value.secret or count.secret))
    by = count.low % bits
    return from_bits(bits, *(mask << by | mask >> (bits - by) for mask in value[:3]))


def from_bits(bits: int, secret: int, maybe: int, ones: int) -> Value:
    return number(bits, 0, (1 << bits) - 1, secret, maybe, ones)


@lru_cache(CACHED)
def extend(value: Value, source: int, bits: int) -> Value:
    value = resize(value, source)
    return number(bits, *signed(value, source), *_sign_extended(value, source))


@lru_cache(CACHED)
def insert(old: Value, new: Value, lowest: int, width: int, bits: int) -> Value:
    old, new = resize(old, bits), resize(new, width)
    kept = ~(((1 << width) - 1) << lowest)
    if not old.maybe & kept and not lowest:
        return new
    result = from_bits(bits, *(before & kept | after << lowest for before, after in zip(old[:3], new[:3], strict=True)))
    pointers = [each for each in old.pointers if not ~kept >> 64 * each.lane & WORD]
    pointers += [each._replace(lane=each.lane + lowest // 64) for each in new.pointers]
    return with_pointers(result, merged(pointers))


@lru_cache(CACHED)
def extract(value: Value, start: int, size: int) -> Value:
    """`size` bytes from byte `start`."""
    if not start:
        return resize(value, 8 * size)
    result = from_bits(8 * size, *(mask >> 8 * start for mask in value[:3]))
    lanes = range(start // 8, (start + size) // 8) if start % 8 == 0 else range(0)
    pointers = tuple(each._replace(lane=each.lane - lanes.start) for each in value.pointers if each.lane in lanes)
    return with_pointers(result, pointers)


@lru_cache(CACHED)
def shuffle(sources: tuple[Value, ...], picks: tuple[tuple[int, int] | None, ...]) -> Value:
    masks = [
        sum((sources[pick[0]][:3][field] >> 8 * pick[1] & 255) << 8 * at for at, pick in enumerate(picks) if pick)
        for field in range(3)
    ]
    pointers = [
        each._replace(lane=at // 8)
        for index, source in enumerate(sources)
        for each in source.pointers
        for at in range(0, len(picks), 8)
        if picks[at : at + 8] == tuple((index, 8 * each.lane + byte) for byte in range(8))
    ]
    return with_pointers(from_bits(8 * len(picks), *masks), merged(pointers))


@lru_cache(CACHED)
def opaque(arguments: tuple[Value, ...], detail: Opaque, bits: int) -> Value:
    secret = 0
    for argument in arguments:
        secret |= argument.secret
    if detail.lane and (shift := _LANE_SHIFTS.get(detail.mnemonic[:-1])):
        size, (source, count) = detail.lane // 8, arguments
        lanes = [shift(extract(source, at, size), count, detail.lane) for at in range(0, bits // 8, size)]
        return from_bits(
            bits, *(sum(lane[:3][field] << at * detail.lane for at, lane in enumerate(lanes)) for field in range(3))
        )
    if detail.lane:
        lane = (1 << detail.lane) - 1
        secret = sum(lane << at for at in range(0, bits, detail.lane) if secret >> at & lane)
        return with_pointers(from_bits(bits, secret, -1, 0), _mixed(*arguments) if detail.lane == 64 else ())
    if detail.mnemonic == "mulhi":
        (left_low, left_high), (right_low, right_high) = (unsigned(resize(each, 64)) for each in arguments)
        return number(bits, left_low * right_low >> 64, left_high * right_high >> 64, -bool(secret))
    if detail.mnemonic in _COUNTS_BITS:
        return number(bits, 0, bits, -bool(secret))
    if detail.mnemonic in ("xchg", "cmpxchg", "xadd") and bits == 64:
        return with_pointers(anything(bits, bool(secret)), _mixed(*arguments))
    return anything(bits, bool(secret))


def remainder(arguments: tuple[Value, ...], divisor: Value, detail: Opaque, bits: int) -> Value:
    """`arguments` are the divisor and both halves of the dividend."""
    secret = any(each.secret for each in arguments)
    if detail.mnemonic == "idiv" and any(signed(resize(each, bits), bits)[0] < 0 for each in arguments):
        return anything(bits, secret)
    return number(bits, 0, max(unsigned(resize(divisor, bits))[1] - 1, 0), -secret)


_LANE_SHIFTS = {"psll": shift_left, "psrl": shift_right, "psra": shift_signed}
BINARY: dict[Kind, Callable[[Value, Value, int], Value]] = {
    Kind.ADD: add,
    Kind.SUB: subtract,
    Kind.MUL: multiply,
    Kind.AND: bitwise_and,
    Kind.OR: bitwise_or,
    Kind.XOR: bitwise_xor,
    Kind.SHL: shift_left,
    Kind.SHR: shift_right,
    Kind.SAR: shift_signed,
    Kind.ROL: rotate,
}
