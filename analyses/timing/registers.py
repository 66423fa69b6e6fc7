"""The values of one function's SSA operations, and what a condition that holds says about them."""

from analyses.timing import arithmetic
from analyses.timing.conditions import Comparison, Test, meet, narrow
from analyses.timing.program import Program, is_reload
from analyses.timing.values import (
    ONE,
    PUBLIC,
    SECRET,
    ZERO,
    Value,
    anything,
    conceal,
    constant,
    join,
    number,
    resize,
    sole_pointer,
    unsigned,
)
from lifter.ir import Kind, Node, Op
from lifter.registers import RDX

type Facts = dict[Test, None]
"""Conditions that hold on every path to a point, in the order they were met."""

_DEPTH = 4


def negated(test: Test) -> Test:
    return test[0], test[1].negated


def test_of(condition: Op) -> Test | None:
    while condition.kind is Kind.LOW:
        condition = condition.args[0]
    return (tuple(condition.args), condition.detail) if condition.kind is Kind.CONDITION else None


class Registers:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.values: dict[Op, Value] = dict(program.constants)
        self.related: set[tuple[int, int]] = set()
        """Objects whose addresses were compared or subtracted, which tells more if they are really one."""

    def __getitem__(self, op: Op) -> Value:
        return constant(op.detail) if op.kind is Kind.CONST else self.values[op]

    def compute(self, op: Op) -> Value:
        """For an operation that depends on nothing but its arguments."""
        values, kind, args = self.values, op.kind, op.args
        if rule := arithmetic.BINARY.get(kind):
            return rule(values[args[0]], values[args[1]], op.bits)
        if kind is Kind.LOW or kind is Kind.LOAD or kind is Kind.RESTORED:
            return resize(values[args[-1]], op.bits)
        if kind is Kind.FLAGS:
            return SECRET if any(resize(values[arg], op.bits).secret for arg in args) else PUBLIC
        if kind is Kind.OPAQUE and op.detail.output == RDX and op.detail.mnemonic in ("div", "idiv") and op.bits >= 32:
            divisor = next((arg for arg in args if arg.kind is Kind.LOAD and arg.address == op.address), args[0])
            return arithmetic.remainder(tuple([values[arg] for arg in args]), values[divisor], op.detail, op.bits)
        if kind is Kind.OPAQUE:
            return arithmetic.opaque(tuple([values[arg] for arg in args]), op.detail, op.bits)
        if kind is Kind.SHUFFLE:
            return arithmetic.shuffle(tuple([values[arg] for arg in args]), op.detail)
        if kind is Kind.EXTEND:
            return arithmetic.extend(values[args[0]], op.detail, op.bits)
        return arithmetic.insert(values[args[0]], values[args[1]], op.detail[0], op.detail[1], op.bits)

    def relate(self, left: Value, right: Value) -> None:
        one, other = sole_pointer(left), sole_pointer(right)
        if one and other and one.base != other.base:
            self.related.add((one.base, other.base))

    def condition(self, op: Op, facts: Facts) -> Value:
        """One that repeats a branch already taken is known. That is what keeps a Spectre mask at zero."""
        test = tuple(op.args), op.detail
        if test in facts or negated(test) in facts:
            return ONE if test in facts else ZERO
        holds, fails = self.program.comparison(test), self.program.comparison(negated(test))
        if holds is None or fails is None:
            return anything(1, any(self.values[arg].secret for arg in op.args))
        left, right = resize(self[holds.left], holds.bits), resize(self[holds.right], holds.bits)
        if left.pointers:
            self.relate(left, right)
        if self._narrowed(holds) is None:
            return ZERO
        if self._narrowed(fails) is None:
            return ONE
        secret = left.secret | right.secret
        if holds.is_signed and (left if holds.gap == 0 else right) == ZERO:
            secret >>= holds.bits - 1  # a test of the sign
        return anything(1, bool(secret))

    def select(self, op: Op, facts: Facts) -> Value:
        condition, *arms = op.args
        chooser = resize(self.values[condition], 1)
        if chooser.low == chooser.high or arms[0] is arms[1]:
            return resize(self.values[arms[1 - chooser.low]], op.bits)
        values = [self.values[arm] for arm in arms]
        test = test_of(condition)
        if test and self._bears_on(test, arms):
            for index, assumed in enumerate((test, negated(test))):
                values[index] = (self.assuming(assumed, self.program.flow.home[op]) or {}).get(
                    arms[index], values[index]
                )
        result = join(resize(values[0], op.bits), resize(values[1], op.bits))
        return conceal(result) if chooser.secret else result

    def _bears_on(self, test: Test, arms: list[Op]) -> bool:
        compared = self.program.comparison(test)
        if compared is None:
            return False
        roots = {self._root(compared.left), self._root(compared.right)}
        return any(self._root(arm) in roots for arm in arms)

    def _root(self, op: Op) -> Op:
        while True:
            if is_reload(op):
                op = op.args[1]
            elif op.kind in (Kind.LOW, Kind.EXTEND) or (
                op.kind in (Kind.ADD, Kind.SUB) and op.args[1].kind is Kind.CONST
            ):
                op = op.args[0]
            else:
                return op

    def _narrowed(self, compared: Comparison) -> tuple[Value, Value] | None:
        return narrow(self[compared.left], self[compared.right], *compared[2:])

    def assuming(self, test: Test, node: Node) -> dict[Op, Value] | None:
        """The values that are sharper at `node` if the test holds, or None if it cannot."""
        compared = self.program.comparison(test)
        if compared is None:
            return {}
        operands = self._narrowed(compared)
        if operands is None:
            return None
        before: dict[Op, Value] = {}
        self._backwards(compared.left, operands[0], compared.bits, before, _DEPTH)
        self._backwards(compared.right, operands[1], compared.bits, before, _DEPTH)
        self._difference(test, compared, before)
        for op in list(before):
            self._forwards(op, node, before, _DEPTH)
        sharper = {op: self.values[op] for op in before}
        self.values.update(before)
        return sharper

    def _sharpen(self, op: Op, value: Value, bits: int, before: dict[Op, Value]) -> bool:
        """`value` describes the low `bits` bits."""
        if op not in self.values or op in self.program.constants:
            return False
        old = self.values[op]
        current = resize(old, bits)
        new = value if (current.pointers and not sole_pointer(current)) or value == ZERO else meet(current, value, bits)
        if new is None or new == current:
            return False
        if old.maybe >> bits:
            if bits != 32 or old.pointers:
                return False
            new = old._replace(half=new)
        before.setdefault(op, old)
        self.values[op] = new
        return True

    def _backwards(self, op: Op, value: Value, bits: int, before: dict[Op, Value], depth: int) -> None:
        self._sharpen(op, value, bits, before)
        if not depth or not op.args or op in self.program.anchors:
            return
        kind, source, bits = op.kind, op.args[0], min(bits, op.bits)
        if kind is Kind.EXTEND:
            bits = min(bits, op.detail)
        elif is_reload(op):
            source = op.args[1]
        elif kind in (Kind.ADD, Kind.SUB) and op.args[1].kind is Kind.CONST:
            if self.values[source].pointers and not sole_pointer(value):
                return
            undo = arithmetic.subtract if kind is Kind.ADD else arithmetic.add
            value = undo(value, self.values[op.args[1]], bits)
        elif kind is Kind.AND and op.args[1].kind is Kind.CONST and not self.values[source].pointers:
            value = resize(value, bits)
            value = number(bits, unsigned(value)[0], (1 << bits) - 1, 0, value.maybe | ~op.args[1].detail, value.ones)
        elif (
            kind is Kind.SHR and op.args[1].kind is Kind.CONST and bits == op.bits and not self.values[source].pointers
        ):
            (low, high), count = unsigned(resize(value, bits)), op.args[1].detail
            value = number(bits, low << count, min((high + 1 << count), 1 << bits) - 1)
        elif kind is not Kind.LOW:
            return
        self._backwards(source, resize(value, bits), bits, before, depth - 1)

    def _difference(self, test: Test, compared: Comparison, before: dict[Op, Value]) -> None:
        """After `sub`, the flags also tell of the result, which ranges alone would not."""
        result = self.program.results.get(test[0][0])
        if result is None or result.kind is not Kind.SUB or compared.is_signed or self.values[result].pointers:
            return
        bits = compared.bits
        if compared.equal is not None and compared.left is not result:
            self._sharpen(result, ZERO if compared.equal else number(bits, 1, (1 << bits) - 1), bits, before)
        elif [compared.right, compared.left] == result.args:
            large, small = (unsigned(resize(self[arg], bits)) for arg in result.args)
            self._sharpen(result, number(bits, compared.gap, max(large[1] - small[0], compared.gap)), bits, before)

    def _forwards(self, op: Op, node: Node, before: dict[Op, Value], depth: int) -> None:
        flow = self.program.flow
        for user in self.program.followers.get(op, ()):
            is_current = user in self.values and flow.dominates(flow.home[user], node)
            if is_current and self._sharpen(user, self.compute(user), user.bits, before) and depth:
                self._forwards(user, node, before, depth - 1)
