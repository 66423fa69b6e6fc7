"""Debian's libsodium source, built by clang with its own configure script."""

import shutil
from pathlib import Path

from tests.support.cache import CACHE, digest, once
from tests.support.debian import source_tree
from tests.support.process import CORES, run


def libsodium_by_clang(*flags: str) -> Path:
    tree = source_tree("libsodium23")

    def prepare(directory: Path) -> None:
        shutil.copytree(tree, directory, dirs_exist_ok=True)
        run(["autoreconf", "--install", "--force"], cwd=directory)

    def build(directory: Path) -> None:
        configure = once(CACHE / "clang" / digest(str(tree)), prepare) / "configure"
        settings = ["--disable-static", "--disable-dependency-tracking", "CC=clang", f"CFLAGS=-O2 {' '.join(flags)}"]
        run([configure, *settings], cwd=directory)
        run(["make", f"-j{CORES}", "-C", directory / "src"])

    return once(CACHE / "clang" / digest(str(tree), flags), build) / "src/libsodium/.libs/libsodium.so"
