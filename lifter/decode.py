"""Machine instructions: their bytes, how they pass control, and exactly which registers they use."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any

import iced_x86 as iced
from iced_x86 import FlowControl, Mnemonic, OpAccess, OpKind, Register, RflagsBits

from lifter import registers
from lifter.listing import FIRST_LABEL, Instruction
from lifter.registers import Location, Mask

type Enumerator = Any
"""One of iced's constants: an integer, whose class only its type stubs have."""


class Flow(Enum):
    NEXT = auto()
    JUMP = auto()
    BRANCH = auto()
    CALL = auto()
    INDIRECT_JUMP = auto()
    INDIRECT_CALL = auto()
    RETURN = auto()
    STOP = auto()  # ud2, int3, hlt
    UNSUPPORTED = auto()  # far transfers, software interrupts and transactions


@dataclass(frozen=True, slots=True)
class Shape:
    """What all instructions with the same `Instruction.code` have in common."""

    decoded: iced.Instruction
    flow: Flow
    reads: Mask
    writes: Mask
    kills: Mask
    """Written whole, whatever they held."""
    merges: Mask
    """Vector registers whose bits above 128 survive the write, as under SSE."""
    wide: bool
    """It reads a vector register above bit 128."""
    displacement: slice | None
    """The bytes of the encoding that `Instruction.reference` fills."""

    @property
    def is_call(self) -> bool:
        return self.flow is Flow.CALL or self.flow is Flow.INDIRECT_CALL


MNEMONICS: dict[int, str] = {value: name.lower() for name, value in vars(Mnemonic).items() if name.isupper()}
READING = (OpAccess.READ, OpAccess.COND_READ, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE)
WRITING = (OpAccess.WRITE, OpAccess.COND_WRITE, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE)
JUMP = b"\xe9\0\0\0\0"

_FLOWS = {
    FlowControl.NEXT: Flow.NEXT,
    FlowControl.UNCONDITIONAL_BRANCH: Flow.JUMP,
    FlowControl.CONDITIONAL_BRANCH: Flow.BRANCH,
    FlowControl.CALL: Flow.CALL,
    FlowControl.INDIRECT_BRANCH: Flow.INDIRECT_JUMP,
    FlowControl.INDIRECT_CALL: Flow.INDIRECT_CALL,
    FlowControl.RETURN: Flow.RETURN,
    FlowControl.INTERRUPT: Flow.STOP,
    FlowControl.EXCEPTION: Flow.STOP,
}
_FLAG_BITS = {
    registers.CF: RflagsBits.CF,
    registers.OF: RflagsBits.OF,
    registers.ZF: RflagsBits.ZF,
    registers.SF: RflagsBits.SF | RflagsBits.PF,
}
_X87_STATUS = RflagsBits.C0 | RflagsBits.C1 | RflagsBits.C2 | RflagsBits.C3
_SHIFTS = {"shl", "sal", "shr", "sar", "rol", "ror", "rcl", "rcr", "shld", "shrd"}
_SYSTEM_CALL_READS = registers.mask_of(*registers.ARGUMENTS, registers.RAX, registers.R10)
_SAVED_STATE = registers.ALL & ~registers.GENERAL & ~registers.FLAGS
_INFO = iced.InstructionInfoFactory()


@cache
def locate(register: Enumerator) -> tuple[Location, int] | None:
    """The location that holds one of iced's registers, and the register's width in bits."""
    full, bits = iced.RegisterExt.full_register(register), 8 * iced.RegisterExt.size(register)
    for first, count, location in (
        (Register.RAX, 16, registers.RAX),
        (Register.ZMM0, 32, registers.ZMM0),
        (Register.K0, 8, registers.K0),
        (Register.MM0, 8, registers.MM0),
    ):
        if first <= full < first + count:
            return location + full - first, bits
    return (registers.X87, 64) if Register.ST0 <= full <= Register.ST7 else None


def info(decoded: iced.Instruction) -> iced.InstructionInfo:
    return _INFO.info(decoded)


@cache
def shape(code: bytes) -> Shape:
    decoder = iced.Decoder(64, code)
    decoded = decoder.decode()
    reads = writes = kills = merges = 0
    wide = False
    for used in info(decoded).used_registers():
        located = locate(used.register)
        if located is None:
            continue
        location, bits = located
        bit, access = 1 << location, used.access
        if access in READING:
            reads |= bit
            wide |= bits > 128
        if access in WRITING:
            writes |= bit
            merges |= bit if bits == 128 else 0
            if access in (OpAccess.WRITE, OpAccess.READ_WRITE) and bits >= 32 and location != registers.X87:
                kills |= bit
            else:
                reads |= bit
    name = MNEMONICS[decoded.mnemonic]
    flags_written = _flag_mask(decoded.rflags_modified)
    if not _may_keep_flags(decoded, name):
        kills |= flags_written
    reads |= _flag_mask(decoded.rflags_read)
    if name == "syscall":
        reads, writes, kills = reads | _SYSTEM_CALL_READS, writes | 1 << registers.RAX, kills | 1 << registers.RAX
    elif name == "vzeroupper":
        reads = kills = 0  # it leaves a dead register dead
    elif decoded.is_save_restore_instruction:
        reads |= _SAVED_STATE
        writes |= _SAVED_STATE if "rstor" in name else 0
    elif decoded.fpu_stack_increment_info().writes_top or (decoded.rflags_read | decoded.rflags_written) & _X87_STATUS:
        reads, writes = reads | 1 << registers.X87, writes | 1 << registers.X87
    displacement = _displacement(decoded, decoder.get_constant_offsets(decoded))
    return Shape(decoded, _flow(decoded, name), reads, writes | flags_written, kills, merges, wide, displacement)


def _flag_mask(bits: int) -> Mask:
    return sum(1 << flag for flag, covered in _FLAG_BITS.items() if bits & covered) if bits else 0


def _may_keep_flags(decoded: iced.Instruction, name: str) -> bool:
    """A count of zero leaves the flags alone."""
    if name in _SHIFTS:
        return decoded.op_kind(decoded.op_count - 1) == OpKind.REGISTER
    return decoded.is_string_instruction and (decoded.has_rep_prefix or decoded.has_repne_prefix)


def _flow(decoded: iced.Instruction, name: str) -> Flow:
    if name in ("syscall", "xend", "xabort"):
        return Flow.NEXT
    if name == "hlt":
        return Flow.STOP
    flow = _FLOWS.get(decoded.flow_control, Flow.UNSUPPORTED)
    supported = {
        Flow.CALL: decoded.is_call_near,
        Flow.INDIRECT_CALL: decoded.is_call_near_indirect,
        Flow.INDIRECT_JUMP: decoded.is_jmp_near_indirect,
        Flow.RETURN: name == "ret" and decoded.op_count == 0,
        Flow.STOP: name != "int",  # a system call, which comes back
    }
    return flow if supported.get(flow, True) else Flow.UNSUPPORTED


def _displacement(decoded: iced.Instruction, offsets: iced.ConstantOffsets) -> slice | None:
    if decoded.is_ip_rel_memory_operand:
        return slice(offsets.displacement_offset, offsets.displacement_offset + offsets.displacement_size)
    if decoded.op_count and decoded.op0_kind == OpKind.NEAR_BRANCH64:
        return slice(offsets.immediate_offset, offsets.immediate_offset + offsets.immediate_size)
    return None


_position_independent: dict[bytes, bytes] = {}


def decode(data: bytes, address: int) -> Iterator[Instruction]:
    """The instructions in `data`, which lies at `address`, up to the first that is invalid or cut short."""
    decoder = iced.Decoder(64, data, ip=address)
    offset = 0
    for decoded in decoder:
        raw = data[offset : offset + len(decoded)]
        code, reference = _position_independent.get(raw), None
        if code is None:
            if decoded.is_invalid:
                return
            hole = _displacement(decoded, decoder.get_constant_offsets(decoded))
            if hole is None:
                code = _position_independent[raw] = raw
            else:
                code = raw[: hole.start] + bytes(hole.stop - hole.start) + raw[hole.stop :]
                relative = decoded.is_ip_rel_memory_operand
                reference = decoded.ip_rel_memory_address if relative else decoded.near_branch_target
        yield Instruction(address + offset, code, reference, address + offset)
        offset += len(raw)


def _make_formatter() -> iced.Formatter:
    formatter = iced.Formatter(iced.FormatterSyntax.INTEL)
    formatter.hex_prefix, formatter.hex_suffix, formatter.uppercase_hex = "0x", "", False
    formatter.space_after_operand_separator = True
    formatter.branch_leading_zeros = formatter.show_branch_size = False
    return formatter


_FORMATTER = _make_formatter()


def text(instruction: Instruction) -> str:
    """Intel syntax, with a rip-relative operand shown as the address it means."""
    decoded = shape(instruction.code).decoded
    if instruction.reference is not None:
        decoded = decoded.copy()
        if decoded.is_ip_rel_memory_operand:
            decoded.memory_displacement = instruction.reference
        else:
            decoded.near_branch64 = instruction.reference
    return _FORMATTER.format(decoded)


def end_of(instruction: Instruction) -> int:
    """The address after it in the file. A labelled instruction takes no room there."""
    return instruction.origin + (len(instruction.code) if instruction.address < FIRST_LABEL else 0)
