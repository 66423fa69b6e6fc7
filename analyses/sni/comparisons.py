"""A condition on the flags, read as a comparison of two numbers, and what its outcome gives away."""

from typing import NamedTuple

from lifter.ir import Condition, FlagRule, Kind, Node, Op

_C = Condition
_SWAPPED = {_C.E: _C.E, _C.NE: _C.NE, _C.B: _C.A, _C.AE: _C.BE, _C.L: _C.G, _C.GE: _C.LE}
_SWAPPED |= {swapped: relation for relation, swapped in _SWAPPED.items()}
_WITH_ZERO = {_C.E: _C.E, _C.NE: _C.NE, _C.S: _C.L, _C.NS: _C.GE}
_OF_SUM = {_C.E: _C.E, _C.NE: _C.NE, _C.B: _C.AE, _C.AE: _C.B}
"""`x + c` carries if `x` is at least `-c`."""


class Comparison(NamedTuple):
    left: Op
    relation: Condition
    right: Op | int
    bits: int

    def negated(self) -> "Comparison":
        return self._replace(relation=self.relation.negated)

    @property
    def deciding_bits(self) -> int:
        """The bits of either side that the outcome depends on."""
        everything = (1 << self.bits) - 1
        if isinstance(self.right, Op) or self.relation in (_C.E, _C.NE):
            return everything
        bound = self._bound(self.right) | 1 << self.bits - 1
        return everything & -(bound & -bound)

    @property
    def settled_bits(self) -> int:
        """The bits of the left side that can have only one value if the comparison holds."""
        everything = (1 << self.bits) - 1
        if isinstance(self.right, Op):
            return 0
        if self.relation is _C.E:
            return everything
        if self.relation in (_C.B, _C.BE):
            return everything & -(1 << (self._bound(self.right) - 1).bit_length())
        return 1 << self.bits - 1 if self.right == 0 and self.relation in (_C.L, _C.GE, _C.G) else 0

    def _bound(self, constant: int) -> int:
        """The least number on the upper side of an inequality."""
        return constant + (self.relation in (_C.BE, _C.A, _C.LE, _C.G))


def branch_comparison(node: Node) -> Comparison | None:
    """What holds if a node that ends in a two-way branch goes to its first successor."""
    is_branch = node.ops and node.ops[-1].kind is Kind.BRANCH and len(set(node.successors)) == len(node.successors) == 2
    return comparison(node.ops[-1].args[0]) if is_branch else None


def comparison(test: Op) -> Comparison | None:
    if test.kind is not Kind.CONDITION or test.args[0].kind is not Kind.FLAGS or len(set(test.args)) != 1:
        return None
    flags, relation = test.args[0], test.detail
    sides: list[Op | int] = [arg.detail % (1 << flags.bits) if arg.kind is Kind.CONST else arg for arg in flags.args]
    if flags.detail is FlagRule.SUB and relation in _SWAPPED:
        if isinstance(sides[0], Op):
            return Comparison(sides[0], relation, sides[1], flags.bits)
        return Comparison(flags.args[1], _SWAPPED[relation], sides[0], flags.bits)
    if flags.detail is FlagRule.ADD and relation in _OF_SUM and isinstance(sides[1], int) and sides[1]:
        return Comparison(flags.args[0], _OF_SUM[relation], (1 << flags.bits) - sides[1], flags.bits)
    if flags.detail in (FlagRule.LOGIC, FlagRule.RESULT) and relation in _WITH_ZERO:
        return Comparison(flags.args[0], _WITH_ZERO[relation], 0, flags.bits)
    if flags.detail is FlagRule.LOGIC and relation in _SWAPPED:
        return Comparison(flags.args[0], relation, 0, flags.bits)
    return None
