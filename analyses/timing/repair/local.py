"""What a value can be whoever calls the function, and whichever way its branches went."""

from functools import reduce

from analyses.timing import arithmetic
from analyses.timing.program import is_reload
from analyses.timing.tables import Tables
from analyses.timing.values import DATA, Value, anything, constant, join, library_address, resize, sole_pointer
from lifter.elf import Image
from lifter.ir import Kind, Op

_DEEPEST = 60


class LocalValues:
    def __init__(self, image: Image) -> None:
        self._tables = Tables(image)
        self._known: dict[Op, Value] = {}

    def of(self, op: Op, depth: int = _DEEPEST) -> Value:
        if op not in self._known:
            if op.kind is Kind.CONST:
                return constant(op.detail)
            if not depth:
                return anything(op.bits)
            self._known[op] = anything(op.bits)  # what a cycle through a phi finds
            self._known[op] = self._evaluate(op, depth - 1)
        return self._known[op]

    def _evaluate(self, op: Op, depth: int) -> Value:
        kind = op.kind
        if kind is Kind.ADDRESS:
            return library_address(op.detail)
        if rule := arithmetic.BINARY.get(kind):
            return rule(self.of(op.args[0], depth), self.of(op.args[1], depth), op.bits)
        if kind is Kind.LOW or is_reload(op):
            return resize(self.of(op.args[-1], depth), op.bits)
        if kind is Kind.EXTEND:
            return arithmetic.extend(self.of(op.args[0], depth), op.detail, op.bits)
        if kind is Kind.INSERT:
            lowest, width = op.detail
            return arithmetic.insert(self.of(op.args[0], depth), self.of(op.args[1], depth), lowest, width, op.bits)
        if kind in (Kind.PHI, Kind.SELECT):
            return reduce(join, (resize(self.of(arg, depth), op.bits) for arg in op.args[kind is Kind.SELECT :]))
        if kind is Kind.LOAD:
            place, size = sole_pointer(self.of(op.args[0], depth)), op.bits // 8
            if place and place.base == DATA and self._tables.is_constant(place, size):
                return self._tables.read(place, size)
        return anything(op.bits)
