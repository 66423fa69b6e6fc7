"""The constants that tell the runtime about one entry or one call out. runtime/internal.h defines the same bytes."""

import struct
from enum import IntFlag
from typing import NamedTuple

from lifter.elf import Image

_GATE = struct.Struct("<IIB?BB4x")
_SCRATCH = struct.Struct("<BB6xQ")
_SITE = struct.Struct("<BBBxBxH")
NO_ARGUMENT = 0xFF


class Results(IntFlag):
    """The scratch registers that are not cleared on the way out."""

    RAX = 1
    RDX = 2
    XMM0 = 4
    XMM1 = 8
    YMM0 = 16  # and zmm0


class Scratch(NamedTuple):
    pointer: int
    """Which argument, counting from 0."""
    size_argument: int
    size: int
    """Counts if `size_argument` is NO_ARGUMENT."""


class Gate(NamedTuple):
    stack_bytes: int
    """Of arguments, which are copied to the protected stack."""
    largest_frame: int
    """Among the functions it reaches, in whole pages. 0 if there is no bound."""
    results: Results
    private_heap: bool
    scratch: tuple[Scratch, ...]
    forwarded: Results
    """Further results, which count only if a callback into the application left them."""

    def encode(self) -> bytes:
        head = _GATE.pack(*self[:4], len(self.scratch), self.forwarded)
        return head + b"".join(_SCRATCH.pack(*each) for each in self.scratch)


class Site(NamedTuple):
    integers: int
    """How many argument registers the callee gets."""
    certain: int
    """How many of them surely are arguments. If one of these points at the protected stack, the key stays open."""
    vectors: int
    """A bit for each vector register that it gets."""
    forwarded: int
    """Further ones, which count only if a callback into the application left them."""
    stack_bytes: int

    def encode(self) -> bytes:
        return _SITE.pack(*self)


def read_gate(image: Image, address: int) -> Gate | None:
    head = image.read(address, _GATE.size)
    if len(head) < _GATE.size or not image.is_read_only(address, _GATE.size):
        return None
    stack_bytes, largest_frame, results, private_heap, count, forwarded = _GATE.unpack(head)
    rest = image.read(address + _GATE.size, count * _SCRATCH.size)
    if len(rest) < count * _SCRATCH.size:
        return None
    scratch = tuple(map(Scratch._make, _SCRATCH.iter_unpack(rest)))
    return Gate(stack_bytes, largest_frame, Results(results), private_heap, scratch, Results(forwarded))
