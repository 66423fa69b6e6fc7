"""How far an indexed access can reach.

Ranges give a first answer and `analyses.timing.linear` a better one. A write is also taken to stop short of the field
that its own index or length was read from: an array does not contain its own index.
"""

from analyses.timing.conditions import within
from analyses.timing.facts import UNBOUNDED
from analyses.timing.linear import Form, Prover, is_room, variable
from analyses.timing.objects import targets
from analyses.timing.program import FOLLOWS_OPERAND, is_reload
from analyses.timing.registers import Registers
from analyses.timing.values import FRAME, UNKNOWN, Pointer, Value, pointer, resize, sole_pointer, unsigned
from lifter.graphs import postorder
from lifter.ir import Kind, Op

_COMPUTED = FOLLOWS_OPERAND | {Kind.PHI, Kind.SELECT, Kind.OR, Kind.INSERT}
_LARGEST_TABLE = 1 << 16


def inputs_of(*ops: Op) -> list[Op]:
    """They and all that they are computed from, as far back as loads and calls."""
    return postorder(ops, lambda op: op.args[1:] if is_reload(op) else op.args if op.kind in _COMPUTED else ())


def offset_form(prover: Prover, address: Op) -> Form | None:
    only = sole_pointer(prover.registers[address])
    form = only and prover.expand(address, 64).plus(variable(only.base), -1)
    return form if form and not any(isinstance(unknown, int) for unknown in form.terms) else None


def length_form(prover: Prover, length: Op) -> Form:
    form = prover.expand(length, 64)
    is_exact = prover.is_exact(form, length, 64, False) or is_room(form)
    return form if is_exact else Form(unsigned(prover.registers[length])[1])


def confine(prover: Prover, address: Op, length: Op, store: bool) -> tuple[Value, int]:
    """The address with a sharper range, and an offset that the access stops short of."""
    value, (least, most) = resize(prover.registers[address], 64), unsigned(prover.registers[length])
    place, *others = targets(value)
    if others or place.base == UNKNOWN or (value.secret and place.high - place.low < _LARGEST_TABLE):
        return value, UNBOUNDED
    if not store and place.base > FRAME and place.high == UNBOUNDED:  # a message of any length: nothing to gain
        return value, UNBOUNDED
    low, end = place.low, place.high + most
    if (form := offset_form(prover, address)) and (place.low < place.high or least < most):
        low = max(low, prover.lower(form))
        end = min(end, prover.upper(form.plus(length_form(prover, length))))
    if store and not value.secret:
        start: int | None = min(max(low, form.constant), place.high) if form else low
        is_cursor = _has_cursor(prover.registers, place, address)
        if is_cursor:  # it holds the whole offset, so only the side that it does not run away to says where it began
            start = place.high if low == -UNBOUNDED < place.high < UNBOUNDED else low if low > -UNBOUNDED else None
        for field_start, field_end in _index_fields(prover.registers, place, address, length):
            if start is None:
                break
            low = start if form and not is_cursor and min(form.terms.values(), default=0) > 0 else low
            low, end = (low, min(end, field_start)) if field_start > start else (low, end)
            low = max(low, field_end) if field_end <= start else low
    return within(value, place, low, end - least) or value, end


def own_index(registers: Registers, address: Op, place: Pointer) -> list[tuple[int, int]]:
    """The fields that a store's index was read from, if `confine` could not tell on which side of them it lies."""
    fields = _index_fields(registers, place, address)
    return [(start, end) for start, end in fields if start != place.low < end and start <= place.high]


def reach_of_callee(prover: Prover, call: Op, base: int, start: int) -> tuple[int, int]:
    """The same rule for a call that is given a pointer into a buffer, at an index read from the same context."""
    places = {arg: sole_pointer(prover.registers[arg]) for arg in call.args[2 : 1 + len(call.detail.registers)]}
    indexed = [
        arg for arg, place in places.items() if place and place.step and (place.base, place.low) == (base, start)
    ]
    fields = _index_fields(prover.registers, pointer(base, start, start), *indexed)
    below = max((end for _, end in fields if end <= start), default=-UNBOUNDED)
    return below, min((first for first, _ in fields if first > start), default=UNBOUNDED)


def _has_cursor(registers: Registers, place: Pointer, address: Op) -> bool:
    """Whether the address comes from a pointer that is kept in the object that it points into."""
    loads = (op for op in inputs_of(address) if op.kind is Kind.LOAD and not is_reload(op) and op in registers.values)
    return any(
        all(any(each.base == place.base for each in registers[op].pointers) for op in (load, load.args[0]))
        and any(each.low < each.high for each in registers[load].pointers)
        for load in loads
    )


def _index_fields(registers: Registers, place: Pointer, *ops: Op) -> list[tuple[int, int]]:
    loads = [op for op in inputs_of(*ops) if op.kind is Kind.LOAD and not is_reload(op) and op in registers.values]
    fields = [(sole_pointer(registers[load.args[0]]), load.bits // 8) for load in loads]
    return [(at.low, at.low + size) for at, size in fields if at and at.base == place.base and at.low == at.high]
