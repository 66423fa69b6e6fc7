"""Which bits of its arguments an operation's bits are computed from, and which can be worked out backwards.

The paper takes a value as known or not. Machine code keeps narrow numbers in wide registers and reveals a length a few
bits at a time, so knowledge is about a mask of bits, and flows backwards only through what is one-to-one on those bits.
"""

from enum import Enum, auto
from typing import NamedTuple

from analyses.sni.comparisons import comparison
from lifter.ir import FlagRule, Kind, Op


class Bits(NamedTuple):
    op: Op
    mask: int = -1


class Backward(Enum):
    NEVER = auto()
    GIVEN_THE_REST = auto()  # each argument, from the result and the other arguments
    ALWAYS = auto()  # the result is made of the arguments' bits


def ones(bits: int) -> int:
    return (1 << bits) - 1


def renamed(op: Op, mask: int) -> Bits | None:
    """The bits of one argument that say exactly as much as these, if there are any."""
    kind, args = op.kind, op.args
    if kind is Kind.RESTORED or (kind is Kind.LOAD and len(args) == 2):
        return Bits(args[1], mask)
    if kind is Kind.LOW:
        return Bits(args[0], mask)
    if kind is Kind.EXTEND:
        return Bits(args[0], _with_sign(mask, op.detail))
    if len(args) == 2 and args[1].kind is Kind.CONST:
        return _with_constant(op, mask, args[1].detail & ones(op.bits))
    if kind is Kind.ADD and _starts_at(mask, 1):
        if args[0] is args[1]:
            return Bits(args[0], mask >> 1)
        shifted = args[1]
        if shifted.kind is Kind.SHL and shifted.bits >= op.bits and shifted.args[0] is args[0]:
            odd_multiple = shifted.args[1].kind is Kind.CONST and shifted.args[1].detail > 0
            return Bits(args[0], mask) if odd_multiple else None
    return None


def _with_constant(op: Op, mask: int, constant: int) -> Bits | None:
    value, lowest = op.args[0], constant & -constant
    match op.kind:
        case Kind.AND:
            return Bits(value, mask & constant)
        case Kind.OR:
            return Bits(value, mask & ~constant)
        case Kind.XOR:
            return Bits(value, mask)
        case Kind.SHL:
            return Bits(value, mask >> constant)
        case Kind.SHR:
            return Bits(value, mask << constant & ones(op.bits))
        case Kind.SAR:
            return Bits(value, _with_sign(mask << constant, op.bits))
        case Kind.ROL:
            turn = constant % op.bits
            return Bits(value, (mask >> turn | mask << op.bits - turn) & ones(op.bits))
        case Kind.ADD | Kind.SUB if _starts_at(mask & -lowest, lowest):  # no carry starts below the constant's bits
            return Bits(value, mask)
        case Kind.MUL if constant and _starts_at(mask, 1):
            return Bits(value, mask // lowest)
    return None


def equation(op: Op, mask: int) -> tuple[list[Bits], Backward]:
    """For an operation that is a function of its arguments."""
    args, carried = op.args, ones(mask.bit_length())
    match op.kind:
        case Kind.ADD | Kind.SUB | Kind.XOR if op.kind is Kind.XOR or mask == carried:
            return [Bits(arg, mask) for arg in args], Backward.GIVEN_THE_REST
        case Kind.ADD | Kind.SUB | Kind.MUL:
            return [Bits(arg, carried) for arg in args], Backward.NEVER
        case Kind.AND | Kind.OR:
            return [Bits(arg, mask) for arg in args], Backward.NEVER
        case Kind.SELECT:
            return [Bits(args[0]), Bits(args[1], mask), Bits(args[2], mask)], Backward.NEVER
        case Kind.MASKED:  # a copy on the right path, but with atoms of its own, as it differs on a wrong one
            return [Bits(args[0], mask)], Backward.ALWAYS
        case Kind.INSERT:
            lowest, width = op.detail
            kept, new = mask & ~(ones(width) << lowest), mask >> lowest & ones(width)
            return [Bits(args[0], kept), Bits(args[1], new)], Backward.ALWAYS
        case Kind.SHUFFLE:
            masks = [0] * len(args)
            for position, pick in enumerate(op.detail):
                if pick is not None:
                    masks[pick[0]] |= (mask >> 8 * position & 255) << 8 * pick[1]
            return list(map(Bits, args, masks)), Backward.ALWAYS
        case Kind.FLAGS if op.detail in (FlagRule.SUB, FlagRule.ADD, FlagRule.LOGIC):
            return [Bits(arg, ones(op.bits)) for arg in args], Backward.NEVER
        case Kind.CONDITION if compared := comparison(op):
            tested = [
                Bits(side, compared.deciding_bits) for side in (compared.left, compared.right) if type(side) is Op
            ]
            return tested, Backward.NEVER
    return [Bits(arg) for arg in args], Backward.NEVER


def _starts_at(mask: int, lowest: int) -> bool:
    """Whether it is empty, or one run of bits from the bit `lowest` upwards."""
    return not mask & mask + lowest


def _with_sign(mask: int, bits: int) -> int:
    """The bits of a number that make up `mask` once its sign is extended."""
    return mask & ones(bits) | (1 << bits - 1 if mask >> bits else 0)
