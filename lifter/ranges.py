"""Bounds on values that hold along every path of the control-flow graph, whichever way its branches really go.

No branch condition is consulted, so a bound is as true on a wrong path as on the right one. A value that a loop moves
in small steps has no bound on that side, but it cannot jump either: it is said to creep.
"""

from typing import NamedTuple

from lifter.ir import Body, Kind, Op, signed, source_of

LARGEST_STEP = 1 << 16
_DEEPEST = 150


class Range(NamedTuple):
    """`base` plus a number from `low` to `high`, or beyond them on a side where it creeps."""

    base: Op | None
    low: int
    high: int
    down: bool = False
    up: bool = False
    narrow: bool = False
    """It went through 32-bit arithmetic, so it holds only if it turns out to be a small number."""

    def plus(self, other: "Range") -> "Range":
        return Range(
            self.base or other.base,
            self.low + other.low,
            self.high + other.high,
            self.down or other.down,
            self.up or other.up,
            self.narrow or other.narrow,
        )

    @property
    def is_small_number(self) -> bool:
        return self.base is None and self.low >= 0 and not self.down and self.high < 1 << 31


class Ranges:
    def __init__(self, body: Body) -> None:
        self.frame = body.frame
        self._relative: dict[Op, Range] = {}
        self._depth = 0
        # A loop's phi must be seen before those of the loops inside it.
        self._loop_phis = [phi for node in body.nodes if node in body.loops for phi in node.phis if phi.bits == 64][
            ::-1
        ]

    def of(self, op: Op) -> Range:
        """A value that nothing is known about is its own base."""
        if op not in self.frame:
            while self._loop_phis:
                self._of(self._loop_phis.pop())
        found = self._of(op)
        return Range(op, 0, 0) if found.narrow else found

    def anchor(self, op: Op) -> Range:
        """Where a stack anchor lies, relative to an earlier one."""
        return self._evaluate(op)

    def _of(self, op: Op) -> Range:
        if place := self.frame.get(op):
            return Range(place.anchor, place.offset, place.offset)
        found = self._relative.get(op)
        if found is None:
            if self._depth > _DEEPEST:
                return Range(op, 0, 0)
            self._depth += 1
            self._relative[op] = Range(op, 0, 0)  # what a cycle through a phi finds
            found = self._relative[op] = self._evaluate(op)
            self._depth -= 1
        while found.base is not None and found.base is not op and found.base.kind is Kind.PHI:
            outer = self._relative.get(found.base)
            if outer is None or outer.base is found.base or found.base in self.frame:
                break
            found = outer.plus(found._replace(base=None))
        return found._replace(narrow=False) if found.narrow and found.is_small_number else found

    def _evaluate(self, op: Op) -> Range:
        if source_of(op) is not op:
            return self._of(source_of(op))
        if op.kind is Kind.CONST:
            return Range(None, signed(op.detail), signed(op.detail))
        found = self._combine(op) if op.bits <= 64 else None
        if found is not None and op.bits == 32 and not found.is_small_number:
            found = found._replace(narrow=True) if found.base and found.base.kind is Kind.PHI else None
        elif found is not None and op.bits < 32 and (not found.is_small_number or found.up or found.high >> op.bits):
            found = None
        return found or (Range(None, 0, (1 << op.bits) - 1) if op.bits <= 16 else Range(op, 0, 0))

    def _combine(self, op: Op) -> Range | None:
        match op.kind:
            case Kind.PHI:
                return self._join(op, op.args)
            case Kind.SELECT:
                return self._join(op, op.args[1:])
            case Kind.LOW:
                return self._of(op.args[0])
            case Kind.LOAD if len(op.args) == 2:
                return self._of(op.args[1])
            case Kind.EXTEND if op.detail == 32:
                return self._of(op.args[0])._replace(narrow=True)
            case Kind.ADD | Kind.SUB | Kind.MUL | Kind.SHL | Kind.SHR | Kind.AND:
                right = op.args[1]
                number = signed(right.detail, op.bits) if right.kind is Kind.CONST else None
                return self._arithmetic(op, self._of(right) if number is None else Range(None, number, number))
        return None

    def _arithmetic(self, op: Op, right: Range) -> Range | None:
        if op.kind is Kind.AND and right.is_small_number and not right.up:
            return Range(None, 0, right.high)
        left = self._of(op.args[0])
        if op.kind is Kind.ADD and (left.base is None or right.base is None):
            return left.plus(right)
        if right.base is not None:
            return None
        if op.kind is Kind.SUB:
            return left.plus(Range(None, -right.high, -right.low, right.up, right.down))
        if right.low != right.high or right.up or right.down:
            return None
        if op.kind is Kind.AND and -LARGEST_STEP <= right.low < 0:
            return left._replace(low=left.low + right.low + 1)
        if op.kind is Kind.SHR and 0 <= right.low < op.bits:
            if left.is_small_number:
                return left._replace(low=left.low >> right.low, high=left.high >> right.low)
            return Range(None, 0, (1 << op.bits - right.low) - 1) if op.bits - right.low <= 16 else None
        factor = {Kind.MUL: right.low, Kind.SHL: 1 << (right.low & 63)}.get(op.kind, 0)
        if left.base is None and 0 < factor <= 4096:
            return left._replace(low=left.low * factor, high=left.high * factor)
        return None

    def _join(self, op: Op, args: list[Op]) -> Range | None:
        ranges = [self._of(arg) for arg in args]
        starts = [found for found in ranges if found.base is not op]
        steps = [found for found in ranges if found.base is op]
        if not starts or any(found.base is not starts[0].base for found in starts):
            return None
        if any(max(-step.low, step.high) > LARGEST_STEP for step in steps):
            return None
        return Range(
            starts[0].base,
            min(found.low for found in starts),
            max(found.high for found in starts),
            any(found.down for found in ranges) or any(step.low < 0 for step in steps),
            any(found.up for found in ranges) or any(step.high > 0 for step in steps),
            any(found.narrow for found in ranges),
        )


UNBOUNDED = 1 << 62


def stack_extent(ranges: Ranges, body: Body, anchor: Op, depth: int = 0) -> tuple[int, int]:
    """The lowest and highest that an anchor can be, relative to rsp at entry."""
    if anchor is body.stack_pointer:
        return 0, 0
    found = ranges.anchor(anchor)
    lowered = anchor.kind is Kind.SUB and found.base is anchor  # an `alloca`, whose size is never negative
    if lowered:
        found = ranges.of(anchor.args[0])._replace(down=True)
    place = body.frame.get(found.base) if found.base is not None and found.base is not anchor else None
    if place is not None and depth < 16:
        low, high = stack_extent(ranges, body, place.anchor, depth + 1)
        return -UNBOUNDED if found.down else low + found.low, UNBOUNDED if found.up else high + found.high
    if anchor.kind is Kind.PHI and depth < 16:
        return -UNBOUNDED, _highest_of_merge(body, ranges, anchor, depth)
    return -UNBOUNDED, UNBOUNDED


def _highest_of_merge(body: Body, ranges: Ranges, phi: Op, depth: int) -> int:
    highest = -UNBOUNDED
    for arg in phi.args:
        place = body.frame.get(arg)
        if place is None or (place.anchor is phi and place.offset > 0):
            return UNBOUNDED
        if place.anchor is not phi:
            highest = max(highest, stack_extent(ranges, body, place.anchor, depth + 8)[1] + place.offset)
    return highest
