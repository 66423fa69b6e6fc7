"""Knowledge across calls: what a function is bound to reveal of its arguments, and what its callers know of them."""

from collections.abc import Mapping
from typing import NamedTuple

from analyses.sni.equations import NOTHING, Atoms, as_set
from analyses.sni.knowledge import Effect, Knowledge
from analyses.sni.outline import Call, Outline, Pieces
from analyses.spectre.facts import Input
from lifter.registers import RDI, RDX, RSI, Location

type KnownBits = dict[Input, int]

_POINTERS: dict[str, tuple[Location, ...]] = dict.fromkeys(("memset", "__memset_chk"), (RDI,))
_POINTERS |= dict.fromkeys(("memcpy", "memmove", "mempcpy", "__memcpy_chk", "__memmove_chk"), (RDI, RSI))
"""These touch as many bytes as rdx says, behind each of these arguments."""
_RETURNING = frozenset(
    """explicit_bzero __explicit_bzero_chk bzero memcmp bcmp memchr strlen strnlen strcmp strncmp strchr strrchr malloc
    calloc realloc free __errno_location __tls_get_addr""".split()  # noqa: SIM905
)
"""In a memory-safe run."""


class Disclosure(NamedTuple):
    """The default says nothing, and so is true of any function."""

    arguments: KnownBits = {}  # noqa: RUF012
    """Bound to be revealed. These make it what the paper calls a pseudo transmitter."""
    results: frozenset[Location] = frozenset()
    returns: bool = False


def disclosure(outline: Outline, effects: Mapping[int, Effect], knowledge: Knowledge) -> Disclosure:
    if not outline.complete:
        return Disclosure()
    arguments = {at: known_bits(pieces, knowledge.at_end[0]) for at, pieces in outline.inputs.items()}
    reached = [(edge.target, outline.steps[edge.target]) for edge in knowledge.on_edge]
    returned = [(index, step.returns) for index, step in reached if step.returns is not None]
    results = {at for _, values in returned for at in values}
    for index, values in returned:
        results -= {at for at, atom in values.items() if atom is None or not knowledge.at_end[index] >> atom & 1}
    returns = knowledge.ends and all(
        (step.leaving or step.returns is not None) and (step.call is None or effects[index].returns)
        for index, step in reached
    )
    return Disclosure(arguments, frozenset(results), returns)


def effect(call: Call, disclosures: Mapping[int, Disclosure]) -> Effect:
    """What holds whichever of its callees it reaches."""
    callees = call.callees
    if callees is None:
        return Effect(NOTHING, NOTHING, returns=True)
    if callees.boundary or not (callees.functions or callees.imports):
        return Effect(NOTHING, NOTHING, returns=False)
    each = [disclosures.get(address, Disclosure()) for address in callees.functions]
    each += [_of_import(name, call) for name in callees.imports]
    arguments = results = NOTHING
    for at, pieces in call.arguments.items():
        bits = -1
        for one in each:
            bits &= one.arguments.get(at, 0)
        arguments |= within(pieces, bits)
    for at, pieces in call.results.items():
        results |= within(pieces, -1 if all(at in one.results for one in each) else 0)
    return Effect(arguments, results, all(one.returns for one in each))


def _of_import(name: str, call: Call) -> Disclosure:
    if name not in _POINTERS:
        return Disclosure(returns=name in _RETURNING)
    revealed = (RDX, *(_POINTERS[name] if call.constants.get(RDX) else ()))
    return Disclosure(dict.fromkeys(revealed, -1), returns=True)


def known_bits(pieces: Pieces, known: Atoms) -> int:
    bits = 0
    for atom, mask in pieces:
        bits |= mask if known >> atom & 1 else 0
    return bits


def within(pieces: Pieces, bits: int) -> Atoms:
    return as_set([atom for atom, mask in pieces if not mask & ~bits])
