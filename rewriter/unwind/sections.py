"""One new `.eh_frame` for old and new code, with its sorted index.

The unwinder would be content with an index into two tables, but gdb reads the section of that name and nothing else.
"""

import struct
from collections.abc import Iterable

from lifter.errors import BadInput
from lifter.unwind import Cie, Fde, UnwindTables
from rewriter.elf.file import ElfFile
from rewriter.elf.records import Access
from rewriter.unwind.dwarf import INDIRECT, RELATIVE, relative, sleb, uleb
from rewriter.unwind.frames import Frame
from rewriter.unwind.lsda import write_lsda

_INDEX_HEADER = bytes([1, RELATIVE, 0x03, 0x3B])  # a 32-bit count, then pairs of 32-bit offsets from the index


def write_unwind_tables(file: ElfFile, unwind: UnwindTables, frames: Iterable[Frame]) -> None:
    fdes = sorted([*unwind.fdes, *_write_exception_tables(file, unwind, frames)], key=lambda fde: fde.start)
    name = ".stanch.eh_frame"
    if unwind.eh_frame is not None:
        name = ".eh_frame"
        file.rename_sections(".eh_frame", ".stanch.old_eh_frame")
        file.rename_sections(".eh_frame_hdr", ".stanch.old_eh_frame_hdr")
    table = _Table(file.next_address(Access.READ, 8))
    entries = [(fde.start, table.add(fde)) for fde in fdes]
    file.add_section(name, Access.READ, table.content + bytes(4), 8)
    header = file.next_address(Access.READ, 4)
    index = _INDEX_HEADER + relative(table.address, header + 4) + struct.pack("<I", len(entries))
    index += b"".join(struct.pack("<ii", start - header, entry - header) for start, entry in entries)
    file.set_unwind_header(file.add_section(name + "_hdr", Access.READ, index, 4), len(index))


def _write_exception_tables(file: ElfFile, unwind: UnwindTables, frames: Iterable[Frame]) -> list[Fde]:
    base, content, fdes = file.next_address(Access.READ, 4), bytearray(), []
    for frame in frames:
        lsda = None
        if frame.call_sites is not None:
            content += bytes(-len(content) % 4)
            lsda = base + len(content)
            content += write_lsda(unwind.image, lsda, frame.start, frame.call_sites, frame.original)
        fdes.append(Fde(frame.start, frame.end, 0, frame.cie, lsda, frame.program))
    file.add_section(".stanch.gcc_except_table", Access.READ, content, 4)
    return fdes


class _Table:
    def __init__(self, address: int) -> None:
        self.address = address
        self.content = bytearray()
        self._cies: dict[tuple[Cie, bool], int] = {}

    def add(self, fde: Fde) -> int:
        key = (fde.cie, fde.lsda is not None)
        if key not in self._cies:
            self._cies[key] = self._add_cie(*key)
        place = self.address + len(self.content)
        body = struct.pack("<I", place + 4 - self._cies[key])
        body += relative(fde.start, place + 8) + struct.pack("<I", fde.end - fde.start)
        body += b"\0" if fde.lsda is None else b"\4" + relative(fde.lsda, place + 17)
        return self._add_record(body + fde.program)

    def _add_cie(self, cie: Cie, has_lsda: bool) -> int:
        if cie.personality == 0:
            raise BadInput("unsupported shared object: the loader rewrites its unwind tables")
        letters = (
            b"z" + b"P" * (cie.personality is not None) + b"L" * has_lsda + b"R" + b"S" * (b"S" in cie.augmentation)
        )
        body = bytes(4) + b"\1" + letters + b"\0"
        body += uleb(cie.code_alignment) + sleb(cie.data_alignment) + bytes([cie.return_register])
        data = b""
        if cie.personality is not None:
            place = self.address + len(self.content) + 4 + len(body) + 2
            data = bytes([RELATIVE | cie.personality_encoding & INDIRECT]) + relative(cie.personality, place)
        data += bytes([RELATIVE]) * (1 + has_lsda)
        return self._add_record(body + uleb(len(data)) + data + cie.program)

    def _add_record(self, body: bytes) -> int:
        place = self.address + len(self.content)
        body += bytes(-len(body) % 4)
        self.content += struct.pack("<I", len(body)) + body
        return place
