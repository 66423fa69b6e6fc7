"""Finds the allocations whose address never leaves the library, so that they can move behind the key.

The address is followed through every value computed from it: across calls and returns, through stack slots whose
address is not in use, and through globals whose address is not. It escapes on reaching anything else: other memory, the
application, an import that may keep it, or code that could not be recovered. So a private allocation is only ever
touched by code that runs with the key open.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from iced_x86 import Mnemonic

from analyses.isolation.frames import lowest_objects
from analyses.isolation.libc import BORROWERS, RETURN_POINTER
from analyses.isolation.records import Results
from analyses.isolation.signatures import Signatures
from lifter.decode import shape
from lifter.graphs import postorder
from lifter.ir import Body, Kind, Op, Slot
from lifter.library import Callees, Library
from lifter.ranges import UNBOUNDED
from lifter.registers import ARGUMENTS, CALLEE_SAVED, RAX, RDI, RDX, ZMM0, Location

type Holder = tuple[int, Op] | None
"""A value and its function. None stands for everywhere else."""

_ONLY_LOOKS = {Kind.FLAGS, Kind.CONDITION, Kind.BRANCH, Kind.LATENCY, Kind.LOAD_RANGE, Kind.RESULT}
_RESULTS = {RAX: Results.RAX, RDX: Results.RDX, ZMM0: Results.XMM0, ZMM0 + 1: Results.XMM1}
_WIDEST_LOAD = 64


class _Function(NamedTuple):
    body: Body
    users: dict[Op, list[Op]]
    callees: dict[int, Callees]


class Escapes:
    def __init__(self, library: Library, signatures: Signatures, entries: set[int], whole: bool) -> None:
        """`whole` says that every entry of the library is isolated, so that no code reads a global from outside."""
        self._library, self._signatures, self._entries, self._whole = library, signatures, entries, whole
        self._functions: dict[int, _Function] = {}
        self._filled_by: Op | None = None

    def is_private(self, function: int, address: int, allocator: str) -> bool:
        body = self._function(function).body
        call = next(op for op in body.ops() if op.kind is Kind.CALL and op.address == address and not op.detail.unwinds)
        self._filled_by = call if allocator == "posix_memalign" else None
        if self._filled_by:
            place = body.frame.get(call.args[1 + call.detail.registers.index(RDI)])
            start = self._from_slot(function, place, 8) if place else iter([None])
        else:
            start = self._results(function, call, RAX)
        return None not in postorder(start, self._onward)

    def _function(self, address: int) -> _Function:
        if address not in self._functions:
            function = self._library.functions[address]
            body, users = self._library.ssa(function), defaultdict(list)
            for op in body.ops():
                for value in dict.fromkeys(op.args):
                    users[value].append(op)
            callees = {call.address: callees for call, callees in self._library.calls(function)}
            self._functions[address] = _Function(body, users, callees)
        return self._functions[address]

    def _onward(self, holder: Holder) -> Iterator[Holder]:
        if holder is None:
            return
        function, value = holder
        body, users, _ = self._function(function)
        if body.unknown or body.function.unknown:
            yield None
        for op in users[value]:
            if op.kind is Kind.STORE or op.kind is Kind.STORE_RANGE:
                yield from self._stored(function, op) if op.args[1] is value else ()
            elif op.kind is Kind.CALL:
                yield from self._passed(function, op, value)
            elif op.kind is Kind.RETURN:
                for location, returned in zip(op.detail, op.args, strict=True):
                    yield from self._returned(function, location) if returned is value else ()
            elif op.kind is Kind.LOAD:
                yield from [(function, op)] if value in op.args[1:] else ()
            elif op.kind not in _ONLY_LOOKS and op.bits >= 64:
                yield function, op

    def _stored(self, function: int, store: Op) -> Iterator[Holder]:
        if store.kind is Kind.STORE and store.detail:
            return self._from_slot(function, store.detail, store.bits // 8)
        if store.kind is Kind.STORE and store.args[0].kind is Kind.ADDRESS:
            return self._from_global(store.args[0].detail, store.bits // 8)
        return iter([None])

    def _from_slot(self, function: int, slot: Slot, size: int) -> Iterator[Holder]:
        body = self._function(function).body
        if slot.offset + size > lowest_objects(body, self._filled_by).get(slot.anchor, UNBOUNDED):
            yield None
        loads: list[Holder] = []
        for op in body.ops():
            place = body.frame.get(op.args[0]) if op.kind is Kind.LOAD or op.kind is Kind.LOAD_RANGE else None
            if place and op.kind is Kind.LOAD_RANGE and place.offset < slot.offset + size:
                yield None
            elif place and place.anchor is slot.anchor and -op.bits // 8 < place.offset - slot.offset < size:
                loads.append((function, op))
        # What the function never reads back is part of a callee's arguments.
        yield from loads or [None]

    def _from_global(self, cell: int, size: int) -> Iterator[Holder]:
        if not self._whole or cell + size > self._lowest_global_object:
            yield None
            return
        for address, function in self._library.functions.items():
            if any(-_WIDEST_LOAD < (each.reference or 0) - cell < size for each in function.instructions()):
                for op in self._function(address).body.ops():
                    loads = op.kind is Kind.LOAD and op.args[0].kind is Kind.ADDRESS
                    if loads and -op.bits // 8 < op.args[0].detail - cell < size:
                        yield address, op

    @cached_property
    def _lowest_global_object(self) -> int:
        """The start-up files take two addresses in every library, which are nobody's data."""
        image = self._library.image
        taken = {symbol.address for symbol in image.objects}
        taken |= {each.target or 0 for place, each in image.relocations.items() if each.target != place}
        start_up = {place for place, each in image.relocations.items() if (each.symbol or "").startswith("_ITM_")}
        for function in self._library.functions.values():
            if start_up.isdisjoint(each.reference for each in function.instructions()):
                leas = (each for each in function.instructions() if shape(each.code).decoded.mnemonic == Mnemonic.LEA)
                taken |= {each.reference or 0 for each in leas}
        writable = (address for address in taken if image.segment_at(address) and not image.is_read_only(address))
        return min(writable, default=UNBOUNDED)

    def _passed(self, function: int, call: Op, value: Op) -> Iterator[Holder]:
        if call.detail.unwinds:
            return
        callees = self._function(function).callees[call.address]
        arguments = self._signatures.arguments(function, call.address)
        passed = {*ARGUMENTS[: arguments.possible], *(ZMM0 + n for n in range(8) if arguments.vectors >> n & 1)}
        held = [place for place, each in zip(call.detail.registers, call.args[1:], strict=False) if each is value]
        stacked = zip(call.detail.stack_words, call.args[1 + len(call.detail.registers) :], strict=True)
        offsets = [8 + 8 * word for word, each in stacked if each is value]
        foreign = callees.boundary or not BORROWERS.issuperset(callees.imports)
        if call.args[0] is value or (foreign and (passed.intersection(held) or (offsets and arguments.possible == 6))):
            yield None
        if RDI in held and RETURN_POINTER.intersection(callees.imports):
            yield from self._results(function, call, RAX)
        for callee in callees.functions:
            body = self._function(callee).body
            if body.function.unknown:
                yield None
            for leaf in body.leaves:
                if leaf.kind is Kind.ENTRY and leaf.detail in held and not CALLEE_SAVED >> leaf.detail & 1:
                    yield callee, leaf
            for offset in offsets:
                yield from self._from_slot(callee, Slot(body.stack_pointer, offset), 8)

    def _returned(self, function: int, location: Location) -> Iterator[Holder]:
        if CALLEE_SAVED >> location & 1:
            return
        if function in self._entries and _RESULTS.get(location, 0) & self._signatures.results(function):
            yield None
        for caller in self._callers[function]:
            body, _, callees = self._function(caller)
            for op in body.ops():
                if op.kind is Kind.CALL and not op.detail.unwinds and function in callees[op.address].functions:
                    yield from self._results(caller, op, location)

    @cached_property
    def _callers(self) -> dict[int, set[int]]:
        callers = defaultdict(set)
        for caller in self._library.functions:
            for callee in self._library.called_by(caller):
                callers[callee].add(caller)
        return callers

    def _results(self, function: int, call: Op, location: Location) -> Iterator[Holder]:
        users = self._function(function).users[call]
        return ((function, op) for op in users if op.kind is Kind.RESULT and op.detail == location)
