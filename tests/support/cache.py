"""Directories that are filled once, however many processes ask for them at the same time."""

import fcntl
import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / ".cache"


def digest(*parts: object) -> str:
    """A short name for these values, which must have a stable `repr`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def once(directory: Path, fill: Callable[[Path], object]) -> Path:
    """Return `directory`, first calling `fill` on it, empty, unless an earlier call finished."""
    done = directory.with_name(directory.name + ".done")
    directory.parent.mkdir(parents=True, exist_ok=True)
    with directory.with_name(directory.name + ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (done.exists() and directory.exists()):
            done.unlink(missing_ok=True)
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            fill(directory)
            done.touch()
    return directory
