"""An instruction's operands as terms, for the instructions that are not translated from VEX."""

import iced_x86 as iced
from iced_x86 import OpKind, Register

from lifter import registers
from lifter.decode import Enumerator, locate
from lifter.ir import Kind
from lifter.terms import REFERENCE, THREAD, ZERO, Effects, Term, apply, const, insert, low, opaque, read

_HIGH_BYTES = (Register.AH, Register.CH, Register.DH, Register.BH)


def register(which: Enumerator) -> Term:
    located = locate(which)
    if located is None:
        return ZERO
    location, bits = located
    return low(apply(Kind.SHR, 64, read(location), const(8)) if which in _HIGH_BYTES else read(location), bits)


def write_register(effects: Effects, which: Enumerator, value: Term) -> None:
    located = locate(which)
    if located is not None:
        location, bits = located
        partial = bits < 32 and location < registers.CF
        old = effects.writes.get(location) or read(location)
        effects.writes[location] = insert(old, value, 8 * (which in _HIGH_BYTES), bits) if partial else low(value, bits)


def address(decoded: iced.Instruction, used: iced.UsedMemory | None = None) -> Term:
    """Where `used` lies, or else the instruction's explicit memory operand."""
    if used is None:
        parts = decoded.memory_base, decoded.memory_index, decoded.memory_index_scale, decoded.memory_displacement
    else:
        parts = used.base, used.index, used.scale, used.displacement
    base, index, scale, displacement = parts
    if decoded.is_ip_rel_memory_operand and base in (Register.NONE, Register.RIP):
        return REFERENCE
    total = register(base)
    if index != Register.NONE:
        offset = opaque("lanes", 64, register(index)) if decoded.is_vsib else register(index)
        total = apply(Kind.ADD, 64, total, apply(Kind.SHL, 64, offset, const(scale.bit_length() - 1)))
    total = apply(Kind.ADD, 64, total, const(displacement))
    segment = decoded.memory_segment if used is None else used.segment
    return apply(Kind.ADD, 64, THREAD, total) if segment in (Register.FS, Register.GS) else total


def memory_bits(size: Enumerator) -> int:
    return 8 * iced.MemorySizeExt.size(size)


def operand_bits(decoded: iced.Instruction, index: int) -> int:
    if decoded.op_kind(index) == OpKind.REGISTER:
        return 8 * iced.RegisterExt.size(decoded.op_register(index))
    return memory_bits(decoded.memory_size)


def operand(effects: Effects, decoded: iced.Instruction, index: int) -> Term:
    kind = decoded.op_kind(index)
    if kind == OpKind.REGISTER:
        return register(decoded.op_register(index))
    if kind == OpKind.MEMORY:
        return effects.load(address(decoded), memory_bits(decoded.memory_size))
    return const(decoded.immediate(index))


def write_operand(effects: Effects, decoded: iced.Instruction, index: int, value: Term) -> None:
    if decoded.op_kind(index) == OpKind.REGISTER:
        write_register(effects, decoded.op_register(index), value)
    else:
        effects.store(address(decoded), value, memory_bits(decoded.memory_size))
