"""The kinds of Spectre protection. The gadget and upstream tests run in each, and the benchmarks measure each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Mode:
    name: str
    spectre: str
    repair: str

    def __str__(self) -> str:
        return self.name

    @property
    def check_options(self) -> tuple[str, ...]:
        return ("--timing", "off", "--spectre", self.spectre)

    @property
    def harden_options(self) -> tuple[str, ...]:
        return (*self.check_options, "--spectre-repair", self.repair)


DEFAULT = Mode("auto", "sct", "auto")
MODES = [
    DEFAULT,
    Mode("fence", "sct", "fence"),
    Mode("mask", "sct", "mask"),
    Mode("sni", "sni", "auto"),
]
