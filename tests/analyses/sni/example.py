"""A few lines of assembly under the `sni` analysis, with blocks and values named by label and register."""

import re

from analyses.sni.check import check
from analyses.sni.frontier import Frontiers
from analyses.sni.program import add_knowledge
from analyses.spectre.plan import Before
from analyses.spectre.planner import plan_fences
from analyses.spectre.program import reduce_program
from lifter import registers
from lifter.elf import load_image
from lifter.library import lift
from tests.support.build import build_assembly

PRELUDE = """
.macro transmit value
    cmp byte ptr [\\value], 0
.endm
.globl f
.type f, @function
f:
"""


def knowing_program(path, leaks=()):
    library = lift(load_image(path.read_bytes()))
    return add_knowledge(reduce_program(library, library.functions, jobs=1), leaks)


class Example:
    """The text is the body of the export `f`, and then any helpers. A line may end in `# leaks`."""

    def __init__(self, text, symbolic=None):
        lines = [re.sub(r"^(\s*\w+:)?(.*)# leaks", rf"\1 leak{n}: \2", line) for n, line in enumerate(text.split("\n"))]
        self.built = build_assembly(PRELUDE + "\n".join(lines))
        self.labels = self.built.symbols
        self.program = knowing_program(self.built.path)
        self.frontiers = Frontiers(self.program, self.labels["f"], symbolic)
        self._nodes = {node.label: node for node in self.frontiers.body.nodes}

    def value(self, name):
        """`rax@B2` is what rax holds before the instruction with the label B2."""
        register, label = name.split("@")
        return self.frontiers.body.held[self.labels[label]][registers.NAMES.index(register)]

    def known_on(self, source, target, values):
        """Which of these values, by their keys, are known on the edge between two blocks."""
        ends = [self._nodes[self.labels[label]] for label in (source, target)]
        return {key for key, name in values.items() if self.frontiers.on_edge(self.value(name), *ends)}

    def frontier(self, name):
        return {self._block(node.label) for node in self.frontiers.frontier(self.value(name))}

    def fences(self):
        """Each as a label, a pair of labels for an edge, or `outer`."""
        found = set()
        for protection in plan_fences(self.program).values():
            found |= {"outer"} if protection.outer_fence else set()
            for point in protection.fences:
                found.add(self._block(point.address) if isinstance(point, Before) else tuple(map(self._block, point)))
        return found

    def assert_marked_lines_leak(self):
        marked = {address for label, address in self.labels.items() if label.startswith("leak")}
        assert {hex(leak.address) for leak in check(self.program).leaks} == set(map(hex, marked))

    def _block(self, address):
        names = [label for label, at in self.labels.items() if at == address and not label.startswith("leak")]
        return min(names, default=hex(address))
