"""Takes the interpreter through one function to a fixpoint.

Each loop is brought to rest before what follows it, and starts afresh whenever an outer loop comes round. A short loop
is followed one iteration at a time, a counted one gets its ranges from `analyses.timing.induction`, and any other is
widened and then narrowed.
"""

from analyses.timing.blocks import Blocks, State
from analyses.timing.conditions import meet
from analyses.timing.demand import Demand
from analyses.timing.flow import Loop
from analyses.timing.induction import Induction
from analyses.timing.interpreter import Record
from analyses.timing.registers import test_of
from analyses.timing.values import PUBLIC, Value, join, resize
from lifter.ir import Condition, Kind, Node, Op
from lifter.solver import BudgetSpent

_MOST_ROUNDS = 64
_MOST_UNROLLED = 80
_MOST_UNDECIDED = 20
"""Iterations of an unrolled loop that may or may not be the last."""
_SHORT = 2000
"""Operations that a counted loop may run in all, and still be unrolled."""
_SMALL = 1 << 24
_LONGEST_TRIAL = 30_000
_PATIENCE_WITH_PASSES, _PATIENCE_WITH_PICKS = 16, 4


class Walk(Blocks):
    def run(self) -> State | None:
        """The state on return."""
        start, *rest = self.flow.order
        assert isinstance(start, Node)
        self._block(start, State({}, {}, {}, []))
        self._parts(rest)
        ends = [self._along(node, None) for node in self.flow.returns if None in self._leaving.get(node, ())]
        if not ends:
            return None
        parted = [
            each for each in self.divergences.values() if len(each.controlled.intersection(self.flow.returns)) > 1
        ]
        return self._meet(ends, parted, [None] * len(ends[0].phis))

    def _parts(self, parts: list[Node | Loop]) -> None:
        for part in parts:
            if isinstance(part, Loop):
                self._loop(part)
            else:
                self._block(part, self._arrive(part, part.predecessors))

    def _loop(self, loop: Loop) -> None:
        self._forget(loop)
        entry = self._arrive(loop.head, loop.head.predecessors)
        if entry is None and loop.is_natural:
            return
        counted = self._count(loop, entry) if entry and loop.is_natural else {}
        if entry and self._is_worth_unrolling(loop):
            if self._unroll(loop, entry):
                return
            self.endless.add(loop)
            self._forget(loop)
            counted = self._count(loop, entry)
        reached = self._iterate(loop, counted, {})
        arriving = self._arrive(loop.head, loop.head.predecessors)
        if reached and arriving and (narrowed := self._narrowed(loop, reached, arriving)):
            self._forget(loop)  # stores at the widened addresses have spoilt memory
            self._iterate(loop, counted, narrowed)

    def _is_worth_unrolling(self, loop: Loop) -> bool:
        counting, ops = self.interpreter.counting, [op for node in loop.nodes for op in node.ops]
        if not loop.is_natural or loop in self.endless or _calls(loop):
            return False
        last = counting.last[loop]
        if loop in counting.bounded and _only_reads_vectors(ops):
            return False
        return loop not in counting.bounded or (last < _MOST_UNDECIDED and last * len(ops) < _SHORT * _patience(loop))

    def _unroll(self, loop: Loop, entry: State) -> bool:
        """Whether the loop came to an end. Its values, records and exits then cover all iterations."""
        counting, start = self.interpreter.counting, self.steps
        inside = [op for node in loop.nodes for op in (*node.phis, *node.ops)]
        latches = [node for node in loop.head.predecessors if node in loop.nodes]
        values: dict[Op, Value] = {}
        records: dict[Node, Record] = {}
        exits: dict[Node, dict[Node | None, State]] = {}
        state: State | None = entry
        undecided, longest = 0, _LONGEST_TRIAL * _patience(loop)
        for iteration in range(counting.last[loop] + 1):
            counting.forget(loop.head.phis)
            self._block(loop.head, state)
            self._parts(loop.rest)
            self._add_iteration(loop, values, records)
            undecided += self._add_exits(loop, entry, exits)
            if undecided and loop not in counting.bounded and not self._may_end_soon(loop):
                return False
            state = self._arrive(loop.head, latches)
            if state is None:
                break
            if iteration == _MOST_UNROLLED or undecided > _MOST_UNDECIDED or self.steps - start > longest:
                return False
            outer = {op: value for op, value in state.sharper.items() if self.flow.home.get(op) not in loop.nodes}
            state = state._replace(sharper=outer, facts=entry.facts)
        self._forget(loop)
        counting.forget(inside)
        self.values.update(values)
        self.records |= records
        self._leaving |= exits
        return True

    def _may_end_soon(self, loop: Loop) -> bool:
        """Whether some way out compares small numbers."""
        for node in loop.nodes & self.records.keys():
            leaves = node.ops and node.ops[-1].kind is Kind.BRANCH and not loop.nodes.issuperset(node.successors)
            test = test_of(node.ops[-1].args[0]) if leaves else None
            if test and (compared := self.program.comparison(test)):
                operands = (self.interpreter.registers[op] for op in (compared.left, compared.right))
                if all(_is_bounded(resize(value, compared.bits)) for value in operands):
                    return True
        return False

    def _add_iteration(self, loop: Loop, values: dict[Op, Value], records: dict[Node, Record]) -> None:
        for node in loop.nodes & self.records.keys():
            records.setdefault(node, Record()).include(self.records[node])
            for op in (*node.phis, *node.ops):
                if value := self.values.get(op):
                    values[op] = join(values.get(op, value), value)

    def _add_exits(self, loop: Loop, entry: State, exits: dict[Node, dict[Node | None, State]]) -> bool:
        """Also keeps the edges to phis, for `_by_way_of`. Says whether this iteration may be the last."""
        edges = [(node, to) for node in loop.nodes for to in self._leaving.get(node, ())]
        taken = [(node, to) for node, to in edges if to not in loop.nodes]
        meetings = [
            (node, to) for node, to in edges if to and to in loop.nodes and to.phis and to not in self.flow.heads
        ]
        now = {op: self.values[op] for op in (*loop.head.phis, *self.flow.escaping(loop)) if op in self.values}
        for node, to in taken + meetings:
            state = self._leaving[node][to]
            state = State({} if to in loop.nodes else state.memory, now | state.sharper, entry.facts, state.phis)
            earlier = exits.setdefault(node, {}).get(to)
            exits[node][to] = self._merge(earlier, state) if earlier else state
        return any(to in self.flow.returning for _, to in taken)

    def _forget(self, loop: Loop) -> None:
        for node in loop.nodes:
            self._leaving.pop(node, None)
            self.records.pop(node, None)

    def _count(self, loop: Loop, entry: State) -> dict[Op, Value]:
        starts = {}
        general = {op: self.values[op] for op in entry.sharper}
        self.values.update(entry.sharper)
        outside = [
            index for index, node in enumerate(loop.head.predecessors) if loop.head in self._leaving.get(node, ())
        ]
        for phi, value in zip(loop.head.phis, entry.phis, strict=True):
            first, *others = {phi.args[index]: None for index in outside}
            starts[phi] = Op(Kind.ENTRY, phi.bits, [], None, phi.address) if others else first
            if others:
                self.values[starts[phi]] = value
        self.interpreter.enter({}, entry.facts)
        counted = Induction(self.interpreter.prover, loop, starts).values()
        self.values.update(general)
        return counted

    def _iterate(self, loop: Loop, counted: dict[Op, Value], narrowed: dict[Op, Value]) -> State | None:
        state, divergences, patience = None, -1, 0 if _calls(loop) else 1
        widths = [
            max((arg.bits for arg in phi.args if self.flow.home.get(arg) in loop.nodes), default=0)
            for phi in loop.head.phis
        ]
        widths = [min(max(width, 32), 64) for width in widths]
        for round_ in range(_MOST_ROUNDS):
            arriving = self._arrive(loop.head, loop.head.predecessors)
            if arriving:
                pairs = zip(loop.head.phis, arriving.phis, strict=True)
                arriving = arriving._replace(
                    phis=[narrowed.get(phi) or self._counted(phi, value, counted) for phi, value in pairs]
                )
            if state and arriving:
                arriving = self._merge(state, arriving, widths if round_ > patience else None)
            if round_ and (arriving or state) == state and divergences == len(self.divergences):
                return state
            state, divergences = arriving or state, len(self.divergences)
            self._block(loop.head, state)
            self._parts(loop.rest)
        raise BudgetSpent

    def _counted(self, phi: Op, arriving: Value, counted: dict[Op, Value]) -> Value:
        if phi not in counted:
            return arriving
        if self.interpreter.counting.recurrences[phi].bits == 32 and arriving.maybe >> 32:
            return PUBLIC._replace(secret=arriving.secret >> 32 << 32 | counted[phi].secret, half=counted[phi])
        return counted[phi]

    def _narrowed(self, loop: Loop, reached: State, arriving: State) -> dict[Op, Value]:
        """Phis that widening took further than the loop's own tests let them go."""
        narrowed = {}
        for phi, wide, tight in zip(loop.head.phis, reached.phis, arriving.phis, strict=True):
            if (
                self.program.demands[phi] is Demand.CONTROL
                and wide != tight
                and _is_bounded(tight)
                and not _is_bounded(wide)
            ):
                bits = (wide.maybe | tight.maybe).bit_length()
                narrowed[phi] = meet(resize(wide, bits), resize(tight, bits), bits) or wide
        return narrowed


def _only_reads_vectors(ops: list[Op]) -> bool:
    """As a pass over a table does. Its iterations have nothing to tell apart."""
    accesses = [op for op in ops if op.kind is Kind.LOAD or op.kind is Kind.STORE]
    return bool(accesses) and all(op.kind is Kind.LOAD and op.bits >= 128 for op in accesses)


def _patience(loop: Loop) -> int:
    """A loop that was worth unrolling still is once a repair has made it read whole tables."""
    inner = [part for part in loop.rest if isinstance(part, Loop)]
    if any(_only_reads_vectors([op for node in each.nodes for op in node.ops]) for each in inner):
        return _PATIENCE_WITH_PASSES
    selects = (op for node in loop.nodes for op in node.ops if op.kind is Kind.SELECT)
    tests = (test_of(op.args[0]) for op in selects if any(arm.kind is Kind.LOAD for arm in op.args[1:]))
    picks = any(test and test[1] in (Condition.E, Condition.NE) for test in tests)
    return max([_PATIENCE_WITH_PICKS if picks else 1, *map(_patience, inner)])


def _calls(loop: Loop) -> bool:
    return any(op.kind is Kind.CALL for node in loop.nodes for op in node.ops)


def _is_bounded(value: Value) -> bool:
    if value.pointers:
        return all(each.high - each.low < _SMALL for each in value.pointers)
    return max(-value.low, value.high) < _SMALL or value.low == value.high
