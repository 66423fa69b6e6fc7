"""Finds the values that are a fixed place on the stack.

Each is an anchor plus a constant. The first anchor is rsp at entry. Realigning the stack, an `alloca`, or a meeting of
paths that disagree on rsp makes another.
"""

from lifter.ir import Body, Kind, Op, Slot, signed, source_of

_CARRYING = {Kind.PHI, Kind.ADD, Kind.SUB, Kind.AND, Kind.RESTORED, Kind.LOAD, Kind.MASKED}


def find_places(body: Body) -> dict[Op, Slot]:
    candidates = [op for op in body.ops() if op.kind in _CARRYING and op.bits == 64]
    phis = [op for op in candidates if op.kind is Kind.PHI]
    # Assume that each loop leaves a place as it found it, and try again without the phis that prove otherwise.
    varying: set[Op] = set()
    while True:
        places = {body.stack_pointer: Slot(body.stack_pointer, 0)}
        for op in candidates:
            place = None if op in varying else _place(op, places)
            if place is None and op in body.stack_pointers:
                place = Slot(op, 0)
            if place is not None:
                places[op] = place
        wrong = {
            phi
            for phi in phis
            if phi in places
            and places[phi].anchor is not phi
            and any(places.get(arg) != places[phi] for arg in phi.args)
        }
        if not wrong:
            return places
        varying |= wrong


def _place(op: Op, places: dict[Op, Slot]) -> Slot | None:
    kind, args = op.kind, op.args
    if kind is Kind.PHI:
        first = places.get(args[0])
        return first if first and all(places.get(arg, first) == first for arg in args) else None
    if kind is Kind.MASKED:
        return places.get(args[0])
    if kind is Kind.RESTORED or kind is Kind.LOAD:
        return places.get(args[1]) if len(args) == 2 else None
    base = places.get(args[0])
    if base is None or kind is Kind.AND:
        return None
    if args[1].kind is Kind.CONST:
        step = signed(args[1].detail)
        return Slot(base.anchor, base.offset + (step if kind is Kind.ADD else -step))
    anchor = base.anchor
    if kind is Kind.ADD and anchor.kind is Kind.SUB and source_of(args[1]) is source_of(anchor.args[1]):
        before = places.get(anchor.args[0])  # it gives back the amount that realigning took
        return before and Slot(before.anchor, before.offset + base.offset)
    return None
