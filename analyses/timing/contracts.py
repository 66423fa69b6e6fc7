"""What the policy says of a function holds for callers inside the library too."""

from collections.abc import Callable

from analyses.findings import LeakKind
from analyses.policy import RETURN, Depth, FunctionPolicy, Place, Policy
from analyses.timing.arithmetic import add
from analyses.timing.binding import Summary
from analyses.timing.facts import UNBOUNDED
from analyses.timing.memory import UNTOUCHED, Contents, overlay, restrict, span
from analyses.timing.objects import MARGIN, Objects, targets
from analyses.timing.values import FRAME, Value, constant, reveal, unsigned
from lifter.library import Library
from lifter.registers import RAX


class Contracts:
    """A function goes by its export's name, which a hardened copy shares with the trampoline that leads to it."""

    def __init__(self, library: Library, policy: Policy) -> None:
        self.library = library
        named = (*library.image.exports, *policy.unexported)
        self._canonical = {symbol.name: library.name(symbol.address) for symbol in named}
        self._policies = {self.canonical(name): each for name, each in policy.functions.items()}
        self._branches_by_design = {
            self.canonical(accept.function) for accept in policy.accepts if accept.kind is LeakKind.SECRET_BRANCH
        }

    def canonical(self, name: str) -> str:
        return self._canonical.get(name, name)

    def export_name(self, function: int) -> str | None:
        name = self.library.name(function)
        return name if name in self._canonical else None

    def tracks_control(self, function: int, in_caller: bool) -> bool:
        """The outcome of an accepted branch is public by design, and so is whatever only depends on that."""
        if self.library.name(function) in self._branches_by_design:
            return False
        return in_caller or self.export_name(function) is not None

    def enforce(self, summary: Summary, objects: Objects, argument: Callable[[int], Value | None]) -> None:
        policy = self._policies.get(self.library.name(summary.visit.function))
        if policy is None or summary.results is None:
            return
        names = {*policy.size, *(each for each in policy.size.values() if isinstance(each, str))}
        names |= {place.argument for place in policy.declassify} - {RETURN}
        given = {name: argument(index) for index, name in enumerate(policy.args) if name in names}
        values = {name: value for name, value in given.items() if value}
        _confine_writes(policy, values, summary, objects)
        for place in policy.declassify:
            if place.argument == RETURN and place.depth is Depth.VALUE and RAX in summary.results:
                summary.results[RAX] = reveal(summary.results[RAX])
            elif value := summary.results.get(RAX) if place.argument == RETURN else values.get(place.argument):
                _declassify(place, value, _size(policy, place.argument, values), summary, objects)


def _size(policy: FunctionPolicy, name: str, values: dict[str, Value]) -> tuple[int, int]:
    size = policy.size.get(name)
    if isinstance(size, int):
        return size, size
    return unsigned(values[size]) if size in values and size is not None else (0, UNBOUNDED)


def _confine_writes(policy: FunctionPolicy, values: dict[str, Value], summary: Summary, objects: Objects) -> None:
    """Only a write of which we found no end is cut short. One that goes past the stated size by less stands."""
    allowed: dict[int, int] = {}
    for name in policy.size.keys() & values.keys():
        for place in targets(values[name]):
            allowed[place.base] = allowed.get(place.base, 0) | objects.extent(place, _size(policy, name, values)[1])
    for base, mask in allowed.items():
        contents = summary.effects.get(base, UNTOUCHED)
        is_unbounded = contents.written < 0 or contents.written & 1
        if base > FRAME and is_unbounded and objects.bias[base] == MARGIN:
            summary.effects[base] = restrict(contents, mask | contents.replaced)


def _declassify(place: Place, value: Value, size: tuple[int, int], summary: Summary, objects: Objects) -> None:
    if place.depth is Depth.VALUE:
        return
    start, (least, most) = 0, size
    if place.depth is Depth.POINTEE and place.span:
        value, least, most = objects.load(summary.effects, add(value, constant(place.span[0]), 64), 8), 0, UNBOUNDED
    elif place.span:
        start, least, most = place.span[0], place.span[1], place.span[1]
    places = targets(value)
    for target in places:
        own, bias = summary.effects.get(target.base, UNTOUCHED), objects.bias[target.base]
        mask = span(target.low + start + bias, target.high + most + bias)
        surely = span(target.high + start + bias, target.low + least + bias) if len(places) == 1 else 0
        if target.base in objects.several or (not own.secret & mask and not surely):
            continue
        revealed = Contents(own.written & mask | surely, own.replaced & mask | surely, 0, own.written & mask | surely)
        summary.effects[target.base] = overlay(restrict(own, ~mask), revealed)
