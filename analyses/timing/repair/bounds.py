"""How often a loop with a secret exit must run so that every real run has left it (SC-Eliminator, 5.1).

A loop that also has a public count simply runs to that. Otherwise the loop is unrolled for an SMT solver, with whatever
it loads taken as arbitrary, until no input can keep it going. Failing that, the policy must state the bound.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from analyses.timing.program import Program, is_reload, only_source
from analyses.timing.registers import test_of
from analyses.timing.repair.site import Subject, Unrepairable
from lifter.graphs import postorder
from lifter.ir import Kind, Node, Op, source_of

MOST_ITERATIONS = 1024
_DEEPEST, _MOST_VALUES = 40, 30_000
_SOLVER_STEPS = 20_000_000
"""For one loop. It is Z3's resource count, so that the result does not depend on the machine's speed."""


class Bound(NamedTuple):
    exit: Node
    """A secret branch that every iteration passes."""
    stays: int
    """How often it may choose to stay."""
    is_proven: bool


class Bounds:
    def __init__(self, subject: Subject, secret: Collection[Node], stated: int | None, unproven: set[int]) -> None:
        """`unproven` collects the loops that the solver gave up on, so that no other branch has it try again."""
        self.subject, self.secret, self.stated, self.unproven = subject, secret, stated, unproven
        self._program = Program(subject.body, {})
        self._known: dict[Node, Bound | None] = {}

    def of(self, head: Node) -> Bound | None:
        """None if the loop needs no counter of ours."""
        if head not in self._known:
            self._known[head] = self._find(head, self.subject.body.loops[head])
        return self._known[head]

    def _find(self, head: Node, loop: set[Node]) -> Bound | None:
        flow = self.subject.flow
        exits = [node for node in flow.nodes if node in loop and not loop.issuperset(node.successors)]
        if not any(node in self.secret for node in exits):
            return None
        latches = [node for node in head.predecessors if node in loop]
        passed = [node for node in exits if all(flow.dominates(node, latch) for latch in latches)]
        if any(node not in self.secret and self._counts(node, head, loop) for node in passed):
            return None
        own = [node for node in passed if node in self.secret and node.depth == head.depth]
        if not own or not all(flow.dominates(head, node) for node in loop):
            raise Unrepairable("the loop has several ways in, or no exit that every iteration passes")
        if (address := self.subject.last(own[0])) not in self.unproven:
            if (stays := _Unrolling(self._program, head, loop).most_stays(own[0])) is not None:
                return Bound(own[0], stays, True)
            self.unproven.add(address)
        if self.stated is None:
            raise Unrepairable("no bound on the loop could be proven; state one as `loop_bound` in the policy")
        self.subject.require_all_callers_known("the bound of the loop")
        return Bound(own[0], self.stated, False)

    def _counts(self, exit_: Node, head: Node, loop: set[Node]) -> bool:
        """Whether it compares a value that moves in fixed steps with one that does not move."""
        test = test_of(exit_.ops[-1].args[0]) if exit_.ops and exit_.ops[-1].kind is Kind.BRANCH else None
        compared = test and self._program.comparison(test)
        if not compared:
            return False
        roots = [_root(compared.left, head)[0], _root(compared.right, head)[0]]
        moving = [op for op in roots if self.subject.flow.home.get(op) in loop]
        if len(moving) != 1 or moving[0] not in head.phis:
            return False
        again = [_root(arg, head) for arg, node in zip(moving[0].args, head.predecessors, strict=True) if node in loop]
        return all(root is moving[0] and moved for root, moved in again)


def _unsaved(op: Op, head: Node) -> Op:
    """A scan in the loop may borrow a register and give it back, which leaves phis that change nothing."""
    op = source_of(op)
    return (only_source(op) or only_source(op, head.phis) or op) if op.kind is Kind.PHI else op


def _root(op: Op, head: Node) -> tuple[Op, bool]:
    """The value that it is a constant away from, and whether it has moved."""
    moved = False
    while True:
        op = _unsaved(op, head)
        if op.kind in (Kind.ADD, Kind.SUB) and op.args[1].kind is Kind.CONST:
            moved = True
        elif op.kind not in (Kind.LOW, Kind.EXTEND):
            return op, moved
        op = op.args[0]


class _Unrolling:
    def __init__(self, program: Program, head: Node, loop: set[Node]) -> None:
        import z3  # it takes a while, and few loops need it

        self.z3, self.context = z3, z3.Context()
        self.program, self.head, self.loop, self.home = program, head, loop, program.flow.home
        self._values: dict[tuple[Op, int], Any] = {}
        self._running: dict[tuple[Node, int], Any] = {}
        self._stays: list[Any] = []
        self._depth = self._steps = 0

    def most_stays(self, exit_: Node) -> int | None:
        possible, impossible = 0, 1
        while self._may_stay(exit_, impossible):
            if impossible > MOST_ITERATIONS or len(self._values) > _MOST_VALUES or self._steps >= _SOLVER_STEPS:
                return None
            possible, impossible = impossible, 2 * impossible - (impossible > 2)
        while impossible - possible > 1 and self._steps < _SOLVER_STEPS:
            middle = impossible - 1 if impossible == 2 * possible - 1 else (possible + impossible) // 2
            possible, impossible = (middle, impossible) if self._may_stay(exit_, middle) else (possible, middle)
        return impossible - 1

    def _may_stay(self, exit_: Node, times: int) -> bool:
        inside = next(node for node in exit_.successors if node in self.loop)
        inputs = set(postorder(exit_.ops[-1:], lambda op: op.args if self.home.get(op) in self.loop else ()))
        for turn in range(len(self._stays), times):
            for phi in (each for each in self.head.phis if each in inputs):
                self._value(phi, turn)
            self._stays.append(self._chooses(exit_, inside, turn))
        solver = self.z3.SolverFor("QF_BV", ctx=self.context)
        solver.set("rlimit", _SOLVER_STEPS - self._steps)
        solver.add(*self._guards(), *self._stays[:times])
        answer = solver.check()
        self._steps = solver.statistics().get_key_value("rlimit count")  # the context's, so it adds up
        return bool(answer != self.z3.unsat)

    def _guards(self) -> list[Any]:
        """The branches that were taken to get to the loop."""
        flow = self.program.flow
        edges = [(node, [each for each in node.predecessors if not flow.dominates(node, each)]) for node in flow.nodes]
        return [
            self._chooses(ways[0], node, -1)
            for node, ways in edges
            if len(ways) == 1 and flow.dominates(node, self.head)
        ]

    def _chooses(self, node: Node, successor: Node, turn: int) -> Any:
        if not node.ops or node.ops[-1].kind is not Kind.BRANCH or node.successors[0] is node.successors[1]:
            return self.z3.BoolVal(True, self.context)
        return self._sized(node.ops[-1].args[0], 1, turn) == int(successor is node.successors[0])

    def _takes(self, node: Node, successor: Node, turn: int) -> Any:
        if (node, turn) not in self._running:
            ways = (
                [self._takes(each, node, turn) for each in node.predecessors if each.index < node.index]
                if node is not self.head
                else []
            )
            self._running[node, turn] = self.z3.Or(ways) if ways else self.z3.BoolVal(True, self.context)
        return self.z3.And(self._running[node, turn], self._chooses(node, successor, turn))

    def _sized(self, op: Op, bits: int, turn: int) -> Any:
        value = self._value(op, turn)
        return (
            self.z3.Extract(bits - 1, 0, value) if bits <= value.size() else self.z3.ZeroExt(bits - value.size(), value)
        )

    def _value(self, op: Op, turn: int) -> Any:
        """In that iteration. -1 stands for the time before the loop."""
        turn = turn if self.home.get(op) in self.loop else -1
        if (op, turn) not in self._values:
            self._depth += 1
            found = None if self._depth > _DEEPEST else (self._phi if op.kind is Kind.PHI else self._compute)(op, turn)
            self._depth -= 1
            name = f"v{len(self._values)}"
            self._values[op, turn] = self.z3.BitVec(name, op.bits, self.context) if found is None else found
        return self._values[op, turn]

    def _phi(self, op: Op, turn: int) -> Any:
        node = self.home[op]
        if (source := _unsaved(op, self.head)) is not op:
            return self._sized(source, op.bits, turn)
        arriving = list(zip(op.args, node.predecessors, strict=True))
        if node is self.head and not turn:
            starts = {arg for arg, before in arriving if before not in self.loop}
            return self._sized(starts.pop(), op.bits, -1) if len(starts) == 1 else None
        if turn < 0 or (node in self.program.body.loops and node is not self.head):
            return None
        turn -= node is self.head
        (arg, _), *others = [pair for pair in arriving if pair[1] in self.loop]
        value = self._sized(arg, op.bits, turn)
        for arg, before in others:
            value = self.z3.If(self._takes(before, node, turn), self._sized(arg, op.bits, turn), value)
        return value

    def _compute(self, op: Op, turn: int) -> Any:
        z3, kind, bits = self.z3, op.kind, op.bits
        if kind is Kind.CONST:
            return z3.BitVecVal(op.detail, bits, self.context)
        if kind is Kind.LOW or is_reload(op):
            return self._sized(op.args[-1], bits, turn)
        if kind is Kind.EXTEND:
            return z3.SignExt(bits - op.detail, self._sized(op.args[0], op.detail, turn))
        if kind is Kind.CONDITION:
            return self._condition(op, turn)
        if kind not in _RULES:
            return None
        return _RULES[kind](z3, op, *(self._sized(arg, bits, turn) for arg in op.args))

    def _condition(self, op: Op, turn: int) -> Any:
        z3, compared = self.z3, self.program.comparison((tuple(op.args), op.detail))
        if compared is None:
            return None
        left, right = (self._sized(each, compared.bits, turn) for each in (compared.left, compared.right))
        if compared.equal is not None:
            holds = (left == right) if compared.equal else (left != right)
        elif compared.is_signed:
            holds = (left < right) if compared.gap else (left <= right)
        else:
            holds = (z3.ULT if compared.gap else z3.ULE)(left, right)
        return z3.If(holds, z3.BitVecVal(1, 1, self.context), z3.BitVecVal(0, 1, self.context))


def _insert(_: Any, op: Op, old: Any, new: Any) -> Any:
    lowest, width = op.detail
    mask = (1 << width) - 1 << lowest
    return old & ~mask | new << lowest & mask


_RULES: dict[Kind, Any] = {
    Kind.ADD: lambda z3, op, a, b: a + b,
    Kind.SUB: lambda z3, op, a, b: a - b,
    Kind.MUL: lambda z3, op, a, b: a * b,
    Kind.AND: lambda z3, op, a, b: a & b,
    Kind.OR: lambda z3, op, a, b: a | b,
    Kind.XOR: lambda z3, op, a, b: a ^ b,
    Kind.SHL: lambda z3, op, a, b: a << (b & 255),
    Kind.SHR: lambda z3, op, a, b: z3.LShR(a, b & 255),
    Kind.SAR: lambda z3, op, a, b: a >> (b & 255),
    Kind.SELECT: lambda z3, op, condition, a, b: z3.If(condition & 1 == 1, a, b),
    Kind.INSERT: _insert,
}
