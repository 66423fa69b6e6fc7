"""Real applications give the same results on hardened libcrypto, libgcrypt and Crypto++ as on the originals.

Hardening these takes minutes, so this is not among the tests. It exits 1 if anything differs.
"""

import random
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from bench.common import add_modes, argument_parser, hardened, print_table
from tests.support.debian import source_tree
from tests.support.modes import DEFAULT
from tests.support.process import run, run_against
from tests.support.system import system_library
from tests.support.upstream import cryptest_program

type Runner = Callable[..., bytes]
"""Runs a command in the scratch directory on one copy of the library, and returns its output."""
type Results = Iterator[tuple[str, object]]
type Exercise = Callable[[Runner, Runner, Path], Results]
"""Given runners on the copy under test and on the original, yields what must not depend on the copy."""

MESSAGE = random.Random(0).randbytes(100_003)
CIPHERS = ("aes-128-cbc", "aes-256-ctr", "aes-192-cfb", "chacha20", "camellia-256-cbc", "des-ede3-cbc", "sm4-ctr")
DIGESTS = ("md5", "sha1", "sha256", "sha512", "sha3-256", "blake2b512", "sm3")
KEYS = {
    "RSA": ["-algorithm", "RSA"],
    "P-256": ["-algorithm", "EC", "-pkeyopt", "group:P-256"],
    "P-384": ["-algorithm", "EC", "-pkeyopt", "group:P-384"],
    "Ed25519": ["-algorithm", "ED25519"],
    "Ed448": ["-algorithm", "ED448"],
}
OPENSSL_PROCESSORS = {
    "this processor": {},
    "no AVX-512, SHA or ADX": {"OPENSSL_ia32cap": "~0:~0xffffffffe02b0000"},
    "no AES-NI or PCLMUL": {"OPENSSL_ia32cap": "~0x200000200000000:~0"},
    "nothing after SSE2": {"OPENSSL_ia32cap": "~0xffffffff00000000:0"},
}
HASHLIB = """
import hashlib
message = open("message", "rb").read()
for name in sorted(hashlib.algorithms_guaranteed - {"shake_128", "shake_256"}):
    print(name, hashlib.new(name, message).hexdigest())
print(hashlib.pbkdf2_hmac("sha256", message, b"salt", 1000), hashlib.scrypt(message, salt=b"salt", n=64, r=8, p=1))
"""


def symmetric(tested: Runner, original: Runner, directory: Path) -> Results:
    for cipher in CIPHERS:
        command = ["openssl", "enc", f"-{cipher}", "-pbkdf2", "-nosalt", "-k", "password"]
        sealed = tested(*command, input=MESSAGE)
        yield f"enc {cipher}", (sealed, tested(*command, "-d", input=sealed))
    for digest in DIGESTS:
        yield f"dgst {digest}", tested("openssl", "dgst", f"-{digest}", "message")
    yield "hashlib", tested(sys.executable, "-c", HASHLIB)


def signatures(tested: Runner, original: Runner, directory: Path) -> Results:
    """Keys are random, so each copy verifies what the other signed."""
    for name, options in KEYS.items():
        tested("openssl", "genpkey", *options, "-out", "key.pem")
        command = ["openssl", "pkeyutl", "-rawin", "-inkey", "key.pem", "-in"]
        for signer, verifier in ((tested, original), (original, tested)):
            signer(*command, "message", "-sign", "-out", "signature")
            verify = ["-verify", "-sigfile", "signature"]
            yield name, (verifier(*command, "message", *verify), verifier(*command, "key.pem", *verify, check=False))


def tls(tested: Runner, original: Runner, directory: Path) -> Results:
    for key in (["rsa:2048"], ["ec", "-pkeyopt", "group:P-256"]):
        request = ["-x509", "-nodes", "-subj", "/CN=localhost", "-keyout", "key.pem", "-out", "certificate.pem"]
        tested("openssl", "req", "-newkey", *key, *request)
        yield f"TLS with {key[0]}", tested(sys.executable, Path(__file__).with_name("tls_on_loopback.py"))


def gpg(tested: Runner, original: Runner, directory: Path) -> Results:
    command = ["gpg", "--homedir", directory, "--batch", "--yes", "--pinentry-mode", "loopback", "--passphrase"]
    try:
        for cipher in ("AES256", "TWOFISH", "CAMELLIA128"):
            options = ["--symmetric", "--cipher-algo", cipher, "--s2k-count", "65536"]
            for sender, receiver in ((tested, original), (original, tested)):
                sealed = sender(*command, "password", *options, input=MESSAGE)
                yield cipher, receiver(*command, "password", "--decrypt", input=sealed)
                run(["gpgconf", "--homedir", directory, "--kill", "gpg-agent"])  # It keeps the copy it started on.
        for algorithm in ("default", "future-default"):
            tested(*command, "", "--quick-generate-key", f"<{algorithm}@example.invalid>", algorithm)
            user = f"<{algorithm}@example.invalid>"
            sealed = tested(*command, "", "--sign", "--encrypt", "-u", user, "-r", user, input=MESSAGE)
            yield algorithm, [receiver(*command, "", "--decrypt", input=sealed) for receiver in (tested, original)]
    finally:
        run(["gpgconf", "--homedir", directory, "--kill", "gpg-agent"])


def cryptest(tested: Runner, original: Runner, directory: Path) -> Results:
    for folder in ("TestData", "TestVectors"):
        shutil.copytree(source_tree("libcrypto++8") / folder, directory / folder)
    yield "cryptest v", re.findall(rb"All tests passed!|FAILED.*", tested(cryptest_program(), "v"))


EXERCISES: dict[str, list[Exercise]] = {
    "libgcrypt.so.20": [gpg],
    "libcrypto.so.3": [symmetric, signatures, tls],
    "libcrypto++.so.8": [cryptest],
}


def results(exercise: Exercise, library: Path, env: dict[str, str]) -> list[tuple[str, object]]:
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "message").write_bytes(MESSAGE)

        def on(copy: Path) -> Runner:
            return lambda *command, **more: (
                run_against(copy, command, cwd=directory, env=env, text=False, **more).stdout
            )

        return list(exercise(on(library), on(system_library(library.name)), Path(directory)))


def verdict(exercise: Exercise, library: Path, env: dict[str, str]) -> str:
    expected = results(exercise, system_library(library.name), env)
    try:
        found = results(exercise, library, env)
    except AssertionError as failure:
        return f"FAILED: {str(failure).splitlines()[0]}"
    differing = [one[0] for one, other in zip(expected, found, strict=True) if one != other]
    return f"DIFFERENT: {', '.join(differing)}" if differing else "same"


def compare(library: Path) -> bool:
    processors = OPENSSL_PROCESSORS if library.name == "libcrypto.so.3" else {"this processor": {}}
    rows = [
        (exercise.__name__, processor, verdict(exercise, library, env))
        for exercise in EXERCISES[library.name]
        for processor, env in processors.items()
    ]
    print_table([library.name, "on", "result"], rows)
    return all(row[-1] == "same" for row in rows)


def coverage(report: dict) -> str:
    repaired = sum(finding["status"] == "repaired" for finding in report["findings"])
    unknown = sum(function["status"] == "unknown" for function in report["functions"])
    findings, functions = len(report["findings"]), len(report["functions"])
    return f"{repaired} of {findings} findings repaired, {unknown} of {functions} functions unknown"


def main() -> int:
    parser = argument_parser(__doc__, quick="only the first library")
    add_modes(parser, [DEFAULT])
    parser.add_argument("--only", nargs="+", choices=EXERCISES, default=list(EXERCISES))
    parser.add_argument(
        "--library", nargs="+", type=Path, help="try these files, named by SONAME, instead of hardening"
    )
    options = parser.parse_args()

    passed = [compare(library) for library in options.library or ()]
    for soname in () if options.library else options.only[: 1 if options.quick else None]:
        for mode in options.modes:
            library = hardened(soname, mode, "--allow-partial")
            print(f"\n{soname}, {mode}: {coverage(library.report)}")
            passed.append(compare(library.path))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
