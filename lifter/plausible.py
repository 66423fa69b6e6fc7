"""Tells code from data, for an address in an executable segment that no symbol or unwind entry vouches for.

Hand-written assembly keeps its tables between its functions, and some linkers put all read-only data there. Taking
a table for a function would have the rewriter patch it, so the test is strict; compiled code always passes it.
"""

from collections.abc import Mapping

from iced_x86 import Mnemonic

from lifter import registers
from lifter.decode import MNEMONICS, Flow, shape
from lifter.ir import Body, Kind, Op, source_of
from lifter.listing import Function, Instruction
from lifter.liveness import ABI, Liveness
from lifter.recover import Knowledge, recover, sketch

_NEVER_IN_A_LIBRARY = frozenset(
    "int int1 iretd iretq xlatb sahf cmc std enter wait lodsb lodsd scasb scasd cmpsd loope loopne sldt str".split()  # noqa: SIM905
)
_NULL_PAGE = 4096
_ACCESSES = (Kind.LOAD, Kind.STORE, Kind.LOAD_RANGE)


def read_as_data(function: Function, candidates: set[int], functions: Mapping[int, Function]) -> set[int]:
    """Those of `candidates` that the function, or one that it passes them to, reads memory at or from."""
    body = sketch(function)
    found = {op.detail for op in _pointers(body) if op.kind is Kind.ADDRESS} & candidates
    for call in body.ops():
        if call.kind is Kind.CALL and call.args[0].kind is Kind.ADDRESS and call.args[0].detail in functions:
            values = zip(call.detail.registers, map(source_of, call.args[1:]), strict=False)
            passed = {at: op.detail for at, op in values if op.kind is Kind.ADDRESS and op.detail in candidates}
            if not found.issuperset(passed.values()):
                used = _pointers(sketch(functions[call.args[0].detail]))
                found |= {passed[op.detail] for op in used if op.kind is Kind.ENTRY and op.detail in passed}
    return found


def _pointers(body: Body) -> set[Op]:
    """The values that its addresses are added up from."""
    stack = [op.args[0] for op in body.ops() if op.kind in _ACCESSES]
    seen: set[Op] = set()
    while stack:
        if (op := source_of(stack.pop())) not in seen:
            seen.add(op)
            stack += op.args if op.kind in (Kind.ADD, Kind.SUB, Kind.PHI, Kind.SELECT) else ()
    return seen


def looks_like_code(known: Knowledge, address: int) -> bool:
    if not known.image.may_start_function(address):
        return False
    if not all(_is_sensible(known, instruction) for instruction in known.run_at(address)):
        return False
    function = recover(known, address)
    if not all(_is_sensible(known, instruction) for instruction in function.instructions()):
        return False
    if known.unwind.covering(address):
        return True  # a label whose address is taken
    liveness = Liveness(function)
    liveness.solve(ABI, lambda _: ABI)
    ends = {shape(block.instructions[-1].code).flow for block in function.blocks.values() if not block.exits}
    return not liveness.live_in[address] & registers.FLAGS and ends != {Flow.STOP} and not sketch(function).unknown


def _is_sensible(known: Knowledge, instruction: Instruction) -> bool:
    found = shape(instruction.code)
    decoded = found.decoded
    if decoded.mnemonic == Mnemonic.UD2:
        return known.image.read(instruction.address, 2) == instruction.code  # else it stands for undecodable bytes
    if instruction.reference is not None and known.image.segment_at(instruction.reference) is None:
        return decoded.mnemonic == Mnemonic.LEA
    absolute = decoded.memory_displ_size == 8 and not (
        decoded.memory_base or decoded.memory_index or decoded.segment_prefix
    )
    return not (
        instruction.code == b"\0\0"
        or (absolute and decoded.memory_displacement >= _NULL_PAGE)  # gcc makes a null dereference explicit
        or found.flow is Flow.UNSUPPORTED
        or (decoded.is_privileged and found.flow is not Flow.STOP)
        or (MNEMONICS[decoded.mnemonic] in _NEVER_IN_A_LIBRARY and not found.reads & registers.VECTORS)
    )
