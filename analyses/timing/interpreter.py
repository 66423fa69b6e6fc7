"""Runs the operations of one block on abstract values, and records what they touch and leak."""

from collections.abc import Callable
from dataclasses import dataclass, field

from analyses.findings import LeakKind
from analyses.timing import arithmetic
from analyses.timing.binding import Binding
from analyses.timing.cancelling import secrets_cancel
from analyses.timing.conditions import literal
from analyses.timing.demand import Demand
from analyses.timing.extents import confine, length_form, offset_form, own_index
from analyses.timing.facts import UNBOUNDED, Region, Space, Term
from analyses.timing.flow import Divergence
from analyses.timing.linear import Counting, Prover, variable
from analyses.timing.memory import Memory
from analyses.timing.objects import Objects, Write
from analyses.timing.program import Program, is_canary
from analyses.timing.registers import Facts, Registers
from analyses.timing.summands import part_of, summands
from analyses.timing.values import (
    FRAME,
    PAGE,
    PUBLIC,
    Pointer,
    Value,
    address_of,
    anything,
    anywhere,
    constant,
    merged,
    pointer,
    resize,
    sole_pointer,
    stride,
    unsigned,
)
from analyses.timing.visits import Entered, Sink, Touch
from lifter.ir import Kind, Node, Op, source_of
from lifter.registers import Location

_STACK_ALIGNMENT, _RETURN_ADDRESS = 16, 8


@dataclass(slots=True)
class Record:
    """Of the latest run of one block. At the fixpoint that covers all earlier ones."""

    touches: list[tuple[Op, Touch]] = field(default_factory=list)
    """Each with its address's operation."""
    sinks: list[tuple[Sink, list[Op | tuple[int, int]]]] = field(default_factory=list)
    """Each with the operations, or the bytes of objects, that are secret."""
    writes: list[Write] = field(default_factory=list)
    calls: list[tuple[Op, Entered, Binding]] = field(default_factory=list)
    reads: dict[Op, list[tuple[int, int]]] = field(default_factory=dict)
    """The memory that a call got a secret from."""
    foreign: dict[int, tuple[str, bool]] = field(default_factory=dict)
    unknown: str | None = None

    def include(self, other: "Record") -> None:
        self.touches += other.touches
        self.sinks += other.sinks
        self.writes += other.writes
        self.calls += other.calls
        for op, places in other.reads.items():
            self.reads.setdefault(op, []).extend(places)
        self.foreign |= {at: max(call, self.foreign.get(at, call)) for at, call in other.foreign.items()}
        self.unknown = self.unknown or other.unknown


def term(value: Value) -> Term:
    return Term(*unsigned(value), value.secret)


class Interpreter:
    def __init__(
        self,
        program: Program,
        objects: Objects,
        call: Callable[["Interpreter", Op], dict[Location, Value] | None],
        arms: Callable[[Op], list[tuple[Op, Facts]]],
    ) -> None:
        self.program, self.objects = program, objects
        self._call, self._arms = call, arms
        self.registers = Registers(program)
        self.values = self.registers.values
        self.counting = Counting()
        self.sizes: dict[int, Op] = {}
        """For objects whose size the policy gives as another argument."""
        self.divergences: dict[Node, Divergence] = {}
        """By secret branch."""
        self.memory: Memory = {}
        self.facts: Facts = {}
        self.record = Record()
        self._results: dict[Location, Value] = {}
        self._prover: Prover | None = None
        self._allocas: dict[int, Pointer] = {}
        """By object, the place in an older one that it was cut from."""
        self.values[program.body.stack_pointer] = address_of(FRAME, 0, _STACK_ALIGNMENT, _RETURN_ADDRESS)
        objects.regions[FRAME] = Region(
            Space.FRAME, "", program.body.function.address, 0, _STACK_ALIGNMENT, _RETURN_ADDRESS
        )

    def enter(self, memory: Memory, facts: Facts) -> None:
        self.memory, self.facts, self.record, self._prover = dict(memory), facts, Record(), None
        self.objects.writes = self.record.writes

    @property
    def prover(self) -> Prover:
        if self._prover is None:
            self._prover = Prover(self.registers, self.counting, self.facts, self._arms)
        return self._prover

    def run(self, node: Node) -> bool:
        """Whether control may reach the block's end."""
        values = self.values
        for op, rule in self.program.steps[node]:
            if rule:
                left, right = op.args
                values[op] = value = rule(values[left], values[right], op.bits)
                if value.pointers and values[right].pointers and values[left].pointers:
                    self._combine_pointers(op)
                if value.pointers and self._allocas:
                    values[op] = self._reaching_allocas(values[op])
            elif op.kind is Kind.CALL:
                results = self._call(self, op)
                if results is None:
                    return False
                self._results = results
            else:
                self._step(op)
        return True

    def _step(self, op: Op) -> None:
        kind, values = op.kind, self.values
        if kind is Kind.LOAD:
            values[op] = self._load(op)
        elif kind is Kind.STORE:
            self._store(op)
        elif kind is Kind.CONDITION:
            values[op] = self.registers.condition(op, self.facts)
            if values[op].secret and secrets_cancel(self.registers, self.divergences.values(), op):
                values[op] = anything(1)
        elif kind is Kind.SELECT:
            values[op] = self.registers.select(op, self.facts)
        elif kind is Kind.RESULT:
            values[op] = self._results.get(op.detail) or anything(op.bits)
        elif kind is Kind.BRANCH or kind is Kind.SWITCH:
            self.transmit(op, LeakKind.SECRET_BRANCH, op.args)
        elif kind is Kind.LATENCY:
            self.transmit(op, LeakKind.SECRET_LATENCY, op.args)
        elif kind is Kind.LOAD_RANGE:
            values[op] = anything(op.bits, self.read(op, op.args[0], op.args[1]))
        elif kind is Kind.STORE_RANGE and op.args[1].kind is Kind.LOAD_RANGE:
            self.copy(op, op.args[0], op.args[1].args[0], op.args[2])
        elif kind is Kind.STORE_RANGE:
            self.fill(op, op.args[0], op.args[2], resize(values[op.args[1]], op.bits))
        elif kind is not Kind.RETURN and kind is not Kind.FENCE:
            values[op] = self.registers.compute(op)
        if op in self.program.body.frame:
            self.place_on_stack(op)

    def place_on_stack(self, op: Op) -> None:
        anchor, offset = self.program.body.frame[op]
        if anchor is not op:
            self.values[op] = arithmetic.add(self.values[anchor], constant(offset % (1 << 64)), 64)
            return
        value = self.values[op]
        alignment = min(stride(value) or PAGE, PAGE)
        if op.kind is Kind.SUB and (aligned := self._realigns(op)):
            alignment, value = aligned, constant(0)
        region = Region(
            Space.FRAME, "", self.program.body.function.address, op.address, alignment, value.ones % alignment
        )
        base = self.objects.create(op.address, region, self.program.frame_bias)
        self.values[op] = address_of(base, 0, alignment, region.residue)
        if op.kind is Kind.SUB and not self._realigns(op) and (top := sole_pointer(self.values[op.args[0]])):
            self._allocas[base] = top

    def _reaching_allocas(self, value: Value) -> Value:
        """clang may get to an `alloca` by subtracting its size once more from the older stack pointer."""
        reached = anywhere(
            pointer(base, 0, 0)
            for base, top in self._allocas.items()
            if any(each.base == top.base and each.low < top.low for each in value.pointers)
        )
        return value._replace(pointers=merged(value.pointers + reached)) if reached else value

    def _realigns(self, op: Op) -> int | None:
        """The alignment that `rsp - ((rsp & mask) + size)` has."""
        amount = op.args[1]
        size = amount.args[1].detail if amount.kind is Kind.ADD and amount.args[1].kind is Kind.CONST else 0
        masked = amount.args[0] if size else amount
        if masked.kind is not Kind.AND or masked.args[0] is not op.args[0] or masked.args[1].kind is not Kind.CONST:
            return None
        step: int = masked.args[1].detail + 1
        return step if step.bit_count() == 1 and size % step == 0 else None

    def _combine_pointers(self, op: Op) -> None:
        """Compilers walk two arrays with one pointer and the distance between them."""
        self.registers.relate(self.values[op.args[0]], self.values[op.args[1]])
        if op.kind is Kind.ADD:
            form = self.prover.expand(op, 64)
            bases = [(unknown, factor) for unknown, factor in form.terms.items() if isinstance(unknown, int)]
            offset = form.plus(variable(bases[0][0]), -1) if len(bases) == 1 and bases[0][1] == 1 else None
            if offset and not self.prover.mentions_pointer(offset):
                place = pointer(bases[0][0], self.prover.lower(offset), self.prover.upper(offset))
                self.values[op] = self.values[op]._replace(pointers=(place,))

    def transmit(self, op: Op, kind: LeakKind, operands: list[Op]) -> None:
        values = [self.registers[operand] for operand in operands]
        if any(value.secret for value in values):
            terms = tuple(map(term, values)) if kind is LeakKind.SECRET_LATENCY else ()
            self.record.sinks.append((Sink(op.address, kind, terms), [*operands]))

    def _touch(self, op: Op, address: Op, length: Op | int, store: bool) -> tuple[Value, int]:
        """Records an access. Gives its address, and an offset that it stops short of."""
        value, end, proven = resize(self.values[address], 64), UNBOUNDED, None
        pointers = value.pointers
        size = length if isinstance(length, int) else min(unsigned(self.registers[length])[1], UNBOUNDED)
        if pointers and (pointers[-1].step or size is not length or self.sizes):
            length = literal(length) if isinstance(length, int) else length
            value, end = confine(self.prover, address, length, store)
            proven = self._fits(address, length)
        if value.secret:
            self.record.sinks.append((Sink(op.address, LeakKind.SECRET_ADDRESS), [address]))
        if (terms := self.program.summands.get(address)) is None:
            terms = self.program.summands[address] = [] if address in self.program.body.frame else summands(address)
        parts = tuple([part_of(self.values.get(each, PUBLIC)) for each in terms])
        self.record.touches.append((address, Touch(op.address, store, size, value, proven, parts)))
        return value, end

    def _fits(self, address: Op, length: Op) -> bool | None:
        only = sole_pointer(self.values[address])
        if only is None or only.base not in self.sizes or not (form := offset_form(self.prover, address)):
            return None
        beyond = form.plus(length_form(self.prover, length)).plus(self.prover.expand(self.sizes[only.base], 64), -1)
        return self.prover.lower(form) >= 0 and self.prover.upper(beyond) <= 0

    def _load(self, op: Op) -> Value:
        size = op.bits // 8
        address, _ = self._touch(op, op.args[0], size, False)
        if len(op.args) == 2:
            return resize(self.values[op.args[1]], op.bits)
        if is_canary(op) or (op.detail and self.objects.ceiling.get(address.pointers[0].base) == op.detail.offset):
            return PUBLIC
        if op in self.program.call_targets and not address.pointers and not address.secret:
            return PUBLIC  # a dispatch table is not where a secret was written through some other unknown pointer
        return self.objects.load(self.memory, address, size, self.program.demands[op] > Demand.SECRECY)

    def _store(self, op: Op) -> None:
        size = op.bits // 8
        address, _ = self._touch(op, op.args[0], size, True)
        if op.detail and is_canary(source_of(op.args[1])):
            self.objects.ceiling[address.pointers[0].base] = op.detail.offset
        only = sole_pointer(address)
        spared = own_index(self.registers, op.args[0], only) if only and only.step and not address.secret else []
        self.objects.store(self.memory, address, size, self.values[op.args[1]], op, spared)

    def read(self, op: Op, address: Op, length: Op) -> bool:
        """Whether what is read may be secret."""
        value, end = self._touch(op, address, length, False)
        size = unsigned(self.registers[length])[1]
        self.record.reads.setdefault(op, []).extend(self.objects.bytes_at(value, size, end))
        return self.objects.holds_secret(self.memory, value, size, end) or bool(value.secret)

    def fill(self, op: Op, address: Op, length: Op, value: Value) -> None:
        place, end = self._touch(op, address, length, True)
        self.objects.fill(self.memory, place, self.registers[length], value, op, end)

    def copy(self, op: Op, to: Op, source: Op, length: Op) -> None:
        (place, end), (origin, origin_end) = self._touch(op, to, length, True), self._touch(op, source, length, False)
        count = self.registers[length]
        self.record.reads.setdefault(op, []).extend(self.objects.bytes_at(origin, unsigned(count)[1], origin_end))
        self.objects.copy(self.memory, place, origin, count, op, (end, origin_end))
