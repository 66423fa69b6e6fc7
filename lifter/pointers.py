"""Resolves calls through function pointers, library-wide.

A pointer-sized cell in the library's data holds what the loader put there and whatever code stores to it. That list is
complete only while the cell's address stays in hands we can see. Once an address is exported, passed to a call, or
stored anywhere but in such a cell, its object has escaped, and a call through it is a boundary. Objects are taken to
run from one address that is taken to the next. One that is never stored may be a field, and escapes with what precedes.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from lifter import registers
from lifter.calls import Callees
from lifter.elf import Binding, Image
from lifter.ir import Body, Condition, FlagRule, Kind, Op, signed, source_of
from lifter.solver import settle
from lifter.tables import alternatives


class Loaded(NamedTuple):
    pointer: "Pointer"


class Moved(NamedTuple):
    """By `distance` bytes, or else to anywhere in the same object."""

    pointer: "Pointer"
    distance: int | None


class Returned(NamedTuple):
    """By an IFUNC resolver."""

    function: int


class Swapped(NamedTuple):
    """A cmov that puts `new` in the place of `old`, as hardened calls do to reach an inner entry."""

    pointer: "Pointer"
    old: int
    new: int


type Pointer = frozenset[int | Loaded | Moved | Returned | Swapped | None]
"""Alternatives. A number is an address in the library, and None is any pointer from elsewhere."""

type Values = set[int | str | None]
"""As `Pointer`, worked out. A string names an import."""

_FOREIGN: Pointer = frozenset({None})
_DEEPEST = 8
_MOST_VALUES = 256
_EXACT_ROUNDS = 4
_LOOKS_ONLY = {Kind.PHI, Kind.SELECT, Kind.FLAGS, Kind.RESTORED, Kind.RESULT, Kind.LOAD, Kind.LOAD_RANGE, Kind.ADD}


@dataclass(slots=True)
class PointerUses:
    """What one function does with pointers into the library."""

    stores: list[tuple[Pointer, Pointer, int]] = field(default_factory=list)
    """Address, value and size."""
    escapes: set[Pointer] = field(default_factory=set)
    calls: dict[int, Pointer] = field(default_factory=dict)
    returned: set[Pointer] = field(default_factory=set)
    taken: set[int] = field(default_factory=set)
    only_called: set[int] = field(default_factory=set)
    """Addresses that go nowhere but into the target of a call."""


def pointer_uses(body: Body, indirect_calls: set[int], results: registers.Mask) -> PointerUses:
    """`results` are the registers that it may return a pointer in."""
    return _Reader(body).read(indirect_calls, results)


class _Reader:
    def __init__(self, body: Body) -> None:
        self.body = body
        self.pointers: dict[Op, Pointer] = {}
        self.ours = self._derived_from_addresses()

    def _derived_from_addresses(self) -> set[Op]:
        users: dict[Op, list[Op]] = defaultdict(list)
        for op in self.body.ops():
            if op.bits == 64 and op.kind in _LOOKS_ONLY and op.kind is not Kind.FLAGS:
                for arg in op.args:
                    users[arg].append(op)
        stack = [leaf for leaf in self.body.leaves if leaf.kind is Kind.ADDRESS]
        derived = set(stack)
        while stack:
            new = set(users[stack.pop()]) - derived
            derived |= new
            stack += new
        return derived

    def read(self, indirect_calls: set[int], results: registers.Mask) -> PointerUses:
        uses = PointerUses()
        for op in self.body.ops():
            handed_out = op.args
            if op.kind is Kind.CALL:
                if op.address in indirect_calls and not op.detail.unwinds:
                    uses.calls[op.address] = self.pointer(op.args[0])
                handed_out = list(self._arguments(op))
            elif op.kind is Kind.RETURN:
                returned = dict(zip(op.detail, op.args, strict=True))
                handed_out = [arg for location, arg in returned.items() if results >> location & 1]
                uses.returned.update([self.pointer(returned[registers.RAX])] if registers.RAX in returned else ())
            elif op.kind is Kind.STORE and op.args[0] in self.ours:
                uses.stores.append((self.pointer(op.args[0]), self.pointer(op.args[1]), op.bits // 8))
                continue
            elif op.kind in _LOOKS_ONLY:
                continue
            uses.escapes.update(self.pointer(arg) for arg in handed_out if arg in self.ours)
        direct = {op.args[0] for op in self.body.ops() if op.kind in (Kind.LOAD, Kind.STORE, Kind.CALL)}
        uses.taken = {leaf.detail for leaf in self.body.leaves if leaf.kind is Kind.ADDRESS and leaf not in direct}
        uses.only_called = self._only_called()
        return uses

    def _only_called(self) -> set[int]:
        swaps = {op for op in self.ours if _swap(op)}
        kept = [
            arg
            for op in (self.body.ops() if swaps else ())
            if op not in swaps and op.kind is not Kind.FLAGS
            for arg in op.args[op.kind is Kind.CALL :]
        ]
        if any(arg in swaps for arg in kept):
            return set()
        return {op.args[1].detail for op in swaps} - {arg.detail for arg in kept if arg.kind is Kind.ADDRESS}

    def _arguments(self, call: Op) -> Iterator[Op]:
        for location, arg in zip(call.detail.registers, call.args[1:], strict=False):
            if call.detail.private >> location & 1 or location in registers.ARGUMENTS:
                yield arg

    def pointer(self, op: Op, depth: int = 0) -> Pointer:
        if op not in self.pointers and (swap := _swap(op)):
            self.pointers[op] = frozenset({Swapped(self.pointer(op.args[2], depth), *swap)})
        if op not in self.pointers:
            self.pointers[op] = _FOREIGN  # what a cycle finds
            if depth < _DEEPEST:
                self.pointers[op] = frozenset(
                    atom for value in alternatives(op) for atom in self._atoms(value, depth + 1)
                )
        return self.pointers[op]

    def _atoms(self, op: Op, depth: int) -> Iterable[int | Loaded | Moved | None]:
        if op.kind is Kind.CONST:
            return ()
        if op.kind is Kind.ADDRESS:
            return (op.detail,)
        if op in self.ours and op.kind is Kind.LOAD:
            return (Loaded(self.pointer(op.args[0], depth)),)
        if op in self.ours and op.kind is Kind.ADD:
            if op.args[1].kind is Kind.CONST and source_of(op.args[0]).kind is not Kind.PHI:
                return (Moved(self.pointer(op.args[0], depth), signed(op.args[1].detail)),)
            return (None, *(Moved(self.pointer(arg, depth), None) for arg in op.args if arg in self.ours))
        return (None,)


def _swap(op: Op) -> tuple[int, int] | None:
    """(old, new), if `op` is `new if pointer == old else pointer`."""
    if op.kind is not Kind.SELECT or op.bits != 64 or op.args[0].detail is not Condition.E:
        return None
    (flags,), new, pointer = op.args[0].args, op.args[1], op.args[2]
    if flags.detail is not FlagRule.SUB or flags.bits != 64 or flags.args[0] is not pointer:
        return None
    return (flags.args[1].detail, new.detail) if flags.args[1].kind is new.kind is Kind.ADDRESS else None


class PointsTo:
    def __init__(self, image: Image, uses: dict[int, PointerUses], functions: Container[int]) -> None:
        self.image, self.uses, self.functions = image, uses, functions
        targets = {relocation.target for relocation in image.relocations.values() if relocation.target is not None}
        edges = {edge for segment in image.segments for edge in (segment.address, segment.address + segment.size)}
        edges |= {symbol.address + symbol.size for symbol in image.objects if symbol.size}
        edges |= {
            place + 8
            for place, relocation in image.relocations.items()
            if relocation.target == place and _is_alone(image, place)
        }
        self.starts = sorted(targets.union(edges, *(use.taken for use in uses.values())))
        kept = {atom for use in uses.values() for _, value, _ in use.stores for atom in value}
        self.maybe_fields = {i for i, at in enumerate(self.starts) if not (at in targets or at in edges or at in kept)}
        handed_over = (atom for use in uses.values() for pointer in use.escapes for atom in pointer)
        self.ending = {self._object(atom - 1) for atom in handed_over if isinstance(atom, int)}
        """Objects whose end may be what is handed over, where it looks like the start of the next."""
        self.places = sorted(image.relocations)
        self.stored: dict[int, Values] = defaultdict(set)
        self.escaped: set[int] = set()
        self.changed = False
        self.rounds = 0
        self._this_round: dict[Pointer, Values] = {}
        for symbol in image.objects:
            first, last = self._object(symbol.address), self._object(symbol.address + max(symbol.size, 1) - 1)
            self._escape(set(self.starts[first : last + 1]))
        settle([self], self._round)

    def _round(self, _: "PointsTo") -> list["PointsTo"]:
        self.changed = False
        self.rounds += 1
        self._this_round.clear()
        for use in self.uses.values():
            for pointer in use.calls.values():
                self.values(pointer)  # it may have to be widened
            for pointer in use.escapes:
                self._escape(self.values(pointer))
            for address, value, size in use.stores:
                self._store(self.values(address), self.values(value) if size == 8 else {None}, size)
        for cell, values in list(self.stored.items()):
            if self._object(cell) in self.escaped:
                self._escape(values)
        return [self] if self.changed else []

    def _object(self, address: int) -> int:
        return bisect_right(self.starts, address) - 1

    def _cells(self, index: int) -> list[int]:
        """The relocated words of an object."""
        if not 0 <= index < len(self.starts) - 1:
            return []
        return self.places[
            bisect_right(self.places, self.starts[index] - 1) : bisect_right(self.places, self.starts[index + 1] - 1)
        ]

    def _escape(self, values: Values) -> None:
        stack = [value for value in values if isinstance(value, int)]
        while stack:
            index = self._object(stack.pop())
            if index not in self.escaped:
                self.escaped.add(index)
                self.changed = True
                stack += [self.starts[index + 1]] if index + 1 in self.maybe_fields else []
                relocations = (self.image.relocations[cell] for cell in self._cells(index))
                stack += (entry.target for entry in relocations if entry.target is not None and not entry.is_slot)

    def _store(self, addresses: Values, values: Values, size: int) -> None:
        for address in addresses:
            if not isinstance(address, int):
                self._escape(values)
                self._escape(addresses)
                continue
            for cell in range(address & -8, address + size, 8):
                more: Values = values if cell == address else {None}
                more = self._widened(more, self.stored[cell]) if self.rounds > _EXACT_ROUNDS else more
                self.changed |= not more <= self.stored[cell]
                self.stored[cell] |= more

    def _widened(self, values: Values, known: Values) -> Values:
        """A pointer that is stepped in place would take new values forever, so what it points into escapes."""
        data: Values = {value for value in values - known if isinstance(value, int) and not self.image.is_code(value)}
        self._escape(data)
        return values - data | {None} if data else values

    def values(self, pointer: Pointer) -> Values:
        if pointer not in self._this_round:
            self._this_round[pointer] = {None}  # what a resolver that leads back to itself finds
            found = self._evaluate(pointer)
            self._this_round[pointer] = self._widened(found, set()) if len(found) > _MOST_VALUES else found
        return self._this_round[pointer]

    def _evaluate(self, pointer: Pointer) -> Values:
        found: Values = set()
        for atom in pointer:
            if isinstance(atom, Loaded):
                for address in self.values(atom.pointer):
                    found |= self.contents(address) if isinstance(address, int) else {None}
            elif isinstance(atom, Moved):
                for address in self.values(atom.pointer):
                    if not isinstance(address, int):
                        found.add(None)
                    elif atom.distance is None:
                        found.update((address, *self._cells(self._object(address))))
                    else:
                        found.add(address + atom.distance)
            elif isinstance(atom, Swapped):
                before = self.values(atom.pointer)
                found |= before - {atom.old} | ({atom.new} if atom.old in before or None in before else set())
            elif isinstance(atom, Returned):
                returned = self.uses[atom.function].returned if atom.function in self.uses else ()
                found = found.union(*map(self.values, returned)) if returned else found | {None}
            else:
                found.add(atom)
        return found

    def may_reach_unseen_code(self, target: Pointer, by_hand: bool) -> bool:
        """Whether a call's target is computed, or surely an address of ours, so that no caller supplied it.

        Compiled code indexes tables that mix functions with strings, so only in code written `by_hand` does each count.
        """
        if any(isinstance(atom, Moved) for atom in target):
            return True
        values = self.values(target)
        ours = {atom for atom in target if isinstance(atom, int)} if None in values and not by_hand else values
        return any(isinstance(at, int) and self.image.is_code(at) and at not in self.functions for at in ours)

    def may_change(self, address: int, size: int) -> bool:
        """Whether anything may write to a variable once the library is loaded."""
        return any(
            self.stored.get(cell) is not None or (index := self._object(cell)) in self.escaped or index in self.ending
            for cell in range(address & -8, address + size, 8)
        )

    def contents(self, cell: int) -> Values:
        relocation = self.image.relocations.get(cell)
        found: Values = set()
        if relocation is not None and relocation.binding is Binding.RESOLVER and relocation.target is not None:
            found = self.values(frozenset({Returned(relocation.target)}))
        elif relocation is not None:
            found = {relocation.symbol if relocation.target is None else relocation.target}
        if not (self.image.is_read_only(cell, 8) or (relocation and relocation.is_slot)):
            found |= self.stored.get(cell, set()) | ({None} if self._object(cell) in self.escaped else set())
        return found


def _is_alone(image: Image, place: int) -> bool:
    """A word that points at itself is the C runtime's `__dso_handle`, or else the head of an empty list."""
    following = image.relocations.get(place + 8)
    return following is None or following.target != place


def as_callees(values: Values, functions: Container[int]) -> Callees:
    own = sorted(value for value in values if isinstance(value, int) and value in functions)
    imports = sorted(value for value in values if isinstance(value, str))
    return Callees(tuple(own), tuple(imports), boundary=len(own) + len(imports) < len(values) or not values)
