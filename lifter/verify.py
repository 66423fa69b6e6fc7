"""The invariants of the SSA form, checked."""

from collections.abc import Iterator

from lifter.ir import START, Body, Kind, Node, Op
from lifter.solver import solve

_ARITY = {
    **dict.fromkeys((Kind.ADD, Kind.SUB, Kind.MUL, Kind.AND, Kind.OR, Kind.XOR), (2,)),
    **dict.fromkeys((Kind.SHL, Kind.SHR, Kind.SAR, Kind.ROL, Kind.INSERT, Kind.STORE), (2,)),
    **dict.fromkeys((Kind.LOW, Kind.EXTEND, Kind.RESULT, Kind.BRANCH, Kind.SWITCH), (1,)),
    Kind.LOAD: (1, 2),
    Kind.LOAD_RANGE: (2,),
    Kind.RESTORED: (2,),
    Kind.SELECT: (3,),
    Kind.STORE_RANGE: (3,),
    Kind.FENCE: (0,),
}


def violations(body: Body) -> list[str]:
    return [f"{body.function.address:#x}: {message}" for message in (*_graph(body), *_operations(body))]


def _graph(body: Body) -> Iterator[str]:
    if body.nodes[0].label != START or body.nodes[0].predecessors or body.nodes[0].ops:
        yield "the first node is not an empty start"
    for node in body.nodes:
        if any(after.predecessors.count(node) != node.successors.count(after) for after in node.successors):
            yield f"the edges out of {node.label:#x} are not mirrored"
        if node.index and not any(before.index < node.index for before in node.predecessors):
            yield f"{node.label:#x} is out of reverse postorder"
        if any(op.kind in (Kind.BRANCH, Kind.SWITCH, Kind.RETURN) for op in node.ops[:-1]):
            yield f"{node.label:#x} goes on after a transfer of control"
        if node.ops and node.ops[-1].kind is Kind.BRANCH and len(node.successors) != 2:
            yield f"the branch that ends {node.label:#x} does not have two successors"


def _operations(body: Body) -> Iterator[str]:
    dominators = solve(
        body.nodes,
        {body.nodes[0]: 0},
        lambda node, above: ((after, above | 1 << node.index) for after in node.successors),
        lambda _, old, new: old & new,
    )
    defined: dict[Op, tuple[Node, int]] = dict.fromkeys(body.leaves, (body.nodes[0], -1))
    for node in body.nodes:
        defined |= dict.fromkeys(node.phis, (node, -1))
        defined |= {op: (node, position) for position, op in enumerate(node.ops)}

    def available(value: Op, node: Node, position: int) -> bool:
        home, at = defined.get(value, (None, 0))
        return home is not None and (at < position if home is node else bool(dominators[node] >> home.index & 1))

    for node in body.nodes[1:]:
        addresses = {instruction.address for instruction in body.function.blocks[node.label].instructions}
        for phi in node.phis:
            if len(phi.args) != len(node.predecessors):
                yield f"{phi} does not have one argument for each predecessor"
            elif not all(available(arg, at, len(at.ops)) for arg, at in zip(phi.args, node.predecessors, strict=True)):
                yield f"{phi} takes a value that its predecessor does not have"
        for position, op in enumerate(node.ops):
            if op.address not in addresses:
                yield f"{op} is tied to no instruction of its block"
            if len(op.args) not in _ARITY.get(op.kind, (len(op.args),)):
                yield f"{op} has {len(op.args)} arguments"
            if not all(available(arg, node, position) for arg in op.args):
                yield f"{op} uses a value whose definition does not dominate it"
