"""A guess at how often each block and edge runs for one call of its function."""

from lifter.graphs import postorder
from lifter.ir import Body, Kind, Node

TRIPS = 8
"""For each loop."""
_RARELY = 1e-4
_DEEPEST = 4


def frequencies(body: Body) -> tuple[dict[Node, float], dict[tuple[Node, Node], float]]:
    exits = [node for node in body.nodes if node.ops and node.ops[-1].kind is Kind.RETURN]
    returning = set(postorder(exits, lambda node: node.predecessors))
    pads = {block.landing_pad for block in body.function.blocks.values()}

    def likelihood(node: Node, after: Node) -> float:
        if after.label in pads or (node in returning and after not in returning):
            return _RARELY
        return 1 if after.depth < node.depth else TRIPS - 1

    nodes: dict[Node, float] = {}
    edges: dict[tuple[Node, Node], float] = {}
    for node in body.nodes:
        arriving = sum(edges.get((before, node), 0) for before in node.predecessors) if node.index else 1
        nodes[node] = min(arriving * (TRIPS if node in body.loops else 1), TRIPS ** min(node.depth, _DEEPEST))
        shares = {after: likelihood(node, after) for after in node.successors}
        total = sum(shares.values())
        edges |= {(node, after): nodes[node] * share / total for after, share in shares.items()}
    return nodes, edges
