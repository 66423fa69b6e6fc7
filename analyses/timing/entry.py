"""The application's side: calls a policy function with the arguments and memory that the policy describes."""

from typing import NamedTuple

from analyses.policy import Depth, FunctionPolicy, Place, Policy
from analyses.timing.facts import UNBOUNDED, Region, Space
from analyses.timing.memory import UNINITIALISED, Contents, Memory, merge_memory, overlay, restrict, span, stored
from analyses.timing.objects import Objects
from analyses.timing.session import Session
from analyses.timing.values import (
    DATA,
    FRAME,
    NULL,
    PUBLIC,
    SECRET,
    THREAD,
    Value,
    address_of,
    library_address,
    number,
)
from analyses.timing.variants import Variant
from analyses.timing.visits import Entered, Source, Visit
from lifter.graphs import postorder
from lifter.ir import Kind, Op
from lifter.library import Library
from lifter.registers import ARGUMENTS
from lifter.solver import BudgetSpent

_LENGTH = number(64, 0, 1 << 47)._replace(half=None)
_MOST_ROUNDS = 16


class Run(NamedTuple):
    """One policy function's analysis."""

    application: Visit
    """Stands for the caller: it has the argument objects, and calls the function."""
    names: dict[Source, str]
    """The secrets that leak, in the policy's words."""
    entered: frozenset[int]
    """The functions on whose code the result rests, those of the `after` calls included."""


def implementations(library: Library, policy: Policy, name: str) -> list[int]:
    addresses = [symbol.address for symbol in policy.symbols(library.image) if symbol.name == name]
    chosen = [
        each
        for at in addresses
        if at in library.image.resolvers
        for each in library.used_by(at)
        if each not in library.called_by(at)
    ]
    return sorted({*chosen, *(at for at in addresses if at not in library.image.resolvers)})


class Application:
    def __init__(self, session: Session, policy: Policy, target: FunctionPolicy) -> None:
        self.session, self.policy, self.target = session, policy, target
        self.objects = Objects(session.tables, None)
        self.objects.ceiling.clear()
        earlier = postorder(target.after, lambda name: policy.functions[name].after if name in policy.functions else ())
        self.earlier = [policy.functions[name] for name in earlier if name in policy.functions]
        everyone = [target, *self.earlier]
        self._code = {each.name: implementations(session.library, policy, each.name) for each in everyone}
        self.shared = {
            name
            for each in everyone
            for name in each.args
            if sum(name in other.args for other in everyone if other is not each)
        }
        self.numbers: set[tuple[str, str]] = set()
        self.variant: Variant = {}
        self._named: list[tuple[int, int, str]] = []
        self._visits: dict[Visit, None] = {}
        self._call = Op(Kind.CALL, 0, [], None, 0)

    def run(self) -> Run:
        everyone = (*self.earlier, self.target)
        calls: list[Entered] = []
        variants = self.session.variants.of(at for each in everyone for at in self._code[each.name])
        for self.variant in variants:
            for function in everyone if self.variant is variants[0] else ():
                self._find_numbers(function)
            calls += self._invoke(self.target, self._after_earlier_calls() if self.earlier else {})[1]
        sources = {source: self._name(source, entered) for entered in calls for source in entered.visit.sources()}
        visits = postorder(self._visits, lambda visit: [entered.visit for entered in visit.calls])
        functions = frozenset(visit.function for visit in visits)
        return Run(Visit(0, calls=calls, regions=self.objects.regions), sources, functions)

    def _find_numbers(self, function: FunctionPolicy) -> None:
        """An argument that the policy says nothing of is a pointer if the function reads or writes through it."""
        pointers = {*function.size, *(place.argument for place in _places(function) if place.depth is not Depth.VALUE)}
        numbers = {*function.values, *(size for size in function.size.values() if isinstance(size, str))}
        numbers |= {place.argument for place in _places(function) if place.depth is Depth.VALUE}
        self.numbers |= {(function.name, name) for name in numbers - pointers}
        if undecided := set(function.args) - pointers - numbers:
            _, calls = self._invoke(function, {})
            used = {base for entered in calls for base in _dereferenced(entered, {})}
            self.numbers |= {(function.name, name) for name in undecided if self._object(function, name) not in used}

    def _after_earlier_calls(self) -> Memory:
        """Any of them any number of times, even none, so that no number in a context is taken on trust."""
        memory: Memory = {}
        for round_ in range(_MOST_ROUNDS):
            before = memory
            for function in dict.fromkeys(each.name for each in (*self.earlier, self.target)):
                left, _ = self._invoke(self.policy.functions[function], memory)
                memory = merge_memory(memory, self._lasting(left, self.policy.functions[function]), round_ > 0)
            if memory == before:
                return memory
        raise BudgetSpent

    def _lasting(self, memory: Memory, function: FunctionPolicy) -> Memory:
        """What stays for the next call: secrets and their ranges, and pointers. Public numbers may be anything."""
        lasting = {}
        private = {self._object(function, name) for name in function.args if name not in self.shared}
        for base, contents in memory.items():
            if base not in private and base != FRAME:
                cells = {at: cell for at, cell in contents.cells.items() if cell[1].pointers or cell[1].secret}
                kept = restrict(contents, sum((1 << size) - 1 << at for at, (size, _) in cells.items()))
                lasting[base] = Contents(contents.written, 0, contents.secret, contents.written, kept.covered, cells)
        return lasting

    def _object(self, function: FunctionPolicy, name: str, label: str | None = None) -> int:
        owners = (
            [each for each in (self.target, *self.earlier) if name in each.args] if name in self.shared else [function]
        )
        size = None if label else next((each.size[name] for each in owners if name in each.size), None)
        region = Region(Space.ARGUMENT, label or name, size=size if isinstance(size, int) else None)
        return self.objects.create((owners[0].name, region.name), region)

    def _argument(self, function: FunctionPolicy, name: str) -> Value:
        if Place(name) in function.secret and Place(name) not in function.public:
            return SECRET
        if (function.name, name) in self.numbers:
            return _LENGTH if name in function.size.values() else PUBLIC
        return address_of(self._object(function, name))

    def _mark(self, function: FunctionPolicy, place: Place, secret: bool, memory: Memory) -> None:
        base = self._object(function, place.argument)
        start, end = place.span or (-UNBOUNDED, UNBOUNDED)
        if place.depth is Depth.POINTEE:
            pointee = self._object(function, place.argument, str(place))
            self.objects.write(
                memory, base, stored(start + self.objects.bias[base], 8, address_of(pointee), True), self._call
            )
            base, start, end = pointee, -UNBOUNDED, UNBOUNDED
        mask = span(start + self.objects.bias[base], end + self.objects.bias[base])
        pointers = restrict(memory.get(base, UNINITIALISED), mask) if not secret else Contents()
        cells = {at: (size, value._replace(secret=0)) for at, (size, value) in pointers.cells.items()}
        memory[base] = overlay(
            memory.get(base, Contents()), Contents(mask, mask, mask * secret, mask, pointers.covered, cells)
        )
        if secret:
            self._named.append((base, mask, str(place) if function is self.target else f"{place} of {function.name}"))

    def _invoke(self, function: FunctionPolicy, memory: Memory) -> tuple[Memory, list[Entered]]:
        memory = {base: contents._replace(replaced=_secret_numbers(contents)) for base, contents in memory.items()}
        marks = [(place, True) for place in function.secret] + [(place, False) for place in function.public]
        for place, secret in sorted(marks, key=lambda mark: mark[0].depth is Depth.POINTEE):
            if place.depth is not Depth.VALUE:
                self._mark(function, place, secret, memory)
        for entry, address in self.variant.items():
            self.objects.store(memory, library_address(entry), 8, library_address(address), self._call)
        arguments = [self._argument(function, name) for name in function.args]
        for word, value in enumerate(arguments[len(ARGUMENTS) :], 1):
            self.objects.store(memory, address_of(FRAME, 8 * word), 8, value, self._call)
        index = function.args.index
        sizes = tuple((index(name), index(size)) for name, size in function.size.items() if isinstance(size, str))
        passed, outcome, calls = dict(zip(ARGUMENTS, arguments, strict=False)), memory, []
        for address in self._code[function.name]:
            summary, binding = self.session.enter(address, self.objects, memory, address_of(FRAME), passed, True, sizes)
            binding.apply(summary, after := dict(memory), self._call, True)
            outcome = merge_memory(outcome, after)
            self._visits[summary.visit] = None
            calls.append(Entered(address, summary.visit, binding.links))
        return outcome, calls

    def _name(self, source: Source, entered: Entered) -> str:
        if source.base in (NULL, FRAME):
            index = ARGUMENTS.index(source.place) if source.base == NULL else len(ARGUMENTS) + source.place // 8 - 1
            return self.target.args[index]
        base, start = entered.links[source.base]
        byte = max(start + source.place + self.objects.bias[base], 0)
        if named := [name for each, mask, name in reversed(self._named) if each == base and mask >> byte & 1]:
            return named[0]
        origins = [f"{place} of {each.name}" for each in self.earlier for place in each.secret] or ["an earlier call"]
        region = self.objects.regions.get(base)
        holder = f"*{region.name}" if region and region.name else "a global" if base in (DATA, THREAD) else "memory"
        return f"{' or '.join(origins[:2])}, kept in {holder}"


def _secret_numbers(contents: Contents) -> int:
    """Fields that hold a secret were surely set by the functions that ran first."""
    return sum((1 << size) - 1 << at for at, (size, value) in contents.cells.items() if not value.pointers)


def _places(function: FunctionPolicy) -> tuple[Place, ...]:
    return function.secret + function.public + function.declassify


def _dereferenced(entered: Entered, known: dict[Visit, set[int]]) -> set[int]:
    """The caller's objects that are accessed other than by a sum of several unknown arguments."""
    visit = entered.visit
    if visit not in known:
        known[visit] = {
            place.base for touch in visit.touches for place in touch.address.pointers if place.low > -UNBOUNDED
        }
        known[visit].update(*(_dereferenced(inner, known) for inner in visit.calls))
    return {entered.links[base][0] for base in known[visit] if base in entered.links}
