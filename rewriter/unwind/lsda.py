"""Exception tables (language-specific data areas) for new code."""

import struct

from lifter.elf import Image
from lifter.unwind import OMIT, CallSite, Cursor, Lsda
from rewriter.unwind.dwarf import INDIRECT, RELATIVE, ULEB, relative, uleb

_ENTRY_SIZES = {2: 2, 3: 4, 4: 8, 0xA: 2, 0xB: 4, 0xC: 8}


def can_move(lsda: Lsda) -> bool:
    """Not if the loader fills in its type table."""
    return lsda.types is None or (lsda.type_encoding & 0x70 == 0x10 and lsda.type_encoding & 0xF in _ENTRY_SIZES)


def write_lsda(image: Image, address: int, start: int, sites: list[CallSite], original: Lsda | None) -> bytes:
    """The table at `address` for code that begins at `start`. The sites' actions are those of `original`."""
    lowest = min((site.landing_pad for site in sites if site.landing_pad is not None), default=start + 1)
    # Pads are unsigned offsets, and zero means none.
    base = min(start, lowest - 1)
    header = bytes([OMIT]) if base == start else bytes([RELATIVE]) + relative(base, address + 1)
    table = b"".join(
        uleb(site.start - start)
        + uleb(site.end - site.start)
        + uleb(0 if site.landing_pad is None else site.landing_pad - base)
        + uleb(site.action)
        for site in sites
    )
    body = bytes([ULEB]) + uleb(len(table)) + table
    if original is None:
        return header + bytes([OMIT]) + body
    actions, filters = _read_actions(image, original, {site.action for site in sites if site.action})
    if original.types is None:
        return header + bytes([OMIT]) + body + actions
    specifications, count = _read_specifications(image, original.types, filters)
    body += actions
    header += bytes([RELATIVE | original.type_encoding & INDIRECT])
    header += _padded_uleb(len(body) + 4 * count, -(address + len(header) + len(body)) % 4)
    output = header + body
    size = _ENTRY_SIZES[original.type_encoding & 0xF]
    for index in range(count, 0, -1):
        target = Cursor(image, original.types - index * size).pointer(original.type_encoding)
        output += relative(target, address + len(output))
    return output + specifications


def _read_actions(image: Image, lsda: Lsda, actions: set[int]) -> tuple[bytes, set[int]]:
    """The action table as far as these chains go, and their type filters. Nothing records its size."""
    pending = [lsda.actions + action - 1 for action in actions]
    end, seen, filters = lsda.actions, set(), set()
    while pending:
        cursor = Cursor(image, pending.pop())
        if cursor.address not in seen:
            seen.add(cursor.address)
            filters.add(cursor.leb(signed=True))
            link = cursor.address
            if step := cursor.leb(signed=True):
                pending.append(link + step)
            end = max(end, cursor.address)
    return image.read(lsda.actions, end - lsda.actions), filters


def _read_specifications(image: Image, types: int, filters: set[int]) -> tuple[bytes, int]:
    """The `throw(...)` lists that negative filters name, and how many types are in use."""
    end, count = types, max(filters | {0})
    for offset in (-each - 1 for each in filters if each < 0):
        cursor = Cursor(image, types + offset)
        while index := cursor.leb():
            count = max(count, index)
        end = max(end, cursor.address)
    return image.read(types, end - types), count


def _padded_uleb(value: int, residue: int) -> bytes:
    """Longer than need be, to a length of `residue` modulo 4, which aligns the type table."""
    digits = [byte & 0x7F for byte in uleb(value)]
    digits += [0] * ((residue - len(digits)) % 4)
    return struct.pack(f"{len(digits)}B", *(digit | 0x80 for digit in digits[:-1]), digits[-1])
