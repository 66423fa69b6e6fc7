"""Puts stack slots into SSA form: a reload gets, as a second argument, the value that was stored there.

That holds only while nothing else can have written the slot on the right path. Machine code has no variables, so we
take every address that the function computes in its frame as the start of an object that may run all the way up. Slots
from the lowest such address upwards are *exposed*, and forget their value at each call and each store through a
pointer. Saved registers are never part of an object.
"""

from collections.abc import Iterator
from typing import NamedTuple

from lifter import registers
from lifter.anchors import find_places
from lifter.ir import Body, Kind, Node, Op, Slot, signed, source_of
from lifter.ranges import UNBOUNDED, Ranges, stack_extent
from lifter.solver import solve

STACK_WORDS = 16
"""How many stack arguments are followed."""

_NO_POINTER_USE = (Kind.FLAGS, Kind.RETURN, Kind.NEW_STACK)

type Slots = dict[Slot, "_Content"]


class _Content(NamedTuple):
    writer: Op | Node
    """The store or ENTRY that gave the slot its value, or the node where different values meet."""
    size: int
    saved: bool


def add_slots(body: Body) -> None:
    body.frame = find_places(body)
    for attempt in range(4):
        slots = _SlotPass(body)
        slots.run()
        # A reloaded stack pointer shows more places, and so more slots.
        places = find_places(body) if slots.spills_places or len(slots.extents) > 1 else body.frame
        if places == body.frame or attempt == 3:
            break
        slots.undo()
        body.frame = places
    body.unknown = next(_misuses(body), None)


def _misuses(body: Body) -> Iterator[str]:
    for node in body.nodes:
        for op in node.ops:
            if op.kind is Kind.RETURN:
                place = body.frame.get(op.args[0])
                if place and (place.offset if place.anchor is body.stack_pointer else place.anchor.kind is Kind.AND):
                    yield f"it returns at {op.address:#x} with the stack pointer moved"
            elif op.kind is Kind.STORE and op.detail == (body.stack_pointer, 0):
                value = op.args[1]
                if value.kind is not Kind.LOAD or value.detail != op.detail:
                    yield f"it replaces its return address at {op.address:#x}"


class _SlotPass:
    def __init__(self, body: Body) -> None:
        self.body, self.frame = body, body.frame
        self.ranges = Ranges(body)
        anchors = {place.anchor for place in self.frame.values()}
        self.extents = {anchor: stack_extent(self.ranges, body, anchor) for anchor in anchors}
        self.floors: dict[Op, int] = {}
        self.indexed: dict[Op, Slot] = {}
        """Sums of a place and an index, each with where it points for an index of 0."""
        self.spills_places = False
        self.events = {node: list(self._scan(node)) for node in body.nodes}
        self._lower_floors()
        self.arguments = {
            Slot(body.stack_pointer, 8 + 8 * word): Op(
                Kind.ENTRY, 64, [], Slot(body.stack_pointer, 8 + 8 * word), body.function.address
            )
            for word in range(STACK_WORDS)
        }
        self.phis: dict[tuple[Node, Slot], Op] = {}
        self.used_arguments: dict[Op, None] = {}

    def _scan(self, node: Node) -> Iterator[Op]:
        """Yields what touches memory, and notes which places are used as pointers."""
        frame = self.frame
        for op in (*node.phis, *node.ops):
            kind, args = op.kind, op.args
            if kind is Kind.LOAD or kind is Kind.STORE:
                op.detail = frame.get(args[0])
                if kind is Kind.STORE or op.detail:
                    yield op
                if kind is Kind.STORE and args[1] in frame:
                    self.spills_places = True
                    self._expose(frame[args[1]])
            elif kind is Kind.CALL:
                yield op
                for location, arg in zip(op.detail.registers[1:], args[2:], strict=False):
                    if arg in frame and not (registers.CALLEE_SAVED & ~op.detail.private) >> location & 1:
                        self._expose(frame[arg])
            elif op not in frame and kind not in _NO_POINTER_USE:
                if kind is Kind.STORE_RANGE:
                    yield op
                elif kind is Kind.ADD or kind is Kind.SUB:
                    self._follow_index(op)
                for arg in args:
                    if arg in frame:
                        counts_down = kind is Kind.SUB and arg is args[0]
                        self._expose(frame[arg]._replace(offset=-UNBOUNDED) if counts_down else frame[arg])

    def _follow_index(self, op: Op) -> None:
        """The array in `[rbp+rax-48]` starts 48 bytes below the place that the index is added to."""
        for base, other in (op.args, op.args[::-1]) if op.kind is Kind.ADD else (op.args,):
            if place := self.frame.get(base) or self.indexed.get(base):
                step = _constant_part(other) if op.kind is Kind.ADD else -_constant_part(other)
                self.indexed[op] = place = place._replace(offset=place.offset + step)
                self._expose(place)
                if source_of(other).kind is Kind.SUB:  # the negated size of an `alloca` leads into that
                    for anchor in (anchor for anchor in self.extents if anchor.kind is Kind.SUB):
                        self._expose(Slot(anchor, 0))

    def _expose(self, place: Slot) -> None:
        self.floors[place.anchor] = min(place.offset, self.floors.get(place.anchor, UNBOUNDED))

    def _lower_floors(self) -> None:
        """A loop may start at the end of an array and work down."""
        for events in self.events.values() if self.floors else ():
            for op in events:
                if op.kind is Kind.STORE and op.detail is None:
                    found = self.ranges.of(op.args[0])
                    if found.base in self.extents:
                        self._expose(Slot(found.base, -UNBOUNDED if found.down else found.low))

    def run(self) -> None:
        start = {slot: _Content(entry, 8, False) for slot, entry in self.arguments.items()}
        self.at_end: dict[Node, Slots] = {}

        def transfer(node: Node, slots: Slots) -> Iterator[tuple[Node, Slots]]:
            self.at_end[node] = slots = dict(slots) if self.events[node] else slots
            for op in self.events[node]:
                self._apply(op, slots)
            return ((successor, slots) for successor in node.successors)

        arriving = solve(self.body.nodes, {self.body.nodes[0]: start}, transfer, _meet)
        self.unfinished: list[tuple[Node, Slot]] = []
        for node, events in self.events.items():
            slots = dict(arriving[node]) if events else {}
            for op in events:
                self._connect(op, slots)
                self._apply(op, slots)
        while self.unfinished:
            node, slot = self.unfinished.pop()
            self.phis[node, slot].args = [self._value(slot, self.at_end[before][slot]) for before in node.predecessors]
        self.body.leaves += self.used_arguments

    def _apply(self, op: Op, slots: Slots) -> None:
        if op.kind is Kind.LOAD:
            return
        if op.kind is Kind.STORE and op.detail:
            self._overwrite(op, slots)
            return
        stack = self.frame.get(op.args[1]) if op.kind is Kind.CALL else None
        everything = op.kind is Kind.CALL and op.detail.reaches_up
        floors = self.floors
        for slot, (_, size, saved) in list(slots.items()):
            exposed = everything or slot.offset + size > floors.get(slot.anchor, UNBOUNDED)
            if (exposed and not saved) or (stack and slot.anchor is stack.anchor and slot.offset < stack.offset + 8):
                del slots[slot]

    def _overwrite(self, store: Op, slots: Slots) -> None:
        anchor, offset = store.detail
        size = store.bits // 8
        old = slots.get(store.detail)
        if old is None or old.size < size or len(self.extents) > 1:
            low, high = self.extents[anchor]
            for slot, content in list(slots.items()):
                if slot.anchor is anchor:
                    overlaps = slot.offset < offset + size and offset < slot.offset + content.size
                else:
                    other_low, other_high = self.extents[slot.anchor]
                    overlaps = (
                        other_low + slot.offset < high + offset + size
                        and low + offset < other_high + slot.offset + content.size
                    )
                if overlaps:
                    del slots[slot]
        value = store.args[1]
        saved = (
            value.kind is Kind.ENTRY and bool(registers.CALLEE_SAVED >> value.detail & 1)
            if type(value.detail) is int
            else False
        )
        slots[store.detail] = _Content(store, size, saved or self._saves_stack_pointer(store))

    def _saves_stack_pointer(self, store: Op) -> bool:
        """Code that realigns the stack keeps the old rsp, or the distance to it, in the new frame."""
        anchor, value = store.detail.anchor, source_of(store.args[1])
        if anchor is self.body.stack_pointer:
            return False
        return value in self.body.stack_pointers or (anchor.kind is Kind.SUB and value is anchor.args[1])

    def _connect(self, op: Op, slots: Slots) -> None:
        if op.kind is Kind.LOAD:
            content = slots.get(op.detail)
            op.args[1:] = [self._value(op.detail, content)] if content and content.size * 8 >= op.bits else []
            if (
                content
                and not content.saved
                and op.detail.offset + content.size > self.floors.get(op.detail.anchor, UNBOUNDED)
            ):
                self.body.exposed.add(op)
        elif op.kind is Kind.CALL and (stack := self.frame.get(op.args[1])):
            words, values = [], []
            for word in range(0 if op.detail.unwinds else STACK_WORDS):
                slot = Slot(stack.anchor, stack.offset + 8 + 8 * word)
                content = slots.get(slot)
                if content is None or content.saved or not 4 <= content.size <= 8:
                    break
                words.append(word)
                values.append(self._value(slot, content))
            op.args[1 + len(op.detail.registers) :] = values
            op.detail = op.detail._replace(stack_words=tuple(words))

    def _value(self, slot: Slot, content: _Content) -> Op:
        writer = content.writer
        if isinstance(writer, Op):
            if writer.kind is Kind.STORE:
                return writer.args[1]
            self.used_arguments[writer] = None
            return writer
        if (writer, slot) not in self.phis:
            self.phis[writer, slot] = phi = Op(Kind.PHI, max(64, content.size * 8), [], slot, writer.label)
            writer.phis.append(phi)
            self.unfinished.append((writer, slot))
        return self.phis[writer, slot]

    def undo(self) -> None:
        self.body.exposed.clear()
        for (node, _), phi in self.phis.items():
            node.phis.remove(phi)
        self.body.leaves = [leaf for leaf in self.body.leaves if leaf not in self.used_arguments]
        for events in self.events.values():
            for op in events:
                if op.kind is Kind.LOAD:
                    del op.args[1:]
                elif op.kind is Kind.CALL:
                    del op.args[1 + len(op.detail.registers) :]
                    op.detail = op.detail._replace(stack_words=())


def _constant_part(op: Op) -> int:
    if op.kind in (Kind.ADD, Kind.SUB) and op.bits == 64 and op.args[1].kind is Kind.CONST:
        return signed(op.args[1].detail) * (1 if op.kind is Kind.ADD else -1)
    return signed(op.detail) if op.kind is Kind.CONST else 0


def _meet(node: Node, old: Slots, new: Slots) -> Slots:
    if len(node.predecessors) == 1:
        return new
    met = {}
    for slot, content in old.items():
        other = new.get(slot)
        if other is content or other == content:
            met[slot] = content
        elif other is not None:
            met[slot] = _Content(node, min(content.size, other.size), content.saved and other.saved)
    return met
