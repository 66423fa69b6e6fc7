"""What a Spectre planner asks of the rewriter."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Before(NamedTuple):
    """The point before the instruction with this address, however control reaches it."""

    address: int


class OnEdge(NamedTuple):
    """The point between two blocks, by their labels. From `lifter.ir.START`, it is the inner entry."""

    source: int
    target: int


type Point = Before | OnEdge


@dataclass(slots=True)
class Protection:
    """One function's share of the plan."""

    fences: list[Point] = field(default_factory=list)
    outer_fence: bool = False
    """Callers outside the plan enter through a fence. Calls in the plan have made it needless, and skip it."""


type Plan = dict[int, Protection]
