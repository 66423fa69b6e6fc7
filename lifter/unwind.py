"""Unwind and exception tables, found as the unwinder finds them: through the PT_GNU_EH_FRAME index.

pyelftools needs section headers for this, and a millisecond for each entry.
"""

import struct
from bisect import bisect_right
from typing import NamedTuple

from lifter.elf import Image
from lifter.errors import BadInput

OMIT = 0xFF
_FORMATS = {0: "<q", 2: "<H", 3: "<I", 4: "<Q", 0xA: "<h", 0xB: "<i", 0xC: "<q"}
_ULEB, _SLEB = 1, 9
_PC_RELATIVE, _DATA_RELATIVE = 0x10, 0x30


class Cie(NamedTuple):
    address: int
    augmentation: bytes
    code_alignment: int
    data_alignment: int
    return_register: int
    pointer_encoding: int
    lsda_encoding: int
    personality_encoding: int
    personality: int | None
    """The routine's address or, if the encoding is indirect, that of a word holding it."""
    program: bytes


class Fde(NamedTuple):
    start: int
    end: int
    address: int
    cie: Cie
    lsda: int | None
    program: bytes

    @property
    def starts_as_called(self) -> bool:
        """Whether its first instruction sees the stack as a call leaves it, unlike most `.cold` parts."""
        first = self.program.lstrip(b"\0")[:1]
        return not first or first[0] in (2, 3, 4) or 0x40 < first[0] < 0x80  # DW_CFA_advance_loc and its kin


class CallSite(NamedTuple):
    start: int
    end: int
    landing_pad: int | None
    action: int


class Lsda(NamedTuple):
    call_sites: list[CallSite]
    actions: int
    """Where the action table starts."""
    type_encoding: int
    types: int | None
    """Where the type table ends and the exception specifications start."""


class Cursor:
    """Reads DWARF values from consecutive addresses."""

    def __init__(self, image: Image, address: int) -> None:
        self.image = image
        self.address = address

    def take(self, size: int) -> bytes:
        data = self.image.read(self.address, size)
        if len(data) != size:
            raise BadInput(f"damaged ELF file: the unwind tables run out at {self.address:#x}")
        self.address += size
        return data

    def byte(self) -> int:
        return self.take(1)[0]

    def leb(self, signed: bool = False) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value - (1 << shift + 7) if signed and byte & 0x40 else value
        raise BadInput(f"damaged ELF file: an endless number in the unwind tables at {self.address:#x}")

    def pointer(self, encoding: int, data_base: int = 0) -> int:
        """Zero stays zero, whatever it is relative to."""
        place, form = self.address, encoding & 0xF
        if form in (_ULEB, _SLEB):
            value = self.leb(form == _SLEB)
        elif form in _FORMATS:
            (value,) = struct.unpack(_FORMATS[form], self.take(struct.calcsize(_FORMATS[form])))
        else:
            raise BadInput(f"damaged ELF file: unknown pointer encoding in the unwind tables at {place:#x}")
        if form == 0 and (relocation := self.image.relocations.get(place)):
            return relocation.target or 0
        return value and value + {_PC_RELATIVE: place, _DATA_RELATIVE: data_base}.get(encoding & 0x70, 0)


class UnwindTables:
    def __init__(self, image: Image) -> None:
        self.image = image
        self._cies: dict[int, Cie] = {}
        self._lsdas: dict[int, Lsda] = {}
        self.eh_frame: int | None = None
        self.fdes = sorted(self._read_fdes(image.unwind_header)) if image.unwind_header is not None else []
        self._starts = [fde.start for fde in self.fdes]

    def covering(self, address: int) -> Fde | None:
        index = bisect_right(self._starts, address) - 1
        return self.fdes[index] if index >= 0 and address < self.fdes[index].end else None

    def lsda(self, fde: Fde) -> Lsda | None:
        if fde.lsda is not None and fde.address not in self._lsdas:
            self._lsdas[fde.address] = self._read_lsda(fde.start, fde.lsda)
        return self._lsdas.get(fde.address)

    def call_site(self, address: int) -> CallSite | None:
        fde = self.covering(address)
        lsda = self.lsda(fde) if fde else None
        if lsda is None:
            return None
        index = bisect_right(lsda.call_sites, address, key=lambda site: site.start) - 1
        return lsda.call_sites[index] if index >= 0 and address < lsda.call_sites[index].end else None

    def _read_fdes(self, header: int) -> list[Fde]:
        cursor = Cursor(self.image, header)
        version, frame_encoding, count_encoding, table_encoding = cursor.take(4)
        if version != 1:
            raise BadInput("damaged ELF file: the unwind index has an unknown version")
        self.eh_frame = cursor.pointer(frame_encoding, header)
        if OMIT in (count_encoding, table_encoding):
            return self._scan_fdes(self.eh_frame)
        fdes = []
        for _ in range(cursor.pointer(count_encoding, header)):
            cursor.pointer(table_encoding, header)
            fdes.append(self._read_fde(cursor.pointer(table_encoding, header)))
        return [fde for fde in fdes if fde.end > fde.start]

    def _scan_fdes(self, address: int) -> list[Fde]:
        fdes = []
        while len(head := self.image.read(address, 8)) == 8 and any(head[:4]):
            length, parent = struct.unpack("<II", head)
            fdes += [self._read_fde(address)] if parent else []
            address += 4 + length
        return fdes

    def _read_fde(self, address: int) -> Fde:
        cursor = Cursor(self.image, address)
        length, parent = struct.unpack("<II", cursor.take(8))
        if address + 4 - parent not in self._cies:
            self._cies[address + 4 - parent] = self._read_cie(address + 4 - parent)
        cie = self._cies[address + 4 - parent]
        start = cursor.pointer(cie.pointer_encoding)
        end = start + cursor.pointer(cie.pointer_encoding & 0xF)
        lsda = None
        if cie.augmentation.startswith(b"z"):
            program = cursor.leb() + cursor.address
            if cie.lsda_encoding != OMIT:
                lsda = cursor.pointer(cie.lsda_encoding) or None
            cursor.address = program
        return Fde(start, end, address, cie, lsda, cursor.take(address + 4 + length - cursor.address))

    def _read_cie(self, address: int) -> Cie:
        cursor = Cursor(self.image, address)
        length, _, version = struct.unpack("<IIB", cursor.take(9))
        augmentation = self.image.read(cursor.address, 16).partition(b"\0")[0]
        cursor.address += len(augmentation) + 1
        factors = cursor.leb(), cursor.leb(signed=True), cursor.byte() if version == 1 else cursor.leb()
        encodings = {"R": 0, "L": OMIT, "P": OMIT}
        personality = None
        if augmentation.startswith(b"z"):
            program = cursor.leb() + cursor.address
            for letter in map(chr, augmentation[1:]):
                if letter in encodings:
                    encodings[letter] = cursor.byte()
                if letter == "P":
                    personality = cursor.pointer(encodings["P"])
            cursor.address = program
        rest = cursor.take(address + 4 + length - cursor.address)
        return Cie(address, augmentation, *factors, encodings["R"], encodings["L"], encodings["P"], personality, rest)

    def _read_lsda(self, start: int, address: int) -> Lsda:
        cursor = Cursor(self.image, address)
        encoding = cursor.byte()
        pads = start if encoding == OMIT else cursor.pointer(encoding)
        type_encoding = cursor.byte()
        types = None if type_encoding == OMIT else cursor.leb() + cursor.address
        encoding = cursor.byte()
        actions = cursor.leb() + cursor.address
        sites = []
        while cursor.address < actions:
            offset, size, pad = (cursor.pointer(encoding) for _ in range(3))
            sites.append(CallSite(start + offset, start + offset + size, pads + pad if pad else None, cursor.leb()))
        return Lsda(sites, actions, type_encoding, types)
