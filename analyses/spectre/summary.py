"""What a function asks of its callers and what it leaves them, in terms of causes.

A set of causes is a bit mask. Facts hold for some cause: the function's own wrong paths, or something that was already
so on entry. The first two causes have a variant for each pointer argument, which counts only if the caller cannot
vouch for that pointer.
"""

from dataclasses import dataclass, field

from analyses.spectre.facts import BLIND, GLOBALS, INPUTS, WILD_STORE, WRONG_PATH, Input, State
from lifter.ranges import UNBOUNDED
from lifter.registers import Location

type Causes = int

OWN: Causes = 1
ON_ENTRY: dict[State, Causes] = {WRONG_PATH: 2, WILD_STORE: 4, GLOBALS: 8, BLIND: 16}
FIRST_INPUT_BIT = 5
FIRST_CONDITIONAL_BIT = FIRST_INPUT_BIT + INPUTS
UNCONDITIONAL: Causes = (1 << FIRST_CONDITIONAL_BIT) - 1
FROM_CALLER: Causes = UNCONDITIONAL & ~OWN


def transient(given: Input) -> Causes:
    return 1 << FIRST_INPUT_BIT + given


def if_untrusted(causes: Causes, pointer: Input) -> Causes:
    """Only being on a wrong path is ever made conditional, so `causes` is among the first two."""
    return (causes & 3) << FIRST_CONDITIONAL_BIT + 2 * pointer


@dataclass(slots=True)
class Summary:
    """The default is a function that never returns and uses nothing."""

    requires: Causes = 0
    """These must not hold on entry, or something transient reaches a transmitter."""
    results: dict[Location, Causes] = field(default_factory=dict)
    clobbers: int = 0
    """Registers that are not among `results`, and hold whatever was left there."""
    states: dict[State, Causes] = field(default_factory=dict)
    writes: dict[Input, tuple[int, int, Causes]] = field(default_factory=dict)
    """By pointer argument, the offsets that wrong-path stores may have reached."""

    @property
    def lets_through(self) -> bool:
        """Whether some path through it has no fence."""
        return bool(self.states.get(WRONG_PATH, 0) & ON_ENTRY[WRONG_PATH])

    def result(self, location: Location) -> Causes:
        if location in self.results:
            return self.results[location]
        if self.clobbers >> location & 1:
            return self.states.get(WRONG_PATH, 0)
        return transient(location) if self.lets_through else 0

    def joined(self, other: "Summary") -> "Summary":
        writes = self.writes | other.writes
        for pointer in self.writes.keys() & other.writes.keys():
            (low, high, causes), (other_low, other_high, others) = self.writes[pointer], other.writes[pointer]
            # Recursion could move the bounds forever.
            writes[pointer] = (
                low if low <= other_low else -UNBOUNDED,
                high if high >= other_high else UNBOUNDED,
                causes | others,
            )
        return Summary(
            self.requires | other.requires,
            {at: self.results.get(at, 0) | other.results.get(at, 0) for at in self.results | other.results},
            self.clobbers | other.clobbers,
            {state: self.states.get(state, 0) | other.states.get(state, 0) for state in self.states | other.states},
            writes,
        )
