"""The `sni` checker: a wrong path transmits only what the right path reveals anyway."""

from analyses.findings import Verdict
from analyses.sni.program import KnowingProgram
from analyses.spectre import check as search

ASSUMPTIONS = (
    "Spectre, sni: an address or a branch's outcome on the right path is no secret, nor is where the library and the "
    "stack lie, or the library's read-only data. A loop that has an exit ends.",
)


def check(program: KnowingProgram) -> Verdict:
    verdict = search.check(program)
    verdict.assumptions += ASSUMPTIONS
    return verdict
