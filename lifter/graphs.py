"""Orders and loops of a directed graph."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence


def postorder[N: Hashable](roots: Iterable[N], successors: Callable[[N], Iterable[N]]) -> list[N]:
    """Each reachable node after its successors, cycles apart."""
    seen: set[N] = set()
    order = []
    for root in roots:
        stack = [] if root in seen else [(root, iter(successors(root)))]
        seen.add(root)
        while stack:
            node, remaining = stack[-1]
            for successor in remaining:
                if successor not in seen:
                    seen.add(successor)
                    stack.append((successor, iter(successors(successor))))
                    break
            else:
                order.append(node)
                stack.pop()
    return order


def loops[N: Hashable](order: Sequence[N], predecessors: Mapping[N, Sequence[N]]) -> dict[N, set[N]]:
    """By header, the nodes on a way back to it that stays behind it in `order`, a reverse postorder."""
    rank = {node: index for index, node in enumerate(order)}
    found = {}
    for header in order:
        first = rank[header]
        stack = [latch for latch in predecessors[header] if rank[latch] >= first]
        if stack:
            found[header] = body = {header}
            while stack:
                node = stack.pop()
                if node not in body and rank[node] > first:
                    body.add(node)
                    stack += predecessors[node]
    return found


def waves[N: Hashable](
    order: Sequence[N], successors: Mapping[N, Iterable[N]], predecessors: Mapping[N, Iterable[N]]
) -> list[list[list[N]]]:
    """The strongly connected components, in groups that lead only to earlier groups. `order` is a postorder."""
    rank = {node: index for index, node in enumerate(order)}
    left = set(order)
    components = []
    for root in reversed(order):
        if root in left:
            components.append(postorder([root], lambda node: left.intersection(predecessors[node])))
            left.difference_update(components[-1])
    level: dict[N, int] = {}
    found: dict[int, list[list[N]]] = {}
    for component in reversed(components):
        height = max((level.get(after, -1) for node in component for after in successors[node]), default=-1) + 1
        level |= dict.fromkeys(component, height)
        found.setdefault(height, []).append(sorted(component, key=rank.__getitem__))
    return [found[height] for height in sorted(found)]
