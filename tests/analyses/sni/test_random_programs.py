"""The guarantee itself, on random programs: inputs that the right path cannot tell apart, no wrong path can."""

import itertools
import random

import stanch
from tests.support.build import build_assembly
from tests.support.wrong_path.emulator import HEAP, Emulator
from tests.support.wrong_path.trace import differences, right_path

SEEDS = range(12)
VARIABLES = ("rdi", "rsi", "rbx")
INPUTS = list(itertools.product((0, 1, 2, 5), (0, 1, 3), (0, 2, 3)))

# r8 points into the middle of a table. {a} may change, {b} is any variable, and {n} is a small number.
TRANSMITTERS = [
    "cmp byte ptr [r8 + {b}], 0",
    "cmp byte ptr [r8 + {b}], 0",
    "lea rax, [{a} + {b}]; cmp byte ptr [r8 + rax], 0",
    "mov rax, {b}; and eax, 1; cmp byte ptr [r8 + rax], 0",
    "mov rax, {b}; sar rax, 1; cmp byte ptr [r8 + rax], 0",
]
SIMPLE = [
    *TRANSMITTERS,
    "add {a}, {n}",
    "sub {a}, {b}",
    "xor {a}, {b}",
    "and {a}, {n}",
    "mov {a}, {b}",
    "mov {a}, {n}",
    "sar {a}, 1",
    "cmp {b}, {n}; cmovl {a}, {b}",
    "mov rax, [rsp]; mov [rsp], {b}; mov {a}, rax",
    "mov rax, [rip + variable]; mov [rip + variable], {b}; mov {a}, rax",
]
COMPOUND = [
    "cmp {b}, {n}; j{relation} {end}f; {block}; {end}:",
    "cmp {a}, {b}; j{relation} {end}f; {block}; {end}:",
    "test {b}, {n}; jz {top}f; {block}; jmp {end}f; {top}: {other}; {end}:",
]
LOOPS = [
    "xor {count}, {count}; {top}: {block}; add {count}, {step}; cmp {count}, {bound}; jl {top}b",
    "xor {count}, {count}; {top}: cmp {count}, {bound}; jge {end}f; {block}; add {count}, {step}; jmp {top}b; {end}:",
    "mov {count}, {bound}; {top}: {block}; sub {count}, {step}; cmp {count}, 1; jg {top}b",
]
CALLS = ["call helper", "call helper; mov {a}, rax"]
RELATIONS = ("e", "ne", "b", "a", "l", "ge", "le")


class Writer:
    def __init__(self, seed):
        self.dice, self.labels = random.Random(seed), itertools.count(1)

    def program(self):
        result = self.dice.choice(VARIABLES)
        return f"""
            .globl victim
            victim: push rbx; push 0; mov rbx, [rdx]; lea r8, [rip + table + 2048]
                {self.block(5, SIMPLE + COMPOUND * 2 + LOOPS + CALLS, VARIABLES, "r9")}
                pop rax; pop rbx; ret
            helper: push rbx; push rdi; push rsi; push 0
                {self.block(2, SIMPLE + COMPOUND * 2, VARIABLES, "r10")}
                mov rax, {result}; pop rcx; pop rsi; pop rdi; pop rbx; ret
            .bss
            variable: .zero 8
            table: .zero 4096
        """

    def block(self, length, forms, writable, count):
        return "; ".join(self.statement(self.dice.choice(forms), writable, count) for _ in range(length))

    def statement(self, form, writable, count):
        dice, bound = self.dice, self.dice.choice(VARIABLES)
        inside = [name for name in writable if name != bound] if form in LOOPS else writable
        nested = TRANSMITTERS + SIMPLE + (COMPOUND if form in LOOPS else [])
        blocks = {
            name: self.block(dice.randint(1, 2), nested, inside, count) for name in ("block", "other") if name in form
        }
        names = {"a": dice.choice(writable), "b": dice.choice(VARIABLES), "bound": bound, "count": count}
        numbers = {
            "n": dice.randint(1, 3),
            "step": dice.choice((1, 1, 2)),
            "top": next(self.labels),
            "end": next(self.labels),
        }
        return form.format(relation=dice.choice(RELATIONS), **blocks, **names, **numbers)


def telling_apart(library):
    """The instructions by which a wrong path tells two inputs apart when the right path does not."""
    emulator, first_alike, leaks = Emulator(library), {}, set()
    for first, second, in_memory in INPUTS:
        trace = emulator.trace("victim", [first, second, HEAP.start], {HEAP.start: in_memory.to_bytes(8, "little")})
        leaks |= differences(first_alike.setdefault(repr(right_path(trace)), trace), trace)
    return leaks


def test_hardened_programs_hide_what_their_right_paths_hide(tmp_path, subtests):
    leaking = 0
    for seed in SEEDS:
        with subtests.test(seed=seed):
            original, hardened = build_assembly(Writer(seed).program()).path, tmp_path / f"{seed}.so"
            leaks = telling_apart(original)
            leaking += bool(leaks)
            for repair in ("fence", "mask"):
                report = stanch.harden(original, hardened, spectre="sni", spectre_repair=repair, timing="off", jobs=1)
                assert set(map(hex, leaks)) <= {finding.address for finding in report.files[0].findings}
                assert not telling_apart(hardened)
    assert leaking >= len(SEEDS) // 2
