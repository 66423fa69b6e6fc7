"""The summary's lines about what the repairs cost."""

from analyses.timing.facts import Attacker
from lifter.library import Library
from lifter.listing import Function
from rewriter.timing.repair import TimingRepair, Work

_ITERATIONS = 8
"""What a loop is guessed to run."""
_SHARED_CACHE = (
    "total-time repairs hide secrets only from a stopwatch: they do not stop an attacker who shares the cache. "
    "Use --timing cache-line against one"
)


def cost_notes(original: Library, repair: TimingRepair) -> list[str]:
    notes = []
    for address, function in sorted(repair.functions.items()):
        growth = _instructions_run(repair.library, function) / _instructions_run(original, original.functions[address])
        work = "".join(f"{each}; " for each in _describe(repair.work[address]))
        notes.append(f"timing: {original.name(address)}: {work}roughly {growth:.1f} times the instructions")
    return notes


def cost_warnings(original: Library, repair: TimingRepair) -> list[str]:
    warnings = [_SHARED_CACHE] if repair.attacker is Attacker.TOTAL_TIME else []
    for address, work in sorted(repair.work.items()):
        for bound in sorted(work.trusted):
            warnings.append(
                f"{original.name(address)} is right only while its loop keeps to the policy's `loop_bound` of {bound}"
            )
    return warnings


def _describe(work: Work) -> list[str]:
    counted = ((work.scans, "lookup", "now make"), (work.preloads, "preload", "make"))
    return [
        f"{len(each)} {noun}{'s' * (len(each) > 1)} {verb}{'s' * (len(each) == 1)} {sum(each)} accesses"
        for each, noun, verb in counted
        if each
    ]


def _instructions_run(library: Library, function: Function) -> int:
    nodes = library.ssa(function).nodes[1:]
    return sum(len(function.blocks[node.label].instructions) * int(_ITERATIONS**node.depth) for node in nodes)
