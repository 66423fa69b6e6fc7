"""A function reduced to what it reveals and what it transmits, with one step for each segment of its skeleton."""

from dataclasses import dataclass, field

from analyses.findings import LeakKind
from analyses.sni.equations import Atom, Atoms, Equations
from analyses.spectre.facts import Input
from lifter.library import Callees
from lifter.registers import Location

type Pieces = list[tuple[Atom, int]]
"""The atoms of one value, each with its bits."""


@dataclass(slots=True, eq=False)
class Edge:
    """Its atoms speak of the values at the end of `source`, before any phi or call has changed them."""

    source: int
    target: int
    reveals: Atoms = 0
    """What taking it gives away, beyond the predicate."""
    compared: tuple[Atom, Atom] | None = None
    """The two sides of the comparison that decides it."""
    equal: bool = False
    """Taking it shows them equal."""
    moves: dict[Atom, Atom] = field(default_factory=dict)
    """For each atom of the target's phis, its value on this edge."""


@dataclass(slots=True)
class Call:
    callees: Callees | None
    """None for the unwinder."""
    arguments: dict[Input, Pieces]
    """The first piece is the whole."""
    constants: dict[Input, int]
    results: dict[Location, Pieces] = field(default_factory=dict)
    restored: set[Location] = field(default_factory=set)


@dataclass(slots=True)
class Step:
    label: int
    in_loop: bool
    arriving: list[Edge] = field(default_factory=list)
    leaving: list[Edge] = field(default_factory=list)
    """Those that the right path may take, in the order of the block's exits."""
    changed_on_arrival: Atoms = 0
    """By its phis, or by the call before it."""
    changed: Atoms = 0
    """By its own loads."""
    masks: dict[Atom, int] = field(default_factory=dict)
    """The atoms of the values that it masks, each with the mask's address."""
    masked: Atoms = 0
    """Those and what is computed from them."""
    reveals: Atoms = 0
    transmits: dict[Atom, list[tuple[LeakKind, int]]] = field(default_factory=dict)
    """Up to its first fence."""
    call: Call | None = None
    returns: dict[Location, Atom | None] | None = None
    """None for a value that is not followed."""


@dataclass(slots=True)
class Outline:
    steps: list[Step]
    equations: Equations
    inputs: dict[Input, Pieces]
    unexplained: Atoms
    """Leaves that are neither inputs, phis, loads nor results."""
    complete: bool
    """False if some of the function's code could not be followed."""
