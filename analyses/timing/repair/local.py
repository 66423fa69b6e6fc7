"""What a function does whoever calls it. The policy says nothing of calls from the entry points that it leaves out."""

from analyses.policy import Policy
from analyses.timing.contracts import Contracts
from analyses.timing.facts import FunctionFacts
from analyses.timing.objects import Objects
from analyses.timing.placement import FIXED, Accesses, Placement, own_placement
from analyses.timing.session import Session
from analyses.timing.values import FRAME, UNKNOWN, address_of
from lifter.library import Library
from lifter.solver import BudgetSpent


def facts_for_any_caller(library: Library, function: int) -> FunctionFacts | None:
    """The analysis with arbitrary arguments and no secrets. None if it does not get through."""
    session = Session(library, Contracts(library, Policy({})))
    try:
        summary, _ = session.enter(function, Objects(session.tables, None), {}, address_of(FRAME), {}, False)
    except BudgetSpent:
        return None

    def locate(base: int) -> Placement:
        return own_placement(summary.visit, base) or {FIXED[UNKNOWN]: (0, 0, 0)}

    accesses = Accesses(library.image, [(summary.visit, locate)])
    return None if summary.visit.unknown else FunctionFacts(summary.visit.reached, accesses)
