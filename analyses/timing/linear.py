"""Bounds that ranges alone cannot give, such as that `used + i` stays below 64 when `i < 64 - used`.

A value is expanded into a sum of values that are not linear, and of loop counters. Its bound then comes from adding
the inequalities that hold on the path (Fourier-Motzkin elimination, a few steps deep). Expansion is exact modulo the
width, and a comparison is used only if its operands cannot wrap, or are the room left in a buffer.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from math import gcd
from typing import NamedTuple

from analyses.timing.conditions import Comparison, Range
from analyses.timing.facts import UNBOUNDED
from analyses.timing.flow import Loop
from analyses.timing.program import is_reload
from analyses.timing.registers import Facts, Registers, negated, test_of
from analyses.timing.values import resize, signed, sole_pointer, stride, unsigned
from lifter.ir import Kind, Op

MOST_ITERATIONS = 1 << 47
_DEPTH = 3
_MOST_TRIES = 48
_LARGEST_EXPANSION = 12


class Atom(NamedTuple):
    """A value as an integer, or a pointer's offset. Other unknowns are objects' addresses and loops' counters."""

    op: Op
    bits: int = 64
    is_signed: bool = False


class Form(NamedTuple):
    constant: int
    terms: Mapping[Hashable, int] = {}

    def plus(self, other: "Form", times: int = 1) -> "Form":
        terms = dict(self.terms)
        for unknown, factor in other.terms.items():
            if total := terms.pop(unknown, 0) + times * factor:
                terms[unknown] = total
        return Form(self.constant + times * other.constant, terms)

    def scaled(self, times: int) -> "Form":
        return Form(0).plus(self, times)

    def modulo(self, bits: int) -> "Form":
        half = 1 << (bits - 1)
        terms = {unknown: (factor + half) % (2 * half) - half for unknown, factor in self.terms.items()}
        return Form((self.constant + half) % (2 * half) - half, {key: value for key, value in terms.items() if value})


def variable(unknown: Hashable, times: int = 1) -> Form:
    return Form(0, {unknown: times})


class Recurrence(NamedTuple):
    """A phi that is `start + step * counter` modulo 2**bits."""

    loop: Loop
    start: Op
    step: int
    bits: int


@dataclass(slots=True)
class Counting:
    """What is known of the loops' counters, which start at 0."""

    recurrences: dict[Op, Recurrence] = field(default_factory=dict)
    last: dict[Loop, int] = field(default_factory=dict)
    invariants: dict[Loop, list[Form]] = field(default_factory=dict)
    """Forms that are not negative at the loop's head."""
    implied: dict[Hashable, Form] = field(default_factory=dict)
    """By the test that lets a loop go on."""
    bounded: set[Loop] = field(default_factory=set)
    """The loops that have such a test."""

    def forget(self, phis: list[Op]) -> None:
        for phi in phis:
            self.recurrences.pop(phi, None)


def linear_step(registers: Registers, op: Op, bits: int, expand: Callable[[Op], Form | None]) -> Form | None:
    """One step of expansion modulo 2**bits, which is at most the operation's width."""
    kind = op.kind
    if kind is Kind.LOW or (kind is Kind.EXTEND and op.detail >= bits):
        return expand(op.args[0])
    if is_reload(op):
        return expand(op.args[1])
    if op in registers.program.anchors:
        return None
    if kind in (Kind.ADD, Kind.SUB):
        left, right = expand(op.args[0]), expand(op.args[1])
        return left and right and left.plus(right, 1 if kind is Kind.ADD else -1)
    if kind in (Kind.MUL, Kind.SHL, Kind.XOR) and op.args[1].kind is Kind.CONST:
        number = op.args[1].detail
        if kind is not Kind.XOR:
            return (form := expand(op.args[0])) and form.scaled(number if kind is Kind.MUL else 1 << number)
        if not ~number % (1 << bits):
            return (form := expand(op.args[0])) and Form(-1).plus(form, -1)
    return None


class Prover:
    """For one point in the code, with the values and facts that hold there."""

    def __init__(
        self, registers: Registers, counting: Counting, facts: Facts, arms: Callable[[Op], list[tuple[Op, Facts]]]
    ) -> None:
        self.registers, self.counting, self.facts, self._arms = registers, counting, facts, arms
        self._forms: dict[tuple[Op, int], Form] = {}
        self._known: list[Form] | None = None
        self._bounds: dict[Hashable, int] = {}
        self._depth = self._tries = 0

    def expand(self, op: Op, bits: int) -> Form:
        """Equal to the value modulo 2**bits."""
        form = self._forms.get((op, bits))
        if form is None:
            self._depth += 1
            form = self._forms[op, bits] = self._expand(op, bits).modulo(bits)
            self._depth -= 1
        return form

    def _expand(self, op: Op, bits: int) -> Form:
        value = self.registers[op]
        if value.low == value.high:
            return Form(value.low)
        only = sole_pointer(value)
        if only and only.low == only.high and bits == 64:
            return Form(only.low, {only.base: 1})
        form = None
        recurrence = self.counting.recurrences.get(op)
        width = op.detail if op.kind is Kind.EXTEND else recurrence.bits if recurrence else op.bits
        if self._depth > _LARGEST_EXPANSION or (value.secret and not value.pointers):
            pass
        elif width < bits:
            narrow = self.expand(op, width)
            if op.kind is Kind.EXTEND or not value.maybe >> width:
                form = narrow if self.is_exact(narrow, op, width, op.kind is Kind.EXTEND) or is_room(narrow) else None
        elif recurrence:
            form = self.expand(recurrence.start, bits).plus(variable(recurrence.loop, recurrence.step))
        else:
            form = linear_step(self.registers, op, bits, lambda arg: self.expand(arg, bits))
        return form or self._atom(op, bits)

    def _atom(self, op: Op, bits: int) -> Form:
        value = self.registers[op]
        if (only := sole_pointer(value)) and bits == 64:
            return Form(0, {only.base: 1, Atom(op): 1})
        if value.low >= 0 and not value.high >> bits:
            return variable(Atom(op, 64, value.low >> 63 > 0))
        return variable(Atom(op, bits, resize(value, bits).low < 0))

    def _operand_range(self, op: Op, bits: int, is_signed: bool) -> Range:
        value = resize(self.registers[op], bits)
        return signed(value, bits) if is_signed else unsigned(value)

    def is_exact(self, form: Form, op: Op, bits: int, is_signed: bool) -> bool:
        """Two integers that are congruent and closer than the modulus are equal."""
        (low, high), (least, most) = self.interval(form), self._operand_range(op, bits, is_signed)
        return max(high, most) - min(low, least) < 1 << bits

    def _range(self, unknown: Hashable) -> Range:
        if isinstance(unknown, Loop):
            return 0, self.counting.last.get(unknown, MOST_ITERATIONS)
        if not isinstance(unknown, Atom):
            return -UNBOUNDED << 8, UNBOUNDED << 8
        if (only := sole_pointer(self.registers[unknown.op])) and unknown.bits == 64:
            return only.low, only.high
        return self._operand_range(*unknown)

    def interval(self, form: Form) -> Range:
        low = high = form.constant
        for unknown, factor in form.terms.items():
            least, most = self._range(unknown)[:: 1 if factor > 0 else -1]
            low, high = low + factor * least, high + factor * most
        return low, high

    def mentions_pointer(self, form: Form) -> bool:
        """Other than as the offset into one known object."""
        values = [self.registers[unknown.op] for unknown in form.terms if isinstance(unknown, Atom)]
        return any(value.pointers and not sole_pointer(value) for value in values)

    def residue(self, form: Form, modulus: int) -> int | None:
        """If it is always the same."""
        total = form.constant
        for unknown, factor in form.terms.items():
            step = 1
            if isinstance(unknown, Atom):
                value = self.registers[unknown.op]
                step = only.step if (only := sole_pointer(value)) else stride(value)
            if gcd(step * factor, modulus) != modulus:
                return None
            total += factor * self._range(unknown)[0]
        return total % modulus

    def slack(self, compared: Comparison, small: Form, large: Form, in_loop: bool = False) -> Form | None:
        """A form that is at least the right operand less the left, given one that is congruent to each.

        The operands of a test in a loop that is about to be entered have no values yet.
        """
        bits, is_signed = compared.bits, compared.is_signed
        if any(isinstance(unknown, int) for unknown in (*small.terms, *large.terms)):
            difference = large.plus(small, -1)
            return None if any(isinstance(unknown, int) for unknown in difference.terms) else difference
        least = -(1 << bits - 1) if is_signed else 0
        small, large = (
            form if form.terms else Form((form.constant - least) % (1 << bits) + least) for form in (small, large)
        )
        if self.interval(small)[1] >= least + (1 << bits) and (
            in_loop or not self.is_exact(small, compared.left, bits, is_signed)
        ):
            return None
        if in_loop:
            return large.plus(small, -1) if self.lower(large) >= least or is_room(large) else None
        if not (
            self.interval(large)[0] >= least or self.is_exact(large, compared.right, bits, is_signed) or is_room(large)
        ):
            return None
        return large.plus(small, -1)

    def _inequalities(self, facts: Facts) -> Iterator[Form]:
        for test in facts:
            compared = self.registers.program.comparison(test)
            if test in self.counting.implied:
                yield self.counting.implied[test]
            if compared and compared.equal is not False:
                left, right = self.expand(compared.left, compared.bits), self.expand(compared.right, compared.bits)
                if slack := self.slack(compared, left, right):
                    yield slack.plus(Form(-compared.gap))
                mirrored = compared._replace(left=compared.right, right=compared.left)
                if compared.equal and (slack := self.slack(mirrored, right, left)):
                    yield slack

    def _lemmas(self, unknown: Hashable) -> list[Form]:
        if isinstance(unknown, Loop):
            return self.counting.invariants.get(unknown, [])
        if not isinstance(unknown, Atom) or unknown.is_signed or unknown.op.kind not in (Kind.AND, Kind.SHR):
            return []
        op = unknown.op
        source, operand = op.args
        whole = self.expand(source, op.bits)
        if operand.kind is not Kind.CONST or not self.is_exact(whole, source, op.bits, False):
            return []
        if op.kind is Kind.SHR:
            dropped, most = whole.plus(variable(unknown), -(1 << operand.detail)), (1 << operand.detail) - 1
        else:
            dropped, most = whole.plus(variable(unknown), -1), ~operand.detail % (1 << op.bits)
        return [dropped, Form(most).plus(dropped, -1)] if unknown.bits >= op.bits else []

    def upper(self, form: Form) -> int:
        if self._known is None:
            self._known = [each for each in self._inequalities(self.facts) if each.terms][::-1]
        terms = tuple(form.terms.items())
        if terms not in self._bounds:
            self._tries = _MOST_TRIES
            self._bounds[terms] = self._upper(Form(0, form.terms), self._known, _DEPTH)
        return form.constant + self._bounds[terms]

    def lower(self, form: Form) -> int:
        return -self.upper(form.scaled(-1))

    def _upper(self, form: Form, known: list[Form], depth: int) -> int:
        best = self.interval(form)[1]
        self._tries -= 1
        for unknown, factor in form.terms.items() if depth and self._tries > 0 else ():
            for inequality in self._lemmas(unknown) + known:
                opposite = inequality.terms.get(unknown, 0)
                if factor * opposite < 0:
                    common = gcd(factor, opposite)
                    times = abs(opposite) // common
                    rest = form.scaled(times).plus(inequality, abs(factor) // common)
                    if len(rest.terms) <= len(form.terms) + 1:
                        unused = [each for each in known if each is not inequality]
                        best = min(best, self._upper(rest, unused, depth - 1) // times)
            if isinstance(unknown, Atom) and (cases := self._cases(unknown)):
                rest = form.plus(variable(unknown), -factor)
                best = min(
                    best, max(self._upper(rest.plus(arm, factor), known + more, depth - 1) for arm, more in cases)
                )
        return best

    def _cases(self, atom: Atom) -> list[tuple[Form, list[Form]]]:
        """For a value that is one of a few, as a minimum is: each of them, and what holds when it is chosen."""
        op = atom.op
        if atom.is_signed or atom.bits < 64 or self.registers[op].pointers:
            return []
        if op.kind is Kind.SELECT and (test := test_of(op.args[0])):
            arms: list[tuple[Op, Facts]] = [(op.args[1], {test: None}), (op.args[2], {negated(test): None})]
        else:
            arms = self._arms(op) if op.kind is Kind.PHI else []
        cases = []
        for arm, facts in arms:
            form = self.expand(arm, op.bits)
            if not (self.is_exact(form, arm, op.bits, False) or is_room(form)):
                return []
            cases.append((form, list(self._inequalities({test: None for test in facts if test not in self.facts}))))
        return cases


def is_room(form: Form) -> bool:
    """Whether it is a buffer's size less an index. An index that a context keeps is taken to lie within its buffer."""
    if form.constant <= 0 or len(form.terms) != 1:
        return False
    ((unknown, factor),) = form.terms.items()
    return factor < 0 and isinstance(unknown, Atom) and unknown.op.kind is Kind.LOAD
