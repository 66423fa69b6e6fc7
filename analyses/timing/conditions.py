"""What a condition compares, and what follows for the operands once it is known to hold."""

from functools import lru_cache
from typing import NamedTuple

from analyses.timing.values import (
    CACHED,
    DATA,
    FRAME,
    NULL,
    ZERO,
    Pointer,
    Value,
    constant,
    number,
    pointer,
    resize,
    signed,
    sole_pointer,
    unsigned,
)
from lifter.ir import Condition, FlagRule, Kind, Op

type Test = tuple[tuple[Op, ...], Condition]
"""Flags and a condition on them. A branch and a `cmov` that test the same thing are different operations."""
type Range = tuple[int, int]

C = Condition
_ORDERS = {C.B: (False, 1), C.BE: (False, 0), C.L: (True, 1), C.LE: (True, 0)}
_MIRRORED = {C.A: C.B, C.AE: C.BE, C.G: C.L, C.GE: C.LE}
_ON_RESULT = {C.E: C.E, C.NE: C.NE, C.S: C.L, C.NS: C.GE}
_ON_NEGATION = {C.B: C.AE, C.AE: C.B, C.L: C.L, C.GE: C.GE, C.LE: C.LE, C.G: C.G}


class Comparison(NamedTuple):
    """`left == right` or `left != right`, or else `left + gap <= right`."""

    left: Op
    right: Op
    bits: int
    equal: bool | None = None
    is_signed: bool = False
    gap: int = 0


def literal(value: int) -> Op:
    return Op(Kind.CONST, 64, [], value, 0)


def comparison(test: Test, results: dict[Op, Op]) -> Comparison | None:
    """`results` has, for the flags of an addition or subtraction, the operation that gives its result."""
    (flags, *others), condition = test
    if others.count(flags) != len(others) or flags.kind is not Kind.FLAGS or flags.detail is FlagRule.OTHER:
        return None
    rule, (left, *rest) = flags.detail, flags.args
    if rule is FlagRule.LOGIC or (rule is FlagRule.SUB and rest[0].kind is Kind.CONST and not rest[0].detail):
        return _ordered(left, literal(0), flags.bits, _ON_RESULT.get(condition, condition))
    if rule is FlagRule.SUB and condition not in (C.S, C.NS):
        return _ordered(left, rest[0], flags.bits, condition)
    result = left if rule is FlagRule.RESULT else results.get(flags)
    if result and condition in _ON_RESULT:
        return _ordered(result, literal(0), flags.bits, _ON_RESULT[condition])
    if rule is FlagRule.ADD and rest[0].kind is Kind.CONST and condition in _ON_NEGATION:
        negation = -rest[0].detail % (1 << flags.bits)
        if negation % (1 << flags.bits - 1):
            return _ordered(left, literal(negation), flags.bits, _ON_NEGATION[condition])
    return None


def _ordered(left: Op, right: Op, bits: int, condition: Condition) -> Comparison | None:
    if condition in (C.E, C.NE):
        return Comparison(left, right, bits, condition is C.E)
    if condition in _MIRRORED:
        left, right, condition = right, left, _MIRRORED[condition]
    return Comparison(left, right, bits, None, *_ORDERS[condition]) if condition in _ORDERS else None


def meet(first: Value, second: Value, bits: int) -> Value | None:
    """Of two descriptions of one value, both resized to `bits`. None if they contradict each other."""
    if first.pointers or second.pointers:
        one, other = sole_pointer(first), sole_pointer(second)
        if one and other and one.base == other.base:
            return within(first, one, other.low, other.high)
        return first
    maybe, ones = first.maybe & second.maybe, first.ones | second.ones
    ranges = [(each.low, each.high) for each in (first, second)]
    if min(first.low, second.low) < 0:
        ranges = [signed(first, bits), signed(second, bits)]
    low, high = max(ranges[0][0], ranges[1][0]), min(ranges[0][1], ranges[1][1])
    if ones & ~maybe or low > high:
        return None
    if (low, high) == signed(first, bits):
        low, high = first.low, first.high
    return number(bits, low, high, first.secret, maybe, ones)


def may_agree(first: Value, second: Value) -> bool:
    bits = (first.maybe | second.maybe | 1).bit_length()
    if (first.half or second.half) and not may_agree(resize(first, 32), resize(second, 32)):
        return False
    return meet(resize(first, bits), resize(second, bits), bits) is not None


def within(value: Value, place: Pointer, low: int, high: int) -> Value | None:
    """A pointer to `place` alone, whose offset is also in that range."""
    low, high = max(low, place.low), min(high, place.high)
    low += (place.low - low) % (place.step or 1)
    if low > high:
        return None
    return value._replace(pointers=(pointer(place.base, low, high, place.step or 1),))


@lru_cache(CACHED)
def narrow(
    left: Value, right: Value, bits: int, equal: bool | None, is_signed: bool, gap: int
) -> tuple[Value, Value] | None:
    """The operands of a comparison that holds, or None if it cannot."""
    left, right = resize(left, bits), resize(right, bits)
    if left.pointers or right.pointers:
        return _narrow_pointers(left, right, equal, gap)
    one: Value | None
    other: Value | None
    if equal:
        one, other = meet(left, right, bits), meet(right, left, bits)
    elif equal is None:
        small, large = (signed(each, bits) if is_signed else unsigned(each) for each in (left, right))
        ranges = _ordering(small, large, gap)
        if ranges[0][0] > ranges[0][1]:
            return None
        one, other = meet(left, number(bits, *ranges[0]), bits), meet(right, number(bits, *ranges[1]), bits)
    else:
        one, other = _other_than(left, right, bits), _other_than(right, left, bits)
    return (one, other) if one and other else None


def _ordering(small: Range, large: Range, gap: int) -> tuple[Range, Range]:
    return (small[0], min(small[1], large[1] - gap)), (max(large[0], small[0] + gap), large[1])


def _other_than(value: Value, excluded: Value, bits: int) -> Value | None:
    if excluded.low != excluded.high:
        return value
    if value.low == value.high:
        return None if value.low == excluded.low else value
    low = value.low + (value.low % (1 << bits) == excluded.low)
    high = value.high - (value.high == excluded.low)
    return number(bits, low, high, value.secret, value.maybe, value.ones)


def _narrow_pointers(left: Value, right: Value, equal: bool | None, gap: int) -> tuple[Value, Value] | None:
    first, second = sole_pointer(left), sole_pointer(right)
    if not (first and second and first.base == second.base):
        if right == ZERO and equal and first and first.base in (DATA, FRAME) and not first.step:
            return None
        if right == ZERO and equal is not None:
            rest = tuple(each for each in left.pointers if each.base != NULL)
            return constant(0) if equal else left._replace(pointers=rest or left.pointers), right
        return left, right
    ranges = (first.low, first.high), (second.low, second.high)
    if equal:
        ranges = ranges[1], ranges[0]
    elif equal is None:
        ranges = _ordering(*ranges, gap)
    elif second.low == second.high:
        ranges = (first.low + (first.low == second.low), first.high - (first.high == second.low)), ranges[1]
    elif first.low == first.high:
        ranges = ranges[0], (second.low + (second.low == first.low), second.high - (second.high == first.low))
    one, other = within(left, first, *ranges[0]), within(right, second, *ranges[1])
    return (one, other) if one and other else None
