"""Numbers the atoms of one function as they are asked for, and writes down their equations."""

from collections.abc import Hashable

from analyses.sni.equations import PUBLIC, Atom, Atoms, Equations
from analyses.sni.solvable import Backward, Bits, equation, ones, renamed
from analyses.spectre.canary import is_canary
from lifter.elf import Image
from lifter.ir import Body, FlagRule, Kind, Op

_CONSTANT = {Kind.CONST, Kind.ADDRESS, Kind.THREAD}
_LEAVES = {Kind.ENTRY, Kind.PHI, Kind.LOAD, Kind.LOAD_RANGE, Kind.RESULT}
_FROM_NOWHERE = ("rd", "sys", "int", "stmxcsr", "vstmxcsr", "fnst", "fst", "enclu")
"""Instructions, such as `rdrand`, whose results are not a function of their arguments."""
_TALLEST = 24
_MIXING = {Kind.ROL: 12, Kind.SHUFFLE: 10, Kind.XOR: 6, Kind.OPAQUE: 6, Kind.MUL: 3, Kind.SHR: 2, Kind.SAR: 2}
"""Heights above one, for what ciphers do a lot and the arithmetic of pointers and lengths does little."""
_COMPARED_DEPTH = 3


class AtomTable:
    def __init__(self, body: Body, image: Image) -> None:
        self._body, self._image = body, image
        self.equations = Equations()
        self.bits = [Bits(body.stack_pointer, 0)]
        """For each atom, what it stands for."""
        self.unexplained = _unexplained(body)
        self._whole_phis = False
        self._found: dict[tuple[Op, int], Atom] = {}
        self._alike: dict[Hashable, Op] = {}
        self._by_value: dict[Op, list[tuple[Atom, int]]] = {}

    def of(self, op: Op, mask: int = -1) -> Atom:
        passed = []
        while (key := (op, mask := mask & ones(op.bits))) not in self._found:
            if not mask or self._is_public(op):
                self._found[key] = PUBLIC
            elif (same := renamed(op, mask) or self._first_alike(op, mask)) is None:
                self._add(op, mask)
            else:
                passed.append(key)
                op, mask = same
        self._found |= dict.fromkeys(passed, self._found[key])
        return self._found[key]

    def finish(self) -> dict[Op, Atoms]:
        """Follows each phi to its arguments. Returns, for each leaf and each mask, the atoms that depend on it."""
        # A loop that shifts a value would bring up new masks turn after turn, so only the first ones are kept apart.
        self._follow_phis({mask for op, mask in self.bits if op.kind is Kind.PHI})
        self._whole_phis = True
        self._follow_phis(None)
        changing = [1 << atom for atom in range(len(self.bits))]
        by_leaf: dict[Op, Atoms] = {}
        for atom in range(len(self.bits) - 1, PUBLIC, -1):
            for premise in self.equations.premises[atom]:
                changing[premise] |= changing[atom]
            leaf = self.bits[atom].op
            if leaf.kind is Kind.MASKED or not self.equations.premises[atom]:
                by_leaf[leaf] = by_leaf.get(leaf, 0) | changing[atom]
        return by_leaf

    def of_value(self, op: Op) -> list[tuple[Atom, int]]:
        """The leaves that are bits of this value, each with its mask."""
        return [(atom, mask) for atom, mask in self._by_value.get(op, ()) if not self.equations.premises[atom]]

    def _follow_phis(self, masks: set[int] | None) -> None:
        for atom, (op, mask) in enumerate(self.bits):  # which grows meanwhile
            if op.kind is Kind.PHI and not self.equations.premises[atom] and (masks is None or mask in masks):
                for arg in op.args:
                    self.of(arg, mask)

    def _is_public(self, op: Op) -> bool:
        if op.kind is Kind.LOAD and op.args[0].kind is Kind.ADDRESS:
            relocation = self._image.relocations.get(op.args[0].detail)
            return bool(relocation and relocation.is_slot) or self._image.is_read_only(op.args[0].detail, op.bits // 8)
        # The canary is out of scope.
        return op.kind in _CONSTANT or op is self._body.stack_pointer or is_canary(op)

    def _first_alike(self, op: Op, mask: int) -> Bits | None:
        """An earlier operation that computes the same, as when a test is repeated."""
        first = self._alike.setdefault(self._shape(op, _COMPARED_DEPTH), op)
        return None if first is op else Bits(first, mask)

    def _shape(self, op: Op, depth: int) -> Hashable:
        while op.kind is Kind.RESTORED or (op.kind is Kind.LOAD and len(op.args) == 2 and op.args[1].bits <= op.bits):
            op = op.args[1]
        vague = op.kind in (Kind.OPAQUE, Kind.MASKED) or op.detail in (FlagRule.RESULT, FlagRule.OTHER)
        if not depth or vague or not op.args or op.kind in _LEAVES or op in self.unexplained:
            return op
        detail = op.detail.value // 2 if op.kind is Kind.CONDITION and depth == _COMPARED_DEPTH else op.detail
        return op.kind, op.bits, detail, *(self._shape(arg, depth - 1) for arg in op.args)

    def _add(self, op: Op, mask: int) -> None:
        """Its premises get lower numbers than it does."""
        is_leaf = op.kind in _LEAVES or op in self.unexplained
        parts, backward = ([], Backward.NEVER) if is_leaf else equation(op, mask)
        if op.kind is Kind.PHI and self._whole_phis and mask != ones(op.bits):
            parts = [Bits(op)]
        given = [atom for part in parts if (atom := self.of(*part)) != PUBLIC]
        if not is_leaf and not given:
            self._found[op, mask] = PUBLIC
            return
        self._found[op, mask] = atom = len(self.bits)
        self.bits.append(Bits(op, mask))
        self.equations.premises.append(tuple(dict.fromkeys(given)))
        self.equations.add_rule(given, atom)
        for position, premise in enumerate(given if backward is not Backward.NEVER else ()):
            others = [] if backward is Backward.ALWAYS else given[:position] + given[position + 1 :]
            self.equations.add_rule([atom, *others], premise)
        siblings = self._by_value.setdefault(op, [])
        siblings.append((atom, mask))
        if len(siblings) > 1:
            self.equations.siblings |= dict.fromkeys((siblings[0][0], atom), siblings)


def _unexplained(body: Body) -> set[Op]:
    """Operations to be taken as leaves, which keeps a cipher's rounds out of the equations."""
    heights: dict[Op, int] = {}
    found = set()
    for node in body.nodes:
        for op in node.ops:
            kind, args = op.kind, op.args
            if kind is Kind.RESTORED or (kind is Kind.LOAD and len(args) == 2):
                height = heights.get(args[1], 0)
            elif kind is Kind.MASKED or (kind in (Kind.ADD, Kind.SUB) and args[1].kind is Kind.CONST):
                height = heights.get(args[0], 0)
            elif kind in _LEAVES or not op.bits:
                continue
            else:
                height = max([heights.get(arg, 0) for arg in args], default=0) + _MIXING.get(kind, 1)
            if height > _TALLEST or (kind is Kind.OPAQUE and op.detail.mnemonic.startswith(_FROM_NOWHERE)):
                found.add(op)
            else:
                heights[op] = height
    return found
