"""What has been written to one object: a few masks with a bit for each byte, and the values worth remembering.

Bytes are numbered from a little below the object's offset 0. Byte 0 also stands for everything before it, and a
negative mask runs on for ever, so a write of unknown extent is still one integer.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from analyses.timing.arithmetic import extract, from_bits, insert
from analyses.timing.values import CACHED, Value, conceal, is_telling, join, resize, widen

LIMIT = 1 << 20
"""Bytes from here on are not told apart."""

type Cell = tuple[int, Value]
"""A size of at most 8 bytes, and the value."""


class Contents(NamedTuple):
    written: int = 0
    """Bytes that may have been written. All other fields describe what was written there, if anything was."""
    replaced: int = 0
    """Bytes that surely were."""
    secret: int = 0
    nonzero: int = 0
    covered: int = 0
    cells: Mapping[int, Cell] = {}


type Memory = dict[int, Contents]
"""By object: what has been written since the function was entered."""

UNTOUCHED = Contents()
UNINITIALISED = Contents(-1, -1, 0, -1)


def span(start: int, end: int) -> int:
    if end <= start:
        return 0
    start = min(max(start, 0), LIMIT)
    return -1 << start if end > LIMIT else (1 << max(end, 1)) - (1 << start)


def shift(mask: int, by: int) -> int:
    """For a mask of bytes that may have some property."""
    if by >= 0:
        if by > LIMIT:
            return mask and (-1 if mask & 1 else -1 << LIMIT)
        return mask << by | (mask & 1) * ((1 << by) - 1)
    kept = mask >> -by
    return kept | ((-by > LIMIT and mask != 0) or (-by <= LIMIT and kept << -by != mask))


def shifted(contents: Contents, by: int) -> Contents:
    if not by:
        return contents
    cells = {at + by: cell for at, cell in contents.cells.items() if 0 < at + by < LIMIT - 8}
    written, secret, nonzero = (shift(mask, by) for mask in (contents.written, contents.secret, contents.nonzero))
    replaced = shift(contents.replaced & ~1, by) & ~1 if by < LIMIT else 0
    return Contents(written, replaced, secret, nonzero, _coverage(cells), cells)


def _coverage(cells: Mapping[int, Cell]) -> int:
    return sum((1 << size) - 1 << at for at, (size, _) in cells.items())


def view(contents: Contents, at: int, size: int) -> Value:
    cell = contents.cells.get(at)
    if cell and cell[0] == size:
        return cell[1]
    ones = (1 << size) - 1
    value = _blank(contents.secret >> at & ones, contents.nonzero >> at & ones, size)
    if contents.covered >> at & ones:
        for start in range(at - 7, at + size):
            if (cell := contents.cells.get(start)) and start + cell[0] > at:
                first, end = max(start, at), min(start + cell[0], at + size)
                part = extract(cell[1], first - start, end - first)
                value = (
                    part if end - first == size else insert(value, part, 8 * (first - at), 8 * (end - first), 8 * size)
                )
    return value


@lru_cache(CACHED)
def _blank(secret: int, nonzero: int, size: int) -> Value:
    secret_bits, maybe = (sum(255 << 8 * at for at in range(size) if mask >> at & 1) for mask in (secret, nonzero))
    return from_bits(8 * size, secret_bits, maybe | secret_bits, 0)


def _fields(value: Value, size: int) -> Iterator[tuple[int, int]]:
    """A vector may hold words or, where those would tell nothing, half-words."""
    for at in range(0, size, 8):
        if size >= 8 and (size > 8 or value.secret) and not is_telling(extract(value, at, 8), 64):
            yield from ((at, 4), (at + 4, 4))
        else:
            yield at, min(8, size - at)


@lru_cache(CACHED)
def _split(value: Value, size: int) -> tuple[int, int, tuple[tuple[int, Cell], ...]]:
    """Its secret bytes, those that may not be zero, and its cells."""
    value = resize(value, 8 * size)
    secret = sum(1 << at for at in range(size) if value.secret >> 8 * at & 255)
    nonzero, cells = 0, []
    for at, width in _fields(value, size):
        word = extract(value, at, width)
        if not is_telling(word, 8 * width):
            nonzero |= (1 << width) - 1 << at
        elif word.maybe:
            nonzero |= sum(1 << at + byte for byte in range(width) if word.maybe >> 8 * byte & 255)
            cells.append((at, (width, word)))
    return secret, nonzero, tuple(cells)


def stored(at: int, size: int, value: Value, surely: bool) -> Contents:
    secret, nonzero, parts = _split(value, size)
    mask = (1 << size) - 1 << at
    cells = {at + start: cell for start, cell in parts}
    covered = _coverage(cells) if cells else 0
    return Contents(mask, mask if surely else 0, secret << at, nonzero << at, covered, cells)


def restrict(contents: Contents, mask: int) -> Contents:
    written, replaced, secret, nonzero, covered, cells = contents
    if not covered & mask:
        covered, cells = 0, {}
    elif covered & ~mask:
        cells = _cells_within(cells, mask)
        covered = _coverage(cells)
    return Contents(written & mask, replaced & mask, secret & mask, nonzero & mask, covered, cells)


def _cells_within(cells: Mapping[int, Cell], mask: int) -> dict[int, Cell]:
    kept = {}
    for at, cell in cells.items():
        ones = (1 << cell[0]) - 1
        inside = mask >> at & ones
        if inside == ones:
            kept[at] = cell
        elif inside:
            start = (inside & -inside).bit_length() - 1
            size = (~(inside >> start) & (inside >> start) + 1).bit_length() - 1
            if is_telling(part := extract(cell[1], start, size), 8 * size):
                kept[at + start] = size, part
    return kept


def overlay(under: Contents, over: Contents) -> Contents:
    """`over` happens after `under`."""
    if not under.written:
        return over
    rest = restrict(under, ~over.replaced) if under.written & over.replaced else under
    return _union(rest, over, under.replaced | over.replaced, False)


def either(first: Contents, second: Contents, widening: bool = False) -> Contents:
    if first is second:
        return first
    return _union(first, second, first.replaced & second.replaced, widening)


def _union(first: Contents, second: Contents, replaced: int, widening: bool) -> Contents:
    nonzero = first.nonzero | second.nonzero
    if first.covered & second.written or second.covered & first.written:
        cells = _mixed_cells(first, second, widening)
        covered = _coverage(cells)
        nonzero |= (first.covered | second.covered) & ~covered if widening else 0  # or it would grow byte by byte
    else:
        cells = {**first.cells, **second.cells} if second.cells else first.cells
        covered = first.covered | second.covered
    written, secret = first.written | second.written, first.secret | second.secret
    return Contents(written, replaced, secret, nonzero, covered, cells)


def _mixed_cells(first: Contents, second: Contents, widening: bool) -> Mapping[int, Cell]:
    if first.cells is second.cells:
        return first.cells
    cells, contested = {}, []
    for mine, other in ((first, second), (second, first)):
        for at, cell in mine.cells.items():
            ones = (1 << cell[0]) - 1
            if other.cells.get(at) is cell or not (overlap := other.written >> at & ones):
                cells[at] = cell
            elif overlap == ones or cell[1].pointers:
                contested.append((not cell[1].pointers, at, cell[0]))
    taken = 0
    for _, at, size in sorted(contested):  # pointers first: one must never be forgotten
        if not taken & (mask := (1 << size) - 1 << at):
            one, other_value = view(first, at, size), view(second, at, size)
            value = widen(one, other_value, 8 * size) if widening else join(one, other_value)
            if is_telling(value, 8 * size):
                cells[at] = size, value
                taken |= mask
    return cells


def concealed(contents: Contents, mask: int) -> Contents:
    """A secret decided whether those bytes were written."""
    mask &= contents.written & (contents.nonzero | ~contents.replaced)
    cells = dict(contents.cells)
    for at, (size, value) in contents.cells.items():
        ones = (1 << size) - 1
        if mask >> at & ones and contents.replaced >> at & ones == ones:
            cells[at] = size, conceal(value)
        elif mask >> at & ones:  # or else the bytes that were there before, which may be anything
            cells[at] = size, conceal(join(value, from_bits(8 * size, 0, -1, 0)))
    return contents._replace(secret=contents.secret | mask, nonzero=contents.nonzero | mask, cells=cells)


def merge_memory(first: Memory, second: Memory, widening: bool = False) -> Memory:
    if first is second:
        return first
    return {base: either(first.get(base, UNTOUCHED), second.get(base, UNTOUCHED), widening) for base in first | second}
