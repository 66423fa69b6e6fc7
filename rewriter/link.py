"""Places copies of functions in new segments and leads the old entries to them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from lifter.library import Library
from rewriter.additions import Additions, Copy


class Source(NamedTuple):
    """What an instruction in the output was made from."""

    function: int
    address: int | None
    """Its address or label in that function's listing. None for stubs and for code that linking added."""
    origin: int


@dataclass(slots=True)
class Linked:
    output: bytes
    sources: dict[int, Source] = field(default_factory=dict)
    """By the address of each new instruction."""
    failures: dict[int, str] = field(default_factory=dict)
    """Functions that could not be copied or redirected, with the reason. Their old code still runs."""


def link(
    library: Library, copies: Iterable[Copy], unedited: Iterable[int] = (), additions: Additions | None = None
) -> Linked:
    """`unedited` names further functions to copy as they are, so that their calls reach inner entries."""
    raise NotImplementedError
