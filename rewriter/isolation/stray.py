"""Removes the commonest stray wrpkru: any byte 0f, such as a rotation by 15, followed by `add edi, ebp`."""

from collections.abc import Container

from analyses.isolation.stray import stray_sequences
from lifter.elf import load_image

_SAME_ADDITION = b"\x03\xfd"


def without_stray_additions(data: bytes, instructions: Container[int]) -> bytes:
    """`instructions` says where one is known to start. The other encoding is as long, so nothing moves."""
    image, output = load_image(data), bytearray(data)
    for address, name in stray_sequences(image):
        segment = image.segment_at(address)
        if segment and name == "wrpkru" and address + 1 in instructions:
            offset = address + 1 - segment.address + segment.offset
            output[offset : offset + len(_SAME_ADDITION)] = _SAME_ADDITION
    return bytes(output)
