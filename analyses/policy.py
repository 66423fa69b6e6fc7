"""What a policy says: which inputs of which exports are secret. `stanch.policy` reads and checks the file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from analyses.findings import LeakKind
from lifter.elf import Image, Symbol

RETURN = "return"
"""Stands for the result where a place names an argument."""


class Depth(Enum):
    VALUE = auto()  # n
    MEMORY = auto()  # *key, ctx[16:256]
    POINTEE = auto()  # *ctx[8:16]: all memory behind the pointer stored in that range


@dataclass(frozen=True, slots=True)
class Place:
    argument: str
    depth: Depth = Depth.VALUE
    span: tuple[int, int] | None = None
    """The first byte and the one past the last. None is all memory behind the argument."""

    def __str__(self) -> str:
        if self.span is None:
            return self.argument if self.depth is Depth.VALUE else f"*{self.argument}"
        return f"{'*' if self.depth is Depth.POINTEE else ''}{self.argument}[{self.span[0]}:{self.span[1]}]"


@dataclass(frozen=True, slots=True)
class Descriptor:
    """Finds an unexported function through a record in the library's data that points to it and to a name."""

    name: str
    offset: int
    """From the pointer to the name to the pointer to the function."""


@dataclass(frozen=True, slots=True)
class FunctionPolicy:
    name: str
    args: tuple[str, ...]
    """The System V integer arguments in order, stack ones included."""
    secret: tuple[Place, ...] = ()
    public: tuple[Place, ...] = ()
    """Exceptions to `secret`, and to what the functions in `after` leave behind."""
    declassify: tuple[Place, ...] = ()
    """Outputs that are public once the function returns, for callers inside the library too."""
    size: Mapping[str, int | str] = field(default_factory=dict)
    """Bytes behind a pointer argument: a number, or the name of another argument."""
    values: Mapping[str, int] = field(default_factory=dict)
    """Sample values, for `confirm` only."""
    after: tuple[str, ...] = ()
    """Policy functions that ran first, in any order and any number of times, on the arguments of the same name."""
    scratch: tuple[str, ...] = ()
    """Output buffers that concurrent isolation works on in protected memory."""
    private_heap: bool = False
    """The application never touches or frees what the library allocates during this call, so isolation protects it."""
    result_registers: tuple[str, ...] | None = None
    """The only scratch registers that isolation leaves uncleared. None has them worked out from the code."""
    loop_bound: int | None = None
    """The most iterations of any loop with a secret trip count, in this function or one that it calls."""
    descriptor: Descriptor | None = None
    """None if `name` is an export's."""


@dataclass(frozen=True, slots=True)
class Accept:
    """A leak by design."""

    function: str
    """An export. The entry covers leaks in it, and in the unexported functions that it reaches."""
    kind: LeakKind
    reason: str
    count: int | None = None
    """With more leaks than this, none of them is accepted."""


@dataclass(frozen=True, slots=True)
class Policy:
    functions: Mapping[str, FunctionPolicy]
    """By name. The library has every one: the loader drops those a profile tolerates missing."""
    accepts: tuple[Accept, ...] = ()
    unexported: tuple[Symbol, ...] = ()
    """Where the functions with a `descriptor` were found."""

    def symbols(self, image: Image) -> list[Symbol]:
        """Where its functions are. A name with several symbol versions has one for each."""
        return [symbol for symbol in (*image.exports, *self.unexported) if symbol.name in self.functions]
