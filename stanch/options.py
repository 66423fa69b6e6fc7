"""The options that every command shares, checked once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True, slots=True)
class Options:
    spectre: Literal["sct", "sni", "off"] = "sct"
    timing: Literal["cache-line", "total-time", "address", "off"] | None = None
    """None is the default: `cache-line` if there is a policy or a profile, and otherwise not analysed."""
    policy: Path | None = None
    functions: tuple[str, ...] = ()
    jobs: int = 1
    isolate: Literal["off", "read", "speculative", "concurrent"] = "off"
    spectre_repair: Literal["auto", "fence", "mask"] = "auto"
    without_pku: Literal["abort", "scrub"] = "abort"
