"""Runs blocks, and carries the abstract state along the edges between them.

Control dependence (SC-Eliminator, 4.1) is applied where paths that parted at a secret branch meet again, or leave a
loop that it may end: whatever differs between them there, in registers or in memory, is secret.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from analyses.timing.conditions import may_agree
from analyses.timing.flow import Divergence, Loop
from analyses.timing.interpreter import Interpreter, Record
from analyses.timing.memory import Memory, concealed, merge_memory
from analyses.timing.objects import Objects
from analyses.timing.program import Program
from analyses.timing.registers import Facts, negated, test_of
from analyses.timing.values import (
    DATA,
    PUBLIC,
    Value,
    conceal,
    join,
    sole_pointer,
    widen,
)
from lifter.ir import Kind, Node, Op
from lifter.registers import Location


class State(NamedTuple):
    memory: Memory
    sharper: dict[Op, Value]
    """Values of which the branches taken so far say more."""
    facts: Facts
    phis: list[Value]
    """For the block that is about to run; at a return, the results."""


class Blocks:
    def __init__(
        self,
        program: Program,
        objects: Objects,
        call: Callable[[Interpreter, Op], dict[Location, Value] | None],
        spend: Callable[[int], None],
        tracks_control: bool,
    ) -> None:
        self.program, self.flow, self.spend, self.tracks_control = program, program.flow, spend, tracks_control
        self.interpreter = Interpreter(program, objects, call, self._arms)
        self.values = self.interpreter.values
        self.records: dict[Node, Record] = {}
        self.divergences = self.interpreter.divergences
        self.endless: set[Loop] = set()
        """Loops that unrolling did not bring to an end."""
        self.steps = 0
        self._told_apart: dict[Op, dict[Node, None]] = {}
        """By value: the meetings of paths on which it differs."""
        self._leaving: dict[Node, dict[Node | None, State]] = {}

    def _arms(self, phi: Op) -> list[tuple[Op, Facts]]:
        node = self.flow.home[phi]
        if node in self.flow.heads:
            return []
        edges = [self._leaving.get(before, {}).get(node) for before in node.predecessors]
        return [(arg, edge.facts) for arg, edge in zip(phi.args, edges, strict=True) if edge]

    def _arrive(self, node: Node, predecessors: list[Node]) -> State | None:
        open_edges = [before for before in predecessors if node in self._leaving.get(before, ())]
        states = [self._along(before, node) for before in open_edges]
        if len(states) < 2:
            return states[0] if states else None
        parted = [each for each in self.divergences.values() if node in each.joins]
        if node.phis and node not in self.flow.heads:
            first, last = states[0].sharper, states[-1].sharper
            for op in (*node.phis, *(op for op in first if op in last and first[op] != last[op])):
                self._told_apart.setdefault(op, {})[node] = None
        same = [phi.args[0] if parted and len(set(phi.args)) == 1 else None for phi in node.phis]
        return self._meet(states, parted, same)

    def _along(self, before: Node, node: Node | None) -> State:
        state = self._leaving[before][node]
        for divergence in self.divergences.values():
            if before in divergence.cycle and node not in divergence.cycle:
                state = self._after_secret_loop(state, divergence, before, node)
        return state

    def _after_secret_loop(self, state: State, divergence: Divergence, before: Node, node: Node | None) -> State:
        escaping = [op for op in divergence.escaping if op in self.values and op not in self.program.body.frame]
        sharper = state.sharper | {op: conceal(state.sharper.get(op) or self.values[op]) for op in escaping}
        operands = self._operands(before, node)
        phis = [conceal(value) if op in escaping else value for op, value in zip(operands, state.phis, strict=True)]
        return State(self._conceal_writes(state.memory, divergence.cycle), sharper, state.facts, phis)

    def _conceal_writes(self, memory: Memory, nodes: set[Node]) -> Memory:
        written: dict[int, int] = {}
        for node in nodes & self.records.keys():
            for write in self.records[node].writes:
                written[write.base] = written.get(write.base, 0) | write.written
        return {base: concealed(each, written[base]) if base in written else each for base, each in memory.items()}

    def _meet(self, states: list[State], parted: list[Divergence], same: list[Op | None]) -> State:
        """`same` has, for each phi that only passes one value on, that value."""
        state = states[0]
        for other in states[1:]:
            state = self._merge(state, other)
        if not parted:
            return state
        memory = self._conceal_writes(state.memory, {node for each in parted for node in each.controlled})
        phis = [
            value if op and not self.values[op].secret else conceal(value)
            for op, value in zip(same, state.phis, strict=True)
        ]
        return state._replace(memory=memory, phis=phis)

    def _merge(self, first: State, second: State, widths: list[int] | None = None) -> State:
        """With the `widths` of the phis, it widens."""
        sharper = {}
        for op, value in first.sharper.items():
            if other := second.sharper.get(op):
                both = sharper[op] = join(value, other) if widths is None else widen(value, other)
                if both is not value and self.values[op].secret:  # each side of a secret branch may have known it
                    sharper[op] = both._replace(secret=both.secret | self.values[op].secret & both.maybe & ~both.ones)
        facts = (
            first.facts if first.facts is second.facts else {test: None for test in first.facts if test in second.facts}
        )
        phis = list(
            map(join, first.phis, second.phis) if widths is None else map(widen, first.phis, second.phis, widths)
        )
        return State(merge_memory(first.memory, second.memory, widths is not None), sharper, facts, phis)

    def _block(self, node: Node, state: State | None) -> None:
        self._leaving[node] = {}
        if state is None:
            self.records.pop(node, None)
            return
        self.steps += (steps := len(node.ops) + len(node.phis) + 1)
        self.spend(steps)
        values, interpreter = self.values, self.interpreter
        general = {op: values[op] for op in state.sharper}
        values.update(state.sharper)
        values.update(zip(node.phis, state.phis, strict=True))
        for phi in node.phis:
            if phi in self.program.anchors:
                interpreter.place_on_stack(phi)
        interpreter.enter(state.memory, state.facts)
        self.records[node] = interpreter.record
        if interpreter.run(node):
            self._leave(node, state._replace(memory=interpreter.memory))
        elif node.successors and self.program.body.function.blocks[node.label].landing_pad is not None:
            self._send(node, node.successors[-1], state._replace(memory=interpreter.memory), {})
        values.update(general)

    def _leave(self, node: Node, state: State) -> None:
        last = node.ops[-1] if node.ops else None
        kind = last and last.kind
        successors: list[Node | None] = [None] if kind is Kind.RETURN else [*node.successors]
        if last and kind in (Kind.BRANCH, Kind.SWITCH):
            chooser = self.values[last.args[0]]
            if chooser.secret and self.tracks_control and node not in self.divergences:
                self.divergences[node] = self.flow.divergence(node)
            if kind is Kind.BRANCH and successors[0] is not successors[1]:
                self._branch(node, last.args[0], state)
                return
            if (only := sole_pointer(chooser)) and only.base == DATA and only.low == only.high:
                successors = [each for each in node.successors if each.label == only.low] or successors
        for successor in successors:
            self._send(node, successor, state, {})

    def _branch(self, node: Node, condition: Op, state: State) -> None:
        test, chooser = test_of(condition), self.values[condition]
        for successor, taken in zip(node.successors, (1, 0), strict=True):
            if chooser.low == chooser.high != taken:
                continue
            if test is None:
                self._send(node, successor, state, {})
                continue
            holds = test if taken else negated(test)
            if (sharper := self.interpreter.registers.assuming(holds, node)) is not None:
                sharper |= {} if chooser.secret else self._by_way_of(node, sharper)
                memory = state.memory if chooser.secret else self._sharpen_memory(node, state.memory, sharper)
                self._send(node, successor, state._replace(memory=memory, facts=state.facts | {holds: None}), sharper)

    def _by_way_of(self, node: Node, sharper: dict[Op, Value]) -> dict[Op, Value]:
        """A test that repeats an earlier one tells which way control came, and so which values the phis there took."""
        found: dict[Op, Value] = {}
        for op, value in [(self._spilled(op), value) for op, value in sharper.items()]:
            for meeting in self._told_apart.get(op, ()):
                if not self.flow.dominates(meeting, node) or any(
                    meeting in each.joins for each in self.divergences.values()
                ):
                    continue
                states = [
                    self._along(each, meeting)
                    for each in meeting.predecessors
                    if meeting in self._leaving.get(each, ())
                ]
                index = meeting.phis.index(op) if self.flow.home.get(op) is meeting and op.kind is Kind.PHI else None
                possible = [
                    each
                    for each in states
                    if may_agree(value, each.sharper.get(op, value) if index is None else each.phis[index])
                ]
                if 0 < len(possible) < len(states) and (index is not None or self.flow.home.get(op) is not meeting):
                    joined = zip(meeting.phis, zip(*(each.phis for each in possible), strict=True), strict=True)
                    found |= {
                        phi: reduce(join, values)
                        for phi, values in joined
                        if self.values[phi].secret or self.values[phi].pointers
                    }
        return {phi: value for phi, value in found.items() if phi not in sharper and phi not in self.program.anchors}

    def _spilled(self, load: Op) -> Op:
        """What a load from the frame gives back, if no write through a pointer has come between. Or else itself."""
        store = self.program.only_store(load)
        if store is None:
            return load
        home = self.flow.home[store]
        own = (
            next((write for write in self.records[home].writes if write.by is store), None)
            if home in self.records
            else None
        )
        later = (
            write for node, record in self.records.items() if self.flow.dominates(home, node) for write in record.writes
        )
        intact = own and not any(
            write.by is not store and write.base == own.base and write.written & own.written for write in later
        )
        return store.args[1] if intact else load

    def _sharpen_memory(self, node: Node, memory: Memory, sharper: dict[Op, Value]) -> Memory:
        """What a branch says of a value just loaded, it also says of the place that holds it."""
        for op in reversed(node.ops):
            if op.kind in (Kind.STORE, Kind.STORE_RANGE, Kind.CALL):
                break
            if op.kind is Kind.LOAD and op in sharper:
                memory = self.interpreter.objects.sharpened(memory, self.values[op.args[0]], op.bits // 8, sharper[op])
        return memory

    def _operands(self, node: Node, successor: Node | None) -> list[Op]:
        if successor is None:
            return node.ops[-1].args
        index = successor.predecessors.index(node)
        return [phi.args[index] for phi in successor.phis]

    def _send(self, node: Node, successor: Node | None, state: State, sharper: dict[Op, Value]) -> None:
        phis = [sharper.get(op) or self.values.get(op, PUBLIC) for op in self._operands(node, successor)]
        if successor in self.flow.heads:
            demands = self.program.demands
            phis = [value if demands[phi] else PUBLIC for phi, value in zip(successor.phis, phis, strict=True)]
        self._leaving[node][successor] = State(
            state.memory, state.sharper | sharper if sharper else state.sharper, state.facts, phis
        )
