"""The one thing taken from section headers: which parts of an executable segment the linker filled with data.

gold and `-z noseparate-code` put read-only data there, and some of it happens to decode.
"""

import struct

_HEADER = struct.Struct("<8xQQ8xQ24x")
_ALLOCATED, _EXECUTABLE, _THREAD_LOCAL = 2, 4, 0x400


def data_sections(data: bytes) -> list[range]:
    """Empty for a file without section headers."""
    offset, count = struct.unpack_from("<Q12xH", data, 0x28)
    headers = _HEADER.iter_unpack(data[offset : offset + _HEADER.size * count]) if offset else ()
    return [
        range(address, address + size)
        for flags, address, size in headers
        if flags & (_ALLOCATED | _EXECUTABLE | _THREAD_LOCAL) == _ALLOCATED
    ]
