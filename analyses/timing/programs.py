"""A library's functions, each prepared for analysis when it is first called for, callees first."""

from functools import partial

from analyses.timing.demand import Demand, demands
from analyses.timing.libc import arguments_of
from analyses.timing.program import Program
from lifter.calls import Callees
from lifter.ir import Op
from lifter.library import Library
from lifter.registers import ARGUMENTS, Location

_DEEPEST = 200


class Programs:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.weights: dict[int, int] = {}
        """Operations in a function and in the heaviest of its callees."""
        self._programs: dict[int, Program] = {}
        self._guesses: dict[int, dict[Location, Demand]] = {}
        self._recursive: set[int] = set()

    def __getitem__(self, function: int) -> Program:
        if function not in self._programs:
            body = self.library.ssa(self.library.functions[function])
            calls = {call.address: callees for call, callees in self.library.calls(body.function)}
            finished, self._guesses[function] = set(self._programs), {}
            while True:  # in a recursion, what a function needs of its arguments rests on itself
                needed = demands(body, self.library.conventions[function], partial(self.demand, calls))
                program = Program(body, needed)
                found = {at: needed[leaf] for at, leaf in program.registers.items()}
                if function not in self._recursive or found == self._guesses[function]:
                    break
                self._guesses[function] = found
                self._programs = {address: self._programs[address] for address in finished}
            self._programs[function] = program
            inner = (self.weights.get(callee, 0) for callees in calls.values() for callee in callees.functions)
            self.weights[function] = len(program.flow.home) + max(inner, default=0)
            del self._guesses[function]
        return self._programs[function]

    def demand(self, calls: dict[int, Callees], call: Op, location: Location) -> Demand:
        """What the call's targets need of one register."""
        callees = calls.get(call.address, Callees())
        taken = [arguments_of(name) for name in callees.imports]
        taken += [ARGUMENTS] * (callees.boundary and not callees.functions)
        if any(location in registers for registers in taken) or len(self._guesses) > _DEEPEST:
            return Demand.CONTROL
        least = Demand.SECRECY if callees.boundary and not callees.functions else Demand.NOTHING
        return max((self.needs(function, location) for function in callees.functions), default=least)

    def needs(self, function: int, location: Location) -> Demand:
        if function in self._guesses:
            self._recursive.add(function)
            return self._guesses[function].get(location, Demand.NOTHING)
        program = self[function]
        return program.demands[program.registers[location]] if location in program.registers else Demand.NOTHING
