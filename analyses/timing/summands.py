"""What an address is added up from. A repair needs this to tell a table's start from the index into it."""

from functools import lru_cache

from analyses.timing.facts import Part
from analyses.timing.program import is_reload
from analyses.timing.values import CACHED, Value, signed, stride
from lifter.ir import Kind, Op

_DEEPEST = 5


def operands_of(op: Op) -> list[Op]:
    """The terms of a sum, the values that a `cmov` picks from, or what a reload gives back."""
    if op.bits != 64:
        return []
    if op.kind is Kind.ADD:
        return op.args
    return op.args[1:] if op.kind is Kind.SELECT or is_reload(op) else []


def summands(address: Op, depth: int = _DEEPEST) -> list[Op]:
    """The address, its operands, theirs and so on. The order depends on the code alone."""
    return [address, *(each for arg in operands_of(address) if depth for each in summands(arg, depth - 1))]


@lru_cache(CACHED)
def part_of(value: Value) -> Part:
    low, high = signed(value, 64) if value.low >> 63 > 0 else (value.low, value.high)
    return Part(low, high, stride(value), bool(value.secret), bool(value.pointers))
