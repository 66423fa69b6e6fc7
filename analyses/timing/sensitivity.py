"""Which instructions a secret can reach: SC-Eliminator's sensitivity analysis (section 4.1), on machine code.

Each policy function is interpreted on abstract values, through every call and every CPU variant, once for each distinct
input. It is sound because every transfer function covers all concrete results, each loop runs to a fixpoint, and a
result is reused only for a call that the callee could not tell from the one analysed. What it takes on trust is that
the code is memory-safe; docs/timing.md spells that out. Code that it cannot follow, or a spent budget, is `unknown`.
"""

import gc
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import batched, chain

from analyses.policy import Policy
from analyses.timing.collect import Collector
from analyses.timing.contracts import Contracts
from analyses.timing.entry import Application, Run
from analyses.timing.facts import Sensitivity
from analyses.timing.session import BUDGET, Session
from lifter.library import Library
from lifter.listing import Function
from lifter.parallel import parallel_map
from lifter.solver import BudgetSpent

_GROUPS = 2
"""Policy functions in one group share results. The number is fixed so that `jobs` cannot change a verdict."""
_SMALLEST_GROUP = 8
_RECURSION_LIMIT = 10_000
_ALLOCATIONS_BETWEEN_COLLECTIONS = 500_000


type EarlierRuns = dict[str, tuple[Run | None, dict[int, Function]]]
"""By policy function: its result, and the code that gave it."""


def trace_secrets(
    library: Library,
    policy: Policy,
    jobs: int = 1,
    only: Collection[int] | None = None,
    earlier: EarlierRuns | None = None,
) -> Sensitivity:
    """`only` restricts it to the policy functions at those addresses.

    `earlier` is kept up to date over the edits of one library, and spares the functions that run no edited code.
    """
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))  # each nested call or loop takes a few frames
    contracts = Contracts(library, policy)
    addresses = {symbol.name: symbol.address for symbol in policy.symbols(library.image)}
    names = sorted(name for name in policy.functions if only is None or addresses[name] in only)

    def analyse(group: tuple[str, ...]) -> list[Run | None]:
        session = Session(library, contracts)
        with _rare_collections():
            return [_run(session, policy, name) for name in group]

    earlier = {} if earlier is None else earlier
    for name in [name for name, (_, code) in earlier.items() if not code.items() <= library.functions.items()]:
        del earlier[name]
    stale = [name for name in names if name not in earlier]
    groups = list(batched(stale, max(len(stale) // _GROUPS + 1, _SMALLEST_GROUP)))
    for name, run in zip(stale, chain.from_iterable(parallel_map(analyse, groups, jobs)), strict=True):
        entered = run.entered if run else library.reachable([addresses[name]])
        earlier[name] = run, {address: library.functions[address] for address in entered}
    runs = {name: earlier[name][0] for name in names}
    found = Collector(library, contracts, {name: run for name, run in runs.items() if run}).collect()
    found.unknown |= {addresses[name]: "the timing analysis spent its budget" for name, run in runs.items() if not run}
    return found


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Nearly all that the analysis keeps is alive, and searching it for cycles would take a third of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _run(session: Session, policy: Policy, name: str) -> Run | None:
    session.left = BUDGET
    try:
        return Application(session, policy, policy.functions[name]).run()
    except BudgetSpent:
        return None
