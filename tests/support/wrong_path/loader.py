"""A small dynamic loader."""

from pathlib import Path

from elftools.elf.constants import P_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.enums import ENUM_RELOC_TYPE_x64 as RELOCATION

from tests.support.wrong_path.memory import Memory


class Image:
    """A shared object mapped at `base`. All addresses are those in the emulator."""

    def __init__(self, path: Path, base: int, memory: Memory, imports: dict[str, int]):
        self.base = base
        self.code: list[range] = []
        self.slots: list[tuple[int, int]] = []
        """The GOT slot and the target of each PLT entry, which stay unbound."""
        self._memory = memory
        with path.open("rb") as file:
            elf = ELFFile(file)
            self._map_segments(elf)
            dynamic = next(elf.iter_segments("PT_DYNAMIC"))
            symbols = list(dynamic.iter_symbols())
            self.exports = {s.name: base + s["st_value"] for s in symbols if s["st_shndx"] != "SHN_UNDEF"}
            self._relocate(dynamic, symbols, imports | self.exports)
            tags = {tag["d_tag"]: tag["d_val"] for tag in dynamic.iter_tags()}
            self.plt = self._sections(elf, ".plt")
            self.got = self._sections(elf, ".got")
        self.resolver_slot = base + tags.get("DT_PLTGOT", 0) + 16
        array = base + tags.get("DT_INIT_ARRAY", 0)
        self.initialisers = [memory.read_word(array + at) for at in range(0, tags.get("DT_INIT_ARRAYSZ", 0), 8)]

    def _map_segments(self, elf: ELFFile) -> None:
        segments = list(elf.iter_segments("PT_LOAD"))
        self._memory.map(self.base, max(segment["p_vaddr"] + segment["p_memsz"] for segment in segments))
        for segment in segments:
            self._memory.write(self.base + segment["p_vaddr"], segment.data())
        for segment in [*segments, *elf.iter_segments("PT_GNU_RELRO")]:
            start = self.base + segment["p_vaddr"]
            if segment["p_flags"] & P_FLAGS.PF_X:
                self.code.append(range(start, start + segment["p_memsz"]))
            if not segment["p_flags"] & P_FLAGS.PF_W or segment["p_type"] == "PT_GNU_RELRO":
                self._memory.read_only.append(range(start, start + segment["p_memsz"]))

    def _relocate(self, dynamic, symbols, known: dict[str, int]) -> None:
        for table in dynamic.get_relocation_tables().values():
            for relocation in table.iter_relocations():
                place, kind = self.base + relocation["r_offset"], relocation["r_info_type"]
                if kind == RELOCATION["R_X86_64_RELATIVE"]:
                    self._memory.write_word(place, self.base + relocation["r_addend"])
                    continue
                symbol = symbols[relocation["r_info_sym"]]
                target = known.get(symbol.name, 0) if symbol["st_info"]["bind"] == "STB_WEAK" else known[symbol.name]
                if kind == RELOCATION["R_X86_64_JUMP_SLOT"]:
                    self._memory.write_word(place, self.base + self._memory.read_word(place))
                    self.slots.append((place, target))
                else:
                    assert kind in (RELOCATION["R_X86_64_64"], RELOCATION["R_X86_64_GLOB_DAT"]), f"relocation {kind}"
                    self._memory.write_word(place, target + relocation["r_addend"])

    def _sections(self, elf: ELFFile, prefix: str) -> list[range]:
        found = (section for section in elf.iter_sections() if section.name.startswith(prefix))
        return [range(self.base + s["sh_addr"], self.base + s["sh_addr"] + s["sh_size"]) for s in found]
