"""Exact rules for the vector instructions that move, rearrange or combine bits.

VEX spells these as long chains of 64-bit halves, and lacks the newer ones. Compilers use them to copy structures, so
an analysis must see which byte goes where. Other vector instructions are opaque, lane by lane where that is true.
"""

import re
from collections.abc import Callable

import iced_x86 as iced
from iced_x86 import OpKind

from lifter.ir import Kind
from lifter.operands import operand, operand_bits, write_operand
from lifter.terms import ZERO, Effects, Term, apply, const, low, opaque

type Bytes = list[tuple[int, int] | None]

_SIZES = {"b": 1, "w": 2, "d": 4, "q": 8, "bw": 1, "wd": 2, "dq": 4, "qdq": 8, "ps": 4, "pd": 8}
_MOVE = re.compile(r"mov(dq[au]\d*|[au]p[sd]|nt(dqa?|p[sd]|q)|[dq]|dq2q|q2dq)|lddqu|kmov[bwdq]")
_BITWISE = re.compile(r"p?(and|andn|or|xor)(p[sd]|[dq])?")
_LANEWISE = re.compile(r"p(?:add|sub|cmpeq|cmpgt|min|max|mull|abs|ro[lr]v?|s[lr][la]v|ternlog)[us]*([bwdq])")
_SHIFT = re.compile(r"ps(ll|rl|ra)([wdq])")


def translate(decoded: iced.Instruction, mnemonic: str) -> Effects | None:
    if decoded.has_op_mask or decoded.is_broadcast or decoded.op_count < 2 or decoded.op0_kind == OpKind.MEMORY_SEG_RDI:
        return None
    name = mnemonic.removeprefix("v")
    effects = Effects()
    values = [index for index in range(decoded.op_count) if decoded.op_kind(index) in (OpKind.REGISTER, OpKind.MEMORY)]
    immediate = decoded.immediate(len(values)) if len(values) < decoded.op_count else None
    bits = operand_bits(decoded, 0)

    def sources(count: int) -> list[Term]:
        return [operand(effects, decoded, index) for index in values[-count:]]

    if _MOVE.fullmatch(name):
        moved = 8 * _SIZES[name[-1]] if re.fullmatch(r"k?mov[bwdq]", name) else bits
        result = low(sources(1)[0], moved)
    elif match := _BITWISE.fullmatch(name):
        result = _bitwise(match[1], bits, *sources(2))
    elif name.startswith(("pcmpeq", "psub", "pcmpgt")) and bits >= 128 and len(set(sources(2))) == 1:
        result = const(-1 if name.startswith("pcmpeq") else 0, bits)
    elif rearranged := _rearrangement(name, bits // 8, immediate, len(values), decoded):
        count, picks = rearranged
        result = Term(Kind.SHUFFLE, 8 * len(picks), tuple(sources(count)), tuple(picks))
    elif (match := _SHIFT.fullmatch(name)) and immediate is not None:
        result = opaque(name, bits, *sources(1), const(immediate), lane=8 * _SIZES[match[2]])
    elif (match := _LANEWISE.fullmatch(name)) and iced.RegisterExt.is_vector_register(decoded.op0_register):
        count = 3 if "ternlog" in name else 1 if "abs" in name or immediate is not None else 2
        result = opaque(name, bits, *sources(count), lane=8 * _SIZES[match[1]])
    else:
        return None
    write_operand(effects, decoded, 0, result)
    return effects


def _bitwise(operation: str, bits: int, left: Term, right: Term) -> Term:
    if operation != "andn":
        return apply(Kind[operation.upper()], bits, left, right)
    return ZERO if left == right else apply(Kind.AND, bits, apply(Kind.XOR, bits, left, const(-1, bits)), right)


def _span(source: int, start: int, count: int) -> Bytes:
    return [(source, start + byte) for byte in range(count)]


def _by_lane(size: int, rule: Callable[[int], Bytes]) -> Bytes:
    return [pick for lane in range(0, size, 16) for pick in rule(lane)]


def _rearrangement(
    name: str, size: int, immediate: int | None, operands: int, decoded: iced.Instruction
) -> tuple[int, Bytes] | None:
    """How many source operands it has, and where each byte of the result comes from."""
    if immediate is not None:
        return _chosen_by_immediate(name, size, immediate, decoded)
    if (match := re.fullmatch(r"p?unpck([lh])(bw|wd|dq|qdq|p[sd])", name)) and size >= 16:
        step, half = _SIZES[match[2]], 8 * (match[1] == "h")
        starts = [(source, half + at) for at in range(0, 8, step) for source in (0, 1)]
        return 2, _by_lane(size, lambda lane: [p for source, at in starts for p in _span(source, lane + at, step)])
    if match := re.fullmatch(r"pbroadcast([bwdq])|broadcast(s[sd]|[if]128)", name):
        step = _SIZES[match[1]] if match[1] else {"ss": 4, "sd": 8}.get(match[2], 16)
        return 1, _span(0, 0, step) * (size // step)
    if match := re.fullmatch(r"pmovzx([bwd])([wdq])", name):
        narrow, wide = _SIZES[match[1]], _SIZES[match[2]]
        padding: Bytes = [None] * (wide - narrow)
        return 1, [pick for at in range(size // wide) for pick in _span(0, at * narrow, narrow) + padding]
    if match := re.fullmatch(r"mov(lh|hl|l|h)p[sd]", name):
        if decoded.op0_kind == OpKind.MEMORY:
            return 1, _span(0, 8 * (match[1] == "h"), 8)
        if match[1] in ("lh", "h"):
            return 2, _span(0, 0, 8) + _span(1, 0, 8)
        return 2, _span(1, 8 * (match[1] == "hl"), 8) + _span(0, 8, 8)
    if name in ("movss", "movsd"):
        step = 4 if name == "movss" else 8
        if OpKind.MEMORY in (decoded.op0_kind, decoded.op_kind(operands - 1)):
            return 1, _span(0, 0, step)
        return 2, _span(1, 0, step) + _span(0, step, 16 - step)
    return None


def _chosen_by_immediate(name: str, size: int, choice: int, decoded: iced.Instruction) -> tuple[int, Bytes] | None:
    if match := re.fullmatch(r"p(insr|extr)([bwdq])|(insert|extract)[if]128", name):
        step = _SIZES[match[2]] if match[2] else 16
        if (match[1] or match[3]) in ("insr", "insert"):
            at = choice * step % size
            return 2, _span(0, 0, at) + _span(1, 0, step) + _span(0, at + step, size - at - step)
        return 1, _span(0, choice * step % (operand_bits(decoded, 1) // 8), step)
    if size < 16:
        return None
    if name in ("pshufd", "shufps"):
        second = int(name == "shufps")
        words = [(second * (at >= 2), 4 * (choice >> 2 * at & 3)) for at in range(4)]
        return 1 + second, _by_lane(size, lambda lane: [p for source, at in words for p in _span(source, lane + at, 4)])
    if name == "shufpd":
        return 2, [pick for at in range(size // 8) for pick in _span(at % 2, at // 2 * 16 + 8 * (choice >> at & 1), 8)]
    if name in ("pslldq", "psrldq"):
        shifted = range(-choice, 16 - choice) if name == "pslldq" else range(choice, 16 + choice)
        return 1, _by_lane(size, lambda lane: [(0, lane + at) if 0 <= at < 16 else None for at in shifted])
    if name == "palignr":
        window = range(choice, choice + 16)
        return 2, _by_lane(size, lambda lane: [(int(at < 16), lane + at % 16) if at < 32 else None for at in window])
    return None
