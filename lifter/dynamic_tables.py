"""Checks the tables that the dynamic segment points at, before anything walks them.

A damaged table must neither make us read for minutes nor let a library pass as one that exports nothing.
"""

import struct
from collections.abc import Callable

from elftools.elf.enums import ENUM_D_TAG

from lifter.errors import BadInput

type Read = Callable[[int, int], bytes]
"""The file's bytes at an address, fewer where its segment ends."""

TAG_LIMIT = 4096
SYMBOL_LIMIT = 250_000
RELOCATION_LIMIT = 2_000_000
NAME_BYTES_LIMIT = 32 << 20
_SYMBOL_SIZE = _RELOCATION_SIZE = 24
_TAG_NAMES = {number: name for name, number in ENUM_D_TAG.items()}
_SIZED_TABLES = {
    "DT_STRTAB": "DT_STRSZ",
    "DT_RELA": "DT_RELASZ",
    "DT_JMPREL": "DT_PLTRELSZ",
    "DT_RELR": "DT_RELRSZ",
    "DT_INIT_ARRAY": "DT_INIT_ARRAYSZ",
    "DT_FINI_ARRAY": "DT_FINI_ARRAYSZ",
}
_SINGLE_TAGS = {*_SIZED_TABLES, *_SIZED_TABLES.values(), "DT_SYMTAB", "DT_HASH", "DT_GNU_HASH"}


def count_symbols(read: Read, dynamic: int) -> int:
    """How many dynamic symbols there are, provided that every table is whole and within the limits."""
    tags = _tags(read, dynamic)
    if not {"DT_SYMTAB", "DT_STRTAB"} <= tags.keys() or not {"DT_HASH", "DT_GNU_HASH"} & tags.keys():
        raise _damaged("it has no dynamic symbol table")
    if "DT_REL" in tags:
        raise _damaged("it has relocations without addends, which x86-64 does not use")
    tables = {name: _table(read, tags, name, size) for name, size in _SIZED_TABLES.items()}
    relocations = tables["DT_RELA"] + tables["DT_JMPREL"]
    packed = int.from_bytes(tables["DT_RELR"]).bit_count()
    _require_limit(len(relocations) // _RELOCATION_SIZE + packed, RELOCATION_LIMIT, "relocations")
    hashes = _gnu_hashes(read, tags["DT_GNU_HASH"]) if "DT_GNU_HASH" in tags else {}
    count = max(
        max(hashes, default=0) + 1,
        max((index + 1 for (index,) in struct.iter_unpack("<12xI8x", relocations)), default=0),
        struct.unpack("<II", _whole(read, tags["DT_HASH"], 8, "hash table"))[1] if "DT_HASH" in tags else 0,
    )
    _require_limit(count, SYMBOL_LIMIT, "dynamic symbols")
    names = _names(_whole(read, tags["DT_SYMTAB"], _SYMBOL_SIZE * count, "symbol table"), tables["DT_STRTAB"])
    if any(_gnu_hash(names[index]) | 1 != stored | 1 for index, stored in hashes.items()):
        raise _damaged("its symbols and their hash table disagree")
    return count


def _tags(read: Read, dynamic: int) -> dict[str, int]:
    tags: dict[str, int] = {}
    entries = read(dynamic, 16 * TAG_LIMIT)
    for number, value in struct.iter_unpack("<qQ", entries[: len(entries) & -16]):
        name = _TAG_NAMES.get(number, "")
        if name == "DT_NULL":
            return tags
        if name in tags and name in _SINGLE_TAGS:  # the loader would take the last, and other tools the first
            raise _damaged(f"it has more than one {name}")
        tags[name] = value
    raise _damaged("the dynamic segment has no end")


def _table(read: Read, tags: dict[str, int], name: str, size: str) -> bytes:
    if (name in tags) != (size in tags):
        raise _damaged(f"it has only one of {name} and {size}")
    return _whole(read, tags[name], tags[size], f"{name} table") if name in tags else b""


def _gnu_hashes(read: Read, address: int) -> dict[int, int]:
    """By symbol index. The table does not state its length: it ends with the last bucket's chain."""
    bucket_count, first, filter_words = struct.unpack("<III4x", _whole(read, address, 16, "hash table"))
    _require_limit(bucket_count, 4 * SYMBOL_LIMIT, "hash buckets")
    start = address + 16 + 8 * filter_words
    buckets = struct.unpack(f"<{bucket_count}I", _whole(read, start, 4 * bucket_count, "hash table"))
    if not buckets or filter_words.bit_count() != 1 or any(0 < bucket < first for bucket in buckets):
        raise _damaged("its hash table is malformed")
    last = max(buckets)
    if not last:
        if read(address + 16, 8 * filter_words).strip(b"\0"):
            raise _damaged("its hash table is empty, though its filter is not")
        return {}
    chains = read(start + 4 * bucket_count, 4 * SYMBOL_LIMIT)
    hashes = {}
    for index, (stored,) in enumerate(struct.iter_unpack("<I", chains[: len(chains) & -4]), first):
        hashes[index] = stored
        if index >= last and stored & 1:
            return hashes
    raise _damaged(f"its hash table has no end within {SYMBOL_LIMIT:,} symbols")


def _gnu_hash(name: bytes) -> int:
    value = 5381
    for byte in name:
        value = (value * 33 + byte) & 0xFFFFFFFF
    return value


def _names(symbols: bytes, strings: bytes) -> list[bytes]:
    names = []
    total = 0
    for (start,) in struct.iter_unpack("<I20x", symbols):
        end = strings.find(0, start)
        if end < 0:
            raise _damaged("a symbol's name runs past the string table")
        total += end - start
        _require_limit(total, NAME_BYTES_LIMIT, "bytes of symbol names")
        names.append(strings[start:end])
    return names


def _whole(read: Read, address: int, size: int, what: str) -> bytes:
    content = read(address, size)
    if len(content) != size:
        raise _damaged(f"the {what} runs past its segment")
    return content


def _require_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise BadInput(f"too large or damaged: it claims more than {limit:,} {what}")


def _damaged(how: str) -> BadInput:
    return BadInput(f"damaged ELF file: {how}")
