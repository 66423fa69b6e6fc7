"""Runs the timing analysis that the options and the policy ask for."""

from collections.abc import Collection
from typing import NamedTuple

from analyses.policy import Policy
from analyses.timing.facts import Attacker, Sensitivity
from analyses.timing.sensitivity import trace_secrets
from lifter.errors import BadInput
from lifter.library import Library
from stanch.options import Options
from stanch.policy import choose_policy


class Secrets(NamedTuple):
    policy: Policy
    origin: str
    """Where the policy comes from, as a sentence."""
    attacker: Attacker
    entries: frozenset[int]
    """The policy functions that were asked for."""
    sensitivity: Sensitivity


def find_secrets(library: Library, roots: Collection[int], options: Options) -> Secrets | None:
    """None if timing is not analysed. To ask for it by name and give it nothing to look at is an error."""
    chosen = None if options.timing == "off" else choose_policy(library.image, options.policy)
    if chosen is None:
        if options.timing not in (None, "off"):
            raise BadInput(f"--timing {options.timing} needs --policy: there is no bundled profile for this library")
        return None
    listed = {symbol.address for symbol in library.image.exports if symbol.name in chosen.policy.functions}
    entries = frozenset(listed.intersection(roots))
    if not entries:
        if options.timing is not None:
            raise BadInput(f"--timing {options.timing} has nothing to analyse: --function matches no policy function")
        return None
    sensitivity = trace_secrets(library, chosen.policy, options.jobs, entries)
    return Secrets(*chosen, Attacker(options.timing or Attacker.CACHE_LINE), entries, sensitivity)
