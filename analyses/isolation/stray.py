"""Byte sequences that would change the key rights if executed, at any offset in executable memory."""

import re
from collections.abc import Iterator

from lifter.elf import Image

# xrstor is 0f ae /5 with a memory operand; with a register operand, that is lfence.
_SEQUENCES = re.compile(rb"(?P<wrpkru>\x0f\x01\xef)|(?P<xrstor>\x0f\xae[\x28-\x2f\x68-\x6f\xa8-\xaf])")


def stray_sequences(image: Image) -> Iterator[tuple[int, str]]:
    """The address and name of each."""
    for segment in image.segments:
        if segment.executable:
            for match in _SEQUENCES.finditer(image.read(segment.address, segment.file_size)):
                yield segment.address + match.start(), str(match.lastgroup)
