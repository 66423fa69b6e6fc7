"""The stack-canary comparison, which is out of scope: in a memory-safe run it always goes the same way."""

from lifter.ir import Kind, Node, Op

_CANARY_OFFSET = 0x28


def is_canary(op: Op) -> bool:
    if op.kind is not Kind.LOAD or op.args[0].kind is not Kind.ADD:
        return False
    base, offset = op.args[0].args
    return base.kind is Kind.THREAD and offset.kind is Kind.CONST and offset.detail == _CANARY_OFFSET


def is_canary_check(node: Node) -> bool:
    """Whether the branch that ends `node` compares the canary with a slot, and has a side that never returns."""
    test = node.ops[-1].args[0]
    compared = test.args[0].args if test.kind is Kind.CONDITION and test.args[0].kind is Kind.FLAGS else []
    if len(compared) == 1 and compared[0].kind is Kind.XOR:
        compared = compared[0].args
    return (
        len(compared) == 2
        and any(map(is_canary, compared))
        and any(value.kind is Kind.LOAD and not is_canary(value) for value in compared)
        and any(map(gives_up, node.successors))
    )


def gives_up(node: Node) -> bool:
    """Padding, or protection on the edge, may come first."""
    for _ in range(3):
        if len(node.successors) == 1 and all(op.kind in (Kind.FENCE, Kind.TRACK) for op in node.ops):
            node = node.successors[0]
    return not node.successors and bool(node.ops) and node.ops[-1].kind is Kind.CALL
