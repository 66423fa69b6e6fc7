"""Run time of hardened libsodium over the original, beside clang's speculative load hardening over plain clang."""

from pathlib import Path
from statistics import geometric_mean, median

from bench import chart
from bench.clang import libsodium_by_clang
from bench.common import add_modes, argument_parser, hardened, machine, print_table
from bench.workloads import WORKLOADS, best_times
from tests.support.modes import MODES
from tests.support.system import system_library

SONAME = "libsodium.so.23"


def main() -> None:
    parser = argument_parser(__doc__, quick="fewer rounds, and without clang, whose first build takes minutes")
    add_modes(parser, MODES)
    parser.add_argument("--library", nargs="+", type=Path, help="measure these files instead of hardening")
    parser.add_argument("--chart", type=Path, help="also draw the results into this SVG file")
    options = parser.parse_args()

    original = system_library(SONAME)
    if options.library:
        contests = {str(library): (library.absolute(), original) for library in options.library}
    else:
        contests = {f"stanch {mode}": (hardened(SONAME, mode).path, original) for mode in options.modes}
    if not options.quick:
        contests["clang SLH"] = (libsodium_by_clang("-mspeculative-load-hardening"), libsodium_by_clang())

    libraries = list(dict.fromkeys([original, *(library for pair in contests.values() for library in pair)]))
    times = best_times(libraries, processes=9 if options.quick else 41).values()
    ratios = {}
    for label, (protected, plain) in contests.items():
        # Where a process happens to have its stack and libraries can change a time by a tenth, hence the median.
        each = [median(best[protected] / best[plain] for best in row) for row in times]
        ratios[label] = [*each, geometric_mean(each)]

    rows = [*WORKLOADS, "geometric mean"]
    nanoseconds = [*(round(median(best[original] for best in row)) for row in times), ""]
    cells = ([f"{ratio:.3f}" for ratio in column] for column in ratios.values())
    print(machine())
    print_table(["workload", "original, ns", *ratios], zip(rows, nanoseconds, *cells, strict=True))
    if options.chart:
        chart.draw(options.chart, rows, ratios, machine())


if __name__ == "__main__":
    main()
