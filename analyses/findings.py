"""What every checker reports."""

from dataclasses import dataclass, field
from enum import StrEnum


class LeakKind(StrEnum):
    SECRET_BRANCH = "secret-branch"
    SECRET_ADDRESS = "secret-address"
    SECRET_LATENCY = "secret-latency"
    SPECTRE_BRANCH = "spectre-branch"
    SPECTRE_ADDRESS = "spectre-address"
    SPECTRE_LATENCY = "spectre-latency"
    UNISOLATED_ENTRY = "unisolated-entry"


@dataclass(frozen=True, slots=True)
class Leak:
    kind: LeakKind
    function: int
    address: int
    """The instruction that leaks."""
    trace: tuple[int, ...]
    """Instruction addresses from the source to `address`."""
    source: str
    """Where the value comes from, in words."""
    accepted: str | None = None
    """The policy's reason, for a leak by design."""
    table: tuple[int, int] | None = None
    """For a lookup in the library's own data, the first address it may read and the one past the last."""
    entry_points: tuple[int, ...] = ()
    """The entries from which it leaks, if that is fewer than all that reach the function."""


@dataclass(slots=True)
class Verdict:
    """One checker's result for one library."""

    leaks: list[Leak] = field(default_factory=list)
    unknown: dict[int, str] = field(default_factory=dict)
    """Functions that could not be analysed, with the reason."""
    assumptions: list[str] = field(default_factory=list)
