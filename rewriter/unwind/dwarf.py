"""DWARF's numbers and pointers, written."""

import struct

from lifter.errors import BadInput

RELATIVE = 0x1B
"""The pointer encoding used throughout: a signed 32-bit offset from the pointer itself."""
INDIRECT = 0x80
ULEB = 0x01


def uleb(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + uleb(value >> 7)


def sleb(value: int) -> bytes:
    return bytes([value & 0x7F]) if -0x40 <= value < 0x40 else bytes([value & 0x7F | 0x80]) + sleb(value >> 7)


def relative(target: int | None, place: int) -> bytes:
    """A null pointer stays zero."""
    distance = target - place if target else 0
    if not -(1 << 31) <= distance < 1 << 31:
        raise BadInput("damaged ELF file: its unwind tables point far outside it")
    return struct.pack("<i", distance)
