"""Compiling C, C++ and assembly, once for each distinct input. The results are shared: copy before changing one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from tests.support.cache import CACHE, digest, once
from tests.support.process import run

type Source = str | Path
"""Source text, or a file."""
type Flags = Sequence[str | Path]
"""Give a file or a directory of headers as a `Path`, so that a change to it causes a rebuild."""


@dataclass(frozen=True)
class Built:
    path: Path
    """The stripped library."""
    unstripped: Path
    """Its twin, with the same addresses."""

    @cached_property
    def symbols(self) -> dict[str, int]:
        """The address of every defined symbol, local labels included."""
        rows = (line.split() for line in run(["nm", "--defined-only", self.unstripped]).stdout.splitlines())
        return {row[2]: int(row[0], 16) for row in rows if len(row) == 3}


def build_library(
    *sources: Source, compiler: str = "gcc", flags: Flags = ("-O2",), suffix: str = ".c", name: str = "libsample.so"
) -> Built:
    """A shared library whose file name and SONAME are `name`. `suffix` (.c, .cc, .s, .S) is the language of text."""
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{name}", *flags]

    def fill(directory: Path) -> None:
        _compile(directory / "unstripped" / name, sources, compiler, flags, suffix)
        run(["strip", "-o", directory / name, directory / "unstripped" / name])

    directory = once(_directory(sources, compiler, flags, suffix), fill)
    return Built(directory / name, directory / "unstripped" / name)


def build_assembly(text: str, *, flags: Flags = (), name: str = "libsample.so") -> Built:
    """A library of nothing but this Intel-syntax assembly: no start-up files, and a non-executable stack."""
    source = f".intel_syntax noprefix\n.text\n{text}\n"
    return build_library(source, flags=["-nostartfiles", "-Wl,-z,noexecstack", *flags], suffix=".s", name=name)


def build_program(*sources: Source, compiler: str = "gcc", flags: Flags = ("-O1",), suffix: str = ".c") -> Path:
    """An executable. To link it with a library, put the library's path or `-lname` in `flags`."""

    def fill(directory: Path) -> None:
        _compile(directory / "program", sources, compiler, flags, suffix)

    return once(_directory(sources, compiler, flags, suffix), fill) / "program"


def _compile(output: Path, sources: Sequence[Source], compiler: str, flags: Flags, suffix: str) -> None:
    output.parent.mkdir(exist_ok=True)
    files = []
    for index, source in enumerate(sources):
        file = source if isinstance(source, Path) else output.with_name(f"source{index}{suffix}")
        if isinstance(source, str):
            file.write_text(source)
        files.append(file)
    run([compiler, *files, *flags, "-o", output])


def _directory(sources: Sequence[Source], compiler: str, flags: Flags, suffix: str) -> Path:
    beside_sources = [source.parent for source in sources if isinstance(source, Path)]
    inputs = [_content(item) for item in (*sources, *flags, *beside_sources)]
    return CACHE / "built" / digest(compiler, _version(compiler), suffix, inputs)


def _content(item: str | Path) -> object:
    if isinstance(item, str):
        return item
    files = sorted(item.glob("*.h")) if item.is_dir() else [item]
    return [(file.name, file.read_bytes()) for file in files]


@cache
def _version(compiler: str) -> str:
    return str(run([compiler, "--version"]).stdout)
