"""How much needs to be known of each value.

Most values in a cipher are only mixed into others, and many registers are live only because a call might take them.
Forgetting all of such a value but its secrecy lets one analysis of a function serve many more of its calls.
"""

from collections.abc import Callable, Iterator
from enum import IntEnum

from analyses.timing.values import Value, anything
from lifter.ir import Body, Convention, Kind, Op, source_of
from lifter.registers import ABI_RESULTS, RAX, Location
from lifter.solver import settle


class Demand(IntEnum):
    NOTHING = 0
    SECRECY = 1
    VALUE = 2  # it is stored or returned, and may be a length or a pointer for someone else
    CONTROL = 3  # an address or a branch depends on it


_MIXING = {Kind.XOR, Kind.ROL, Kind.OPAQUE}
_EFFECTS = {Kind.LOAD, Kind.LOAD_RANGE, Kind.BRANCH, Kind.SWITCH, Kind.LATENCY, Kind.STORE, Kind.STORE_RANGE}


def as_demanded(value: Value | None, bits: int, demand: Demand) -> Value:
    if value is None or demand is Demand.NOTHING:
        return anything(bits)
    return anything(bits, bool(value.secret)) if demand is Demand.SECRECY else value


def demands(body: Body, own: Convention, of_callee: Callable[[Op, Location], Demand]) -> dict[Op, Demand]:
    ops = list(body.ops())[::-1]
    saves = {op.args[1]: op for op in ops if op.kind is Kind.STORE and op.detail and _is_kept(op.args[1], own)}
    found = dict.fromkeys((*ops, *body.leaves), Demand.NOTHING)
    for anchor in body.frame:
        found[anchor] = Demand.CONTROL

    def visit(op: Op) -> Iterator[Op]:
        if op.kind is Kind.STORE and saves.get(op.args[1]) is op:
            return
        for arg, demand in _needs(op, found[op], own, of_callee):
            if demand > found[arg]:
                found[arg] = demand
                if arg.args:
                    yield arg

    settle(ops, visit)
    return found


def _is_kept(value: Op, own: Convention) -> bool:
    """A register that is saved only to be given back."""
    return value.kind is Kind.ENTRY and isinstance(value.detail, int) and bool(own.restores >> value.detail & 1)


def _needs(
    op: Op, own: Demand, convention: Convention, of_callee: Callable[[Op, Location], Demand]
) -> Iterator[tuple[Op, Demand]]:
    kind, args = op.kind, op.args
    if kind in _EFFECTS:
        for index, arg in enumerate(args):
            is_data = index == 1 and kind in (Kind.LOAD, Kind.STORE, Kind.STORE_RANGE)
            yield arg, Demand.CONTROL if not is_data else own if kind is Kind.LOAD else Demand.VALUE
    elif kind is Kind.CALL:
        yield from ((arg, Demand.CONTROL) for arg in args[:2])
        yield from ((arg, of_callee(op, at)) for at, arg in zip(op.detail.registers[1:], args[2:], strict=False))
    elif kind is Kind.RETURN:
        by_the_abi = not ABI_RESULTS & ~convention.results  # rather than because some caller reads them all
        for at, arg in zip(op.detail, args, strict=True):
            is_left_over = by_the_abi and at != RAX and source_of(arg).kind in (Kind.ENTRY, Kind.PHI, Kind.RESULT)
            if convention.results >> at & 1:
                yield arg, Demand.SECRECY if is_left_over else Demand.VALUE
    elif kind is Kind.RESTORED:
        yield args[1], own
    elif own:
        yield from ((arg, Demand.SECRECY if own is Demand.VALUE and kind in _MIXING else own) for arg in args)
