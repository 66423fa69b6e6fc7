"""What one encoding does, as terms over the registers before it, and the flat recipe that SSA replays."""

from typing import Any, NamedTuple

from lifter import registers
from lifter.ir import Condition, Kind, Opaque
from lifter.registers import CF, OF, SF, ZF, Location


class Term(NamedTuple):
    """An operation not yet tied to an address. ENTRY stands for a location just before the instruction."""

    kind: Kind
    bits: int
    args: tuple["Term", ...] = ()
    detail: Any = None


REFERENCE = Term(Kind.ADDRESS, 64)
THREAD = Term(Kind.THREAD, 64)
_TRUNCATING = {Kind.ADD, Kind.SUB, Kind.MUL, Kind.AND, Kind.OR, Kind.XOR, Kind.SHL, Kind.SHR, Kind.SAR, Kind.ROL}
_TRUNCATING |= {Kind.LOW, Kind.FLAGS}
_TESTED = ((OF,), (CF,), (ZF,), (CF, ZF), (SF,), (SF,), (OF, SF), (OF, ZF, SF))


def const(value: int, bits: int = 64) -> Term:
    value &= (1 << bits) - 1
    return Term(Kind.CONST, max(value.bit_length(), 1), (), value)


ZERO = const(0)


def read(location: Location) -> Term:
    return Term(Kind.ENTRY, registers.width(location), (), location)


def low(term: Term, bits: int) -> Term:
    if term.bits <= bits:
        return term
    return const(term.detail, bits) if term.kind is Kind.CONST else apply(Kind.LOW, bits, term)


def whole(term: Term, bits: int) -> Term:
    """Drops a truncation that a reader of `bits` bits makes anyway."""
    return term.args[0] if term.kind is Kind.LOW and term.bits >= bits else term


def apply(kind: Kind, bits: int, *args: Term, detail: Any = None) -> Term:
    if kind in (Kind.XOR, Kind.SUB) and args[0] == args[1]:
        return ZERO
    if kind in (Kind.AND, Kind.OR) and args[0] == args[1]:
        return low(args[0], bits)
    if kind in (Kind.ADD, Kind.SUB, Kind.OR, Kind.XOR, Kind.SHL, Kind.SHR) and args[1] == ZERO:
        return low(args[0], bits)
    if kind in (Kind.AND, Kind.OR) and args[1] == const(0 if kind is Kind.AND else -1, bits):
        return args[1]
    if kind is Kind.ADD and args[0].kind is Kind.CONST:
        args = args[::-1]
    if kind in _TRUNCATING:
        args = tuple(whole(arg, bits) for arg in args)
    return Term(kind, bits, args, detail)


def opaque(mnemonic: str, bits: int, *args: Term, lane: int = 0, output: Location | None = None) -> Term:
    return Term(Kind.OPAQUE, bits, args, Opaque(mnemonic, lane, output))


def insert(old: Term, new: Term, lowest: int, bits: int) -> Term:
    return Term(Kind.INSERT, old.bits, (old, whole(new, bits)), (lowest, bits))


def condition(tested: Condition) -> Term:
    return Term(Kind.CONDITION, 1, tuple(map(read, _TESTED[tested.value // 2])), tested)


class Effects:
    """An instruction's memory accesses and other events in order, and the registers it leaves changed."""

    def __init__(self) -> None:
        self.events: list[Term] = []
        self.writes: dict[Location, Term] = {}

    def emit(self, kind: Kind, bits: int, *args: Term) -> Term:
        self.events.append(Term(kind, bits, args))
        return self.events[-1]

    def load(self, address: Term, bits: int) -> Term:
        return self.emit(Kind.LOAD, bits, address)

    def store(self, address: Term, value: Term, bits: int) -> None:
        self.emit(Kind.STORE, bits, address, whole(value, bits))


class Recipe(NamedTuple):
    """Values are numbered: first `reads`, then `leaves`, then one for each step."""

    reads: tuple[Location, ...]
    leaves: tuple[tuple[Kind, int | None], ...]
    steps: tuple[tuple[Kind, int, tuple[int, ...], Any], ...]
    writes: tuple[tuple[Location, int], ...]


def flatten(events: list[Term], writes: dict[Location, Term]) -> Recipe:
    ordered: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in ordered:
            for arg in term.args:
                visit(arg)
            ordered[term] = None

    # A branch or call is the last thing that an instruction does.
    closing = [event for event in events if event.kind in (Kind.BRANCH, Kind.SWITCH)]
    for term in (*(event for event in events if event not in closing), *writes.values(), *closing):
        visit(term)
    reads = [term for term in ordered if term.kind is Kind.ENTRY]
    leaves = [term for term in ordered if term.kind in (Kind.CONST, Kind.ADDRESS, Kind.THREAD)]
    steps = [term for term in ordered if term not in reads and term not in leaves]
    number = {term: index for index, term in enumerate((*reads, *leaves, *steps))}
    return Recipe(
        tuple(term.detail for term in reads),
        tuple((term.kind, term.detail) for term in leaves),
        tuple((term.kind, term.bits, tuple(number[arg] for arg in term.args), term.detail) for term in steps),
        tuple((location, number[term]) for location, term in writes.items()),
    )
