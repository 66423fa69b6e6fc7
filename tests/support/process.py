"""Running programs: any tool, the stanch command, and an application on a replacement library."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

type Command = Sequence[str | Path]
type Finished = subprocess.CompletedProcess[Any]

CORES = len(os.sched_getaffinity(0))


def run(command: Command, *, check: bool = True, env: Mapping[str, str] | None = None, **options: Any) -> Finished:
    """Run with output captured as text and `env` added to ours. With `check`, a failure shows the output."""
    words = [str(word) for word in command]
    options = {"text": True, "timeout": 900, **options}
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    result = subprocess.run(words, capture_output=True, env={**os.environ, **(env or {})}, **options)
    if check and result.returncode != 0:
        raise AssertionError(
            f"{shlex.join(words)} exited {result.returncode}\n{result.stdout[-4000:]}\n{result.stderr[-4000:]}"
        )
    return result


def run_stanch(*arguments: str | Path, check: bool = False, **options: Any) -> Finished:
    """Run the installed `stanch` command."""
    return run([Path(sys.executable).with_name("stanch"), *arguments], check=check, **options)


def run_against(
    libraries: Path | Iterable[Path], command: Command, *, env: Mapping[str, str] | None = None, **options: Any
) -> Finished:
    """Like `run`, with `libraries` (files named by SONAME) ahead of the system's. Fails unless each was loaded."""
    paths = [path.absolute() for path in ([libraries] if isinstance(libraries, Path) else libraries)]
    with tempfile.TemporaryDirectory() as logs:
        loader = {
            "LD_LIBRARY_PATH": ":".join(str(path.parent) for path in paths),
            "LD_DEBUG": "libs",
            "LD_DEBUG_OUTPUT": f"{logs}/loader",
        }
        result = run(command, env={**(env or {}), **loader}, **options)
        log = "".join(file.read_text() for file in Path(logs).iterdir())
    for path in paths:
        assert f"calling init: {path}\n" in log, f"{command[0]} did not load {path}\n{result.stderr}"
    return result
