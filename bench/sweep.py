"""How much of each library `stanch harden --timing off` repairs, and whether the result still loads."""

import sys
import tempfile
import time
from pathlib import Path

import stanch
from bench.common import argument_parser, print_table
from tests.support.process import run
from tests.support.system import system_library

CRYPTO = "libhogweed.so.6 libfreeblpriv3.so libgcrypt.so.20 libgnutls.so.30 libcrypto++.so.8 libcrypto.so.3"
OTHERS = "libz.so.1 libbz2.so.1.0 liblzma.so.5 libcrypt.so.1 libexpat.so.1 libffi.so.8"


def loads(library: Path) -> bool:
    return (
        run([sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", library], check=False).returncode
        == 0
    )


def measure(library: Path) -> tuple[object, ...]:
    with tempfile.TemporaryDirectory() as directory:
        output, started = Path(directory, library.name), time.monotonic()
        (file,) = stanch.harden(library, output, timing="off", allow_partial=True).files
        seconds, works = round(time.monotonic() - started), loads(output) or not loads(library)
    repaired = sum(finding.status == "repaired" for finding in file.findings)
    share = f"{repaired / len(file.findings):.2%}" if file.findings else "-"
    counts = len(file.functions), file.coverage.unknown_functions, len(file.findings)
    return library.name, *counts, share, "yes" if works else "NO", seconds


def main() -> None:
    parser = argument_parser(__doc__, quick="only the small libraries that are not for cryptography")
    parser.add_argument("libraries", nargs="*", metavar="LIB", help="a SONAME, or a path such as a wheel's library")
    options = parser.parse_args()
    names = options.libraries or (OTHERS if options.quick else f"{OTHERS} {CRYPTO}").split()
    rows = [measure(Path(name) if "/" in name else system_library(name)) for name in names]
    print_table(["library", "functions", "unknown", "findings", "repaired", "loads", "seconds"], rows)


if __name__ == "__main__":
    main()
