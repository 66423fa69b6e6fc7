"""What placing an instruction needs to know about its encoding."""

from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from iced_x86 import Decoder, FlowControl, Mnemonic, OpKind, Register


class Kind(Enum):
    PLAIN = auto()
    CALL = auto()
    JUMP = auto()
    BRANCH = auto()
    INDIRECT_CALL = auto()
    INDIRECT_JUMP = auto()
    STOP = auto()  # a return or a trap


class Form(NamedTuple):
    kind: Kind
    field: int
    """Where its branch or rip-relative displacement starts."""
    growth: int
    """By how many bytes it grows the stack, if that is a constant."""

    @property
    def falls_through(self) -> bool:
        return self.kind not in (Kind.JUMP, Kind.INDIRECT_JUMP, Kind.STOP)

    @property
    def ends_block(self) -> bool:
        return self.kind is Kind.BRANCH or not self.falls_through


_KINDS = {
    FlowControl.CALL: Kind.CALL,
    FlowControl.UNCONDITIONAL_BRANCH: Kind.JUMP,
    FlowControl.CONDITIONAL_BRANCH: Kind.BRANCH,
    FlowControl.INDIRECT_CALL: Kind.INDIRECT_CALL,
    FlowControl.INDIRECT_BRANCH: Kind.INDIRECT_JUMP,
    FlowControl.RETURN: Kind.STOP,
    FlowControl.EXCEPTION: Kind.STOP,
}


@cache
def form(code: bytes) -> Form:
    decoder = Decoder(64, code)
    decoded = decoder.decode()
    offsets = decoder.get_constant_offsets(decoded)
    kind = _KINDS.get(decoded.flow_control, Kind.PLAIN)
    if kind is Kind.CALL and not decoded.is_call_near:
        kind = Kind.PLAIN  # syscall
    growth = -decoded.stack_pointer_increment if kind is Kind.PLAIN else 0
    if decoded.op0_kind == OpKind.REGISTER and decoded.op0_register == Register.RSP:
        if decoded.mnemonic == Mnemonic.LEA and (decoded.memory_base, decoded.memory_index) == (Register.RSP, 0):
            growth = -_signed(decoded.memory_displacement)
        elif decoded.mnemonic in (Mnemonic.ADD, Mnemonic.SUB) and offsets.has_immediate:
            growth = _signed(decoded.immediate(1)) * (1 if decoded.mnemonic == Mnemonic.SUB else -1)
    field = offsets.displacement_offset if decoded.is_ip_rel_memory_operand else offsets.immediate_offset
    return Form(kind, field, growth)


def _signed(value: int) -> int:
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)
