"""Many small pieces of assembly, built and lifted as one library."""

from functools import cached_property

from lifter.elf import load_image
from lifter.library import lift
from lifter.verify import violations
from tests.support.build import build_assembly


class Lifted:
    """A stripped library's lift, verified, with the symbols of its unstripped twin."""

    def __init__(self, built):
        self.at = built.symbols
        self.library = lift(load_image(built.path.read_bytes()))
        self.bodies = {address: self.library.ssa(function) for address, function in self.library.functions.items()}
        assert [message for body in self.bodies.values() for message in violations(body)] == []

    def function(self, name):
        return self.library.functions[self.at[name]]

    def body(self, name):
        return self.bodies[self.at[name]]

    def unknown(self, name):
        return self.function(name).unknown or self.body(name).unknown

    def covers(self, name, *labels):
        return {self.at[label] for label in labels} <= {i.address for i in self.function(name).instructions()}

    def callees(self, name):
        return [callees for _, callees in self.library.calls(self.function(name))]

    def addresses(self, *names):
        return tuple(sorted(self.at[name] for name in names))


class Snippets:
    """Each is an exported function. `;` parts instructions, and `@x` is a label of its own, `<name>_x`."""

    def __init__(self):
        self.texts = {}

    def add(self, name, text):
        assert name not in self.texts
        self.texts[name] = text

    @cached_property
    def built(self):
        parts = (
            f".text\n.globl {name}\n.type {name}, %function\n{name}:\n{text}\n.text\n{name}_end: int3".replace(
                "@", f"{name}_"
            )
            for name, text in self.texts.items()
        )
        return build_assembly("\n".join(parts))

    @cached_property
    def lifted(self):
        return Lifted(self.built)

    def holds(self, name, address):
        return self.built.symbols[name] <= address < self.built.symbols[f"{name}_end"]


def lift_one(text):
    """For a snippet `f` whose data must have no neighbours."""
    snippets = Snippets()
    snippets.add("f", text)
    return snippets.lifted
