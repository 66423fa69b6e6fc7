"""The facts that the `sct` analysis tracks. Each says that something may be transient, and a fence ends them all.

A plain integer is the fact that the SSA value with that number is transient.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from lifter import registers
from lifter.frame import STACK_WORDS

type Input = int
"""A Location, or `stack_word(n)`."""

INPUTS = registers.COUNT + STACK_WORDS


def stack_word(number: int) -> Input:
    return registers.COUNT + number


class State(Enum):
    WRONG_PATH = auto()  # execution may be on a wrong path; every other fact implies this one
    WILD_STORE = auto()  # a wrong-path store may have gone anywhere
    GLOBALS = auto()  # a wrong-path store may have put a secret somewhere in the library's data

    __hash__ = object.__hash__


WRONG_PATH, WILD_STORE, GLOBALS = State


class StackSlot(NamedTuple):
    """A spill slot holds a transient value."""

    anchor: int
    offset: int


@dataclass(frozen=True, slots=True)
class Global:
    """A variable at a fixed address holds a transient value."""

    address: int
    size: int


@dataclass(frozen=True, slots=True)
class Written:
    """A wrong-path store has gone through this pointer argument, or through rsp into the caller's frame."""

    pointer: Input


@dataclass(frozen=True, slots=True)
class Blind:
    """Execution may be on a wrong path although this misspeculation flag is not all ones."""

    flag: int


@dataclass(frozen=True, slots=True)
class BeforeBranch:
    """`fact` as it stood before the branch just taken, which a flag update makes up for."""

    fact: "Fact"


@dataclass(frozen=True, slots=True)
class Untrusted:
    """`fact`, if the caller cannot vouch for this pointer argument."""

    pointer: Input
    fact: "Fact"


type Fact = int | State | StackSlot | Global | Written | Blind | BeforeBranch | Untrusted

type Origins = dict[Fact, int]
"""The facts that something depends on, each with the address of the load or store that makes it so, or else 0."""
