"""Room for more segment headers.

`strip` insists that they follow the file header, so the table grows in place. The loader's tables behind it move to a
new segment. Notes only slide up, since core dumps keep just the first page and debuggers look for the build id there.
"""

from collections.abc import Callable, Iterator

from rewriter.elf.dynamic import Dynamic
from rewriter.elf.file import ElfFile
from rewriter.elf.records import PAGE, PT_INTERP, PT_NOTE, PT_PHDR, Access, FileHeader, SegmentHeader, align


def finish(file: ElfFile, dynamic: Dynamic, is_referenced: Callable[[range], bool]) -> bytes:
    """The file's bytes. Its last segment must be a new read-only one."""
    size = len(file.segments) * SegmentHeader.LAYOUT.size
    start = file.loads()[0].address + FileHeader.LAYOUT.size
    if not _clear_front(file, dynamic, range(start, start + size), is_referenced):
        start = file.allocate(Access.READ, size, 8)  # the loader does not mind
    file.header.segments_offset = file.offset(start)
    dynamic.store()
    for segment in file.segments:
        if segment.kind == PT_PHDR:
            segment.move(start, file.header.segments_offset, size)
    return file.to_bytes()


def _clear_front(file: ElfFile, dynamic: Dynamic, wanted: range, is_referenced: Callable[[range], bool]) -> bool:
    notes = {
        range(segment.address, segment.address + segment.size): max(segment.alignment, 1)
        for segment in file.segments
        if segment.kind in (PT_NOTE, PT_INTERP) and segment.size
    }
    tables = {table.place: table for table in dynamic.tables.values() if table.place}
    passed: list[range] = []
    first = file.loads()[0]
    for place in _movable_front(file, [*notes, *tables], wanted.start, is_referenced):
        passed.append(place)
        slid, end = {}, wanted.stop
        for note in (note for note in passed if note in notes):
            slid[note] = align(end, notes[note])
            end = slid[note] + len(note)
        if end <= place.stop:
            for table in tables.keys() & passed:
                tables[table].evicted = True
            if (growth := end - first.address - first.size) > 0:
                first.size = first.file_size = first.size + growth
            _slide(file, slid, range(wanted.start, place.stop))
            return True
    return False


def _movable_front(
    file: ElfFile, movable: list[range], start: int, is_referenced: Callable[[range], bool]
) -> Iterator[range]:
    """The notes, tables and gaps from `start` on, up to the first thing that must stay."""
    first, second, *_ = file.loads()
    if first.offset:
        return
    # The old table is still there, and dead, even where another tool has moved the live one away.
    old_size = file.header.segment_count * SegmentHeader.LAYOUT.size
    position = start + (old_size if file.header.segments_offset == FileHeader.LAYOUT.size else 0)
    for place in sorted(movable, key=lambda place: place.start):
        if place.start < position or place.stop > first.address + first.file_size:
            break
        gap = range(position, place.start)
        if is_referenced(range(position, place.stop)) or not _is_unused(file, gap):
            return
        yield from (gap, place)
        position = place.stop
    if position == first.address + first.size:  # a tiny library's first segment can grow into its padding
        used = [second.offset, *(section.offset for section in file.sections if section.offset >= first.size)]
        yield range(position, min(second.address & -PAGE, first.address + min(used)))
    elif later := [each.address for each in file.sections if each.is_loaded and each.address + each.size > position]:
        yield range(position, max(position, min(*later, first.address + first.file_size)))  # what patchelf vacated


def _is_unused(file: ElfFile, gap: range) -> bool:
    if file.sections:
        return not any(section.is_loaded and section.size and section.address in gap for section in file.sections)
    return set(file.read(gap.start, len(gap))) <= set(b"\0XZ")  # what linkers and patchelf fill gaps with


def _slide(file: ElfFile, notes: dict[range, int], cleared: range) -> None:
    contents = {note: file.read(note.start, len(note)) for note in notes}
    file.write(cleared.start, bytes(len(cleared)))
    for note, address in notes.items():
        file.write(address, contents[note])
        file.moved(note, address, len(note))
