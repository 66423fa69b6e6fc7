import random
from collections import defaultdict

import pytest

from analyses.timing.cache_state import Geometry, after_access, age_of, join, span, with_resident
from tests.support.build import build_assembly
from tests.support.policies import policy_file
from tests.support.process import run_stanch

PAPER = Geometry(sets=1, ways=4)
LINES = {name: span(index, 0, 0, 64) for index, name in enumerate("abcde")}


def touch(state, place, geometry=PAPER):
    return with_resident(after_access(state, geometry, [place], place.ways(geometry.sets)), geometry, place)


def holding(youngest_first):
    state = ()
    for name in reversed(youngest_first):
        state = touch(state, LINES[name])
    return state


def ages(state):
    return [age_of(state, line) for line in LINES.values()]


def test_figure_13_a_miss_ages_everything():
    assert ages(holding("abcd")) == [1, 2, 3, 4, None]
    assert ages(touch(holding("abcd"), LINES["e"])) == [2, 3, 4, None, 1]


def test_figure_13_a_hit_ages_only_what_was_younger():
    assert ages(holding("aebc")) == [1, 3, 4, None, 2]
    assert ages(touch(holding("aebc"), LINES["e"])) == [2, 3, 4, None, 1]


def test_figure_14_a_join_keeps_the_greater_age():
    assert ages(join(holding("abcd"), holding("ecad"), PAPER)) == [3, None, 3, 4, None]


def test_figure_14_an_unknown_index_ages_the_table():
    """The paper also takes the one missing element to be cached afterwards. It is not if the key picked another."""
    elements = [span(0, 64 * index, 64 * index, 64) for index in range(4)]
    state = ()
    for element in reversed(elements[:3]):
        state = touch(state, element)
    after = after_access(state, PAPER, [span(0, 0, 255, 64)], 1)
    assert [age_of(after, element) for element in elements] == [2, 3, 4, None]


def test_an_object_costs_one_way_however_often_it_is_touched():
    geometry, table = Geometry(64, 2), span(0, 0, 1023, 64)
    state = touch((), table, geometry)
    for _ in range(100):
        state = after_access(state, geometry, [span(1, 0, 4031)], 1)
    assert age_of(state, table) == 2
    assert age_of(after_access(state, geometry, [span(1, 0, 4095)], 1), table) is None


class Concrete:
    def __init__(self, geometry):
        self.geometry, self.sets = geometry, defaultdict(list)

    def lines(self, start, end):
        return range(start // 64, end // 64 + 1)

    def access(self, start, end):
        for line in self.lines(start, end):
            held = self.sets[line % self.geometry.sets]
            held[:] = [line, *(other for other in held if other != line)][: self.geometry.ways]

    def holds(self, start, end):
        return all(line in self.sets[line % self.geometry.sets] for line in self.lines(start, end))


@pytest.mark.parametrize("seed", range(8))
def test_no_claimed_hit_misses_in_a_real_cache(seed):
    source, claims = random.Random(seed), 0
    for _ in range(40):
        geometry = Geometry(source.choice([1, 2, 4, 16]), source.choice([2, 4, 8]))
        alignments = [source.choice([1, 16, 64]) for _ in range(4)]
        bases = [(index << 20) + source.randrange(0, 4096, each) for index, each in enumerate(alignments)]
        state, real = (), Concrete(geometry)

        def step(state, real, geometry=geometry, alignments=alignments, bases=bases):
            which, low, size = source.randrange(4), source.randrange(200), source.choice([1, 4, 8, 100])
            high, way = low + source.choice([0, 0, 0, 70, 300]), source.random()
            start = source.randrange(1 << 30) if way < 0.1 else bases[which] + source.randint(low, high)
            place = span(which, low, high + size - 1, alignments[which])
            real.access(start, start + size - 1)
            if way >= 0.1 and low == high:
                return touch(state, place, geometry)
            return after_access(state, geometry, [] if way < 0.1 else [place], span(0, 0, size - 1).ways(geometry.sets))

        for _ in range(40):
            if source.random() < 0.2:  # a branch, of which the real run takes one side
                sides = [step(state, Concrete(geometry)), step(state, real)]
                state = join(*source.sample(sides, 2), geometry)
            else:
                state = step(state, real)
            for which, low in ((which, low) for which in range(4) for low in range(0, 320, 20)):
                if age_of(state, span(which, low, low + 30, alignments[which])):
                    claims += 1
                    assert real.holds(bases[which] + low, bases[which] + low + 30)
    assert claims > 1000


LOOKUPS = """
.globl lookups; .type lookups, @function
lookups:
    lea rcx, [rip + table]
    and edi, 127
    xor edx, edx
1:  movzx eax, byte ptr [rcx + rdi]         # first iteration
    mov al, [rcx]
    mov al, [rcx + 64]
    xor al, [rcx + rdi]                     # hits
    inc edx
    cmp edx, esi
    jne 1b
    or al, [rcx + rdi + 128]                # may miss
    ret
.section .rodata; .balign 64
table: .fill 256, 1, 7
"""


def shown(*options):
    policy = policy_file({"lookups": {"args": ["key", "count"], "secret": ["key"]}})
    result = run_stanch("ir", build_assembly(LOOKUPS).path, "lookups", "--policy", policy, "--show", "cache", *options)
    return result, [line for line in result.stdout.splitlines() if "may miss" in line or "hits" in line]


def test_the_first_iteration_is_told_apart():
    _, (first, second, third) = shown()
    assert "only in a loop's first iteration" in first
    assert "hits" in second
    assert third.endswith("may miss")


def test_the_geometry_is_an_option():
    assert "of 12 ways" in shown("--cache", "48K:12")[1][1]
    result, _ = shown("--cache", "48K:8")
    assert result.returncode == 2
    assert "--cache must be" in result.stderr
