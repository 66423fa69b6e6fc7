"""What a function does with its arguments, as far as its code shows.

This is a best guess, for drafting a policy and for making up inputs. No verdict rests on it. Each SSA value carries the
set of arguments that it may point into, is computed from, or was loaded through; callees come first.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from lifter.graphs import postorder
from lifter.ir import Body, Kind, Op, Slot
from lifter.library import Callees, Library
from lifter.registers import ARGUMENTS, RAX, members
from lifter.solver import BudgetSpent, settle

_MOST_ARGUMENTS = 32
_LARGEST_FIELD = 1 << 20
_OWN_MEMORY = 1 << _MOST_ARGUMENTS
"""Among the bases of a pointer: the stack or the library's data."""
_MIXING = {Kind.XOR, Kind.ROL, Kind.MUL, Kind.OPAQUE}


@dataclass(slots=True)
class Argument:
    used: bool = False
    read: bool = False
    written: bool = False
    extent: int = 0
    """The end of the furthest access at a fixed offset."""
    mixed: bool = False
    """It, or what it points to, goes through xor, rotation, multiplication or a vector operation, as a key does."""
    compared: bool = False
    """Its own value decides a branch or is a byte count, as a length does."""

    @property
    def is_pointer(self) -> bool:
        return self.read or self.written


type Signature = tuple[Argument, ...]

_IN, _OUT = Argument(used=True, read=True), Argument(used=True, written=True)
_COUNT, _NUMBER = Argument(used=True, compared=True), Argument(used=True)
_IMPORTS: dict[str, Signature] = {
    **dict.fromkeys(("memcpy", "memmove", "strncpy"), (_OUT, replace(_IN, mixed=True), _COUNT)),
    **dict.fromkeys(("memcmp", "bcmp", "strncmp"), (_IN, _IN, _COUNT)),
    **dict.fromkeys(("bzero", "explicit_bzero", "getrandom", "getentropy"), (_OUT, _COUNT)),
    **dict.fromkeys(("strlen", "strchr"), (_IN,)),
    "memset": (_OUT, _NUMBER, _COUNT),
    "strcmp": (_IN, _IN),
    "free": (_OUT,),
    "malloc": (_COUNT,),
    "calloc": (_COUNT, _COUNT),
}


class _Origin(NamedTuple):
    """Sets of arguments, a bit for each."""

    bases: int = 0
    values: int = 0
    contents: int = 0
    doubtful: int = 0
    """Bases that were added to another, so that either may be the index."""


def infer_signatures(library: Library, roots: Iterable[int]) -> dict[int, Signature]:
    """For `roots` and all that they call."""
    signatures: dict[int, Signature] = {}
    for address in postorder(sorted(roots), library.called_by):
        function = library.functions[address]
        calls = {instruction.address: found for instruction, found in library.calls(function)}
        signatures[address] = _Uses(library.ssa(function), calls, signatures).signature()
    return signatures


def _position(op: Op) -> int | None:
    """Which argument an ENTRY is."""
    if isinstance(op.detail, Slot):
        position = len(ARGUMENTS) - 1 + op.detail.offset // 8
        return position if len(ARGUMENTS) <= position < _MOST_ARGUMENTS else None
    return ARGUMENTS.index(op.detail) if op.detail in ARGUMENTS else None


def _leaf(op: Op, body: Body) -> _Origin:
    if op is body.stack_pointer or op.kind in (Kind.ADDRESS, Kind.THREAD):
        return _Origin(_OWN_MEMORY)
    position = _position(op) if op.kind is Kind.ENTRY else None
    return _Origin() if position is None else _Origin(1 << position, 1 << position)


def _transfer(op: Op, inputs: list[_Origin]) -> _Origin:
    if op.kind in (Kind.LOAD, Kind.LOAD_RANGE):
        return inputs[1] if op.kind is Kind.LOAD and len(inputs) > 1 else _Origin(contents=inputs[0].bases)
    if op.kind is Kind.RESTORED:
        return inputs[1]
    if op.kind in (Kind.CALL, Kind.RESULT):
        return _Origin()
    carriers = {Kind.PHI: inputs, Kind.ADD: inputs, Kind.SELECT: inputs[1:], Kind.SUB: inputs[:1]}.get(op.kind, [])
    if op.kind is Kind.AND and op.args[1].kind is Kind.CONST and op.args[1].detail >> 63:
        carriers = inputs[:1]  # aligning a pointer
    bases = values = contents = doubtful = 0
    for origin in carriers if op.bits >= 64 else ():
        bases, doubtful = bases | origin.bases, doubtful | origin.doubtful
    for origin in inputs:
        values, contents = values | origin.values, contents | origin.contents
    is_sum = op.kind is Kind.ADD and all(origin.bases for origin in inputs)
    return _Origin(bases, values, contents, bases if is_sum else doubtful)


def _origins(body: Body) -> dict[Op, _Origin]:
    origins: dict[Op, _Origin] = defaultdict(_Origin, {op: _leaf(op, body) for op in body.leaves})
    ops, users = list(body.ops()), defaultdict(list)
    for op in ops:
        for argument in op.args:
            users[argument].append(op)

    def visit(op: Op) -> list[Op]:
        old, origins[op] = origins[op], _transfer(op, [origins[argument] for argument in op.args])
        return users[op] if origins[op] != old else []

    with suppress(BudgetSpent):
        settle(ops, visit)
    return origins


def _fixed_offset(address: Op) -> int | None:
    """How far from an argument's own value the address is."""
    if address.kind is Kind.ADD and address.args[1].kind is Kind.CONST and address.args[1].detail < _LARGEST_FIELD:
        inner = _fixed_offset(address.args[0]) if address.args[0].kind is not Kind.ADD else None
        return None if inner is None else inner + int(address.args[1].detail)
    if address.kind in (Kind.LOAD, Kind.RESTORED) and len(address.args) > 1:
        return 0 if address.args[1].kind is Kind.ENTRY else None
    return 0 if address.kind is Kind.ENTRY else None


class _Uses:
    def __init__(self, body: Body, calls: dict[int, Callees], known: dict[int, Signature]) -> None:
        self._body, self._calls, self._known = body, calls, known
        self._origins = _origins(body)
        self._arguments: dict[int, Argument] = defaultdict(Argument)

    def signature(self) -> Signature:
        uses = [(self._origins[value], value, use) for op in self._body.ops() for value, use in self._uses(op)]
        for origin, _, use in uses:
            for position in members(origin.values):
                self._arguments[position].used = True
                self._arguments[position].compared |= use.compared
        # An address with one base settles what that argument is, before a sum of two has to be judged.
        for origin, value, use in sorted(uses, key=lambda each: each[0].doubtful.bit_count()):
            if use.is_pointer:
                self._access(origin, _fixed_offset(value), use)
        for origin in (self._origins[op] for op in self._body.ops() if op.kind in _MIXING):
            for position, argument in self._arguments.items():
                argument.mixed |= bool((origin.contents if argument.is_pointer else origin.values) >> position & 1)
        return tuple(self._arguments[position] for position in range(max(self._arguments, default=-1) + 1))

    def _access(self, origin: _Origin, offset: int | None, use: Argument) -> None:
        candidates = {position: self._arguments[position] for position in members(origin.bases & ~_OWN_MEMORY)}
        pointers = [each for at, each in candidates.items() if each.is_pointer or not origin.doubtful >> at & 1]
        if not pointers and not origin.bases & _OWN_MEMORY:
            pointers = sorted(candidates.values(), key=lambda argument: argument.compared)[:1]
        for argument in pointers:
            argument.read |= use.read
            argument.written |= use.written
            argument.mixed |= use.mixed
            if offset is not None and use.extent:
                argument.extent = max(argument.extent, offset + use.extent)

    def _uses(self, op: Op) -> Iterator[tuple[Op, Argument]]:
        """Each value that `op` needs, and what for. A spill needs nothing: its reload does."""
        match op.kind:
            case Kind.LOAD if op.detail is None:
                yield op.args[0], replace(_IN, extent=op.bits // 8)
            case Kind.STORE if op.detail is None:
                yield from ((op.args[0], replace(_OUT, extent=op.bits // 8)), (op.args[1], _NUMBER))
            case Kind.LOAD_RANGE | Kind.STORE_RANGE:
                yield from ((op.args[0], _IN if op.kind is Kind.LOAD_RANGE else _OUT), (op.args[-1], _COUNT))
            case Kind.BRANCH:
                yield op.args[0], _COUNT
            case Kind.SWITCH | Kind.LATENCY:
                yield from ((value, _NUMBER) for value in op.args)
            case Kind.RETURN if RAX in op.detail:
                yield op.args[op.detail.index(RAX)], _NUMBER
            case Kind.CALL if not op.detail.unwinds:
                yield op.args[0], _NUMBER
                yield from self._passed(op)

    def _passed(self, call: Op) -> Iterator[tuple[Op, Argument]]:
        positions = [ARGUMENTS.index(register) if register in ARGUMENTS else None for register in call.detail.registers]
        passed = dict(
            zip([*positions, *(len(ARGUMENTS) + word for word in call.detail.stack_words)], call.args[1:], strict=True)
        )
        callees = self._calls.get(call.address, Callees())
        signatures = [self._known.get(callee, ()) for callee in callees.functions]
        signatures += [_IMPORTS.get(name.removeprefix("__").removesuffix("_chk"), ()) for name in callees.imports]
        for signature in signatures:
            yield from ((passed[index], use) for index, use in enumerate(signature) if use.used and index in passed)
        if not any(signatures):  # of an unknown callee's registers, only those that were filled for it count
            filled = ((index, value) for index, value in passed.items() if index in range(len(ARGUMENTS)))
            yield from ((v, _NUMBER) for index, v in filled if v.kind is Kind.ENTRY and _position(v) != index)
