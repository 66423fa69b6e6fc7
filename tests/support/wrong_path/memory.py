"""The emulated address space. Every access is noted, every store can be undone, and nothing faults."""

import unicorn
from unicorn import Uc

PAGE = 0x1000
SPARE_FRAMES = range(0x7000_0000, 0x7100_0000, PAGE)


class Memory:
    """An access to an unmapped page lands in a spare frame of zeros, as a processor forwards zero on a wrong path."""

    def __init__(self, cpu: Uc):
        self.accesses: list[tuple[str, int, int]] = []
        """Kind, address and size, since the caller last cleared it."""
        self.read_only: list[range] = []
        self._cpu = cpu
        self._mapped: list[range] = []
        self._frame_of: dict[int, int] = {}
        self._page_of: dict[int, int] = {}
        self._undo: list[tuple[int, bytes]] = []
        cpu.ctl_set_tlb_mode(unicorn.UC_TLB_VIRTUAL)
        cpu.mem_map(SPARE_FRAMES.start, len(SPARE_FRAMES) * PAGE)
        cpu.hook_add(unicorn.UC_HOOK_TLB_FILL, self._on_new_page)
        cpu.hook_add(unicorn.UC_HOOK_MEM_READ | unicorn.UC_HOOK_MEM_WRITE, self._on_access)

    def map(self, address: int, size: int) -> None:
        size += -size % PAGE
        self._cpu.mem_map(address, size)
        self._mapped.append(range(address, address + size))

    def is_mapped(self, address: int) -> bool:
        return any(address in region for region in self._mapped)

    def is_writable(self, address: int) -> bool:
        return self.is_mapped(address) and not any(address in region for region in self.read_only)

    def read(self, address: int, size: int) -> bytes:
        return bytes(self._cpu.mem_read(self._physical(address), size))

    def write(self, address: int, data: bytes) -> None:
        self._undo.append((self._physical(address), self.read(address, len(data))))
        self._cpu.mem_write(self._physical(address), data)

    def read_word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")

    def write_word(self, address: int, value: int) -> None:
        self.write(address, (value % 2**64).to_bytes(8, "little"))

    def checkpoint(self) -> int:
        return len(self._undo)

    def roll_back(self, checkpoint: int) -> None:
        while len(self._undo) > checkpoint:
            self._cpu.mem_write(*self._undo.pop())

    def _physical(self, address: int) -> int:
        if self.is_mapped(address):
            return address
        page = address & -PAGE
        if page not in self._frame_of:
            # Every other frame stays empty, so that undoing a store across a page's end harms no neighbour.
            self._frame_of[page] = SPARE_FRAMES[2 * len(self._frame_of)]
            self._page_of[self._frame_of[page]] = page
        return self._frame_of[page] + address % PAGE

    def _on_new_page(self, _cpu, address, access, entry, _data) -> bool:
        entry.paddr, entry.perms = self._physical(address & -PAGE), unicorn.UC_PROT_ALL
        return access != unicorn.UC_MEM_FETCH or self.is_mapped(address)

    def _on_access(self, cpu, access, physical, size, _value, _data) -> None:
        address = self._page_of.get(physical & -PAGE, physical & -PAGE) + physical % PAGE
        if access == unicorn.UC_MEM_WRITE:
            self._undo.append((physical, bytes(cpu.mem_read(physical, size))))
        self.accesses.append(("store" if access == unicorn.UC_MEM_WRITE else "load", address, size))
