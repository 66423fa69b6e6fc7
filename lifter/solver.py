"""The one fixpoint solver. An analysis gives only its lattice and its transfer function."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from heapq import heappop, heappush


class BudgetSpent(Exception):
    """No fixpoint within the bound. The caller must report the code as unknown."""


def settle[N: Hashable](
    order: Sequence[N], visit: Callable[[N], Iterable[N]], start: Iterable[N] | None = None, rounds: int = 1000
) -> None:
    """Visits pending nodes, earliest in `order` first, until none is left. `visit` returns those it made pending."""
    rank = {node: index for index, node in enumerate(order)}
    pending = sorted({rank[node] for node in (order if start is None else start)})
    queued = set(pending)
    for _ in range(rounds * (len(order) + 1)):
        if not pending:
            return
        index = heappop(pending)
        queued.remove(index)
        for node in visit(order[index]):
            if (index := rank[node]) not in queued:
                queued.add(index)
                heappush(pending, index)
    raise BudgetSpent


def solve[N: Hashable, S](
    order: Sequence[N],
    initial: Mapping[N, S],
    transfer: Callable[[N, S], Iterable[tuple[N, S]]],
    join: Callable[[N, S, S], S],
    rounds: int = 1000,
) -> dict[N, S]:
    """The state on arrival at each node that is reached.

    `transfer` gives the state along each edge out of a node, and `join(node, old, new)` merges it there, widening if
    the lattice needs that. For a backward analysis, reverse the order and the edges.
    """
    states = dict(initial)

    def visit(node: N) -> Iterable[N]:
        for target, state in transfer(node, states[node]):
            if target in states:
                state = join(target, states[target], state)
                if state == states[target]:
                    continue
            states[target] = state
            yield target

    settle(order, visit, initial, rounds)
    return states
