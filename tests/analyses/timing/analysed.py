"""Runs the timing analysis on a file, under a policy given as tables or as text."""

from functools import cache

from analyses.timing.checker import check_timing
from analyses.timing.facts import Attacker
from analyses.timing.sensitivity import trace_secrets
from lifter.elf import load_image
from lifter.library import lift
from stanch.policy.reader import read_document
from tests.support.policies import policy_file


@cache
def lifted(path):
    return lift(load_image(path.read_bytes()))


def verdict(path, functions, attacker="address", extra="", jobs=1):
    policy = read_document(policy_file(functions).read_bytes() + extra.encode()).policy
    library = lifted(path)
    return check_timing(library, policy, trace_secrets(library, policy, jobs), Attacker(attacker))
