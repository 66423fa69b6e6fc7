"""Abstract values against the processor's arithmetic, on pairs of runs that differ only in secret bits."""

import random

import pytest

from analyses.timing.arithmetic import BINARY, extend
from analyses.timing.conditions import narrow
from analyses.timing.values import constant, join, resize, widen
from lifter.ir import Kind, signed

CONCRETE = {
    Kind.ADD: lambda a, b, bits: a + b,
    Kind.SUB: lambda a, b, bits: a - b,
    Kind.MUL: lambda a, b, bits: a * b,
    Kind.AND: lambda a, b, bits: a & b,
    Kind.OR: lambda a, b, bits: a | b,
    Kind.XOR: lambda a, b, bits: a ^ b,
    Kind.SHL: lambda a, b, bits: a << b,
    Kind.SHR: lambda a, b, bits: a >> b,
    Kind.SAR: lambda a, b, bits: signed(a, bits) >> b,
    Kind.ROL: lambda a, b, bits: a << b | a >> bits - b,
}
SHIFTS = (Kind.SHL, Kind.SHR, Kind.SAR, Kind.ROL)


def covers(value, number):
    wrapped = number - (1 << value.maybe.bit_length())
    in_range = value.low <= number <= value.high or value.low <= wrapped < 0
    return in_range and not number & ~value.maybe and number & value.ones == value.ones


def sample(dice, bits, limit=None):
    """A value, and what it is in two runs."""
    start = dice.choice([0, 1, 63, 1 << bits - 1, -1, -64, dice.getrandbits(bits)])
    spread = dice.choice([0, 1, 3, 8, bits])
    step = 1 << dice.choice([0, 0, 2])
    numbers = [
        (start + step * (dice.getrandbits(spread) - dice.getrandbits(1))) % (limit or 1 << bits) for _ in range(3)
    ]
    first, second = numbers[0], numbers[dice.randrange(2)]
    value = join(constant(numbers[0]), constant(numbers[1]))
    value = dice.choice([join, join, widen])(value, constant(numbers[2]))
    return value._replace(secret=first ^ second), first, second


@pytest.mark.parametrize("kind", CONCRETE, ids=lambda kind: kind.name)
def test_a_result_covers_both_runs_and_marks_every_bit_that_differs(kind):
    dice = random.Random(kind.name)
    for _ in range(4000):
        bits = dice.choice([8, 32, 64])
        left, *lefts = sample(dice, dice.choice([bits, 32, 64]))
        right, *rights = sample(dice, 8, bits) if kind in SHIFTS else sample(dice, dice.choice([bits, 64]))
        result, mask = BINARY[kind](left, right, bits), (1 << bits) - 1
        runs = [CONCRETE[kind](a & mask, b & mask, bits) & mask for a, b in zip(lefts, rights, strict=True)]
        assert all(covers(result, run) for run in runs), (left, right, bits)
        assert not (runs[0] ^ runs[1]) & ~result.secret, (left, right, bits)


def test_changing_width_keeps_every_value():
    dice = random.Random(1)
    for _ in range(4000):
        value, number, _ = sample(dice, dice.choice([8, 32, 64]))
        bits = dice.choice([8, 16, 32])
        assert covers(resize(value, bits), number % (1 << bits))
        assert covers(extend(value, bits, 64), signed(number, bits) % (1 << 64))


def test_a_comparison_that_holds_never_rules_out_its_operands():
    dice = random.Random(2)
    for _ in range(12000):
        bits, is_signed, gap = dice.choice([8, 32, 64]), dice.random() < 0.5, dice.randrange(2)
        (left, a, _), (right, b, _) = sample(dice, bits), sample(dice, bits)
        equal = dice.choice([None, a == b])
        if equal is not None or (signed(a, bits) + gap <= signed(b, bits) if is_signed else a + gap <= b):
            operands = narrow(left, right, bits, equal, is_signed, gap)
            assert operands and covers(operands[0], a) and covers(operands[1], b), (left, right, bits, equal, is_signed)
