"""One function as the planners see it, and how they decline."""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property

from analyses.timing.flow import Flow
from lifter.graphs import postorder
from lifter.ir import Kind, Node, Op, Slot
from lifter.library import Library
from lifter.listing import Function
from lifter.registers import RSP


class Unrepairable(Exception):
    """A leak stays open. The message is the reason that the user reads."""


class Subject:
    def __init__(self, library: Library, function: Function, outsider: str | None = None) -> None:
        self.library, self.function = library, function
        self.outsider = outsider
        """An entry point outside the policy that reaches the function. The analysis says nothing of those calls."""
        self.body = library.ssa(function, watch=True)
        self.flow = Flow(self.body)
        self.nodes = {node.label: node for node in self.body.nodes}
        self.instructions = {each.address: each for each in function.instructions()}
        self.node_of = {
            each.address: node for node in self.body.nodes[1:] for each in function.blocks[node.label].instructions
        }

    def edited(self, function: Function) -> "Subject":
        return Subject(self.library, function, self.outsider)

    @cached_property
    def memory_ops(self) -> dict[int, list[Op]]:
        found = defaultdict(list)
        for op in self.body.ops():
            if op.kind in (Kind.LOAD, Kind.STORE, Kind.LOAD_RANGE, Kind.STORE_RANGE):
                found[op.address].append(op)
        return dict(found)

    def stack_at(self, address: int) -> Slot:
        return self.body.frame[self.body.held[address][RSP]]

    def first(self, node: Node) -> int:
        return self.function.blocks[node.label].instructions[0].address

    def last(self, node: Node) -> int:
        return self.function.blocks[node.label].instructions[-1].address

    def dominators(self, node: Node) -> list[Node]:
        """From the entry block down to the node itself."""
        return [each for each in self.body.nodes[1 : node.index + 1] if self.flow.dominates(each, node)]

    def require_all_callers_known(self, what: str) -> None:
        if self.outsider:
            raise Unrepairable(depends_on_caller(what, self.outsider))


def depends_on_caller(what: str, outsider: str) -> str:
    return f"{what} depends on the caller, and the policy does not list {outsider}"


def outsiders(library: Library, listed: Collection[int]) -> dict[int, str]:
    """For each function that can be reached without passing a `listed` one, an entry point from which it can."""
    found: dict[int, str] = {}

    def onwards(address: int) -> list[int]:
        return [each for each in library.called_by(address) if each not in listed and each not in found]

    for entry in sorted(library.entries & library.functions.keys()):
        if entry not in listed and entry not in found:
            found |= dict.fromkeys(postorder([entry], onwards), library.name(entry))
    return found
