"""System libraries hardened by the `stanch` command, each once for a set of options."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support.cache import digest, once
from tests.support.process import run_stanch
from tests.support.system import system_library


@dataclass(frozen=True)
class Hardened:
    original: Path
    path: Path
    """Named by its SONAME. Other tests use it too: copy before changing it."""
    report: dict[str, Any]
    """The library's entry in `files` of the JSON report."""


def harden_once(store: Path, soname: str, *options: str | Path) -> Hardened:
    """Run `stanch harden` on a system library, unless `store` has the result. It must exit 0."""
    original = system_library(soname)

    def fill(directory: Path) -> None:
        output, report = directory / soname, directory / "report.json"
        result = run_stanch("harden", original, "-o", output, "--report", report, *options)
        if result.returncode != 0:  # Kept, so that a failure too is paid for only once.
            (directory / "failure").write_text(f"harden exited {result.returncode}\n{result.stdout}{result.stderr}")

    directory = once(store / digest(soname, [str(option) for option in options]), fill)
    assert not (directory / "failure").exists(), (directory / "failure").read_text()
    return Hardened(original, directory / soname, json.loads((directory / "report.json").read_text())["files"][0])
