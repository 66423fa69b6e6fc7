"""Which functions a run covers, and what it assumes about the code around them."""

from fnmatch import fnmatchcase

from lifter.errors import BadInput
from lifter.library import Library
from stanch.results import Analysis

_MOST_NAMES = 12


def start_analysis(library: Library, globs: tuple[str, ...]) -> Analysis:
    roots = _roots(library, globs)
    scope = library.reachable(roots) if globs else set(library.functions)
    unknown = {address: reason for address in sorted(scope) if (reason := library.functions[address].unknown)}
    return Analysis(library, roots, scope, unknown=unknown, assumptions=_boundaries(library, scope))


def _roots(library: Library, globs: tuple[str, ...]) -> set[int]:
    if not library.entries:
        raise BadInput("it has no code to analyse")
    roots = set() if globs else set(library.entries)
    for glob in globs:
        matching = {symbol.address for symbol in library.image.exports if fnmatchcase(symbol.name, glob)}
        if not matching:
            raise BadInput(f"--function {glob!r} matches no export")
        roots |= matching
    return roots


def _boundaries(library: Library, scope: set[int]) -> list[str]:
    found = []
    for address in sorted(scope):
        calls = [call for call, callees in library.calls(library.functions[address]) if callees.boundary]
        if calls:
            places = ", ".join(f"{call.origin:#x}" for call in calls[:_MOST_NAMES]) + ", ..." * (
                len(calls) > _MOST_NAMES
            )
            found.append(
                f"Boundary: {library.name(address)} calls a pointer that the application may supply ({places})."
            )
    return found
