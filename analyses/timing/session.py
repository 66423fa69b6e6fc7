"""Follows calls. Each function is analysed once for each distinct abstract input, and the result is reused."""

from collections.abc import Hashable
from functools import partial

from analyses.findings import LeakKind
from analyses.timing.binding import Binding, Footprint, Summary
from analyses.timing.contracts import Contracts
from analyses.timing.demand import Demand, as_demanded
from analyses.timing.extents import inputs_of, reach_of_callee
from analyses.timing.flow import Flow
from analyses.timing.interpreter import Interpreter
from analyses.timing.libc import SUMMARIES, Site, arguments_of
from analyses.timing.memory import Contents, Memory, merge_memory, span
from analyses.timing.objects import Objects
from analyses.timing.program import Program, called_pointer
from analyses.timing.programs import Programs
from analyses.timing.summarise import export_effects, visit_of
from analyses.timing.tables import Tables
from analyses.timing.values import (
    DATA,
    FRAME,
    NULL,
    THREAD,
    UNKNOWN,
    Value,
    address_of,
    anything,
    conceal,
    join,
    offsets,
)
from analyses.timing.variants import Variants
from analyses.timing.visits import Entered
from analyses.timing.walk import Walk
from lifter.calls import Callees, never_returns
from lifter.ir import Kind, Op
from lifter.library import Library
from lifter.registers import ABI_RESULTS, ARGUMENTS, RAX, Location, members, width
from lifter.solver import BudgetSpent

type Results = dict[Location, Value]
type Sizes = tuple[tuple[int, int], ...]
"""Pairs of argument numbers: a pointer, and the size of what lies behind it."""

BUDGET = 4_000_000
"""Operations that one policy function may evaluate."""
_QUESTION = 4
"""Operations that take as long as asking the caller about one object, to see whether an earlier result fits."""
_HEAVY = 1000
_DEEPEST = 48
_MOST_REENTRIES = 3
_UNSEEN = "a function that the application supplies"


class Session:
    def __init__(self, library: Library, contracts: Contracts) -> None:
        self.library, self.contracts = library, contracts
        self.tables = Tables(library.image)
        self.programs = Programs(library)
        self.variants = Variants(library, self.programs)
        self.left = BUDGET
        self._summaries: dict[Hashable, dict[Footprint, dict[Hashable, Summary]]] = {}
        self._active: list[int] = []

    def _spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise BudgetSpent

    def enter(
        self,
        function: int,
        objects: Objects,
        memory: Memory,
        stack: Value,
        passed: Results,
        tracks_control: bool,
        sizes: Sizes = (),
    ) -> tuple[Summary, Binding]:
        program = self.programs[function]
        tracks_control = self.contracts.tracks_control(function, tracks_control)
        given = [
            as_demanded(passed.get(at), leaf.bits, program.demands[leaf]) for at, leaf in program.registers.items()
        ]
        shared: frozenset[int] = frozenset()

        def bind() -> tuple[Binding, tuple[Value, ...]]:
            binding = Binding(objects, memory, stack, program.frame_bias, shared)
            return binding, tuple(binding.inward(value) for value in given)

        while True:
            binding, arguments = bind()
            known = self._summaries.setdefault((function, arguments, tracks_control, sizes, *binding.bias.values()), {})
            for footprint, by_answers in known.items():
                self._spend(_QUESTION * (1 + sum(map(len, footprint))))
                if summary := by_answers.get(binding.answers(footprint)):
                    break
                binding, _ = bind()
            else:
                summary = self._analyse(program, binding, arguments, tracks_control, sizes)
                known.setdefault(binding.footprint(), {})[binding.answers(binding.footprint())] = summary
            if not (overlaps := binding.overlaps(summary) - shared):
                return summary, binding
            shared |= overlaps

    def _analyse(
        self, program: Program, binding: Binding, arguments: tuple[Value, ...], tracks_control: bool, sizes: Sizes
    ) -> Summary:
        objects = Objects(self.tables, binding)
        walk = Walk(program, objects, partial(self._call, tracks_control), self._spend, tracks_control)
        walk.values.update(zip(program.registers.values(), arguments, strict=True))
        for leaf in program.stack_arguments:
            walk.values[leaf] = objects.load({}, address_of(FRAME, leaf.detail.offset), 8)
        for pointer, size in ((program.argument(one), program.argument(other)) for one, other in sizes):
            if pointer and size and walk.values[pointer].pointers and len(program.flow.home) < _HEAVY:
                walk.interpreter.sizes[walk.values[pointer].pointers[-1].base] = size
        self._active.append(program.body.function.address)
        try:
            end = walk.run()
        finally:
            self._active.pop()
        summary = Summary(visit_of(walk, binding), None, {}, related=walk.interpreter.registers.related)
        if end:
            summary.results = dict(list(zip(program.flow.returns[0].ops[-1].detail, end.phis, strict=True))[1:])
            export_effects(summary, objects, end.memory)
            self.contracts.enforce(summary, objects, lambda index: _argument(walk, index))
        return summary

    def _call(self, tracks_control: bool, interpreter: Interpreter, call: Op) -> Results | None:
        if call.detail.unwinds:
            return {}
        target = interpreter.values[call.args[0]]
        interpreter.transmit(call, LeakKind.SECRET_BRANCH, call.args[:1])
        callees = self._callees(interpreter, call, target)
        before = interpreter.memory
        outcomes: list[tuple[Results, Memory]] = []
        passed = {at: interpreter.values[arg] for at, arg in zip(call.detail.registers, call.args[1:], strict=False)}
        own: list[int | str] = [*callees.functions, *callees.imports]
        for callee in [*own, _UNSEEN]:
            if callee == _UNSEEN and own and (outcomes or not callees.boundary):
                break  # the application's function is taken to treat secrets as the library's own candidates do
            interpreter.memory = dict(before)
            if isinstance(callee, str):
                results = _call_import(interpreter, call, callee)
            else:
                results = self._call_function(interpreter, call, callee, passed, tracks_control)
            if results is not None:
                outcomes.append((results, interpreter.memory))
        if callees.boundary and call.address not in interpreter.record.foreign:
            crosses = bool(interpreter.record.reads.get(call)) or any(
                passed[at].secret
                for at in ARGUMENTS
                if at in passed and self.programs.demand({call.address: callees}, call, at)
            )
            interpreter.record.foreign[call.address] = _UNSEEN, crosses
        if not outcomes:
            return None
        results, interpreter.memory = outcomes[0]
        for other, memory in outcomes[1:]:
            results = {
                at: join(*(each.get(at) or passed.get(at) or anything(width(at)) for each in (results, other)))
                for at in results | other
            }
            interpreter.memory = merge_memory(interpreter.memory, memory)
        return {at: conceal(value) for at, value in results.items()} if target.secret else results

    def _callees(self, interpreter: Interpreter, call: Op, target: Value) -> Callees:
        callees = self.library.callees(interpreter.program.instructions[call.address])
        places = [place for place in target.pointers if place.base != NULL]
        own = next((place for place in places if place.base == DATA), None)
        if callees.slot is not None or own is None:
            return callees
        known = set(offsets(own))
        if not known or not known <= self.library.functions.keys():
            if own.step and not callees.functions:
                interpreter.record.unknown = f"the call at {call.address:#x} has too many targets in the library"
            return callees
        is_exact = len(places) == len(known) == 1
        lacking = known.difference(callees.functions, () if is_exact else called_pointer(call)[1].values())
        if callees.functions and lacking:  # its arguments may not have been followed
            interpreter.record.unknown = f"the call at {call.address:#x} has a target that the call graph lacks"
        if callees.functions and not is_exact:
            return callees
        boundary = callees.boundary and (bool(callees.functions) or len(places) > 1)
        return Callees(tuple(sorted(known)), () if len(places) == 1 else callees.imports, boundary)

    def _leads_back(self, function: int) -> bool:
        """Whether it is the running function, or the trampoline of a hardened library that jumped there."""
        for caller in reversed(self._active[:-1]):
            if function == self._active[-1] or not self.programs[caller].only_jumps:
                break
            if function == caller:
                return True
        return function == self._active[-1]

    def _starts_over(self, interpreter: Interpreter, call: Op) -> bool:
        """A stub that sets a global function pointer and jumps through it seems to call itself, to no new effect."""
        program, changed = interpreter.program, interpreter.memory
        passed = zip(call.detail.registers[1:], call.args[2:], strict=False)
        given = {at: interpreter.values[leaf] for at, leaf in program.registers.items() if program.demands[leaf]}
        same = all(interpreter.values[arg] == given[at] for at, arg in passed if at in given)
        quiet = all(
            base == FRAME or (base in (DATA, THREAD, UNKNOWN) and not each.secret) for base, each in changed.items()
        )
        return (
            bool(call.detail.tail)
            and same
            and quiet
            and program.instructions[call.address].reference not in self.library.functions
        )

    def _call_function(
        self, interpreter: Interpreter, call: Op, function: int, passed: Results, tracks_control: bool
    ) -> Results | None:
        record, flow = interpreter.record, interpreter.program.flow
        if self._leads_back(function) and self._starts_over(interpreter, call):
            return None
        if self._active.count(function) >= _MOST_REENTRIES or len(self._active) >= _DEEPEST:
            needs = {at: self.programs.needs(function, at) for at in passed}
            return _cut_recursion(interpreter, call, needs, self.variants.pinned)
        stack = interpreter.values[call.args[1]]
        if flow.home[call] in flow.in_loop and self.programs.weights.get(function, 0) > _HEAVY:
            passed = _without_counters(flow, call, passed)
        summary, binding = self.enter(
            function, interpreter.objects, dict(interpreter.memory), stack, passed, tracks_control
        )
        record.calls.append((call, Entered(call.address, summary.visit, binding.links), binding))
        record.reads.setdefault(call, []).extend(binding.secret_inputs())
        if summary.results is None:
            return None
        binding.apply(
            summary,
            interpreter.memory,
            call,
            flow.home[call] in flow.in_loop,
            partial(reach_of_callee, interpreter.prover, call),
        )
        return {at: binding.outward(value) for at, value in summary.results.items()}


def _call_import(interpreter: Interpreter, call: Op, name: str) -> Results | None:
    if never_returns(name):
        return None
    result = SUMMARIES.get(name, Site.foreign)(Site(interpreter, call, name, arguments_of(name)))
    if name in SUMMARIES or not result.secret:
        return {RAX: result}
    return {at: anything(width(at), True) for at in members(ABI_RESULTS)}


def _without_counters(flow: Flow, call: Op, passed: Results) -> Results:
    """Each range that a loop's counter goes through would cost another analysis of the callee."""
    vague = dict(passed)
    for at, arg in zip(call.detail.registers, call.args[1:], strict=False):
        changes = any(op.kind is Kind.PHI and flow.home[op] in flow.heads for op in inputs_of(arg))
        if changes and not passed[at].pointers and not passed[at].secret:
            vague[at] = anything(arg.bits)
    return vague


def _cut_recursion(interpreter: Interpreter, call: Op, needs: dict[Location, Demand], pinned: set[int]) -> Results:
    """If no secret is in reach of its addresses and branches, the call leaks nothing. It may still hand one back."""
    site = Site(interpreter, call, "itself", [at for at, demand in needs.items() if demand > Demand.SECRECY])
    objects, passed = interpreter.objects, zip(call.detail.registers, call.args[1:], strict=False)
    if site.is_given_secret() or objects.secrecy(interpreter.memory, DATA, -1):
        interpreter.record.unknown = f"the timing analysis does not follow the recursion at {call.address:#x}"
    mixes_secret = any(needs[at] and interpreter.values[arg].secret for at, arg in passed)
    site.overwrite_arguments(mixes_secret)
    changed = ~sum(span(word + objects.bias[DATA], word + objects.bias[DATA] + 8) for word in pinned)
    objects.write(interpreter.memory, DATA, Contents(written=changed, nonzero=changed), call)
    return {at: anything(width(at), mixes_secret) for at in members(ABI_RESULTS)}


def _argument(walk: Walk, index: int) -> Value | None:
    if index >= len(ARGUMENTS):
        return walk.interpreter.objects.load({}, address_of(FRAME, 8 * (index - len(ARGUMENTS) + 1)), 8)
    return walk.values[leaf] if (leaf := walk.program.argument(index)) else None
