"""The libraries that the machine's packages installed."""

from functools import cache
from pathlib import Path

from tests.support.process import run


@cache
def system_library(soname: str) -> Path:
    """The x86-64 library that the dynamic loader would pick for `soname`."""
    for line in run(["/sbin/ldconfig", "-p"]).stdout.splitlines():
        if line.split()[0] == soname and "x86-64" in line:
            return Path(line.rpartition(" => ")[2])
    raise FileNotFoundError(f"{soname} is not installed: add its package to scripts/debian-packages.txt")
