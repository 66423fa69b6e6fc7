"""What one run exposes, and where two runs differ."""

from collections.abc import Iterator
from typing import NamedTuple


class Observation(NamedTuple):
    instruction: int
    """Its link-time address. What an import exposes is charged to the instruction that called it."""
    kind: str
    """`load` and `store` expose an address, `control` the next instruction, and `latency` the operands."""
    value: object


type Trace = list[Observation | Trace]
"""One path in order. A nested list is the wrong path that leaves it at the branch just before."""


def in_step(first: Trace, second: Trace) -> Iterator[tuple[Observation, Observation]]:
    """Pair up the observations of two runs, following each path until the two part ways."""
    for one, other in zip(first, second, strict=False):
        if isinstance(one, list) and isinstance(other, list):
            yield from in_step(one, other)
        elif isinstance(one, list) or isinstance(other, list) or one[:2] != other[:2]:
            return  # An access that crosses a page, or faults, in one run alone: its address already differed.
        else:
            yield one, other
            if one.kind == "control" and one != other:
                return


def differences(first: Trace, second: Trace) -> set[int]:
    """The instructions that tell the two runs apart."""
    return {one.instruction for one, other in in_step(first, second) if one != other}


def right_path(trace: Trace) -> Trace:
    return [item for item in trace if not isinstance(item, list)]
