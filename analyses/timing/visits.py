"""What one call of a function was seen to do, in terms of its own objects. Plain data, for workers to return."""

from dataclasses import dataclass, field
from typing import NamedTuple

from analyses.findings import LeakKind
from analyses.timing.facts import Part, Region, Term
from analyses.timing.values import Value

type Links = dict[int, tuple[int, int]]
"""For each object of a callee, the caller's object and the offset in it that is the callee's offset 0."""


class Source(NamedTuple):
    """An input that is secret: a byte of an object, or with the object NULL a register."""

    base: int
    place: int


class Trail(NamedTuple):
    source: Source | None
    addresses: tuple[int, ...]


class Touch(NamedTuple):
    instruction: int
    store: bool
    size: int
    address: Value
    proven: bool | None = None
    """Whether it is in bounds, where the objects' sizes are not what decides."""
    parts: tuple[Part, ...] = ()


class Sink(NamedTuple):
    instruction: int
    kind: LeakKind
    operands: tuple[Term, ...] = ()
    compares: str | None = None


class Entered(NamedTuple):
    instruction: int
    visit: "Visit"
    links: Links


@dataclass(slots=True, eq=False)
class Visit:
    function: int
    reached: set[int] = field(default_factory=set)
    touches: list[Touch] = field(default_factory=list)
    sinks: dict[Sink, Trail] = field(default_factory=dict)
    calls: list[Entered] = field(default_factory=list)
    passes: dict[tuple[int, Source], Trail] = field(default_factory=dict)
    """By index in `calls` and the callee's source: how the secret got there."""
    regions: dict[int, Region] = field(default_factory=dict)
    foreign: dict[int, tuple[str, bool]] = field(default_factory=dict)
    """Calls that may run code we know nothing of: what is called, and whether a secret crosses."""
    unknown: str | None = None
    loses_pointer: bool = False

    def sources(self) -> list[Source]:
        trails = (*self.sinks.values(), *self.passes.values())
        return sorted({trail.source for trail in trails if trail.source})
