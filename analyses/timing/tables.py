"""The values in a library's read-only data."""

from functools import reduce
from operator import and_, or_

from analyses.timing.arithmetic import insert
from analyses.timing.values import PUBLIC, ZERO, Pointer, Value, anything, constant, join, library_address, number
from lifter.elf import Binding, Image

_MOST_ENTRIES = 4096
_MOST_POINTERS = 256


class Tables:
    def __init__(self, image: Image) -> None:
        self.image = image
        self.writable_from = min((segment.address for segment in image.segments if segment.writable), default=0)
        self._values: dict[tuple[Pointer, int], Value] = {}

    def is_constant(self, place: Pointer, size: int) -> bool:
        """An index that runs on for ever is taken to stop where its segment does."""
        relocation = self.image.relocations.get(place.low)
        if relocation and relocation.is_slot and place.low == place.high:
            return True
        segment = self.image.segment_at(place.low)
        return segment is not None and (
            not segment.writable
            or self.image.is_read_only(place.low, min(place.high - place.low + size, _MOST_ENTRIES))
        )

    def read(self, place: Pointer, size: int) -> Value:
        if (place, size) not in self._values:
            self._values[place, size] = self._read(place, size)
        return self._values[place, size]

    def _read(self, place: Pointer, size: int) -> Value:
        starts = range(place.low, place.high + 1, place.step or 1)
        if place.high - place.low > _MOST_ENTRIES * starts.step:
            return anything(8 * size)
        data = self.image.read(place.low, place.high - place.low + size)
        if len(data) < place.high - place.low + size:
            return anything(8 * size)
        if place.high + size > self.writable_from and self._is_relocated(place.low, place.high + size):
            if size % 8 or len(starts) > _MOST_POINTERS:
                return anything(8 * size)
            return reduce(join, (self._words(start, size) for start in starts))
        entries = {int.from_bytes(data[start - place.low : start - place.low + size], "little") for start in starts}
        return number(8 * size, *_range(entries, 8 * size), 0, reduce(or_, entries), reduce(and_, entries))

    def _is_relocated(self, start: int, end: int) -> bool:
        return any(address in self.image.relocations for address in range(start - 7, end))

    def _words(self, start: int, size: int) -> Value:
        value = ZERO
        for at in range(0, size, 8):
            value = insert(value, self._word(start + at), 8 * at, 64, 8 * size)
        return value

    def _word(self, address: int) -> Value:
        relocation = self.image.relocations.get(address)
        if relocation and relocation.target is not None and relocation.binding is not Binding.RESOLVER:
            return library_address(relocation.target)
        if self._is_relocated(address, address + 8):
            return PUBLIC
        return constant(int.from_bytes(self.image.read(address, 8), "little"))


def _range(entries: set[int], bits: int) -> tuple[int, int]:
    """Signed, if that is much narrower, as for a table of indices in which -1 means none."""
    signed = [entry - (entry >> bits - 1 << bits) for entry in entries]
    is_narrower = 2 * (max(signed) - min(signed)) < max(entries) - min(entries)
    return (min(signed), max(signed)) if is_narrower else (min(entries), max(entries))
