"""How a secret got from one of a function's inputs to where it leaks. This explains findings and decides nothing."""

from collections import defaultdict, deque

from analyses.timing.binding import Binding
from analyses.timing.program import is_reload
from analyses.timing.values import FRAME, NULL
from analyses.timing.visits import Source, Trail
from analyses.timing.walk import Walk
from lifter.ir import Kind, Op, Slot

type Step = Op | tuple[int, int]
"""An operation, or some bytes of an object."""

_KEPT_AT_EACH_END = 4


def shortened(addresses: tuple[int, ...]) -> tuple[int, ...]:
    addresses = tuple(dict.fromkeys(reversed(addresses)))[::-1]
    return addresses[:_KEPT_AT_EACH_END] + addresses[_KEPT_AT_EACH_END:][-_KEPT_AT_EACH_END:]


class Trails:
    def __init__(self, walk: Walk, binding: Binding) -> None:
        self.walk, self.binding, self.objects = walk, binding, walk.interpreter.objects
        records = [walk.records[node] for node in walk.program.body.nodes if node in walk.records]
        self._reads = {op: places for record in records for op, places in record.reads.items()}
        self._writers = defaultdict(list)
        for write in (write for record in records for write in record.writes):
            self._writers[write.base].append(write)
        self._found: dict[Step, Trail] = {}

    def to(self, ends: list[Step]) -> Trail:
        """A shortest way back from any of them."""
        next_step: dict[Step, Step | None] = dict.fromkeys(
            end for end in ends if self._is_secret(end) or len(ends) == 1
        )
        queue = deque(next_step)
        while queue:
            step = queue.popleft()
            if trail := self._found.get(step) or self._as_input(step):
                return self._retrace(step, trail, next_step)
            for earlier in self._before(step):
                if earlier not in next_step:
                    next_step[earlier] = step
                    queue.append(earlier)
        return Trail(None, ())

    def _retrace(self, start: Step, trail: Trail, next_step: dict[Step, Step | None]) -> Trail:
        step = next_step[start]
        while step:
            if isinstance(step, Op) and step.kind is not Kind.PHI:
                trail = trail._replace(addresses=shortened((*trail.addresses, step.address)))
            self._found[step] = trail
            step = next_step[step]
        return trail

    def _is_secret(self, step: Step) -> bool:
        return not isinstance(step, Op) or (step in self.walk.values and bool(self.walk.values[step].secret))

    def _as_input(self, step: Step) -> Trail | None:
        if isinstance(step, Op):
            if step.kind is not Kind.ENTRY or step.detail is None:
                return None
            place = step.detail
            return Trail(Source(FRAME, place.offset) if isinstance(place, Slot) else Source(NULL, place), ())
        base, mask = step
        mask &= self.binding.secret_given(base)
        return Trail(Source(base, (mask & -mask).bit_length() - 1 - self.objects.bias[base]), ()) if mask else None

    def _before(self, step: Step) -> list[Step]:
        if not isinstance(step, Op):
            writes = [write for write in self._writers[step[0]] if write.written & step[1]]
            return [write.by for write in writes if write.secret & step[1]] or self._conditions()
        earlier: list[Step] = [*self._reads.get(step, ())]
        if step.kind is Kind.LOAD and not is_reload(step):
            earlier += self.objects.bytes_at(self.walk.values[step.args[0]], step.bits // 8)
        earlier += [arg for arg in step.args if self._is_secret(arg) or arg.kind is Kind.CALL]
        return earlier or self._conditions()

    def _conditions(self) -> list[Step]:
        return [node.ops[-1] for node in self.walk.divergences]
