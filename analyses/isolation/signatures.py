"""Which registers carry a function's results, and which carry the arguments of its calls.

Machine code does not say, but compilers emit no dead code: a value that nothing in the function reads is meant for a
callee or for the caller. A register that the last call destroyed is meant for nobody. In between, an integer register
is passed on, since clearing it could change a result. A vector register in between is cleared, unless the function
does floating-point arithmetic: that is where ciphers leave their keys. The reports list this as an assumption.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from iced_x86 import Mnemonic

from analyses.isolation.libc import BORROWERS
from analyses.isolation.records import Results
from lifter.decode import MNEMONICS, Flow, locate, shape
from lifter.graphs import postorder
from lifter.ir import Convention
from lifter.library import Callees, Library
from lifter.listing import Function, Instruction
from lifter.liveness import ABI, Liveness, leaves_function, tail_call
from lifter.registers import ARGUMENTS, CALLEE_SAVED, CALLER_SAVED, FLAGS, RAX, RDI, RDX, RSP, ZMM0, Mask, mask_of
from lifter.solver import settle, solve

_VECTOR_ARGUMENTS = mask_of(*range(ZMM0, ZMM0 + 8))
_VECTOR_RESULTS = mask_of(ZMM0, ZMM0 + 1)
_WATCHED = mask_of(*ARGUMENTS) | _VECTOR_ARGUMENTS
_READS_NO_ARGUMENT = ABI._replace(reads=CALLEE_SAVED | 1 << RSP, results=0)
_FLOATING = ("add", "sub", "mul", "div", "sqrt", "min", "max", "round", "hadd", "fm", "fnm", "comi", "ucomi")
_SCALAR_MOVES = {"movsd", "movss"}


class Arguments(NamedTuple):
    possible: int
    """How many integer registers may be arguments."""
    certain: int
    vectors: int
    """A bit for each vector argument."""
    forwarded: int
    """Likewise, for those that hold what a call through a pointer returned."""


class _State(NamedTuple):
    meant: Mask
    """On some path, holds a value that is meant for a callee or the caller."""
    placed: Mask
    """On some path, holds a copy or an address that was put there whole."""
    alive: Mask
    """On some path, has not been destroyed by a call."""
    written: Mask
    wide: bool
    """On some path, xmm0's value is meant to be wider."""
    forwarded: Mask = 0
    """On some path, holds what a call through a pointer left. If that went to a cipher of the library, it is a key."""

    def join(self, other: "_State") -> "_State":
        return _State._make(mine | theirs for mine, theirs in zip(self, other, strict=True))


class _Write(NamedTuple):
    registers: Mask
    dirty: Mask
    """Those that do not become a vector of zeros, which clearing leaves as it is."""
    meant: Mask
    placed: Mask
    wide: bool


type _Step = _Write | Instruction
_NOTHING = _State(0, 0, 0, 0, False)


class Signatures:
    def __init__(self, library: Library, scope: set[int]) -> None:
        self._library = library
        self._steps = {address: _steps(library, library.functions[address]) for address in scope}
        self._given = dict.fromkeys(scope, 0)
        """The integer registers that some caller surely passes."""
        self._at_return = dict.fromkeys(scope, _NOTHING)
        self._at_call: dict[tuple[int, int], Arguments] = {}
        # The application may pass one of the library's own functions as a callback.
        self._returns_floats = any(_floats(library.functions[address]) for address in scope)
        self._callers: dict[int, set[int]] = {address: set() for address in scope}
        for caller in scope:
            for callee in library.called_by(caller):
                self._callers[callee].add(caller)
        settle(postorder(sorted(scope), library.called_by), self._visit)

    def arguments(self, function: int, call: int) -> Arguments:
        return self._at_call[function, call]

    def results(self, function: int) -> Results:
        state = self._at_return[function]
        # A register that was never written holds the application's own value.
        vectors = (state.meant | ~state.written) >> ZMM0
        results = Results.RAX | (Results.RDX if state.alive >> RDX & 1 else 0)
        results |= (Results.XMM0 if vectors & 1 else 0) | (Results.XMM1 if vectors & 2 else 0)
        if state.wide and vectors & 1:
            results |= Results.YMM0
        return Results(results)

    def forwarded(self, function: int) -> Results:
        vectors = self._at_return[function].forwarded >> ZMM0
        return Results((Results.XMM0 if vectors & 1 else 0) | (Results.XMM1 if vectors & 2 else 0))

    def _visit(self, address: int) -> Iterator[int]:
        function, steps = self._library.functions[address], self._steps[address]
        changed: set[int] = set()
        returned = _NOTHING

        def transfer(label: int, state: _State) -> Iterator[tuple[int, _State]]:
            nonlocal returned
            block = function.blocks[label]
            for step in steps[label]:
                state = _after(step, state) if isinstance(step, _Write) else self._call(address, step, state, changed)
            if leaves_function(block) and ((tail := tail_call(block)) is None or self._library.callees(tail).returns):
                returned = returned.join(state)
            return ((successor, state) for successor in block.exits)

        start = _State(self._given[address] & ~steps.read_at_entry, 1 << RDI, _WATCHED, 0, False)
        solve(list(steps), {address: start}, transfer, lambda _, old, new: old.join(new))
        if function.unknown:
            returned = _State(_VECTOR_RESULTS, 0, _WATCHED, _WATCHED, False)
        if (joined := returned.join(self._at_return[address])) != self._at_return[address]:
            self._at_return[address] = joined
            changed |= self._callers[address]
        yield from changed

    def _call(self, function: int, call: Instruction, state: _State, changed: set[int]) -> _State:
        callees = self._library.callees(call)
        self._at_call[function, call.address] = arguments = _arguments(call, state)
        given = mask_of(*ARGUMENTS[: arguments.certain])
        after = self._after_foreign(callees, state)
        for callee in callees.functions:
            if given & ~self._given[callee]:
                self._given[callee] |= given
                changed.add(callee)
            after = after.join(self._after_own(callee, callees.direct, state))
        return after

    def _after_own(self, callee: int, direct: bool, before: _State) -> _State:
        left = self._at_return[callee]
        if left == _NOTHING:
            return left  # it is not known to return
        # The compiler may rely on what a local function leaves alone. A tail call's result may be its argument.
        kept = ~left.written & (_WATCHED if direct else _VECTOR_RESULTS | 1 << RDX)
        meant = (left.meant & left.written & _VECTOR_RESULTS) | (before.meant & kept & _VECTOR_ARGUMENTS)
        alive = (before.alive & kept) | (left.alive & left.written & 1 << RDX)
        wide = left.wide or (before.wide and bool(kept >> ZMM0 & 1))
        forwarded = left.forwarded | before.forwarded & kept
        return _State(meant, before.placed & kept, alive, before.written | left.written, wide, forwarded)

    def _after_foreign(self, callees: Callees, before: _State) -> _State:
        if not callees.boundary and not callees.imports:
            return _NOTHING
        unlisted = not BORROWERS.issuperset(callees.imports)
        meant = _VECTOR_RESULTS if unlisted or (callees.boundary and self._returns_floats) else 0
        alive = 1 << RDX if unlisted or callees.boundary else 0
        return _State(meant, 0, alive, before.written | _WATCHED, False, _VECTOR_RESULTS if callees.boundary else 0)


def _after(write: _Write, state: _State) -> _State:
    rest = ~write.registers
    wide = write.wide if write.registers >> ZMM0 & 1 else state.wide
    meant, placed = state.meant & rest | write.meant, state.placed & rest | write.placed
    alive, written = state.alive | write.registers, state.written | write.dirty
    return _State(meant, placed, alive, written, wide and bool(meant >> ZMM0 & 1), state.forwarded & rest)


def _arguments(call: Instruction, state: _State) -> Arguments:
    """Arguments fill the registers in order. Nearly every function takes one, so rdi needs less evidence."""
    used = shape(call.code)
    target = used.reads & ~(1 << RSP) if used.flow in (Flow.INDIRECT_CALL, Flow.INDIRECT_JUMP) else 0
    alive = next((index for index, register in enumerate(ARGUMENTS) if not state.alive >> register & 1), 6)
    evidence = state.meant | state.placed & 1 << RDI
    # An argument that the callee ignores may be left unset.
    certain = max((index + 1 for index, register in enumerate(ARGUMENTS) if evidence >> register & 1), default=0)
    in_register = used.decoded.memory_base == 0
    last = next((index + 1 for index, register in enumerate(ARGUMENTS) if in_register and target >> register & 1), 6)
    vectors = (state.meant | ~state.written) & _VECTOR_ARGUMENTS
    return Arguments(max(certain, min(alive, last)), certain, vectors >> ZMM0, state.forwarded >> ZMM0)


class _Steps(dict[int, list[_Step]]):
    """Each block's calls and writes to watched registers, in reverse postorder."""

    read_at_entry: Mask


def _steps(library: Library, function: Function) -> _Steps:
    def convention(call: Instruction) -> Convention:
        clobbers = library.convention_at(call).clobbers if library.callees(call).direct else CALLER_SAVED
        return _READS_NO_ARGUMENT._replace(clobbers=clobbers)

    liveness = Liveness(function)
    liveness.solve(_READS_NO_ARGUMENT, convention)
    floating = _VECTOR_ARGUMENTS if _floats(function) else 0
    steps = _Steps()
    steps.read_at_entry = liveness.live_in[function.address]
    for label in reversed(liveness.order):
        block, steps[label] = function.blocks[label], []
        tail = tail_call(block)
        for instruction, live in zip(block.instructions, liveness.within(label, convention)[1:], strict=True):
            used = shape(instruction.code)
            if used.is_call or instruction is tail:
                steps[label].append(instruction)
            elif used.writes & _WATCHED and (write := _write(instruction.code)):
                # A write whose flags or other result is read may have been made for those.
                side_effect = used.writes & live & (FLAGS | 1 << RAX) and used.reads & write.registers
                unread = 0 if side_effect else write.meant & ~live
                steps[label].append(write._replace(meant=unread | write.meant & floating))
    return steps


@cache
def _write(code: bytes) -> _Write | None:
    """With `meant` for the registers that could be."""
    used = shape(code)
    decoded, registers = used.decoded, used.writes & _WATCHED
    if decoded.mnemonic == Mnemonic.VZEROUPPER:
        return None
    zeroed = registers & _VECTOR_ARGUMENTS and not used.reads and _zeroes(code)
    dirty = 0 if zeroed else registers
    meant = 0 if decoded.is_string_instruction else dirty
    placed = registers if decoded.mnemonic in (Mnemonic.MOV, Mnemonic.LEA) else 0
    located = locate(decoded.op0_register)
    return _Write(registers, dirty, meant, placed, bool(located and located[1] > 128))


def _zeroes(code: bytes) -> bool:
    name = MNEMONICS[shape(code).decoded.mnemonic]
    return "xor" in name or name == "vzeroall"


def _floats(function: Function) -> bool:
    return any(_is_floating(each.code) for each in function.instructions())


@cache
def _is_floating(code: bytes) -> bool:
    decoded = shape(code).decoded
    name = MNEMONICS[decoded.mnemonic].removeprefix("v")
    if name in _SCALAR_MOVES:
        return not decoded.is_string_instruction
    return name.startswith("cvt") or (name.startswith(_FLOATING) and name.endswith(("ss", "sd", "ps", "pd")))
