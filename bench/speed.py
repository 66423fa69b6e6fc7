"""Time and memory that `stanch harden --timing off` takes, its check of its own output included."""

import contextlib
import re
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil

from bench.common import add_modes, argument_parser, machine, print_table
from tests.support.modes import DEFAULT, Mode
from tests.support.process import run, run_stanch
from tests.support.system import system_library

SONAMES = ("libsodium.so.23", "libcrypto.so.3")


def instruction_count(library: Path) -> int:
    listing = run(["objdump", "--disassemble", "--no-show-raw-insn", library]).stdout
    return len(re.findall(r"(?m)^ *[0-9a-f]+:\t", listing))


def memory_of_children() -> int:
    """Bytes in use by all our descendants, with the pages that they share counted once."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += child.memory_full_info().pss
    return total


def processor_time_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(soname: str, mode: Mode) -> tuple[object, ...]:
    library, peak = system_library(soname), 0
    instructions = instruction_count(library)
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(1) as thread:
        arguments = ["harden", library, "-o", f"{directory}/{soname}", "--allow-partial", *mode.harden_options]
        started, spent = time.monotonic(), processor_time_of_children()
        hardening = thread.submit(run_stanch, *arguments, check=True, timeout=None)
        while wait([hardening], timeout=0.5).not_done:
            peak = max(peak, memory_of_children())
        hardening.result()
        seconds, spent = time.monotonic() - started, processor_time_of_children() - spent
    return soname, mode, instructions, f"{seconds:.1f}", f"{spent:.1f}", round(1e6 * seconds / instructions), peak >> 20


def main() -> None:
    parser = argument_parser(__doc__, quick="only the first library")
    add_modes(parser, [DEFAULT])
    parser.add_argument("sonames", nargs="*", default=SONAMES, metavar="SONAME", help="default: %(default)s")
    options = parser.parse_args()
    sonames = options.sonames[:1] if options.quick else options.sonames
    print(machine())
    print_table(
        ["library", "mode", "instructions", "seconds", "CPU seconds", "µs an instruction", "peak MiB"],
        [measure(soname, mode) for soname in sonames for mode in options.modes],
    )


if __name__ == "__main__":
    main()
