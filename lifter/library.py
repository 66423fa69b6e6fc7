"""A lifted library: its functions, how they call each other, and their SSA form on request."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from lifter.elf import Image
from lifter.ir import Body, Convention
from lifter.listing import Function, Instruction


class Callees(NamedTuple):
    """Where one call or tail call may go."""

    functions: tuple[int, ...] = ()
    imports: tuple[str, ...] = ()
    boundary: bool = False
    """The application may supply the target."""
    slot: int | None = None
    """The GOT slot that a call by name goes through, directly or by way of the PLT."""


@dataclass(slots=True)
class Library:
    image: Image
    functions: dict[int, Function]
    """Everything reachable from `entries`, by address. PLT stubs are not functions."""
    entries: frozenset[int]
    """Where code outside may enter: exports, initialisers and functions whose address is taken."""
    conventions: dict[int, Convention]

    def name(self, function: int) -> str:
        """Its export or symbol name, or `sub_` and its address."""
        raise NotImplementedError

    def callees(self, instruction: Instruction) -> Callees:
        raise NotImplementedError

    def calls(self, function: Function) -> list[tuple[Instruction, Callees]]:
        """Its calls and tail calls."""
        raise NotImplementedError

    def reachable(self, roots: Iterable[int]) -> set[int]:
        """The functions that `roots` may call or take the address of, and so on."""
        raise NotImplementedError

    def ssa(self, function: Function) -> Body:
        """Builds it afresh, so `function` may be an edited one."""
        raise NotImplementedError

    def edited(self, functions: Iterable[Function]) -> "Library":
        """This library with some functions replaced or added, for analysis after a rewriting pass."""
        raise NotImplementedError


def lift(image: Image, jobs: int = 1) -> Library:
    raise NotImplementedError
