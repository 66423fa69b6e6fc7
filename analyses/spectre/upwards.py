"""Summarises a whole program, callees first, with independent functions in parallel."""

from collections.abc import Callable

from analyses.spectre.program import Program
from analyses.spectre.summary import FROM_CALLER, Summary
from lifter.graphs import waves
from lifter.parallel import workers
from lifter.solver import settle

type Summaries = dict[int, Summary]
type Visit[R] = Callable[[int, Summaries, R | None], tuple[Summary, R]]
"""From a function, its callees' summaries and, under recursion, its own last result."""

_WORTH_WORKERS = 2000
"""In segments."""


def upwards[R](program: Program, visit: Visit[R]) -> tuple[Summaries, dict[int, R]]:
    def solve(task: tuple[list[int], Summaries]) -> dict[int, tuple[Summary, R]]:
        cycle, known = task
        results: dict[int, R] = {}

        def again(address: int) -> set[int]:
            summary, results[address] = visit(address, known, results.get(address))
            return program.callers[address].intersection(cycle) if _record(known, address, summary) else set()

        settle(cycle, again)
        return {address: (known[address], results[address]) for address in cycle}

    def size(functions: list[int]) -> int:
        return sum(len(program.skeletons[address].segments) for address in functions)

    summaries: Summaries = {}
    results: dict[int, R] = {}
    with workers(solve, program.jobs if size(program.order) > _WORTH_WORKERS else 1) as solve_all:
        for wave in waves(program.order, program.callees, program.callers):
            tasks = [
                (cycle, {at: summaries[at] for address in cycle for at in program.callees[address] if at in summaries})
                for cycle in sorted(wave, key=size, reverse=True)
            ]
            for solved in solve_all(tasks):
                for address, (summary, result) in solved.items():
                    summaries[address], results[address] = summary, result
    return summaries, results


def _record(summaries: Summaries, address: int, summary: Summary) -> bool:
    """Says whether callers need another look. A summary only grows, so that recursion settles."""
    summary.requires &= FROM_CALLER
    old = summaries.get(address)
    summaries[address] = summary if old is None else old.joined(summary)
    return summaries[address] != old
