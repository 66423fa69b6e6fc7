"""Counted loops: which phis advance by a fixed step, and how many times.

With the count known, every such phi has its final range before the body is first looked at. That is what keeps a
store through a moving pointer inside its array, where widening would let it run over the fields behind.
"""

from collections.abc import Iterator

from analyses.timing import arithmetic
from analyses.timing.conditions import Comparison, Test, meet, within
from analyses.timing.flow import Loop
from analyses.timing.linear import MOST_ITERATIONS, Form, Prover, Recurrence, linear_step, variable
from analyses.timing.program import only_source
from analyses.timing.registers import negated, test_of
from analyses.timing.values import Value, constant, number, resize, sole_pointer
from lifter.ir import Kind, Node, Op


class Induction:
    """For one arrival at a natural loop. `starts` has an operation for the first value of each of its phis."""

    def __init__(self, prover: Prover, loop: Loop, starts: dict[Op, Op]) -> None:
        self.prover, self.loop, self.starts = prover, loop, starts
        self.counting = prover.counting
        self.flow = prover.registers.program.flow
        self.latches = [node for node in loop.head.predecessors if node in loop.nodes]
        self._forms: dict[tuple[Op, int], Form | None] = {}

    def values(self) -> dict[Op, Value]:
        """Of the phis whose range follows from the count."""
        counting, loop = self.counting, self.loop
        counting.forget(loop.head.phis)
        counting.bounded.discard(loop)
        found = {}
        for phi in loop.head.phis:
            if recurrence := self._recurrence(phi):
                found[phi] = recurrence
        counting.last[loop], counting.invariants[loop] = MOST_ITERATIONS, []
        exits = list(self._exits())
        for node, test in exits:
            counting.implied.pop(test, None)
            if test and all(self.flow.dominates(node, latch) for latch in self.latches):
                self._bound(test, found, len(exits) == 1)
        counting.recurrences |= found
        return {phi: value for phi, recurrence in found.items() if (value := self._value(recurrence))}

    def _expand(self, op: Op, bits: int) -> Form | None:
        """In terms of the loop's phis and of what does not change in it. Its own values are not known yet."""
        if (op, bits) not in self._forms:
            self._forms[op, bits] = None  # an inner loop may lead back here
            self._forms[op, bits] = self._expand_once(op, bits)
        return self._forms[op, bits]

    def _expand_once(self, op: Op, bits: int) -> Form | None:
        if self.flow.home.get(op) not in self.loop.nodes:
            return self.prover.expand(op, bits) if op.kind is Kind.CONST or op in self.prover.registers.values else None
        if op in self.starts:
            return variable(op)
        if op.kind is Kind.PHI:
            if only := only_source(op, self.starts):
                return self._expand(only, bits)
            first, *others = (self._expand(arg, bits) for arg in op.args)
            return first if all(other == first for other in others) else None
        if op.bits < bits:
            return None
        return linear_step(self.prover.registers, op, bits, lambda arg: self._expand(arg, bits))

    def _recurrence(self, phi: Op) -> Recurrence | None:
        again = [
            arg for arg, node in zip(phi.args, self.loop.head.predecessors, strict=True) if node in self.loop.nodes
        ]
        for bits in (64, 32) if phi.bits <= 64 else ():
            form, *others = (self._expand(arg, bits) for arg in again)
            if bits <= phi.bits and form and form.terms == {phi: 1} and all(other == form for other in others):
                return Recurrence(self.loop, self.starts[phi], form.modulo(bits).constant, bits)
        return None

    def _exits(self) -> Iterator[tuple[Node, Test | None]]:
        """The nodes that can leave the loop, each with the test under which it does not."""
        for node in sorted(self.loop.nodes, key=lambda node: node.index):
            leaving = [each for each in node.successors if each not in self.loop.nodes]
            branch = node.ops[-1] if node.ops and node.ops[-1].kind is Kind.BRANCH else None
            if any(each in self.flow.returning or node not in self.flow.returning for each in leaving):
                test = test_of(branch.args[0]) if branch else None
                yield node, test and (test if node.successors[0] in self.loop.nodes else negated(test))

    def _at_start(self, op: Op, bits: int, found: dict[Op, Recurrence]) -> tuple[Form, int] | None:
        """Its value in the first iteration, and its step."""
        form = self._expand(op, bits)
        if form is None:
            return None
        step = 0
        for phi in self.loop.head.phis:
            if factor := form.terms.get(phi):
                if phi not in found or found[phi].bits < bits:
                    return None
                form = form.plus(variable(phi), -factor).plus(self.prover.expand(self.starts[phi], bits), factor)
                step += factor * found[phi].step
        return form.modulo(bits), Form(step).modulo(bits).constant

    def _bound(self, test: Test, found: dict[Op, Recurrence], only_exit: bool) -> None:
        compared = self.prover.registers.program.comparison(test)
        if compared is None or compared.equal or compared.bits < 32:
            return
        left, right = (self._at_start(op, compared.bits, found) for op in (compared.left, compared.right))
        if left is None or right is None or left[1] == right[1]:
            return
        step = left[1] - right[1]
        if compared.equal is None:
            room = self._room_while_ordered(compared, left[0], right[0], step)
        else:
            room = self._room_while_different(right[0].plus(left[0], -1), step, compared.bits, only_exit)
        if room is None:
            return
        # The test passes in the iterations for which `room - step * counter` is not negative.
        loop, step = self.loop, abs(step)
        room = room.plus(Form(-(self.prover.residue(room, step) or 0)))
        self.counting.last[loop] = min(self.counting.last[loop], max(0, self.prover.upper(room) // step + 1))
        self.counting.bounded.add(loop)
        self.counting.implied[test] = room.plus(variable(loop, -step))
        if compared.equal is False or self.prover.lower(room) >= -step:
            self.counting.invariants[loop].append(self.counting.implied[test].plus(Form(step)))

    def _room_while_ordered(self, compared: Comparison, small: Form, large: Form, step: int) -> Form | None:
        """A counter of 32 bits or more is taken not to wrap around its limit."""
        slack = self.prover.slack(compared, small, large, in_loop=True) if step > 0 else None
        return slack and slack.plus(Form(-compared.gap))

    def _room_while_different(self, distance: Form, step: int, bits: int, only_exit: bool) -> Form | None:
        """A loop with no other way out is taken to reach its limit, and not to pass it and wrap around."""
        distance = distance.scaled(1 if step > 0 else -1).modulo(bits)
        if any(isinstance(unknown, int) for unknown in distance.terms):
            return None
        if not distance.terms:
            distance = Form(distance.constant % (1 << bits))
        residue, (lowest, highest) = self.prover.residue(distance, abs(step)), self.prover.interval(distance)
        if (
            residue
            or highest < 0
            or (lowest <= -(1 << bits - 1) and distance.constant <= 0 and highest == distance.constant)
        ):
            return None
        if only_exit or (residue == 0 and self.prover.lower(distance) >= 0):
            return distance.plus(Form(-abs(step)))
        return None

    def _value(self, recurrence: Recurrence) -> Value | None:
        bits, last = recurrence.bits, self.counting.last[self.loop]
        start = resize(self.prover.registers[recurrence.start], bits)
        if (
            last == MOST_ITERATIONS
            and recurrence.step
            and not start.pointers
            and not self.counting.invariants[self.loop]
        ):
            return None
        size = abs(recurrence.step)
        advance = arithmetic.multiply(number(bits, 0, last), constant(size), bits)
        value = (arithmetic.add if recurrence.step > 0 else arithmetic.subtract)(start, advance, bits)
        form = self.prover.expand(recurrence.start, bits).plus(variable(self.loop, recurrence.step))
        if not size or not last or value.secret:
            return value
        if only := sole_pointer(value):
            form = form.plus(variable(only.base), -1)
            return within(value, only, self.prover.lower(form), self.prover.upper(form)) or value
        low, high = self.prover.lower(form), self.prover.upper(form)
        return (meet(value, number(bits, low, high), bits) if low <= high and not value.pointers else None) or value
