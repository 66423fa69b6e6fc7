"""What is true of a function in every calling context, worked out once."""

from collections import defaultdict
from collections.abc import Callable, Container
from functools import cached_property

from analyses.timing.arithmetic import BINARY
from analyses.timing.conditions import Comparison, Test, comparison
from analyses.timing.demand import Demand
from analyses.timing.flow import Flow
from analyses.timing.objects import MARGIN
from analyses.timing.values import THREAD, Value, address_of, constant, library_address
from lifter.graphs import postorder
from lifter.ir import Body, FlagRule, Kind, Op, Slot, source_of
from lifter.registers import ARGUMENTS, RSP, Location

FOLLOWS_OPERAND = {Kind.ADD, Kind.SUB, Kind.AND, Kind.SHL, Kind.SHR, Kind.MUL, Kind.LOW, Kind.EXTEND}
_CANARY = 0x28


def is_canary(op: Op) -> bool:
    if op.kind is not Kind.LOAD:
        return False
    parts = {(part.kind, part.detail) for part in op.args[0].args}
    return op.args[0].kind is Kind.ADD and parts == {(Kind.THREAD, None), (Kind.CONST, _CANARY)}


def called_pointer(call: Op) -> tuple[Op, dict[int, int]]:
    """A hardened call swaps a function's address for its copy's. Gives the pointer before, and the originals."""
    target = source_of(call.args[0])
    originals: dict[int, int] = {}
    while target.kind is Kind.SELECT and target.args[1].kind is Kind.ADDRESS:
        compared = [operand for flags in target.args[0].args for operand in flags.args if operand.kind is Kind.ADDRESS]
        if compared:
            originals[target.args[1].detail] = compared[0].detail
        target = source_of(target.args[2])
    return target, originals


def is_reload(op: Op) -> bool:
    """Of a spill that nothing can have overwritten, or of a register that a callee saved."""
    return len(op.args) == 2 and (op.kind is Kind.LOAD or op.kind is Kind.RESTORED)


def only_source(phi: Op, opaque: Container[Op] = ()) -> Op | None:
    """The one value that a web of phis and spills passes round, as when a loop saves and restores a register."""

    def passed(op: Op) -> list[Op]:
        return [source_of(arg) for arg in op.args] if op.kind is Kind.PHI and op not in opaque else []

    sources = [op for op in postorder([phi], passed) if not passed(op)]
    return sources[0] if len(sources) == 1 else None


class Program:
    def __init__(self, body: Body, demands: dict[Op, Demand]) -> None:
        self.body, self.demands = body, demands
        self.flow = Flow(body)
        self.instructions = {instruction.address: instruction for instruction in body.function.instructions()}
        self.constants = {leaf: value for leaf in body.leaves if (value := _leaf_value(leaf))}
        entries = [leaf for leaf in body.leaves if leaf.kind is Kind.ENTRY]
        self.stack_arguments = [leaf for leaf in entries if isinstance(leaf.detail, Slot)]
        self.registers: dict[Location, Op] = {
            leaf.detail: leaf for leaf in entries if not isinstance(leaf.detail, Slot) and leaf.detail != RSP
        }
        self.anchors = {place.anchor for place in body.frame.values()} - {body.stack_pointer}
        """Stack pointers that came from realigning or from `alloca`. Each starts an object of its own."""
        self.frame_bias = MARGIN - min(place.offset for place in body.frame.values())
        self.call_targets = {called_pointer(op)[0] for op in self.flow.home if op.kind is Kind.CALL}
        self.steps = {node: [(op, self._rule(op)) for op in node.ops] for node in body.nodes}
        self.summands: dict[Op, list[Op]] = {}
        """Of the addresses met so far."""
        self._comparisons: dict[Test, Comparison | None] = {}

    def argument(self, index: int) -> Op | None:
        """An integer argument, if the function uses it."""
        if index < len(ARGUMENTS):
            return self.registers.get(ARGUMENTS[index])
        offset = 8 * (index - len(ARGUMENTS) + 1)
        return next((leaf for leaf in self.stack_arguments if leaf.detail.offset == offset), None)

    def _rule(self, op: Op) -> Callable[[Value, Value, int], Value] | None:
        """For plain arithmetic, which is most of the code."""
        moves_stack = op in self.anchors or (op in self.body.frame and op.args[-1].kind is not Kind.CONST)
        return None if moves_stack else BINARY.get(op.kind)

    def only_store(self, load: Op) -> Op | None:
        """For a load from a slot: a store to it that comes first on every path, with no other after it."""
        if load.kind is not Kind.LOAD or load.detail is None or is_reload(load):
            return None
        flow = self.flow
        stores = [op for op in flow.home if op.kind is Kind.STORE and op.detail == load.detail]
        for store in stores:
            home = flow.home[store]
            later = [op for op in (*stores, load) if op is not store and flow.dominates(home, flow.home[op])]
            if store.bits == load.bits == 64 and home is not flow.home[load] and later == [load]:
                return store
        return None

    def comparison(self, test: Test) -> Comparison | None:
        if test not in self._comparisons:
            self._comparisons[test] = comparison(test, self.results)
        return self._comparisons[test]

    @cached_property
    def only_jumps(self) -> bool:
        """Whether it hands its arguments to one other function, and does nothing else."""
        ops = [op for op in self.flow.home if op.kind not in (Kind.FENCE, Kind.RESULT, Kind.RESTORED, Kind.RETURN)]
        if len(ops) != 1 or ops[0].kind is not Kind.CALL or not ops[0].detail.tail:
            return False
        target, *arguments = ops[0].args
        passed = zip(ops[0].detail.registers, arguments, strict=False)
        return target.kind is Kind.ADDRESS and all(arg.kind is Kind.ENTRY and arg.detail == at for at, arg in passed)

    @cached_property
    def results(self) -> dict[Op, Op]:
        """For the flags of an addition or subtraction, the operation that gives its result."""
        sums = {(op.address, op.kind.name): op for op in self.flow.home if op.kind in (Kind.ADD, Kind.SUB)}
        flags = (op for op in self.flow.home if op.kind is Kind.FLAGS and op.detail in (FlagRule.ADD, FlagRule.SUB))
        paired = ((op, sums.get((op.address, op.detail.name))) for op in flags)
        return {op: result for op, result in paired if result and result.args == op.args and result.bits == op.bits}

    @cached_property
    def followers(self) -> dict[Op, list[Op]]:
        """The users of each value that are worth working out again when a branch says more about it."""
        found = defaultdict(list)
        for op in self.flow.home:
            if is_reload(op):
                found[op.args[1]].append(op)
            elif op.kind in FOLLOWS_OPERAND and op.args[0].kind is not Kind.CONST and op not in self.anchors:
                found[op.args[0]].append(op)
        return dict(found)


def _leaf_value(leaf: Op) -> Value | None:
    match leaf.kind:
        case Kind.CONST:
            return constant(leaf.detail)
        case Kind.ADDRESS:
            return library_address(leaf.detail)
        case Kind.THREAD:
            return address_of(THREAD, 0, 64)
    return None
