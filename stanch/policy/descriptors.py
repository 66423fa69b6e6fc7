"""Finds unexported functions by the records that describe an algorithm: a name beside some function pointers."""

from analyses.policy import Descriptor
from lifter.elf import Binding, Image


def described_functions(image: Image, descriptor: Descriptor) -> list[int]:
    text = descriptor.name.encode() + b"\0"
    pointers = {
        word: each.target
        for word, each in image.relocations.items()
        if each.binding is Binding.LOCAL and each.target is not None
    }
    beside = {
        (target, pointers[word + descriptor.offset])
        for word, target in pointers.items()
        if word + descriptor.offset in pointers
    }
    named = {function for name, function in beside if image.read(name, len(text)) == text}
    return sorted(filter(image.may_start_function, named))
