"""Comparisons in which the secrets cancel. A compiler may count a loop as `counter + i != counter + n`."""

from collections.abc import Collection

from analyses.timing.flow import Divergence, Flow
from analyses.timing.linear import Form, linear_step, variable
from analyses.timing.registers import Registers
from analyses.timing.values import resize
from lifter.ir import Kind, Op, source_of

_DEEPEST = 6


def secrets_cancel(registers: Registers, divergences: Collection[Divergence], condition: Op) -> bool:
    """Whether it tests for equality two values whose difference is public."""
    flow = registers.program.flow
    compared = registers.program.comparison((tuple(condition.args), condition.detail))
    if compared is None or compared.equal is None:
        return False
    bits = compared.bits
    if not all(resize(registers[op], bits).secret for op in (compared.left, compared.right)):
        return False
    ended = [each.cycle for each in divergences if flow.home[condition] not in each.cycle]

    def secret_part(op: Op, depth: int) -> Form:
        if any(flow.home.get(op) in cycle for cycle in ended):  # it depends on how often that loop ran
            return variable(op)
        if not resize(registers[op], bits).secret:
            return Form(0)
        if not depth or op.bits < bits:
            return variable(op)
        if op.kind is Kind.PHI:
            is_chosen = any(flow.home[op] in each.joins for each in divergences)
            start = None if is_chosen else _start_of_counter(flow, op, bits)
            return secret_part(start, depth - 1) if start else variable(op)
        return linear_step(registers, op, bits, lambda arg: secret_part(arg, depth - 1)) or variable(op)

    left, right = (secret_part(op, _DEEPEST) for op in (compared.left, compared.right))
    return not left.plus(right, -1).modulo(bits).terms


def _start_of_counter(flow: Flow, phi: Op, bits: int) -> Op | None:
    """If every iteration adds the same constant."""
    head = flow.home[phi]
    edges = [
        (source_of(arg), flow.dominates(head, node)) for arg, node in zip(phi.args, head.predecessors, strict=True)
    ]
    starts, steps = ({op for op, is_latch in edges if is_latch is wanted} for wanted in (False, True))
    if len(starts) != 1 or len(steps) != 1:
        return None
    (start,), (step,) = starts, steps
    adds = step.kind in (Kind.ADD, Kind.SUB) and step.bits >= bits and step.args[1].kind is Kind.CONST
    return start if adds and source_of(step.args[0]) is phi else None
