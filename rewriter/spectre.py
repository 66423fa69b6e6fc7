"""Carries out `sct` protection."""

from analyses.spectre.planner import plan_fences
from analyses.spectre.program import Program
from rewriter.additions import Additions, Copy
from rewriter.fences import apply_fences


def protect(program: Program, repair: str, additions: Additions, jobs: int) -> tuple[dict[int, Copy], str]:
    """The copies, and a line for the summary."""
    plan = plan_fences(program)
    copies = {address: apply_fences(program.library.functions[address], plan[address]) for address in plan}
    inner, outer = sum(len(part.fences) for part in plan.values()), sum(part.outer_fence for part in plan.values())
    return copies, f"Spectre: {inner:,} fences in code and {outer:,} at entries, in {len(copies):,} functions."
