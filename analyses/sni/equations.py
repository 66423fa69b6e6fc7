"""Instructions as equations over atoms, and all that follows from knowing some: Declassiflow's theorems 2 and 3.

An atom is some bits of an expression over *leaves*: inputs, phis, loads and the results of calls. It always speaks of
the latest value of each leaf, so its equations hold everywhere, and it is forgotten where a leaf gets a new value.
"""

from dataclasses import dataclass, field

from lifter.registers import members

type Atom = int
type Atoms = int
"""A set of atoms, as a bit mask."""

PUBLIC: Atom = 0
"""Stands for whatever is known before the library runs: constants, and the addresses of its data and its stack."""
NOTHING: Atoms = 1 << PUBLIC


@dataclass(slots=True)
class Equations:
    premises: list[tuple[Atom, ...]] = field(default_factory=lambda: [()])
    """For each atom, those that it is computed from. A leaf has none."""
    rules: dict[Atom, list[tuple[Atoms, Atom]]] = field(default_factory=dict)
    """Atoms that together give another, listed under each of them."""
    siblings: dict[Atom, list[tuple[Atom, int]]] = field(default_factory=dict)
    """All the atoms of the same value, each with its bits."""

    def add_rule(self, given: list[Atom], follows: Atom) -> None:
        if follows != PUBLIC and follows not in given:
            needed = as_set(given)
            for atom in members(needed & ~NOTHING):
                self.rules.setdefault(atom, []).append((needed, follows))

    def closed(self, known: Atoms, more: Atoms) -> Atoms:
        """Everything that follows from both, given that nothing more follows from `known` alone."""
        pending = list(members(more & ~known))
        known |= more
        while pending:
            atom = pending.pop()
            found = [follows for needed, follows in self.rules.get(atom, ()) if known & needed == needed]
            for follows in found + self._covered(atom, known):
                if not known >> follows & 1:
                    known |= 1 << follows
                    pending.append(follows)
        return known

    def _covered(self, atom: Atom, known: Atoms) -> list[Atom]:
        siblings, bits = self.siblings.get(atom, ()), 0
        for sibling, mask in siblings:
            bits |= mask if known >> sibling & 1 else 0
        return [sibling for sibling, mask in siblings if not mask & ~bits]

    def without(self, atom: Atom, changed: Atoms) -> list[Atom]:
        """The largest parts of `atom` that are not among `changed`, and the leaves that are."""
        parts, pending = {atom: None}, [atom]
        while pending:
            whole = pending.pop()
            for part in self.premises[whole] if changed >> whole & 1 else ():
                if part not in parts:
                    parts[part] = None
                    pending.append(part)
        return [part for part in parts if not (changed >> part & 1 and self.premises[part])]


def as_set(atoms: list[Atom]) -> Atoms:
    return sum({1 << atom for atom in atoms})
