"""One function's knowledge in the paper's terms: by edge, by block, and as frontiers (definition 3, section 6.3).

The checker needs none of this, since it asks what is known at each point where a wrong path may begin.
"""

from collections.abc import Iterator

from analyses.sni.atoms import AtomTable
from analyses.sni.equations import PUBLIC, Atom, Atoms
from analyses.sni.knowledge import Paths
from analyses.sni.program import KnowingProgram
from analyses.sni.reduce import outline
from analyses.sni.symbolic import explore
from lifter import registers
from lifter.graphs import postorder
from lifter.ir import Kind, Node, Op

_TRANSMITTERS = {Kind.LOAD, Kind.STORE, Kind.LOAD_RANGE, Kind.STORE_RANGE, Kind.BRANCH, Kind.SWITCH}
_WIDTHS = {"": -1, "[0:32]": (1 << 32) - 1}


class Frontiers:
    def __init__(self, program: KnowingProgram, address: int, symbolic: bool | None = None) -> None:
        """By default it takes the symbolic step if the checker did."""
        library = program.library
        self.body = body = library.ssa(library.functions[address], watch=True)
        self._table = AtomTable(body, library.image)
        for value in {value: None for held in body.held.values() for _, value in _general(held)}:
            for mask in _WIDTHS.values():
                self._table.of(value, mask)
        self._outline = outline(library, body, program.secret_sites, self._table)
        symbolic = address in program.inference.paths if symbolic is None else symbolic
        paths = explore(body, self._outline) if symbolic else Paths()
        self._knowledge = program.inference.solve(address, self._outline, paths)
        self._last = {step.label: index for index, step in enumerate(self._outline.steps)}
        self._homes = {phi: node for node in body.nodes for phi in node.phis}

    def on_edge(self, value: Op, node: Node, after: Node) -> bool:
        """Everything is known on an edge that is never taken."""
        steps = self._outline.steps
        edges = [edge for edge in steps[self._last[node.label]].leaving if steps[edge.target].label == after.label]
        atom = self._table.of(value)
        return all(self._follows(atom, self._knowledge.on_edge.get(edge, -1), node) for edge in edges)

    def in_block(self, value: Op, node: Node, mask: int = -1) -> bool:
        return self._follows(self._table.of(value, mask), self._knowledge.at_end[self._last[node.label]], node)

    def frontier(self, value: Op) -> list[Node]:
        """The first blocks in which it is known."""
        knowing = {node for node in self.body.nodes[1:] if self.in_block(value, node)}
        return [node for node in self.body.nodes if node in knowing and not knowing.issuperset(node.predecessors)]

    def _follows(self, atom: Atom, known: Atoms, node: Node) -> bool:
        """A phi that is yet to come is known if all that it may stand for is, because the path is (section 5.2.2)."""

        def unknown_leaves(atom: Atom) -> list[Atom]:
            return [part for part in self._outline.equations.without(atom, ~known) if not known >> part & 1]

        def is_ahead(leaf: Atom) -> bool:
            return self._homes.get(self._table.bits[leaf].op, node).index > node.index

        def sources(leaf: Atom) -> list[Atom]:
            phi, mask = self._table.bits[leaf]
            args = phi.args if is_ahead(leaf) else []
            return [source for arg in args for source in unknown_leaves(self._table.of(arg, mask))]

        return all(map(is_ahead, postorder(unknown_leaves(atom), sources)))

    def notes(self) -> dict[int, str]:
        """By address: the registers known at the start of each block, and the frontier of what is transmitted."""
        notes: dict[int, list[str]] = {}
        for node in self.body.nodes[1:]:
            for first in self.body.function.blocks[node.label].instructions[:1]:
                notes[first.address] = [f"known: {' '.join(self._registers(node, first.address)) or 'nothing'}"]
            for op in node.ops:
                if op.kind in _TRANSMITTERS and self._table.of(op.args[0]) != PUBLIC:
                    blocks = " ".join(f"{block.label:#x}" for block in self.frontier(op.args[0]))
                    notes.setdefault(op.address, []).append(f"frontier: {blocks or 'none'}")
        return {address: "; ".join(dict.fromkeys(parts)) for address, parts in notes.items()}

    def _registers(self, node: Node, address: int) -> Iterator[str]:
        for location, value in _general(self.body.held[address]):
            widths = [suffix for suffix, mask in _WIDTHS.items() if self.in_block(value, node, mask)]
            if widths and location != registers.RSP:
                yield registers.NAMES[location] + widths[0]


def _general(held: dict[int, Op]) -> list[tuple[int, Op]]:
    return [(location, value) for location, value in held.items() if registers.GENERAL >> location & 1]
