"""The SSA form as text, each instruction above the operations it became."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from lifter import registers
from lifter.decode import text
from lifter.ir import START, Body, Kind, Node, Op, Slot, signed
from lifter.library import Library
from lifter.listing import FIRST_LABEL


def format_body(library: Library, body: Body, notes: Mapping[int, str] | None = None) -> str:
    """`notes` are comments for instructions, by address."""
    return "".join(f"{line}\n" for line in _Printer(library, body, notes or {}).lines())


def _label(address: int) -> str:
    return f"L{address - FIRST_LABEL}" if address >= FIRST_LABEL else "start" if address == START else f"{address:#x}"


class _Printer:
    def __init__(self, library: Library, body: Body, notes: Mapping[int, str]) -> None:
        self.library, self.body, self.notes = library, body, notes
        self.numbers = {
            op: index for index, op in enumerate(op for op in body.ops() if op.bits or op.kind is Kind.CALL)
        }

    def lines(self) -> Iterator[str]:
        function = self.body.function
        yield f"function {self.library.name(function.address)} at {function.address:#x}"
        if reason := function.unknown or self.body.unknown:
            yield f"  unknown: {reason}"
        for node in self.body.nodes[1:]:
            yield from self._node(node)

    def _node(self, node: Node) -> Iterator[str]:
        depth = f", loop depth {node.depth}" if node.depth else ""
        before = ", ".join(_label(before.label) for before in node.predecessors)
        yield f"\n{_label(node.label)}:  ; from {before}{depth}"
        yield from (f"    {self._op(phi)}" for phi in node.phis)
        ops = defaultdict(list)
        for op in node.ops:
            ops[op.address].append(op)
        for instruction in self.body.function.blocks[node.label].instructions:
            note = f"  ; {self.notes[instruction.address]}" if instruction.address in self.notes else ""
            yield f"  ; {_label(instruction.address)}  {text(instruction)}{note}"
            yield from (f"    {self._op(op)}" for op in ops[instruction.address])
        if node.successors:
            yield f"    goto {', '.join(_label(after.label) for after in node.successors)}"

    def _op(self, op: Op) -> str:
        args = [self._value(arg) for arg in op.args]
        if op.kind is Kind.CALL:
            names = [
                *(registers.NAMES[at] for at in op.detail.registers),
                *(f"stack{n}" for n in op.detail.stack_words),
            ]
            args = ["unwinder" if op.detail.unwinds else args[0], *map("{}={}".format, names, args[1:])]
        elif op.kind is Kind.RETURN:
            args = [f"{registers.NAMES[location]}={arg}" for location, arg in zip(op.detail, args, strict=True)]
        result = (
            f"v{self.numbers[op]} = " if op in self.numbers and op.kind not in (Kind.STORE, Kind.STORE_RANGE) else ""
        )
        detail = self._detail(op)
        head = f"{op.kind.name.lower()}{f'.{op.bits}' if op.bits else ''}{f'[{detail}]' if detail else ''}"
        return f"{result}{head} {', '.join(args)}".rstrip()

    def _detail(self, op: Op) -> str:
        if isinstance(op.detail, Slot):
            return f"{self._value(op.detail.anchor)}{op.detail.offset:+#x}"
        match op.kind:
            case Kind.PHI | Kind.RESULT | Kind.RESTORED | Kind.ENTRY:
                return str(registers.NAMES[op.detail])
            case Kind.FLAGS | Kind.CONDITION:
                return str(op.detail.name.lower())
            case Kind.OPAQUE:
                return str(op.detail.mnemonic)
            case Kind.EXTEND:
                return str(op.detail)
            case Kind.INSERT:
                return "{}:+{}".format(*op.detail)
            case Kind.SHUFFLE:
                return " ".join("_" if pick is None else f"{'ab'[pick[0]]}{pick[1]}" for pick in op.detail)
            case Kind.CALL if op.detail.tail:
                return "tail"
        return ""

    def _value(self, op: Op) -> str:
        match op.kind:
            case Kind.CONST:
                return f"{signed(op.detail) if op.bits == 64 else op.detail:#x}"
            case Kind.ADDRESS:
                return f"&{self.library.name(op.detail)}" if op.detail in self.library.functions else f"&{op.detail:#x}"
            case Kind.THREAD:
                return "fs"
            case Kind.ENTRY:
                return f"[{self._detail(op)}]" if isinstance(op.detail, Slot) else self._detail(op)
        return f"v{self.numbers[op]}"
