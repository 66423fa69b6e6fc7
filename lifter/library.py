"""A lifted library: its functions, how they call each other, and their SSA form on request."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from iced_x86 import Mnemonic

from lifter.calls import BOUNDARY, ENDBR64, Callees, NamedCalls
from lifter.conventions import convention_of, infer_conventions
from lifter.decode import Flow, shape
from lifter.discover import addresses_taken, call_instructions, discover
from lifter.elf import Binding, Image
from lifter.frame import add_slots
from lifter.graphs import postorder
from lifter.ir import Body, Convention
from lifter.listing import Function, Instruction
from lifter.liveness import Liveness
from lifter.parallel import parallel_map
from lifter.pointers import PointerUses, PointsTo, as_callees, pointer_uses
from lifter.ssa import build_registers
from lifter.unwind import UnwindTables

__all__ = ["Callees", "Library", "lift"]


@dataclass(slots=True)
class Library:
    image: Image
    functions: dict[int, Function]
    """Everything reachable from `entries`, by address. PLT stubs are not functions."""
    entries: frozenset[int]
    """Where code outside may enter: exports, initialisers and functions whose address is taken."""
    conventions: dict[int, Convention]
    unwind: UnwindTables
    returning: set[int]
    _named: NamedCalls
    _follow_abi: frozenset[int]
    _by_pointer: dict[int, Callees] = field(default_factory=dict)
    _by_resolver: dict[int, Callees] = field(default_factory=dict)
    _points_to: PointsTo | None = None
    _names: dict[int, str] = field(default_factory=dict)
    _callers: dict[int, set[int]] = field(default_factory=dict)

    def name(self, function: int) -> str:
        """Its export's name, or `sub_` and its address. A hardened copy goes by the name of the export it serves."""
        if not self._names:
            for symbol in sorted(self.image.exports, key=lambda symbol: (len(symbol.name), symbol.name)):
                self._names.setdefault(symbol.address, symbol.name)
            for address, name in list(self._names.items()):
                while (address := self._forwards_to(address)) and address not in self._names:
                    self._names[address] = name
        return self._names.get(function) or f"sub_{function:x}"

    def _forwards_to(self, address: int) -> int:
        """Where a trampoline or a fence stub leads, or else 0."""
        blocks = self.functions[address].blocks.values() if address in self.functions else ()
        code = [i for block in blocks for i in block.instructions if i.code not in (ENDBR64, b"\x0f\xae\xe8")]
        code = [i for i in code if shape(i.code).decoded.mnemonic != Mnemonic.NOP]  # what an isolation gate reads as
        target = code[0].reference if len(code) == 1 and shape(code[0].code).flow is Flow.JUMP else None
        if target is None or target not in self.functions:
            return 0
        return 0 if self.image.segment_at(target) is self.image.segment_at(next(iter(self.functions))) else target

    def callees(self, instruction: Instruction) -> Callees:
        callees = self._named.resolve(instruction)
        if callees is None:
            return self._by_pointer.get(instruction.address, BOUNDARY)
        if callees.slot is not None and callees.functions and callees.functions[0] not in self.returning:
            return callees._replace(returns=False)
        return callees if callees.slot is None else self._by_resolver.get(callees.slot, callees)

    def calls(self, function: Function) -> list[tuple[Instruction, Callees]]:
        """Its calls and tail calls."""
        return [(instruction, self.callees(instruction)) for instruction in call_instructions(function)]

    def called_by(self, address: int) -> list[int]:
        """The functions that it may call."""
        return [target for _, callees in self.calls(self.functions[address]) for target in callees.functions]

    def direct_callers(self) -> dict[int, set[int]]:
        """For each function, those that call it by its address, and so need not follow the ABI."""
        if not self._callers:
            for address, function in self.functions.items():
                for _, callees in self.calls(function):
                    if callees.direct:
                        self._callers.setdefault(callees.functions[0], set()).add(address)
        return self._callers

    def is_called_by_pointer(self, address: int) -> bool:
        return any(address in callees.functions for callees in self._by_pointer.values())

    def used_by(self, address: int) -> list[int]:
        """The functions that it may call or takes the address of."""
        taken = addresses_taken(self.image, self.functions[address])
        return self.called_by(address) + [target for target in taken if target in self.functions]

    def reachable(self, roots: Iterable[int]) -> set[int]:
        """The functions that `roots` use, and so on."""
        return set(postorder(roots, self.used_by))

    def may_change(self, address: int, size: int) -> bool:
        """Whether anything may write to a variable in the library's data once it is loaded."""
        return self._points_to is None or self._points_to.may_change(address, size)

    def convention_at(self, call: Instruction) -> Convention:
        return convention_of(self.callees(call), self.conventions)

    def liveness(self, function: Function) -> Liveness:
        """Solved; `within(label, library.convention_at)` gives what is live at each instruction."""
        liveness = Liveness(function)
        liveness.solve(self.conventions[function.address], self.convention_at)
        return liveness

    def ssa(self, function: Function, watch: bool = False, masks: bool = False) -> Body:
        """Builds it afresh, so `function` may be an edited one. The options are those of `build_registers`."""
        body = build_registers(function, self.conventions[function.address], self.convention_at, watch, masks)
        add_slots(body)
        return body

    def edited(self, functions: Iterable[Function]) -> "Library":
        """This library with some functions replaced or added, for analysis after a rewriting pass."""
        changed = {function.address: function for function in functions}
        library = replace(self, functions=self.functions | changed)
        library.returning = self.returning | (changed.keys() - self.functions.keys())
        library.conventions = infer_conventions(library.functions, self._follow_abi, library.returning, library.callees)
        return library

    def _resolve_pointers(self, jobs: int) -> None:
        def read(function: Function) -> PointerUses:
            indirect = {call.address for call in call_instructions(function) if self._named.resolve(call) is None}
            return pointer_uses(self.ssa(function), indirect, self.conventions[function.address].results)

        involved = [function for function in self.functions.values() if self._handles_pointers(function)]
        uses = dict(zip((function.address for function in involved), parallel_map(read, involved, jobs), strict=True))
        self._points_to = points_to = PointsTo(self.image, uses, self.functions)
        for function in involved:
            for address, target in uses[function.address].calls.items():
                by_hand = self.unwind.covering(address) is None
                if not function.unknown and points_to.may_reach_unseen_code(target, by_hand):
                    function.unknown = f"the call at {address:#x} has targets that cannot be listed"
        pointers = [(address, pointer) for use in uses.values() for address, pointer in use.calls.items()]
        shared: dict[int, set[int | str | None]] = {}
        for address, pointer in pointers:
            shared.setdefault(address, set()).update(points_to.values(pointer))
        self._by_pointer = {address: as_callees(values, self.functions) for address, values in shared.items()}
        inner = {address for use in uses.values() for address in use.only_called}
        inner -= {address for use in uses.values() for address in use.taken - use.only_called}
        inner -= {relocation.target for relocation in self.image.relocations.values()}
        inner -= {*self.image.initialisers, *(symbol.address for symbol in self.image.exports)}
        self.entries -= inner
        for place, relocation in self.image.relocations.items():
            if relocation.binding is Binding.RESOLVER and relocation.is_slot:
                self._by_resolver[place] = as_callees(points_to.contents(place), self.functions)._replace(slot=place)

    def _handles_pointers(self, function: Function) -> bool:
        """Whether it names anything that could be, hold or be added up to a pointer to a function."""
        calls_register = any(shape(call.code).decoded.op0_register for call in call_instructions(function))
        for instruction in function.instructions():
            target = instruction.reference
            if target is not None and shape(instruction.code).decoded.is_ip_rel_memory_operand:
                segment = self.image.segment_at(target)
                if (segment and segment.writable) or target in self.functions or calls_register:
                    return True
        return False


def lift(image: Image, jobs: int = 1) -> Library:
    found = discover(image)
    library = Library(
        image, found.functions, found.entries, {}, found.unwind, found.returning, found.named, found.entries
    )
    library.conventions = infer_conventions(found.functions, found.entries, found.returning, library.callees)
    library._resolve_pointers(jobs)
    return library
