"""What the sensitivity analysis hands on to the attacker models and to the repairs.

`Sensitivity.functions` is joined over calling contexts, which is what a repair needs, since one copy of the code
serves them all. `Sensitivity.contexts` keeps them apart, for the cache analysis.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from math import gcd
from typing import NamedTuple

LINE = 64
UNBOUNDED = 1 << 62
"""An offset this far out, either way, stands for no bound at all."""


class Attacker(StrEnum):
    TOTAL_TIME = "total-time"
    CACHE_LINE = "cache-line"
    ADDRESS = "address"


class Space(Enum):
    DATA = auto()  # the library's own segments; offsets are link-time addresses
    FRAME = auto()  # offsets count from a stack anchor: rsp at the function's entry, or after it was realigned
    ARGUMENT = auto()  # memory behind a policy argument, or behind a pointer stored there
    HEAP = auto()  # what one call site allocates
    THREAD = auto()  # the fs segment
    UNKNOWN = auto()  # behind a pointer of unknown origin


class Region(NamedTuple):
    """One object. Its start is `residue` modulo `alignment`."""

    space: Space
    name: str = ""
    """For ARGUMENT: the argument, as `ctx`, or `*ctx[8:16]` for what a stored pointer leads to."""
    function: int = 0
    """For FRAME and HEAP: the function that owns or allocates it."""
    site: int = 0
    """The instruction that realigned the stack, or the allocating call. 0 for the frame at entry."""
    alignment: int = 1
    residue: int = 0
    size: int | None = None
    """If the policy or the allocation gives a number."""


class Target(NamedTuple):
    """Where in one object an access may start: at `low`, `low + stride`, ... up to and including `high`."""

    region: Region
    low: int
    high: int
    stride: int
    """A power of two."""
    in_bounds: bool
    """All those accesses lie in one segment of the library, in the live frame, or within the object's known size,
    whichever way the function's own secret branches go."""


class Witness(NamedTuple):
    """How a secret gets to an instruction."""

    source: str
    trace: tuple[int, ...]
    entry_points: frozenset[int]
    """The policy functions from which it does."""
    exports: frozenset[str] = frozenset()
    """The innermost export on each chain of calls that leads there. A policy accepts leaks by these."""


class Term(NamedTuple):
    """What is known of an unsigned operand."""

    low: int
    high: int
    secret: int
    """The bits that may depend on a secret."""


class Part(NamedTuple):
    """One of the values that an address is made from. For a pointer, the range means nothing."""

    low: int
    high: int
    stride: int
    """0 for a constant."""
    secret: bool
    is_pointer: bool

    def joined(self, other: "Part") -> "Part":
        step = gcd(self.stride, other.stride, self.low - other.low)
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Part(low, high, step, self.secret or other.secret, self.is_pointer or other.is_pointer)


class Access(NamedTuple):
    """A load or a store. A read-modify-write instruction has one of each."""

    store: bool
    size: int
    """In bytes. For a `rep` instruction or a libc call, the most there may be, up to UNBOUNDED."""
    targets: tuple[Target, ...]
    """Objects it may touch. More than one: they differ between contexts, or a branch or `cmov` picks the pointer."""
    secret: int
    """The address bits that may depend on a secret."""
    line_is_secret: bool
    """Whether a secret may change which cache lines it touches."""
    parts: tuple[Part, ...] = ()
    """For each of the address's `summands`. None are given for a fixed place in the frame."""


@dataclass(slots=True)
class FunctionFacts:
    """By instruction address. An instruction that no policy function can reach has no entry."""

    reached: set[int] = field(default_factory=set)
    """Labels of the blocks that may run."""
    accesses: Mapping[int, tuple[Access, ...]] = field(default_factory=dict)
    """Every load and store, public ones too. At a call: those that a libc summary stands for."""
    branches: set[int] = field(default_factory=set)
    """Conditional branches, jumps through tables and indirect calls that a secret may steer."""
    latencies: dict[int, tuple[Term, ...]] = field(default_factory=dict)
    """Variable-latency instructions, and libc calls, with a secret operand or length: the LATENCY op's arguments."""
    compares: dict[int, tuple[str, Term]] = field(default_factory=dict)
    """Calls of `memcmp` and its kin on secret bytes: the import's name and the length."""
    witnesses: dict[tuple[int, str], Witness] = field(default_factory=dict)
    """By instruction and kind of leak, for each of the above that involves a secret."""


@dataclass(slots=True, eq=False)
class Context:
    """One function as called from one chain of call sites. Regions are the real objects of that chain."""

    function: int
    reached: frozenset[int]
    accesses: Mapping[int, tuple[Access, ...]]
    callees: Callable[[int], tuple["Context", ...]]
    """The library functions that the call at an address may enter. Built on demand: the whole tree can be large."""
    foreign: frozenset[int]
    """Calls that may run code we have no summary of, which may touch any memory."""


@dataclass(slots=True)
class Sensitivity:
    functions: dict[int, FunctionFacts] = field(default_factory=dict)
    contexts: dict[str, Context] = field(default_factory=dict)
    """By the name of the policy function."""
    unknown: dict[int, str] = field(default_factory=dict)
    assumptions: list[str] = field(default_factory=list)
