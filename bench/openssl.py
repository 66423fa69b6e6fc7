"""Run time of hardened libcrypto over the original, by `openssl speed`."""

from pathlib import Path
from statistics import geometric_mean

from bench.common import add_modes, argument_parser, hardened, machine, print_table
from tests.support.modes import DEFAULT
from tests.support.process import run_against
from tests.support.system import system_library

SONAME = "libcrypto.so.3"
ALGORITHMS = {
    "AES-128-GCM": ["-evp", "aes-128-gcm"],
    "ChaCha20-Poly1305": ["-evp", "chacha20-poly1305"],
    "SHA-256": ["-evp", "sha256"],
    "X25519": ["ecdhx25519"],
    "P-256 ECDH": ["ecdhp256"],
    "P-256 ECDSA": ["ecdsap256"],
}


def rate(library: Path, algorithm: list[str], size: int) -> float:
    """Bytes or operations in a second of processor time. For ECDSA, the geometric mean of signing and verifying."""
    output = run_against(library, ["openssl", "speed", "-mr", "-seconds", "1", "-bytes", str(size), *algorithm]).stdout
    tag, _, _, *figures = next(line for line in output.splitlines() if line.startswith("+F")).split(":")
    return geometric_mean(map(float, figures if tag == "+F4" else figures[:1]))


def main() -> None:
    parser = argument_parser(__doc__, quick="one round instead of five")
    add_modes(parser, [DEFAULT])
    parser.add_argument("--bytes", type=int, default=16384, help="message size (default: %(default)s)")
    parser.add_argument("--library", type=Path, help=f"measure this file, named {SONAME}, instead of hardening")
    options = parser.parse_args()

    if options.library:
        contenders = {str(options.library): options.library}
    else:
        contenders = {f"stanch {mode}": hardened(SONAME, mode, "--allow-partial").path for mode in options.modes}
    libraries = [system_library(SONAME), *contenders.values()]
    ratios = {}
    for name, algorithm in ALGORITHMS.items():
        rounds = range(1 if options.quick else 5)
        rates = [[rate(library, algorithm, options.bytes) for library in libraries] for _ in rounds]
        original, *others = map(max, zip(*rates, strict=True))
        ratios[name] = [original / other for other in others]
    ratios["geometric mean"] = [geometric_mean(column) for column in zip(*ratios.values(), strict=True)]
    print(machine())
    print_table(["algorithm", *contenders], [(name, *row) for name, row in ratios.items()])


if __name__ == "__main__":
    main()
