"""The recipe for any instruction. Each distinct encoding is lifted once.

Integer instructions come from VEX and vector moves from `lifter.vector`. Whatever neither covers becomes opaque
operations from exactly the registers and memory it reads to those it writes, so no instruction stops the lifter.
"""

from functools import cache

import iced_x86 as iced
from iced_x86 import OpAccess, OpKind

from lifter import operands, registers, vector, vex
from lifter.decode import MNEMONICS, READING, WRITING, Flow, Shape, info, locate, shape
from lifter.ir import Condition, FlagRule, Kind
from lifter.parallel import SharedCache
from lifter.registers import RAX, RCX, RDI, RSI, RSP, Mask
from lifter.terms import Effects, Recipe, Term, apply, condition, const, flatten, insert, low, opaque, read

_INTEGER = registers.GENERAL | registers.FLAGS
_INERT = {"nop", "reservednop", "endbr64", "endbr32", "pause", "sfence", "mfence", "emms", "femms", "fnop", "wait"}
_CACHE_CONTROL = ("prefetch", "clflush", "clwb", "cldemote")
_VARIABLE_LATENCY = ("div", "idiv", "vdiv", "sqrt", "vsqrt", "fdiv", "fidiv", "fsqrt", "fprem")
# VEX would give these a scratch area on the stack, or a loop.
_NOT_FROM_VEX = {"bt", "bts", "btr", "btc", "cmpxchg", "cmpxchg8b", "cmpxchg16b", "pushfq", "popfq"}
_IMPLICIT = registers.FLAGS | 1 << registers.X87  # iced does not list the x87 status word as a register
_LARGEST_ACCESS = 512


def recipe(code: bytes, dead: Mask, keep_upper_bits: bool) -> Recipe:
    """Leaves out writes to the `dead` locations. An indirect call or jump ends in a SWITCH on its target."""
    return _RECIPES[code, dead, keep_upper_bits]


def _make_recipe(key: tuple[bytes, Mask, bool]) -> Recipe:
    code, dead, keep_upper_bits = key
    effects = _effects(code)
    writes = {location: term for location, term in effects.writes.items() if not dead >> location & 1}
    if keep_upper_bits:
        for location in registers.members(shape(code).merges & ~dead):
            writes[location] = insert(read(location), writes[location], 0, 128)
    return flatten(effects.events, writes)


_RECIPES = SharedCache(_make_recipe)


@cache
def _effects(code: bytes) -> Effects:
    found = shape(code)
    decoded = found.decoded
    name = MNEMONICS[decoded.mnemonic]
    effects = Effects()
    if found.flow is not Flow.NEXT:
        _transfer(effects, found)
    elif name == "lfence":
        effects.emit(Kind.FENCE, 0)
    elif name == "vzeroupper":
        effects.writes = {location: low(read(location), 128) for location in registers.members(found.writes)}
    elif name.startswith(_CACHE_CONTROL):
        effects.load(operands.address(decoded), 8)
    elif decoded.is_string_instruction:
        _string(effects, found, name)
    elif name not in _INERT:
        return _exact(code, found, name) or _opaque(found, name)
    return effects


def _exact(code: bytes, found: Shape, name: str) -> Effects | None:
    if (found.reads | found.writes) & ~_INTEGER:
        effects = vector.translate(found.decoded, name)
    elif name in _NOT_FROM_VEX or name.startswith(_VARIABLE_LATENCY):
        return None
    else:
        try:
            effects = vex.translate(code, found)
        except vex.Untranslatable:
            return None
    if effects is None:
        return None
    effects.writes = {location: term for location, term in effects.writes.items() if term != read(location)}
    if name in ("mov", "xchg"):
        # Moving a register onto itself changes nothing, but iced counts it as a write.
        effects.writes |= {
            location: read(location) for location in registers.members(found.writes) if location not in effects.writes
        }
    loads = [event for event in effects.events if event.kind is Kind.LOAD]
    inputs = _register_inputs(found) + loads
    _write_other_flags(effects, found, inputs)
    # Two decoders must agree on what is read and written, or liveness and SSA would part ways.
    flat = flatten(effects.events, effects.writes)
    kept_flags = found.writes & ~found.kills & registers.FLAGS
    agree = registers.mask_of(*effects.writes) == found.writes
    return effects if agree and not registers.mask_of(*flat.reads) & ~(found.reads | kept_flags) else None


def _register_inputs(found: Shape) -> list[Term]:
    """What it reads from registers as data, and not merely to form an address."""
    decoded = found.decoded
    used = [entry.register for entry in info(decoded).used_registers() if entry.access in READING]
    if (
        any(decoded.op_kind(index) == OpKind.MEMORY for index in range(decoded.op_count))
        and info(decoded).used_memory()
    ):
        for part in (decoded.memory_base, decoded.memory_index):
            if part in used:
                used.remove(part)
    inputs = [operands.register(register) for register in used if locate(register)]
    return list(dict.fromkeys(inputs + [read(flag) for flag in registers.members(found.reads & _IMPLICIT)]))


def _write_other_flags(effects: Effects, found: Shape, inputs: list[Term]) -> None:
    for flag in registers.members(found.writes & registers.FLAGS):
        if flag not in effects.writes:
            kept = () if found.kills >> flag & 1 else (read(flag),)
            bits = max((term.bits for term in inputs), default=1)
            effects.writes[flag] = Term(Kind.FLAGS, max(bits, 64 * len(kept)), (*inputs, *kept), FlagRule.OTHER)


def _opaque(found: Shape, name: str) -> Effects:
    decoded, effects = found.decoded, Effects()
    inputs = _register_inputs(found)
    if name == "syscall" or decoded.is_save_restore_instruction:
        inputs = [read(location) for location in registers.members(found.reads)]
    accesses = [(used, _accessed(decoded, used, name)) for used in info(decoded).used_memory()]
    masked = decoded.has_op_mask or "maskmov" in name or decoded.is_vsib
    for used, (address, bits) in accesses:
        if used.access in READING or used.access == OpAccess.COND_WRITE or masked:
            inputs.append(
                effects.load(address, bits) if bits else effects.emit(Kind.LOAD_RANGE, 8, address, _any_size())
            )
    if name.startswith(_VARIABLE_LATENCY):
        effects.emit(Kind.LATENCY, 0, *inputs)
    elif masked and accesses:
        effects.emit(Kind.LATENCY, 0, _access_mask(decoded))  # the mask decides which addresses are touched
    for used, (address, bits) in accesses:
        if used.access in WRITING and bits:
            effects.store(address, opaque(name, bits, *inputs), bits)
        elif used.access in WRITING:
            effects.emit(Kind.STORE_RANGE, 8, address, opaque(name, 8, *inputs), _any_size())
    for entry in info(decoded).used_registers():
        if entry.access in WRITING and (located := locate(entry.register)):
            location, bits = located
            kept = [read(location)] if bits >= 32 and not found.kills >> location & 1 else []
            operands.write_register(
                effects, entry.register, opaque(name, _result_bits(decoded, located), *inputs, *kept, output=location)
            )
    for location in registers.members(found.writes & ~registers.FLAGS):
        effects.writes.setdefault(location, opaque(name, registers.width(location), *inputs, read(location)))
    if decoded.stack_pointer_increment:
        effects.writes[RSP] = apply(Kind.ADD, 64, read(RSP), const(decoded.stack_pointer_increment))
    _write_other_flags(effects, found, inputs)
    return effects


def _result_bits(decoded: iced.Instruction, written: tuple[int, int]) -> int:
    """iced reports a write that clears the upper bits as a write of the whole register."""
    location, bits = written
    named = locate(decoded.op0_register) if decoded.op_count else None
    if named and named[0] == location:
        return min(bits, named[1])
    if MNEMONICS[decoded.mnemonic] in ("div", "idiv", "mul", "imul") and bits == 64:
        return operands.operand_bits(decoded, 0)
    return bits


def _accessed(decoded: iced.Instruction, used: iced.UsedMemory, name: str) -> tuple[Term, int]:
    """An access's address, and its width or else 0."""
    address, bits = operands.address(decoded, used), operands.memory_bits(used.memory_size)
    if name.startswith("bt") and decoded.op1_kind == OpKind.REGISTER:
        address = apply(Kind.ADD, 64, address, opaque("bit offset", 64, operands.register(decoded.op1_register)))
    return address, bits if bits <= _LARGEST_ACCESS else 0


def _access_mask(decoded: iced.Instruction) -> Term:
    if decoded.has_op_mask:
        return operands.register(decoded.op_mask)
    from_last = decoded.is_vsib or decoded.op0_kind not in (OpKind.REGISTER, OpKind.MEMORY)
    return operands.register(decoded.op_register(2 if from_last else 1))


def _any_size() -> Term:
    return opaque("size", 16)


def _string(effects: Effects, found: Shape, name: str) -> None:
    """The ABI keeps the direction flag clear; `lifter.recover` gives up on code that sets it."""
    decoded = found.decoded
    bits = operands.memory_bits(decoded.memory_size)
    repeated = decoded.has_rep_prefix or decoded.has_repne_prefix
    length = apply(Kind.MUL, 64, read(RCX), const(bits // 8)) if repeated else const(bits // 8)

    def fetch(pointer: int) -> Term:
        return (
            effects.emit(Kind.LOAD_RANGE, bits, read(pointer), length)
            if repeated
            else effects.load(read(pointer), bits)
        )

    value = fetch(RSI) if found.reads >> RSI & 1 else low(read(RAX), bits)
    compared = [value, fetch(RDI)] if name.startswith(("cmps", "scas")) else []
    if repeated:
        effects.emit(Kind.LATENCY, 0, read(RCX), *compared)
        effects.writes[RCX] = opaque(name, 64, read(RCX), *compared) if compared else const(0)
    if name.startswith(("movs", "stos")) and repeated:
        effects.emit(Kind.STORE_RANGE, bits, read(RDI), value, length)
    elif name.startswith(("movs", "stos")):
        effects.store(read(RDI), value, bits)
    elif name.startswith("lods"):
        operands.write_register(effects, decoded.op0_register, value)
    advance = opaque(name, 64, length, *compared) if compared and repeated else length
    for pointer in registers.members(found.writes & registers.mask_of(RSI, RDI)):
        effects.writes[pointer] = apply(Kind.ADD, 64, read(pointer), advance)
    _write_other_flags(effects, found, compared)


def _transfer(effects: Effects, found: Shape) -> None:
    decoded = found.decoded
    if found.flow in (Flow.INDIRECT_CALL, Flow.INDIRECT_JUMP):
        effects.emit(Kind.SWITCH, 0, operands.operand(effects, decoded, 0))
    elif found.flow is Flow.BRANCH and decoded.is_jcc_short_or_near:
        effects.emit(Kind.BRANCH, 0, condition(Condition(decoded.condition_code - 1)))
    elif found.flow is Flow.BRANCH:  # jrcxz and the loop family
        if found.writes:
            effects.writes[RCX] = apply(Kind.SUB, 64, read(RCX), const(1))
        tested = (read(location) for location in registers.members(found.reads))
        effects.emit(Kind.BRANCH, 0, opaque(MNEMONICS[decoded.mnemonic], 1, *tested))
