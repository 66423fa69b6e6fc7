"""The functions in scope as skeletons, with what only their callers can tell about them."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from analyses.spectre.facts import INPUTS, stack_word
from analyses.spectre.flow import FlowGraph, doubt_about
from analyses.spectre.reach import Site, summarise
from analyses.spectre.reduce import reduce
from analyses.spectre.skeleton import CallSite, Skeleton
from analyses.spectre.summary import Summary
from lifter import registers
from lifter.graphs import postorder
from lifter.library import Library
from lifter.parallel import parallel_map
from lifter.solver import settle

_POINTERS = (*registers.members(registers.GENERAL & ~(1 << registers.RSP)), *range(stack_word(0), INPUTS))


@dataclass(slots=True)
class Program:
    library: Library
    skeletons: dict[int, Skeleton]
    order: list[int]
    """Callees first."""
    callees: dict[int, list[int]]
    callers: dict[int, set[int]]
    untrusted: dict[int, int]
    """For each function, a bit for each argument that some caller cannot vouch for as a pointer."""
    jobs: int
    masks_last: ClassVar[bool] = True
    """Whether a masked value stays safe on a wrong path that begins later."""

    def graph(self, address: int, summaries: Mapping[int, Summary]) -> FlowGraph:
        return FlowGraph(self.skeletons[address], summaries)

    def edited(self, library: Library, changed: Container[int]) -> "Program":
        """The same analysis of a library in which some functions have changed."""
        unchanged = {address: skeleton for address, skeleton in self.skeletons.items() if address not in changed}
        return reduce_program(library, self.skeletons, self.jobs, unchanged)

    def summarise(self, graph: FlowGraph, fences: Collection[Site]) -> Summary:
        address = graph.skeleton.address
        clobbers = self.library.conventions[address].clobbers
        return summarise(graph, clobbers, self.untrusted[address], fences, called=bool(self.callers[address]))


def reduce_program(
    library: Library, scope: Iterable[int], jobs: int, known: dict[int, Skeleton] | None = None
) -> Program:
    """`known` are skeletons that need not be made again."""
    skeletons = dict(known or {})
    missing = sorted(set(scope) - skeletons.keys())
    made = parallel_map(
        lambda address: reduce(library, library.ssa(library.functions[address], masks=True)), missing, jobs
    )
    skeletons = dict(sorted((skeletons | dict(zip(missing, made, strict=True))).items()))
    callees = {address: sorted({callee for _, callee in _calls(skeleton)}) for address, skeleton in skeletons.items()}
    callers: dict[int, set[int]] = {address: set() for address in skeletons}
    for address, targets in callees.items():
        for target in targets:
            callers[target].add(address)
    order = postorder(skeletons, callees.__getitem__)
    return Program(library, skeletons, order, callees, callers, _untrusted(skeletons, order[::-1]), jobs)


def _calls(skeleton: Skeleton) -> Iterator[tuple[CallSite, int]]:
    for segment in skeleton.segments:
        if segment.call and segment.call.callees:
            yield from ((segment.call, callee) for callee in segment.call.callees.functions)


def _untrusted(skeletons: dict[int, Skeleton], order: list[int]) -> dict[int, int]:
    untrusted = dict.fromkeys(order, 0)
    used = {address: set(skeleton.inputs.values()).intersection(_POINTERS) for address, skeleton in skeletons.items()}

    def visit(address: int) -> Iterator[int]:
        for call, callee in _calls(skeletons[address]):
            for pointer in used[callee]:
                if not untrusted[callee] >> pointer & 1:
                    doubt = doubt_about(call, pointer)
                    if doubt is True or (doubt is not False and untrusted[address] >> doubt & 1):
                        untrusted[callee] |= 1 << pointer
                        yield callee

    settle(order, visit)
    return untrusted
