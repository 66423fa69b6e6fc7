"""Which of the places that a secret reaches an attacker can see, and which of those the policy accepts.

Every attacker sees a secret branch and a secret operand of a slow instruction (SC-Eliminator, 4.2). They differ on
addresses (6.1): one sees them whole, one sees cache lines, and one only sees whether an access missed.
"""

from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import replace

from analyses.findings import Leak, LeakKind, Verdict
from analyses.policy import Policy
from analyses.timing.contracts import Contracts
from analyses.timing.facts import UNBOUNDED, Access, Attacker, Sensitivity, Space
from lifter.library import Library

ASSUMPTION = "The timing analysis takes the code to be memory-safe, and an index in a context to lie within its buffer."


def check_timing(
    library: Library, policy: Policy, found: Sensitivity, attacker: Attacker, hits: Container[tuple[int, int]] = ()
) -> Verdict:
    """`hits` are the accesses, by function and instruction, that surely hit the cache."""
    leaks = list(_visible(found, attacker, hits if attacker is Attacker.TOTAL_TIME else ()))
    return Verdict(_with_accepts(library, policy, leaks), dict(found.unknown), [ASSUMPTION, *found.assumptions])


def _visible(
    found: Sensitivity, attacker: Attacker, hits: Container[tuple[int, int]]
) -> Iterator[tuple[Leak, frozenset[str]]]:
    for function, facts in found.functions.items():
        for (address, kind), witness in sorted(facts.witnesses.items()):
            accesses = facts.accesses[address] if kind == LeakKind.SECRET_ADDRESS else ()
            hidden = (function, address) in hits or not any(access.line_is_secret for access in accesses)
            if accesses and hidden and attacker is not Attacker.ADDRESS:
                continue
            entry_points = tuple(sorted(witness.entry_points))
            leak = Leak(
                LeakKind(kind), function, address, witness.trace, witness.source, None, _table(accesses), entry_points
            )
            yield leak, witness.exports


def _table(accesses: tuple[Access, ...]) -> tuple[int, int] | None:
    reads = [(target, access.size) for access in accesses if access.secret for target in access.targets]
    if not reads or any(target.region.space is not Space.DATA for target, _ in reads):
        return None
    first, end = min(target.low for target, _ in reads), max(target.high + size for target, size in reads)
    return (first, end) if first >= 0 and end < UNBOUNDED else None


def _with_accepts(library: Library, policy: Policy, leaks: list[tuple[Leak, frozenset[str]]]) -> list[Leak]:
    """A leak in a shared helper is accepted only if it is for every export that reaches it with a secret."""
    contracts = Contracts(library, policy)
    counts = Counter((name, leak.kind) for leak, exports in leaks for name in exports | {library.name(leak.function)})
    accepts = {(contracts.canonical(accept.function), accept.kind): accept for accept in policy.accepts}
    reasons = {key: each.reason for key, each in accepts.items() if each.count is None or counts[key] <= each.count}

    def reason(leak: Leak, exports: frozenset[str]) -> str | None:
        given = [reasons.get((name, leak.kind)) for name in sorted(exports)]
        return reasons.get((library.name(leak.function), leak.kind)) or (given[0] if all(given) else None)

    return [replace(leak, accepted=reason(leak, exports)) for leak, exports in leaks]
