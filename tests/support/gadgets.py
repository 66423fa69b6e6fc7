"""The samples in samples/gadgets: how they are built, and the calls with which the oracle tries to make them leak."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.support.build import Built, build_library, build_program
from tests.support.cache import ROOT
from tests.support.process import run_against
from tests.support.wrong_path.emulator import HEAP, STACK, Emulator
from tests.support.wrong_path.trace import Trace, differences, in_step, right_path

SAMPLES = ROOT / "samples" / "gadgets"
TOOLCHAINS = [(compiler, level) for compiler in ("gcc", "clang") for level in ("-O0", "-O2", "-Os")]

# The arguments of gadget.h. Every byte of the heap and the stack is secret, except the three public arrays.
LENGTH = 4
DATA, KEY, OUT, PROBE = (HEAP.start + offset for offset in (0x1000, 0x2000, 0x3000, 0x4000))
PUBLIC = {
    DATA: b"".join(word.to_bytes(8, "little") for word in (3, 1, 2, 5)),
    OUT: bytes(8 * LENGTH),
    PROBE: bytes(range(256)) * 64,
}
SECRETS = (0x2A, 0x55)
FAR = 64
"""An index beyond every bound in the samples."""


@dataclass(frozen=True)
class Gadget:
    source: Path
    compiler: str
    level: str

    def __str__(self) -> str:
        return f"{self.source.stem}-{self.compiler}{self.level}"

    @property
    def group(self) -> str:
        return self.source.parent.name

    def build(self) -> Built:
        """A line of the source that starts with `// flags:` adds to the command."""
        extra = " ".join(re.findall(r"(?m)^// flags: (.*)", self.source.read_text())).split()
        return build_library(self.source, compiler=self.compiler, flags=[self.level, "-I", SAMPLES, *extra])


def gadgets(*groups: str) -> list[Gadget]:
    """Every build of every sample in these folders. Assembly has only one."""
    sources = sorted(source for group in groups for source in (SAMPLES / group).iterdir())
    builds = {".c": TOOLCHAINS, ".s": TOOLCHAINS[:1]}
    return [Gadget(source, *toolchain) for source in sources for toolchain in builds[source.suffix]]


def results_on_the_processor(library: Path) -> str:
    """What the sample computes for indices on both sides of its bound."""
    return run_against(library, [_driver()]).stdout


def leaks_after_a_branch(library: Path) -> set[int]:
    """The instructions that expose a secret when the library's own branches are mispredicted."""
    leaks = set()
    for emulator in _under_each_binding(library):
        for index in sorted({1, LENGTH, FAR} | _aimed_indices(emulator)):
            first, second = (_call(emulator, _arguments(index), secret) for secret in SECRETS)
            assert right_path(first) == right_path(second), "the sample leaks without any speculation"
            leaks |= differences(first, second)
    return leaks


def leaks_on_entry(library: Path) -> set[int]:
    """The same when the caller is on a wrong path, where any argument may be a secret or point to one."""
    leaks = set()
    honest = _arguments(1)
    for emulator in _under_each_binding(library):
        for position, value in enumerate(honest):
            for hostile in ([value + (secret & 7) for secret in SECRETS], SECRETS, (KEY, KEY)):
                first, second = (
                    _call(emulator, [*honest[:position], argument, *honest[position + 1 :]], secret, wrong=True)
                    for argument, secret in zip(hostile, SECRETS, strict=True)
                )
                leaks |= differences(first, second)
    return leaks


@cache
def _driver() -> Path:
    any_sample = gadgets("entry")[0].build().path
    return build_program(SAMPLES / "driver.c", flags=["-O1", any_sample])


def _under_each_binding(library: Path) -> Iterator[Emulator]:
    emulator = Emulator(library)
    yield emulator
    if emulator.image.slots:
        emulator.bind_now()
        yield emulator


def _arguments(index: int) -> list[int]:
    return [DATA, LENGTH, index, PROBE, KEY, OUT, index, LENGTH]


def _call(emulator: Emulator, arguments: list[int], secret: int, *, wrong: bool = False) -> Trace:
    contents = {region.start: bytes([secret]) * len(region) for region in (HEAP, STACK)} | PUBLIC
    return emulator.trace("victim", arguments, contents, wrong=wrong)


def _aimed_indices(emulator: Emulator) -> set[int]:
    """Find the accesses that move with the index. Aim each load at the key, and each store at every later load."""
    pairs = list(in_step(*(_call(emulator, _arguments(index), SECRETS[0]) for index in (FAR, FAR + 1))))
    aimed = set()
    for position, (one, other) in enumerate(pairs):
        if one.kind in ("load", "store") and one != other:
            later = {seen.value for seen, _ in pairs[position:] if seen.kind == "load"}
            # A stale GOT slot is an indirect jump that misses its real target, which is out of scope.
            reloaded = {address for address in later if not any(address in got for got in emulator.image.got)}
            targets = reloaded if one.kind == "store" else {KEY}
            aimed |= {(FAR + (target - one.value) // (other.value - one.value)) % 2**64 for target in targets}
    return aimed
