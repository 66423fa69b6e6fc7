"""Splits a secret address into a table's public start and a bounded secret index (SC-Eliminator, section 6).

The start is worked out at run time from the values that the original added up, so it is right for every caller. The
index's range is the analysis's, which covers every call under the policy. If other entry points reach the function, the
range must hold for any arguments, or else a load also tries the address itself when that lies outside the table.
"""

from functools import cached_property
from math import gcd
from typing import NamedTuple

from analyses.timing.facts import Access, FunctionFacts, Part, Space, Target
from analyses.timing.repair.local import facts_for_any_caller
from analyses.timing.repair.safety import why_unsafe
from analyses.timing.repair.site import Subject, Unrepairable
from analyses.timing.summands import operands_of, summands
from lifter.elf import Image
from lifter.graphs import postorder
from lifter.ir import Kind, Node, Op, signed, source_of
from lifter.registers import CF, RSP, Location

LARGEST_TABLE = 1 << 16
_MOST_TABLES = 8


class Kept(NamedTuple):
    """An operand of an earlier instruction, which must be put aside there."""

    instruction: int
    register: Location | None
    """None is its memory operand."""


class Start(NamedTuple):
    """A sum of an offset and scaled values. With `in_library`, the offset is a link-time address."""

    offset: int
    in_library: bool = False
    terms: tuple[tuple[Location | Kept, int], ...] = ()


class Table(NamedTuple):
    start: Start
    last: int
    """The offset of the last element."""
    stride: int


class Lookup(NamedTuple):
    tables: tuple[Table, ...]
    """More than one if a secret picks the pointer."""
    size: int
    loads: bool
    stores: bool
    is_aligned: bool
    """No element straddles a cache line."""
    may_stray: bool = False
    """A caller outside the policy may send it elsewhere."""


class _Sum(NamedTuple):
    public: tuple[tuple[Op, int, int], ...] = ()
    """Each term with its scale and the instruction that adds it."""
    low: int = 0
    high: int = 0
    stride: int = 0

    def plus(self, other: "_Sum") -> "_Sum":
        step = gcd(self.stride, other.stride)
        return _Sum(self.public + other.public, self.low + other.low, self.high + other.high, step)


class LookupPlanner:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    @cached_property
    def _for_any_caller(self) -> FunctionFacts | None:
        return facts_for_any_caller(self.subject.library, self.subject.function.address)

    def plan(self, address: int, accesses: tuple[Access, ...], at: int | None = None) -> Lookup:
        """The tables' starts are given as they can be found before the instruction `at`, by default the same one."""
        ops = self.subject.memory_ops.get(address, [])
        if not ops or len({op.args[0] for op in ops}) > 1 or ops[0].kind not in (Kind.LOAD, Kind.STORE):
            raise Unrepairable("a call, a string instruction or a push uses the secret address; only moves are scanned")
        access, pointer = accesses[0], ops[0].args[0]
        _require_in_bounds(self.subject.library.image, accesses)
        aligned = all(_is_aligned(target, min(access.size, 8)) for target in access.targets)
        kinds = {op.kind for op in ops}
        lookup = Lookup((), access.size, Kind.LOAD in kinds, Kind.STORE in kinds, aligned)
        whole = self._whole_target(access, at or address)
        if self.subject.outsider:
            general = self._for_any_caller.accesses.get(address, ()) if self._for_any_caller else ()
            if not general or general[0].targets != access.targets:
                if general and _same_indices(access, general[0]):
                    whole = None
                elif whole and whole.start.in_library and not lookup.stores and access.size <= 8:
                    return lookup._replace(tables=(whole,), may_stray=True)
                else:
                    self.subject.require_all_callers_known("the range of the index")
        return lookup._replace(tables=self._tables(pointer, access, whole, at or address))

    def _tables(self, pointer: Op, access: Access, whole: Table | None, at: int) -> tuple[Table, ...]:
        try:
            sums = self._split(pointer, at, dict(zip(summands(pointer), access.parts, strict=False)))
            tables = tuple(dict.fromkeys(self._table(each, at) for each in sums))
        except Unrepairable:
            if whole is None:
                raise
            return (whole,)
        return (whole,) if whole and whole.last <= sum(table.last for table in tables) else tables

    def _whole_target(self, access: Access, at: int) -> Table | None:
        """All that the access may reach, if that lies in the library's data or in this function's frame."""
        (region, low, high, stride, _), *others = access.targets
        if others or high - low >= LARGEST_TABLE:
            return None
        if region.space is Space.DATA:
            return Table(Start(low, True), high - low, stride)
        stack, body = self.subject.stack_at(at), self.subject.body
        site = 0 if stack.anchor is body.stack_pointer else stack.anchor.address
        if (region.space, region.function, region.site) == (Space.FRAME, body.function.address, site):
            return Table(Start(low - stack.offset, False, ((RSP, 1),)), high - low, stride)
        return None

    def _split(self, op: Op, user: int, parts: dict[Op, Part]) -> list[_Sum]:
        part, operands = parts[op], operands_of(op)
        is_followed = operands and all(each in parts for each in operands)
        if op.kind is Kind.ADD and is_followed and (op.address == user or (part.secret and part.is_pointer)):
            left, right = (self._split(each, op.address, parts) for each in operands)
            return [one.plus(other) for one in left for other in right]
        if not part.secret:
            scaled = op.kind is Kind.SHL and op.address == user and op.args[1].kind is Kind.CONST
            return [_Sum(((op.args[0], 1 << op.args[1].detail, user) if scaled else (op, 1, user),))]
        if not part.is_pointer:
            return [_Sum((), part.low, part.high, part.stride)]
        sums = [each for arg in operands for each in self._split(arg, op.address, parts)] if is_followed else []
        if not 0 < len(sums) <= _MOST_TABLES:
            raise Unrepairable("the pointer is already secret where it is loaded, passed in or carried round a loop")
        return sums

    def _table(self, total: _Sum, at: int) -> Table:
        if total.high - total.low >= LARGEST_TABLE:
            raise Unrepairable(f"the secret index spans more than {LARGEST_TABLE // 1024} KiB")
        offset, in_library, terms = total.low, False, []
        stack = self.subject.stack_at(at)
        for op, scale, user in total.public:
            place, source = self.subject.body.frame.get(op), source_of(op)
            if source.kind is Kind.CONST:
                offset += scale * signed(source.detail)
            elif source.kind is Kind.ADDRESS and scale == 1 and not in_library:
                offset, in_library = offset + source.detail, True
            elif place and place.anchor is stack.anchor and scale == 1:
                offset += place.offset - stack.offset
                terms.append((RSP, 1))
            else:
                terms.append((self._holder(op, user, at), scale))  # type: ignore[arg-type]
        return Table(Start(offset, in_library, tuple(terms)), total.high - total.low, total.stride or 1)

    def _holder(self, op: Op, user: int, at: int) -> Location | Kept:
        for address in (at, user):
            for location, held in self.subject.body.held[address].items():
                if location < CF and source_of(held) is source_of(op):
                    return location if address == at else self._kept(user, location, at)
        if op.kind is Kind.LOAD and op.address == user != at:
            return self._kept(user, None, at)
        raise Unrepairable("no register holds the table's start")

    def _kept(self, user: int, location: Location | None, at: int) -> Kept:
        first, last = self.subject.node_of[user], self.subject.node_of[at]

        def earlier(node: Node) -> list[Node]:
            return [] if node is first else node.predecessors

        between = {op.address: op for node in postorder([last], earlier) for op in node.ops if op.kind is Kind.CALL}
        code = [each.address for each in self.subject.function.blocks[first.label].instructions]
        passed = code[: code.index(user)] + (code[code.index(at) :] if first is last else [])
        if between.keys() - set(passed):
            raise Unrepairable("a call lies between the choice of the pointer and its use")
        return Kept(user, location)


def _same_indices(access: Access, general: Access) -> bool:
    pairs = zip(access.parts, general.parts, strict=False)
    return all(part[:3] == other[:3] for part, other in pairs if part.secret and not part.is_pointer)


def _require_in_bounds(image: Image, accesses: tuple[Access, ...]) -> None:
    if any(target.high - target.low >= LARGEST_TABLE and not target.in_bounds for target in accesses[0].targets):
        raise Unrepairable("no bound on the address is known, so there is no table to scan")
    for access in accesses:
        if advice := why_unsafe(image, access):
            raise Unrepairable(f"scanning the table is not proven safe: {advice}")


def _is_aligned(target: Target, size: int) -> bool:
    """A caller's array is taken to be aligned as the ABI says. If it is not, the result is still right."""
    steps_evenly = target.low == target.high or target.stride % size == 0
    return steps_evenly and (target.region.residue + target.low) % size == 0
