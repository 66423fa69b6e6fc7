"""The twelve libsodium workloads, and the program that runs them."""

import random
from collections.abc import Sequence
from pathlib import Path

from tests.support.build import build_program
from tests.support.process import run

WORKLOADS = {
    "ChaCha20, 64 B": "chacha20 64",
    "ChaCha20, 16 KiB": "chacha20 16384",
    "Poly1305, 64 B": "poly1305 64",
    "Poly1305, 16 KiB": "poly1305 16384",
    "secretbox, 64 B": "secretbox 64",
    "secretbox, 16 KiB": "secretbox 16384",
    "SHA-256, 16 KiB": "sha256 16384",
    "SHA-512, 16 KiB": "sha512 16384",
    "BLAKE2b, 16 KiB": "blake2b 16384",
    "X25519": "x25519 32",
    "Ed25519 sign": "sign 64",
    "Ed25519 verify": "verify 64",
}
BATCH_NANOSECONDS = 500_000
"""Short enough that many batches run without an interruption, even on a busy machine."""
ROUNDS = 15


def program() -> Path:
    return build_program(Path(__file__).with_name("sodium_workloads.c"), flags=["-O2"])


def best_times(libraries: Sequence[Path], processes: int) -> dict[str, list[dict[Path, float]]]:
    """For each workload and process, the nanoseconds of a call in each library: the best of interleaved batches."""
    trial = _best(libraries[:1], dict.fromkeys(WORKLOADS, 20), rounds=5)
    calls = {workload: max(1, round(BATCH_NANOSECONDS / times[0])) for workload, times in trial.items()}
    runs = [_best(libraries, calls, ROUNDS) for _ in range(processes)]
    return {name: [dict(zip(libraries, one[name], strict=True)) for one in runs] for name in WORKLOADS}


def _best(libraries: Sequence[Path], calls: dict[str, int], rounds: int) -> dict[str, list[float]]:
    shuffled = random.Random(0).sample
    indices = range(len(libraries))
    batches = [(name, index) for _ in range(rounds) for name in calls for index in shuffled(indices, len(indices))]
    schedule = "".join(f"{index} {WORKLOADS[name]} {calls[name]}\n" for name, index in batches)
    times = run([program(), *libraries], input=schedule).stdout.split()[len(libraries) :]
    best = {name: [float("inf")] * len(libraries) for name in calls}
    for (name, index), time in zip(batches, times, strict=True):
        best[name][index] = min(best[name][index], int(time) / calls[name])
    return best
