"""How much of the stack a function uses: above its return address, for its own frame, and for a call's arguments.

Stack arguments are copied to the protected stack, so too small an extent would change results. It covers every fixed
place and bounded index that the function or a tail callee reads. Once the arguments' address goes anywhere else, as a
variadic function's does, there is no extent.
"""

from typing import NamedTuple

from iced_x86 import Mnemonic

from analyses.isolation.libc import BORROWERS
from lifter import registers
from lifter.decode import shape
from lifter.graphs import postorder
from lifter.ir import Body, Kind, Op, Slot, signed, source_of
from lifter.library import Library
from lifter.parallel import parallel_map
from lifter.ranges import UNBOUNDED, Ranges, stack_extent
from lifter.solver import settle

FORWARDED = 128
"""The bytes of stack arguments that a tail call to foreign code is taken to pass on."""
MOST_COPIED = 1 << 15
_PAGE = 4096
_RED_ZONE = 128
_SAVED = frozenset(registers.members(registers.CALLEE_SAVED))
_PUSH_AND_POP = (Mnemonic.PUSH, Mnemonic.POP)
_ACCESSES = (Kind.LOAD, Kind.STORE)
_RANGE_ACCESSES = (Kind.LOAD_RANGE, Kind.STORE_RANGE)


class _Facts(NamedTuple):
    arguments: int
    frame: int
    calls: list[tuple[int, int, bool]]
    """Each callee, where its return address lies relative to ours, and whether it is a tail call."""
    outgoing: dict[int, int]
    """The bytes of stack arguments of each call that is not a tail call."""
    given: dict[int, int]
    """The most of them, by callee."""
    lent: dict[int, int]
    """For each call out, a bit for each argument register that points into the frame."""


class Frames:
    def __init__(self, library: Library, scope: set[int], jobs: int) -> None:
        order = postorder(sorted(scope), library.called_by)
        self._facts = dict(zip(order, parallel_map(lambda each: _facts(library, each), order, jobs), strict=True))
        self._arguments = {address: facts.arguments for address, facts in self._facts.items()}
        self._largest = {address: facts.frame for address, facts in self._facts.items()}
        self._callers: dict[int, set[int]] = {address: set() for address in scope}
        for address, facts in self._facts.items():
            for callee, _, _ in facts.calls:
                self._callers[callee].add(address)
        settle(order, self._visit)

    def _visit(self, address: int) -> set[int]:
        before = arguments, largest = self._arguments[address], self._largest[address]
        for callee, offset, tail in self._facts[address].calls:
            largest = max(largest, self._largest[callee])
            if self._arguments[callee] < UNBOUNDED:
                arguments = max(arguments, self._arguments[callee] + offset)
            elif tail:
                arguments = UNBOUNDED
        self._arguments[address], self._largest[address] = arguments, largest
        return self._callers[address] if (arguments, largest) != before else set()

    def argument_bytes(self, function: int) -> int | None:
        found = self._arguments[function]
        return found + -found % 8 if found <= MOST_COPIED else None

    def largest_frame(self, function: int) -> int:
        """As in `Gate`."""
        found = self._largest[function] + _RED_ZONE
        return found + -found % _PAGE if found < 1 << 30 else 0

    def outgoing_bytes(self, function: int, call: int, may_forward: bool) -> int:
        """Those of a tail call that may forward some are whatever a caller in the library gave this function."""
        own = self._facts[function].outgoing
        if call in own or not may_forward:
            return own.get(call, 0)
        passing = postorder([function], self._tail_callers)
        sizes = (self._facts[caller].given.get(callee, 0) for callee in passing for caller in self._callers[callee])
        return max(sizes, default=0)

    def _tail_callers(self, function: int) -> list[int]:
        return sorted(each for each in self._callers[function] if (function, 0, True) in self._facts[each].calls)

    def frame_pointers(self, function: int, call: int) -> int:
        return self._facts[function].lent.get(call, 0)


def _facts(library: Library, address: int) -> _Facts:
    function = library.functions[address]
    body = library.ssa(function)
    ranges = Ranges(body)
    extents = {anchor: stack_extent(ranges, body, anchor) for anchor in {each.anchor for each in body.frame.values()}}
    frame = max(-extents[anchor][0] - offset for anchor, offset in body.frame.values())
    pushes = {each.address for each in function.instructions() if shape(each.code).decoded.mnemonic in _PUSH_AND_POP}
    arguments = max((_reach(body, ranges, op, pushes) for op in body.ops()), default=0)
    if function.unknown or body.unknown:
        arguments = frame = UNBOUNDED
    facts = _Facts(arguments, frame, [], {}, {}, {})
    instructions, dead = (
        {call.address: callees for call, callees in library.calls(function)},
        _dead_stores(body, pushes),
    )
    for op in body.ops():
        if op.kind is not Kind.CALL or op.detail.unwinds:
            continue
        callees, stack, tail = instructions[op.address], body.frame.get(op.args[1]), op.detail.tail
        offset = 0 if tail else max(-UNBOUNDED, stack.offset + extents[stack.anchor][1]) if stack else -UNBOUNDED
        facts.calls.extend((callee, min(offset, 0), tail) for callee in callees.functions)
        if tail and (callees.boundary or callees.imports):
            arguments = max(arguments, FORWARDED)
        if callees.returns and not BORROWERS.issuperset(callees.imports):
            frame = UNBOUNDED  # another library's frames can be of any size
        if not tail:
            facts.outgoing[op.address] = size = _outgoing(stack, dead)
            for callee in callees.functions:
                facts.given[callee] = max(size, facts.given.get(callee, 0))
        if callees.boundary:
            passed = dict(zip(op.detail.registers, op.args[1:], strict=False))
            held = (index for index, register in enumerate(registers.ARGUMENTS) if passed[register] in body.frame)
            facts.lent[op.address] = registers.mask_of(*held)
    return facts._replace(arguments=arguments, frame=frame)


def _reach(body: Body, ranges: Ranges, op: Op, pushes: set[int]) -> int:
    """How many bytes of stack arguments this operation may use."""
    pointers = _used_as_pointers(body, op)
    # Code that realigns the stack pushes the arguments' address, to find its way back.
    if op.kind is Kind.STORE and op.address in pushes and op.detail and op.detail.anchor is not body.stack_pointer:
        pointers = []
    for pointer in pointers:
        found = ranges.of(pointer)
        known = found.base is body.stack_pointer
        if (found.low >= 8 and not found.down) if known else _indexes_arguments(body, pointer):
            return UNBOUNDED
    if op.kind not in _ACCESSES and op.kind not in _RANGE_ACCESSES:
        return 0
    found = ranges.of(op.args[0])
    if found.base is not body.stack_pointer:
        return UNBOUNDED if _indexes_arguments(body, op.args[0]) else 0
    if found.low < 8 and not op.detail:
        return 0
    if op.kind in _ACCESSES:
        return UNBOUNDED if found.up else max(0, found.high + op.bits // 8 - 8)
    count = ranges.of(op.args[-1])
    return found.high + count.high - 8 if count.is_small_number and not count.up and not found.up else UNBOUNDED


def _indexes_arguments(body: Body, address: Op) -> bool:
    """Whether it is an unknown number added to a place at or above the return address."""
    terms = [address]
    for _ in range(3):
        terms = [
            part
            for term in terms
            for part in (term.args if term.kind is Kind.ADD and term not in body.frame else [term])
        ]
    places = [body.frame[term] for term in terms if term in body.frame]
    if len(places) != 1 or places[0].anchor is not body.stack_pointer:
        return False
    return places[0].offset + sum(signed(term.detail) for term in terms if term.kind is Kind.CONST) >= 0


def _used_as_pointers(body: Body, op: Op) -> list[Op]:
    """The values that `op` hands on to where they cannot be followed."""
    if op.kind is Kind.STORE:
        return [op.args[1]] if op.args[1].bits == 64 else []
    if op.kind is Kind.CALL:
        passed = zip(op.detail.registers, op.args[1:], strict=False)
        return [value for register, value in passed if register in registers.ARGUMENTS]
    if op.kind in (Kind.SELECT, Kind.PHI, Kind.INSERT, Kind.SHUFFLE, Kind.OPAQUE) and op not in body.frame:
        return [value for value in op.args if value in body.frame]
    return []


def lowest_objects(body: Body, ignored: Op | None = None) -> dict[Op, int]:
    """By anchor, the lowest place whose address is used. Whoever has the address may reach any slot above it."""
    lowest: dict[Op, int] = {}
    for op in body.ops():
        if op is ignored or op in body.frame:
            continue
        computes = op.kind in (Kind.ADD, Kind.SUB, Kind.AND, Kind.OR)
        for value in op.args if computes else _used_as_pointers(body, op):
            if (place := body.frame.get(value)) and not (op.kind is Kind.STORE and value in body.stack_pointers):
                lowest[place.anchor] = min(place.offset, lowest.get(place.anchor, UNBOUNDED))
    return lowest


def _dead_stores(body: Body, pushes_and_pops: set[int]) -> dict[Slot, int]:
    """The size of each store to the frame that only a callee can be meant to read."""
    stored: dict[Slot, int] = {}
    loaded = set()
    for op in body.ops():
        if op.kind is Kind.STORE and op.detail:
            value = source_of(op.args[1])
            saves = value.kind is Kind.ENTRY and value.detail in _SAVED
            stored[op.detail] = 0 if saves else max(op.bits // 8, stored.get(op.detail, 0))
        elif op.kind is Kind.STORE_RANGE and op.args[0] in body.frame and op.args[2].kind is Kind.CONST:
            stored[body.frame[op.args[0]]] = op.args[2].detail
        elif op.kind is Kind.LOAD and op.detail and op.address not in pushes_and_pops:
            loaded.add(op.detail)
    lowest = lowest_objects(body) if stored else {}
    return {
        slot: size
        for slot, size in stored.items()
        if slot not in loaded and slot.offset < lowest.get(slot.anchor, UNBOUNDED)
    }


def _outgoing(stack: Slot | None, dead: dict[Slot, int]) -> int:
    size = 0
    while stack and (step := dead.get(Slot(stack.anchor, stack.offset + 8 + size))) and size < MOST_COPIED:
        size += step + -step % 8
    return min(size, MOST_COPIED)
