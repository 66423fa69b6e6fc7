"""SSA to outline. Declassiflow's theorem 1, for the transmitters of machine code.

An access reveals its address and a jump through a table its target. A branch reveals only its predicate, and what
follows from the way it went. The time of a division says too little to count, and so does a lookup by what may be a
secret, of which an attacker may see no more than the cache line. All of them transmit on a wrong path.
"""

from collections.abc import Collection

from analyses.findings import LeakKind
from analyses.sni.atoms import AtomTable
from analyses.sni.comparisons import Comparison, branch_comparison
from analyses.sni.equations import PUBLIC, Atom, as_set
from analyses.sni.outline import Call, Edge, Outline, Step
from analyses.spectre.canary import gives_up, is_canary_check
from analyses.spectre.facts import Input, stack_word
from analyses.spectre.pointers import input_of
from lifter import registers
from lifter.ir import Body, Condition, Kind, Node, Op, source_of
from lifter.library import Library
from lifter.ranges import Ranges

_MEMORY = {Kind.LOAD, Kind.LOAD_RANGE, Kind.STORE, Kind.STORE_RANGE}
_WHOLE, _LOW_HALF = (1 << 64) - 1, (1 << 32) - 1
_DEEPEST_INDEX = 6


def outline(library: Library, body: Body, secret_sites: Collection[int], table: AtomTable | None = None) -> Outline:
    """The instructions at `secret_sites` are known to depend on a secret."""
    return _Reducer(library, body, secret_sites, table or AtomTable(body, library.image)).run()


class _Reducer:
    def __init__(self, library: Library, body: Body, secret_sites: Collection[int], table: AtomTable) -> None:
        self.library, self.body, self.secret_sites, self.table = library, body, secret_sites, table
        self.instructions = {instruction.address: instruction for instruction in body.function.instructions()}
        self.ranges = Ranges(body)
        self.steps: list[Step] = []
        self.homes: dict[Op, Step] = {}
        self.results: dict[Op, Call] = {}

    def run(self) -> Outline:
        spans = {node: self._node(node) for node in self.body.nodes}
        edges = {
            node: [self._connect(spans[before][1], spans[node][0]) for before in node.predecessors] for node in spans
        }
        for node, (_, last) in spans.items():
            order = [spans[after][0] for after in node.successors]
            self.steps[last].leaving.sort(key=lambda edge: order.index(edge.target))
            if node.ops and node.ops[-1].kind is Kind.BRANCH:
                self._branch(node, self.steps[last])
        for leaf, atoms in self.table.finish().items():
            if leaf.kind in (Kind.PHI, Kind.RESULT):
                self.homes[leaf].changed_on_arrival |= atoms
            elif leaf.kind is Kind.MASKED:
                self.homes[leaf].masked |= atoms
                own = (atom for atom in registers.members(atoms) if self.table.bits[atom].op is leaf)
                self.homes[leaf].masks |= dict.fromkeys(own, leaf.address)
            elif leaf.kind is not Kind.ENTRY:
                self.homes[leaf].changed |= atoms
        for node, arriving in edges.items():
            for phi in node.phis:
                for edge, arg in zip(arriving, phi.args, strict=True):
                    edge.moves |= {atom: self.table.of(arg, mask) for atom, mask in self.table.of_value(phi)}
        for result, call in self.results.items():
            call.results[result.detail] = self.table.of_value(result)
        inputs = {input_of(leaf): self.table.of_value(leaf) for leaf in self.body.leaves if leaf.kind is Kind.ENTRY}
        unexplained = as_set([atom for op in self.table.unexplained for atom, _ in self.table.of_value(op)])
        complete = not (self.body.function.unknown or self.body.unknown)
        return Outline(self.steps, self.table.equations, inputs, unexplained, complete)

    def _connect(self, source: int, target: int) -> Edge:
        edge = Edge(source, target)
        self.steps[source].leaving.append(edge)
        self.steps[target].arriving.append(edge)
        return edge

    def _open(self, node: Node) -> Step:
        self.steps.append(Step(node.label, node.depth > 0))
        self.fenced = False
        return self.steps[-1]

    def _node(self, node: Node) -> tuple[int, int]:
        """Appends its steps, and returns the indices of the first and the last."""
        first, step = len(self.steps), self._open(node)
        self.homes |= dict.fromkeys(node.phis, step)
        for op in node.ops:
            kind = op.kind
            self.homes[op] = step
            if kind in _MEMORY:
                self._access(op)
            elif kind is Kind.FENCE:
                self.fenced = True
            elif kind is Kind.LATENCY:
                for arg in op.args:
                    self._transmit(LeakKind.SPECTRE_LATENCY, op, arg)
            elif kind is Kind.SWITCH or (kind is Kind.BRANCH and not is_canary_check(node)):
                self._reveal(op, self._transmit(LeakKind.SPECTRE_BRANCH, op, op.args[0]))
            elif kind is Kind.CALL:
                step.call = call = self._call(op)
                step = self._open(node)
                self._connect(len(self.steps) - 2, len(self.steps) - 1)
            elif kind is Kind.RESULT:
                self.results[op] = call
            elif kind is Kind.RESTORED:
                call.restored.add(op.detail)
            elif kind is Kind.RETURN:
                self._return(op)
        return first, len(self.steps) - 1

    def _transmit(self, kind: LeakKind, op: Op, operand: Op) -> Atom:
        atom = self.table.of(operand)
        if atom != PUBLIC and not self.fenced:
            self.steps[-1].transmits.setdefault(atom, []).append((kind, op.address))
        return atom

    def _reveal(self, op: Op, atom: Atom) -> None:
        if op.address not in self.secret_sites:
            self.steps[-1].reveals |= 1 << atom

    def _access(self, op: Op) -> None:
        atom = self._transmit(LeakKind.SPECTRE_ADDRESS, op, op.args[0])
        if atom != PUBLIC and not self._may_be_empty(op) and not (op.kind is Kind.LOAD and self._is_lookup(op.args[0])):
            self._reveal(op, atom)

    def _may_be_empty(self, access: Op) -> bool:
        if access.kind is Kind.LOAD or access.kind is Kind.STORE:
            return False
        length = access.args[-1]
        factors = length.args if length.kind is Kind.MUL else [length]
        return not all(factor.kind is Kind.CONST and factor.detail for factor in factors)

    def _is_lookup(self, address: Op, depth: int = _DEEPEST_INDEX) -> bool:
        """Whether it adds in a small number that comes from memory."""
        address = source_of(address)
        if address.kind is Kind.ADD and depth:
            return any(self._is_lookup(arg, depth - 1) for arg in address.args)
        found = self.ranges.of(address)
        return found.is_small_number and not found.up and self._is_from_memory(self.table.of(address))

    def _is_from_memory(self, atom: Atom) -> bool:
        leaves = (self.table.bits[leaf].op for leaf in self.table.equations.without(atom, -1))
        return any(leaf.kind is Kind.LOAD or leaf in self.table.unexplained for leaf in leaves)

    def _return(self, op: Op) -> None:
        self._transmit(LeakKind.SPECTRE_ADDRESS, op, op.args[0])
        clobbers = self.library.conventions[self.body.function.address].clobbers
        returned = zip(op.detail[1:], op.args[1:], strict=True)
        self.steps[-1].returns = {
            at: self.table.of(value) if _is_followed(at) else None for at, value in returned if clobbers >> at & 1
        }

    def _call(self, op: Op) -> Call:
        if op.detail.unwinds:
            return Call(None, {}, {})
        callees = self.library.callees(self.instructions[op.address])
        self._transmit(LeakKind.SPECTRE_ADDRESS, op, op.args[1])
        # The target reveals nothing that we could use: in the output, it is chosen from an outer and an inner entry.
        self._transmit(LeakKind.SPECTRE_BRANCH, op, op.args[0])
        places = (*op.detail.registers[1:], *map(stack_word, op.detail.stack_words))
        values: dict[Input, Op] = {
            at: value
            for at, value in zip(places, op.args[2:], strict=True)
            if (_is_followed(at) if callees.functions else at in registers.ARGUMENTS or at >= stack_word(0))
        }
        arguments = {
            at: [(self.table.of(value, mask), mask) for mask in (_WHOLE, _LOW_HALF)] for at, value in values.items()
        }
        return Call(callees, arguments, {at: value.detail for at, value in values.items() if value.kind is Kind.CONST})

    def _branch(self, node: Node, step: Step) -> None:
        branch = node.ops[-1]
        if is_canary_check(node):
            # In a memory-safe run it never fails.
            step.leaving = [
                edge for edge, after in zip(step.leaving, node.successors, strict=True) if not gives_up(after)
            ]
        elif branch.address not in self.secret_sites and (compared := branch_comparison(node)):
            for edge, holds in zip(step.leaving, (compared, compared.negated()), strict=True):
                self._outcome(edge, holds)

    def _outcome(self, edge: Edge, holds: Comparison) -> None:
        edge.reveals = 1 << self.table.of(holds.left, holds.settled_bits)
        left = self.table.of(holds.left, (1 << holds.bits) - 1)
        if isinstance(holds.right, Op):
            edge.compared = left, self.table.of(holds.right, (1 << holds.bits) - 1)
        else:
            edge.compared = left, PUBLIC
            if holds.relation is Condition.NE and self.table.bits[left].mask.bit_count() == 1 and holds.right == 0:
                edge.reveals |= 1 << left
        edge.equal = holds.relation is Condition.E


def _is_followed(at: Input) -> bool:
    """Vectors that cross a call hold a cipher's data, and are taken to be unknown."""
    return not registers.VECTORS >> at & 1
