"""A function reduced to what matters under speculation, with no knowledge of its callees.

A segment is a run of instructions between branches and calls. A wrong path cannot begin inside one, so a fence at its
start is as good as any later one, and all that the segment does can be told in terms of the facts that hold there.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from analyses.findings import LeakKind
from analyses.spectre.facts import Fact, Input, Origins
from analyses.spectre.regions import Frame, Region
from lifter.library import Callees
from lifter.registers import Location


class Sink(NamedTuple):
    origins: Origins
    sites: list[tuple[LeakKind, int]]


class Store(NamedTuple):
    region: Region
    public: bool


class CallSite(NamedTuple):
    address: int
    callees: Callees | None
    """None for the unwinder."""
    inputs: dict[Input, Origins]
    pointers: dict[Input, Region]
    """Where each argument points, unless that is anywhere."""
    results: dict[Fact, Location]
    pushed: int
    """How many stack words were stored just for it."""


@dataclass(slots=True)
class Segment:
    label: int
    """Of its block."""
    first: int | None
    """The instruction before which a fence would go, if it has one."""
    weight: float
    """How often it is thought to run for each call of the function."""
    depth: int
    predecessors: list[tuple[int, float]] = field(default_factory=list)
    """Each with the weight of the edge."""
    phis: dict[Fact, list[Fact | None]] = field(default_factory=dict)
    changes: dict[Fact, Origins] = field(default_factory=dict)
    fenced: bool = False
    """It has a fence, so only `changes` hold at its end."""
    stores: dict[Store, int] = field(default_factory=dict)
    """With the address of one that does it. Those after a fence are left out."""
    sinks: list[Sink] = field(default_factory=list)
    masks: dict[int, Fact] = field(default_factory=dict)
    """By address, the fact under which each mask fails."""
    new_stack: int | None = None
    """An instruction that sets rsp afresh, and so drops the misspeculation flag."""
    branch: int | None = None
    call: CallSite | None = None
    returns: dict[Location, Origins] | None = None


@dataclass(slots=True)
class Skeleton:
    address: int
    segments: list[Segment]
    """The first is empty and stands for the caller."""
    inputs: dict[Fact, Input]
    frame: Frame
    unknown: str | None
