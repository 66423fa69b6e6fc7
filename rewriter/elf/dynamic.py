"""The dynamic section and the tables it points at. Only the loader reads them, so they may move and grow."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

from rewriter.elf.file import ElfFile
from rewriter.elf.records import (
    PT_DYNAMIC,
    R_X86_64_IRELATIVE,
    R_X86_64_RELATIVE,
    SHF_ALLOC,
    SHT_DYNSYM,
    SHT_RELA,
    Access,
    RelocationEntry,
    SectionHeader,
    SymbolEntry,
    Tag,
)

_ENTRY = struct.Struct("<qQ")
_SIZE_TAGS = {Tag.STRTAB: Tag.STRSZ, Tag.RELA: Tag.RELASZ, Tag.JMPREL: Tag.PLTRELSZ, Tag.RELR: Tag.RELRSZ}
_SPARE_ENTRIES = 4
_STT_TLS = 6


@dataclass(slots=True)
class Table:
    place: range
    content: bytes
    evicted: bool = False


class Dynamic:
    def __init__(self, file: ElfFile) -> None:
        self._file = file
        self._segment = next(segment for segment in file.segments if segment.kind == PT_DYNAMIC)
        self.entries: list[tuple[int, int]] = []
        for tag, value in _ENTRY.iter_unpack(file.read(self._segment.address, self._segment.file_size & -_ENTRY.size)):
            if not tag:
                break
            self.entries.append((tag, value))
        self.tables: dict[Tag, Table] = {}
        self._find_tables()

    def get(self, tag: Tag) -> int | None:
        return dict(self.entries).get(tag)

    def set(self, tag: Tag, value: int) -> None:
        if self.get(tag) is None:
            self.entries.append((tag, value))
        self.entries = [(other, value if other == tag else old) for other, old in self.entries]

    def symbols(self) -> list[SymbolEntry]:
        return SymbolEntry.table(self.tables[Tag.SYMTAB].content)

    def relocations(self, tag: Tag) -> list[RelocationEntry]:
        return RelocationEntry.table(self.tables[tag].content) if tag in self.tables else []

    def replace(self, tag: Tag, content: bytes) -> None:
        table = self.tables.setdefault(tag, Table(range(0), b""))
        table.content = content
        table.evicted |= len(content) != len(table.place)
        if table.evicted:
            self.set(tag, table.place.start)
        if tag in _SIZE_TAGS:
            self.set(_SIZE_TAGS[tag], len(content))

    def repoint_words(self, targets: Mapping[int, int]) -> None:
        """Gives relocated words new link-time targets, by their places."""
        for tag in (Tag.RELA, Tag.JMPREL):
            if targets and (relocations := self.relocations(tag)):
                for entry in relocations:
                    if entry.kind in (R_X86_64_RELATIVE, R_X86_64_IRELATIVE):
                        entry.addend = targets.get(entry.place, entry.addend)
                self.replace(tag, b"".join(map(bytes, relocations)))
        for place, target in targets.items():
            self._file.write(place, struct.pack("<Q", target))  # RELR keeps its addends in place

    def repoint_symbols(self, targets: Mapping[int, range]) -> None:
        """Moves the functions at some addresses to new extents."""
        symbols = self.symbols()
        for symbol in symbols:
            if symbol.section and symbol.info & 0xF != _STT_TLS and (extent := targets.get(symbol.value)):
                symbol.value, symbol.size = extent.start, len(extent)
                symbol.section = self._file.section_at(extent.start) or symbol.section
        self.replace(Tag.SYMTAB, b"".join(map(bytes, symbols)))

    def make_room(self) -> None:
        """Call after the last new entry. The section leaves RELRO only if the linker left no spare entries."""
        size = _ENTRY.size * (len(self.entries) + 1)
        if size > self._segment.file_size:
            size += _ENTRY.size * _SPARE_ENTRIES
            old = range(self._segment.address, self._segment.address + self._segment.size)
            self._file.moved(old, self._file.allocate(Access.WRITE, size, 8), size)
            self._segment.flags = Access.WRITE
            if (index := self._file.section_at(self._segment.address)) is not None:
                self._file.sections[index].flags = Access.WRITE.section_flags

    def store(self) -> None:
        """Writes every table, the evicted ones to new room, and the entries."""
        for tag, table in self.tables.items():
            address = table.place.start
            if table.evicted:
                address = self._file.allocate(Access.READ, len(table.content), 8)
                self._file.moved(table.place, address, len(table.content))
                self.set(tag, address)
            if not table.place and table.content:
                self._describe_relocations(address, len(table.content))
            self._file.write(address, table.content)
        entries = b"".join(_ENTRY.pack(*entry) for entry in self.entries)
        self._file.write(self._segment.address, entries.ljust(self._segment.file_size, b"\0"))

    def _describe_relocations(self, address: int, size: int) -> None:
        """They are the only table that a library can lack and come to need."""
        link = next((index for index, section in enumerate(self._file.sections) if section.kind == SHT_DYNSYM), 0)
        place = (address, self._file.offset(address), size)
        self._file.describe(".rela.dyn", SectionHeader(0, SHT_RELA, SHF_ALLOC, *place, link, 0, 8, 24))

    def _find_tables(self) -> None:
        values = dict(self.entries)
        sizes = {tag: values.get(size, 0) for tag, size in _SIZE_TAGS.items()}
        if 0 <= values.get(Tag.JMPREL, -1) - values.get(Tag.RELA, 0) < sizes[Tag.RELA]:
            sizes[Tag.RELA] = values[Tag.JMPREL] - values[Tag.RELA]  # some linkers count the PLT's in as well
            self.set(Tag.RELASZ, sizes[Tag.RELA])
        count = 0
        if Tag.GNU_HASH in values:
            count, sizes[Tag.GNU_HASH] = self._measure_gnu_hash(values[Tag.GNU_HASH])
        if Tag.HASH in values:
            buckets, count = self._words(values[Tag.HASH], 2)
            sizes[Tag.HASH] = 4 * (2 + buckets + count)
        self._add_tables(sizes)
        # A GNU hash table without definitions does not count the imports.
        used = (entry.symbol + 1 for tag in (Tag.RELA, Tag.JMPREL) for entry in self.relocations(tag))
        count = max(count, max(used, default=0))
        sizes = {Tag.SYMTAB: SymbolEntry.LAYOUT.size * count, Tag.VERSYM: 2 * count}
        if Tag.VERNEED in values:
            sizes[Tag.VERNEED] = self._measure_versions(values[Tag.VERNEED], 16, 16)
        if Tag.VERDEF in values:
            sizes[Tag.VERDEF] = self._measure_versions(values[Tag.VERDEF], 20, 8)
        self._add_tables(sizes)

    def _add_tables(self, sizes: dict[Tag, int]) -> None:
        for tag, size in sizes.items():
            if size and (address := self.get(tag)) is not None:
                self.tables[tag] = Table(range(address, address + size), self._file.read(address, size))

    def _words(self, address: int, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}I", self._file.read(address, 4 * count))

    def _measure_gnu_hash(self, address: int) -> tuple[int, int]:
        """The number of symbols, and the table's size."""
        buckets, first, filter_words, _ = self._words(address, 4)
        chains = 16 + 8 * filter_words + 4 * buckets
        last = max(self._words(address + chains - 4 * buckets, buckets), default=0)
        if last < max(first, 1):
            return first, chains
        while not self._words(address + chains + 4 * (last - first), 1)[0] & 1:
            last += 1
        return last + 1, chains + 4 * (last + 1 - first)

    def _measure_versions(self, start: int, entry_size: int, name_size: int) -> int:
        """Both version tables are lists of lists, linked by an offset in each record's last word."""
        end = start
        for entry in self._follow(start, entry_size):
            names = entry + self._words(entry + entry_size - 8, 1)[0]
            end = max(end, entry + entry_size, self._follow(names, name_size)[-1] + name_size)
        return end - start

    def _follow(self, address: int, size: int) -> list[int]:
        records = [address]
        while step := self._words(records[-1] + size - 4, 1)[0]:
            records.append(records[-1] + step)
        return records
