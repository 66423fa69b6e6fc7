"""Which secret-indexed accesses surely hit the cache (SC-Eliminator, 6.2), so that their time tells nothing.

Each policy function starts with nothing known to be cached, and is followed through its calls. It is sound for a cache
that evicts the least recently used line and that nothing else uses meanwhile: only an access to one known place makes a
line resident, every access ages the rest, and code that we cannot see empties the state. A loop's first iteration is
analysed apart from the others, as if it were unrolled.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache, partial, reduce

from analyses.timing import cache_state
from analyses.timing.cache_state import Geometry, Span, State, after_access, age_of, span, with_resident
from analyses.timing.facts import LINE, UNBOUNDED, Access, Context, Region, Sensitivity, Space, Target
from lifter.decode import MNEMONICS, Flow, shape
from lifter.graphs import loops, postorder
from lifter.library import Library
from lifter.listing import Function, Instruction
from lifter.liveness import leaves_function, tail_call
from lifter.solver import BudgetSpent, solve

type Site = tuple[int, int]
"""A function and one of its instructions."""
type Preloads = Callable[[Context, int], Iterable[tuple[Region, int, int]]]
"""Ranges that a planner would have read before an instruction."""
type _Turn = tuple[int, tuple[int, ...]]
"""A block, and the heads of the loops around it that are in their first iteration."""

_BUDGET = 3_000_000
_LOOPS_TOLD_APART = 2
_UNCERTAIN = ("prefetch", "clflush", "clwb", "cldemote", "movnt", "maskmov", "gather", "save", "rstor")
_EVICTING = ("clflush", "clwb", "cldemote", "movnt", "syscall")


class Outcome(IntEnum):
    HIT = 0
    FIRST_MAY_MISS = 1
    MAY_MISS = 2


@dataclass(slots=True)
class CacheFacts:
    outcomes: dict[Site, Outcome] = field(default_factory=dict)
    """For the accesses whose line is secret: the worst over all calls."""
    ages: dict[Site, int] = field(default_factory=dict)
    """For those that hit, the greatest age of a line of their table."""

    def __contains__(self, site: object) -> bool:
        return site in self.outcomes and self.outcomes[site] is Outcome.HIT


def assumption(geometry: Geometry) -> str:
    return f"total-time: the data cache is {geometry}, evicts the least recently used line, and is ours during a call"


def secret_lines(found: Sensitivity) -> Iterator[Site]:
    for function, facts in found.functions.items():
        for address, kind in facts.witnesses:
            if kind == "secret-address" and any(each.line_is_secret for each in facts.accesses[address]):
                yield function, address


def must_hit(library: Library, found: Sensitivity, geometry: Geometry, preloads: Preloads | None = None) -> CacheFacts:
    facts, sites = CacheFacts(), set(secret_lines(found))
    for context in found.contexts.values():
        own = {
            site
            for site in sites
            if context.function in found.functions[site[0]].witnesses[site[1], "secret-address"].entry_points
        }
        try:
            if own:
                _Walk(library, geometry, facts, _tables(found, own), preloads).call(context, (), ())
        except BudgetSpent:
            facts.outcomes |= dict.fromkeys(own, Outcome.MAY_MISS)
    return facts


def _tables(found: Sensitivity, sites: Iterable[Site]) -> dict[Region, list[tuple[int, int]]]:
    """Only these are worth remembering as resident."""
    tables: dict[Region, list[tuple[int, int]]] = {}
    for function, address in sites:
        for access in found.functions[function].accesses[address]:
            for target in access.targets:
                tables.setdefault(target.region, []).append((target.low - LINE, target.high + access.size + LINE))
    return {region: sorted(set(each)) for region, each in tables.items()}


class _Turns:
    """A function's graph with the first iteration of each loop unrolled."""

    def __init__(self, function: Function) -> None:
        self.function = function
        order = postorder([function.address], lambda label: function.blocks[label].exits)[::-1]
        before: dict[int, list[int]] = {label: [] for label in order}
        for label in order:
            for target in function.blocks[label].exits:
                before[target].append(label)
        self._loops = loops(order, before)
        self.start = self.next((-1, ()), function.address)
        self.order = postorder(
            [self.start], lambda turn: [self.next(turn, each) for each in function.blocks[turn[0]].exits]
        )[::-1]

    def next(self, turn: _Turn, target: int) -> _Turn:
        label, first = turn
        first = tuple(head for head in first if head != target and target in self._loops[head])
        enters = target in self._loops and label not in self._loops[target]
        return target, (*first, target)[-_LOOPS_TOLD_APART:] if enters else first


class _Walk:
    def __init__(
        self,
        library: Library,
        geometry: Geometry,
        facts: CacheFacts,
        tables: dict[Region, list[tuple[int, int]]],
        preloads: Preloads | None,
    ) -> None:
        self.library, self.geometry, self.facts, self.tables, self.preloads = library, geometry, facts, tables, preloads
        self._objects: dict[Hashable, int] = {}
        self._turns: dict[int, _Turns] = {}
        self._callees: dict[tuple[Context, int], tuple[Context, ...]] = {}
        self._results: dict[tuple[Context, State], State] = {}
        self._join = partial(cache_state.join, geometry=geometry)
        self._left = _BUDGET

    def call(self, context: Context, callers: tuple[Context, ...], state: State) -> State:
        if any(each.function == context.function for each in callers):
            raise BudgetSpent  # the frames of a recursion could not be told apart
        if (context, state) not in self._results:
            self._results[context, state] = self._function((*callers, context), state)
        return self._results[context, state]

    def _function(self, chain: tuple[Context, ...], state: State) -> State:
        context, ends = chain[-1], {}
        function = self.library.functions[context.function]
        turns = self._turns.get(function.address) or self._turns.setdefault(function.address, _Turns(function))
        return_address = [self._span(chain, Region(Space.FRAME, "", function.address, 0, 16, 8), 0, 7)]

        def transfer(turn: _Turn, state: State) -> Iterator[tuple[_Turn, State]]:
            block = function.blocks[turn[0]]
            for instruction in block.instructions:
                state = self._instruction(chain, instruction, state, bool(turn[1]))
                if shape(instruction.code).is_call or instruction is tail_call(block):
                    state = self._through_call(chain, instruction, state)
            if leaves_function(block):
                ends[turn] = after_access(state, self.geometry, return_address, 1)
            return ((turns.next(turn, each), state) for each in block.exits if each in context.reached)

        start = {turns.start: after_access(state, self.geometry, return_address, 1)}
        solve(turns.order, start, transfer, lambda _, old, new: self._join(old, new), rounds=100)
        return reduce(self._join, ends.values()) if ends else ()

    def _through_call(self, chain: tuple[Context, ...], call: Instruction, state: State) -> State:
        context, callees = chain[-1], self.library.callees(call)
        if (context, call.address) not in self._callees:
            self._callees[context, call.address] = context.callees(call.address)
        # Through the PLT, even a call of our own export may first run the loader.
        ends = [
            self.call(each, chain, state if callees.direct else ()) for each in self._callees[context, call.address]
        ]
        return reduce(self._join, ends) if ends and not callees.imports and not callees.boundary else ()

    def _instruction(self, chain: tuple[Context, ...], instruction: Instruction, state: State, is_first: bool) -> State:
        context, address = chain[-1], instruction.address
        self._left -= 1
        if self._left < 0:
            raise BudgetSpent
        for region, low, high in self.preloads(context, address) if self.preloads else ():
            touched = self._span(chain, region, low, high)
            state = after_access(state, self.geometry, [touched], touched.ways(self.geometry.sets))
            state = with_resident(state, self.geometry, touched)
        for access in context.accesses.get(address, ()):
            state = self._access(chain, instruction, access, state, is_first)
        return () if _may_evict(instruction.code) else state

    def _access(
        self, chain: tuple[Context, ...], instruction: Instruction, access: Access, state: State, is_first: bool
    ) -> State:
        geometry, size = self.geometry, access.size
        if not access.line_is_secret:
            access = access._replace(targets=tuple(_within_object(each, size) for each in access.targets))
        are_known = all(
            _is_one_object(each.region) and each.high + size - each.low < UNBOUNDED for each in access.targets
        )
        places = (
            [self._span(chain, each.region, each.low, each.high + size - 1) for each in access.targets]
            if are_known
            else []
        )
        is_fixed = len(places) == 1 and access.targets[0].low == access.targets[0].high
        if access.line_is_secret:
            self._judge((chain[-1].function, instruction.address), [age_of(state, each) for each in places], is_first)
        ways = (places[0] if is_fixed else span(0, 0, size - 1)).ways(geometry.sets)
        is_compact = sum(each.ways(geometry.sets) for each in places) <= max(geometry.ways // 2, ways)
        state = after_access(state, geometry, places if is_compact else [], ways)
        if is_fixed and _surely_accesses(instruction):
            region, low, *_ = access.targets[0]
            if any(start <= low <= end for start, end in self.tables.get(region, ())):
                state = with_resident(state, geometry, places[0])
        return state

    def _judge(self, site: Site, ages: list[int | None], is_first: bool) -> None:
        hits = bool(ages) and None not in ages
        outcome = Outcome.HIT if hits else Outcome.FIRST_MAY_MISS if is_first else Outcome.MAY_MISS
        self.facts.outcomes[site] = max(outcome, self.facts.outcomes.get(site, outcome))
        self.facts.ages[site] = max(self.facts.ages.get(site, 0), *(age or 0 for age in ages), 0)

    def _span(self, chain: tuple[Context, ...], region: Region, low: int, high: int) -> Span:
        """A frame lies elsewhere for each chain of calls."""
        owner = next((each for each in chain if each.function == region.function), None) if region.function else None
        number = self._objects.setdefault((region, owner), len(self._objects))
        return span(number, low, high, region.alignment, region.residue)


@cache
def _may_evict(code: bytes) -> bool:
    return any(word in MNEMONICS[shape(code).decoded.mnemonic] for word in _EVICTING)


def _surely_accesses(instruction: Instruction) -> bool:
    """A call, a repeat, a masked move or a hint may touch less than its access says, or leave nothing in the cache."""
    found = shape(instruction.code)
    is_partial = found.flow is not Flow.NEXT or found.decoded.is_string_instruction or found.decoded.has_op_mask
    return not is_partial and not any(word in MNEMONICS[found.decoded.mnemonic] for word in _UNCERTAIN)


def _within_object(target: Target, size: int) -> Target:
    """The code is taken to be memory-safe, so an index without a bound still stays within a buffer's stated size."""
    limit = target.region.size if target.region.space is Space.ARGUMENT else None
    if limit is None or target.high - target.low < limit or size >= limit:
        return target
    return target._replace(low=0, high=limit - size)


def _is_one_object(region: Region) -> bool:
    """A call site may allocate, and `alloca` may run, many times."""
    if region.space is Space.FRAME:
        return not region.site or region.alignment > 16
    return region.space is not Space.UNKNOWN and region.space is not Space.HEAP


def cache_notes(facts: CacheFacts, function: int, geometry: Geometry) -> dict[int, str]:
    """For `stanch ir`."""
    notes = {}
    for (owner, address), outcome in facts.outcomes.items():
        if owner == function:
            hit = f"hits: its table is cached, at most {facts.ages.get((owner, address))} of {geometry.ways} ways old"
            notes[address] = (hit, "may miss, but only in a loop's first iteration", "may miss")[outcome]
    return notes
