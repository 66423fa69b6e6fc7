"""What isolation adds to libsodium's secretbox, by message size. It says whether it measured with a key or without."""

import ctypes
import random
from pathlib import Path
from statistics import median, quantiles

import runtime
from bench.common import PRODUCT, argument_parser, machine, print_table
from bench.workloads import BATCH_NANOSECONDS, ROUNDS, program
from tests.runtime.hosts import signal_settings
from tests.support.cache import CACHE, ROOT, digest
from tests.support.hardened import harden_once
from tests.support.process import run

SIZES = (1, 128, 256, 512, 1024, 2048, 4096, 16384)
SIGNALS = {"relay": "no system calls", "block": "signals blocked"}
OPTIONS = ("--spectre", "off", "--timing", "off", "--isolate", "speculative", "--without-pku", "scrub")


def main() -> None:
    options = argument_parser(__doc__, quick="fewer processes").parse_args()
    source = [file.read_bytes() for folder in PRODUCT for file in sorted((ROOT / folder).rglob("*.py"))]
    sodium = harden_once(CACHE / "hardened" / digest(source, runtime.companions()), "libsodium.so.23", *OPTIONS)
    header, rows = ["bytes", "original, ns"], {size: [size] for size in SIZES}
    for signals, meaning in SIGNALS.items():
        env = signal_settings(signals, sodium.path.parent)
        runs = [_best_times(sodium.original, sodium.path, env) for _ in range(7 if options.quick else 41)]
        header += [f"{meaning}: added ns", "overhead (quartiles)"]
        for size, row in rows.items():
            pairs = [each[size] for each in runs]
            low, middle, high = quantiles(isolated / plain - 1 for plain, isolated in pairs)
            row += [round(median(plain for plain, _ in pairs))] * (len(row) == 1)
            row += [round(median(isolated - plain for plain, isolated in pairs))]
            row += [f"{middle:.1%} ({low:.1%} to {high:.1%})"]
    print(f"{machine()}; measured in {_mode(sodium.path.parent)} mode")
    print_table(header, rows.values())


def _best_times(plain: Path, isolated: Path, env: dict[str, str]) -> dict[int, list[float]]:
    """By size, the nanoseconds of a call in each library: the best of interleaved batches in one process."""
    batches = [(size, index) for _ in range(ROUNDS) for size in SIZES for index in random.sample((0, 1), 2)]
    calls = {size: BATCH_NANOSECONDS // (500 + size) for size in SIZES}
    schedule = "".join(f"{index} secretbox {size} {calls[size]}\n" for size, index in batches)
    times = run([program(), plain, isolated], input=schedule, env=env).stdout.split()[2:]
    best = {size: [float("inf")] * 2 for size in SIZES}
    for (size, index), time in zip(batches, times, strict=True):
        best[size][index] = min(best[size][index], int(time) / calls[size])
    return best


def _mode(folder: Path) -> str:
    ask = ctypes.CDLL(str(folder / runtime.LIBRARY)).stanch_isolation_mode
    ask.restype = ctypes.c_char_p
    return ask().decode()


if __name__ == "__main__":
    main()
