"""The functions in scope, each with what the right path reveals in it.

Callees come first, to tell their callers what they are bound to reveal. Then callers come first, to tell a function
that cannot be entered from outside what all of them know about its arguments.
"""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import ClassVar

from analyses.findings import Leak, LeakKind
from analyses.sni.calls import Disclosure, KnownBits, disclosure, effect, known_bits, within
from analyses.sni.equations import NOTHING, Atoms
from analyses.sni.exposure import ExposureGraph
from analyses.sni.knowledge import Effect, Knowledge, Paths
from analyses.sni.outline import Outline
from analyses.sni.reduce import outline
from analyses.sni.symbolic import explore, is_worth_asking
from analyses.spectre.flow import FlowGraph
from analyses.spectre.program import Program
from analyses.spectre.summary import Summary
from lifter.library import Library
from lifter.parallel import parallel_map
from lifter.solver import settle


@dataclass(slots=True)
class KnowingProgram(Program):
    outlines: dict[int, Outline]
    inference: "Inference"
    secret_sites: set[int]
    masks_last: ClassVar[bool] = False

    def graph(self, address: int, summaries: Mapping[int, Summary]) -> FlowGraph:
        knowledge = self.inference.knowledge[address]
        return ExposureGraph(self.skeletons[address], summaries, self.outlines[address], knowledge)

    def edited(self, library: Library, changed: Container[int]) -> "KnowingProgram":
        return _knowing(Program.edited(self, library, changed), self.secret_sites, self)


def add_knowledge(program: Program, leaks: Iterable[Leak], earlier: Program | None = None) -> KnowingProgram:
    """`leaks` are the timing checker's. What has not been edited since an `earlier` program is not reduced again."""
    secret_sites = {leak.address for leak in leaks if leak.kind in (LeakKind.SECRET_ADDRESS, LeakKind.SECRET_BRANCH)}
    return _knowing(program, secret_sites, earlier)


def _knowing(program: Program, secret_sites: set[int], earlier: Program | None) -> KnowingProgram:
    library = program.library
    outlines, paths = {}, {}
    if isinstance(earlier, KnowingProgram):
        same = {at for at, skeleton in program.skeletons.items() if earlier.skeletons.get(at) is skeleton}
        outlines = {at: found for at, found in earlier.outlines.items() if at in same}
        paths = {at: found for at, found in earlier.inference.paths.items() if at in same}
    missing = [address for address in program.skeletons if address not in outlines]
    made = parallel_map(
        lambda at: outline(library, library.ssa(library.functions[at], masks=True), secret_sites), missing, program.jobs
    )
    outlines |= zip(missing, made, strict=True)
    shared = {part.name: getattr(program, part.name) for part in fields(Program)}
    inference = Inference(program, outlines, paths)
    return KnowingProgram(**shared, outlines=outlines, inference=inference, secret_sites=secret_sites)


class Inference:
    def __init__(self, program: Program, outlines: dict[int, Outline], paths: dict[int, Paths]) -> None:
        self._program, self._outlines, self.paths = program, outlines, paths
        self.knowledge: dict[int, Knowledge] = {}
        self._disclosures: dict[int, Disclosure] = {}
        self._given: dict[int, KnownBits] = {}
        self._passed: dict[int, dict[tuple[int, int], KnownBits]] = {address: {} for address in outlines}
        """For each function, by caller and step, what is known of its arguments."""
        # Both start from knowing nothing and only learn, so recursion proves nothing from itself.
        settle(program.order, self._upwards)
        for address in program.order:
            list(self._pass_on(address))
        settle(program.order[::-1], self._downwards)

    def solve(self, address: int, outline: Outline, paths: Paths) -> Knowledge:
        given: Atoms = NOTHING
        for at, bits in self._given.get(address, {}).items():
            given |= within(outline.inputs.get(at, []), bits)
        return Knowledge(outline, self._effects(outline), paths, given)

    def _effects(self, outline: Outline) -> dict[int, Effect]:
        return {index: effect(step.call, self._disclosures) for index, step in enumerate(outline.steps) if step.call}

    def _solve(self, address: int) -> Knowledge:
        outline, library = self._outlines[address], self._program.library
        knowledge = self.solve(address, outline, self.paths.get(address, Paths()))
        if address not in self.paths and is_worth_asking(outline, knowledge):
            self.paths[address] = paths = explore(library.ssa(library.functions[address]), outline)
            knowledge = self.solve(address, outline, paths) if paths != Paths() else knowledge
        self.knowledge[address] = knowledge
        return knowledge

    def _upwards(self, address: int) -> set[int]:
        outline, old = self._outlines[address], self._disclosures.get(address)
        self._disclosures[address] = disclosure(outline, self._effects(outline), self._solve(address))
        return self._program.callers[address] if self._disclosures[address] != old else set()

    def _downwards(self, address: int) -> Iterator[int]:
        if address in self._program.library.entries or not self._passed[address]:
            return
        given = dict.fromkeys(self._outlines[address].inputs, -1)
        for passed in self._passed[address].values():
            given = {at: bits & passed[at] for at, bits in given.items() if passed.get(at)}
        if given != self._given.get(address, {}):
            self._given[address] = given
            self._solve(address)
            yield from self._pass_on(address)

    def _pass_on(self, address: int) -> Iterator[int]:
        for index, step in enumerate(self._outlines[address].steps):
            if step.call and step.call.callees:
                known = self.knowledge[address].at_end[index]
                passed = {at: known_bits(pieces, known) for at, pieces in step.call.arguments.items()}
                for callee in step.call.callees.functions:
                    self._passed[callee][address, index] = passed
                    yield callee
