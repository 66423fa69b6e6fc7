"""The libraries' own test suites, built from Debian's source packages and linked against the system's libraries.

Only the test programs are built. Each needs no argument, exits 0 if it passes, and runs in a writable directory
that holds copies of the suite's `data` files.
"""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.support.cache import CACHE, digest, once
from tests.support.debian import source_tree
from tests.support.process import CORES, run, run_against

# What nettle's configure script would find on Debian, as far as the tests use it.
NETTLE_CONFIG = """
#define WITH_HOGWEED 1
#define HAVE_GETLINE 1
#define HAVE_ALLOCA 1
#define SIZEOF_LONG 8
#define SIZEOF_SIZE_T 8
#define NORETURN __attribute__((noreturn))
#define PRINTF_STYLE(format_index, first) __attribute__((format(printf, format_index, first)))
#define UNUSED __attribute__((unused))
#include <alloca.h>
"""


@dataclass(frozen=True)
class Suite:
    programs: tuple[Path, ...]
    data: tuple[Path, ...]

    def failures(self, libraries: Path | Sequence[Path], env: Mapping[str, str] | None = None) -> dict[str, str]:
        """Run every program on these replacement libraries, and say how each one that failed ended."""
        with tempfile.TemporaryDirectory() as directory:
            for file in self.data:
                shutil.copy(file, directory)
            results = _in_parallel(
                lambda program: run_against(libraries, [program], cwd=directory, env=env, check=False), self.programs
            )
        return {
            program.name: f"exit {result.returncode}: {result.stderr[-300:]}"
            for program, result in zip(self.programs, results, strict=True)
            if result.returncode != 0
        }


def libsodium_suite() -> Suite:
    tests = source_tree("libsodium23") / "test"
    sources = sorted(tests.glob("default/*.c"))
    flags = [f"-I{tests}/quirks", "-DHAVE_CATCHABLE_SEGV", "-DHAVE_CATCHABLE_ABRT", "-lsodium"]
    directory = once(_directory(tests), lambda directory: _link_each(sources, directory, flags))
    return Suite(tuple(directory / source.stem for source in sources), tuple(sorted(tests.glob("default/*.exp"))))


def nettle_suite() -> Suite:
    """Every program loads both libnettle and libhogweed."""
    tree = source_tree("libnettle8")
    tests = tree / "testsuite"
    lists = re.findall(r"(?ms)^TS_(?:NETTLE|HOGWEED)_SOURCES =(.*?)\n\n", (tests / "Makefile.in").read_text())
    # x86-ibt-test tests the processor, and calls nothing in the library.
    sources = [tests / name for name in re.findall(r"[\w-]+\.c", " ".join(lists)) if name != "x86-ibt-test.c"]

    def fill(directory: Path) -> None:
        (directory / "config.h").write_text(NETTLE_CONFIG)
        shutil.copy("/usr/include/nettle/version.h", directory)
        flags = ["-DHAVE_CONFIG_H", f"-I{directory}", f"-I{tree}"]
        run(["gcc", "-w", "-O1", "-c", *flags, tests / "testutils.c", tree / "nettle-internal.c"], cwd=directory)
        libraries = ["-Wl,--no-as-needed", "-lhogweed", "-lnettle", "-lgmp"]
        _link_each(sources, directory, [*flags, *directory.glob("*.o"), *libraries])

    directory = once(_directory(tests), fill)
    return Suite(tuple(directory / source.stem for source in sources), (tests / "gold-bug.txt",))


def cryptest_program() -> Path:
    """Crypto++'s `cryptest`. Debian's own is linked statically, so it would never load a replacement."""
    tree = source_tree("libcrypto++8")
    names = re.findall(r"(?m)^TESTSRCS := (.*)", (tree / "GNUmakefile").read_text())[0].split()
    sources = [tree / name for name in names if name != "adhoc.cpp"]  # An empty place for a user's experiments.

    def fill(directory: Path) -> None:
        _in_parallel(lambda source: run(["g++", "-w", "-DNDEBUG", "-c", source], cwd=directory), sources)
        run(["g++", *directory.glob("*.o"), "-l:libcrypto++.so.8", "-o", directory / "cryptest"])

    return once(_directory(tree), fill) / "cryptest"


def _directory(tests: Path) -> Path:
    return CACHE / "suites" / digest(str(tests), Path(__file__).read_text())


def _link_each(sources: Iterable[Path], directory: Path, flags: Sequence[str | Path]) -> None:
    _in_parallel(lambda source: run(["gcc", "-w", "-pipe", source, *flags, "-o", directory / source.stem]), sources)


def _in_parallel[T](work: Callable[[Path], T], files: Iterable[Path]) -> list[T]:
    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(work, files))
