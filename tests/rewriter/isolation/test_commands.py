"""`harden --isolate` and `check --isolate` together: take one protection away, and the check must say so."""

import shutil
import sys

import pytest

import stanch
from tests.runtime import hosts
from tests.runtime.machine import Outcome, run_natively
from tests.support.build import build_assembly, build_library, build_program
from tests.support.process import run, run_against

ALONE = {"spectre": "off", "timing": "off", "jobs": 1}
POLICY = hosts.SAMPLES / "vault.toml"


def faults(library, level="speculative", **options):
    findings = stanch.scan(library, isolate=level, **ALONE, **options).files[0].findings
    assert {finding.kind for finding in findings} <= {"unisolated-entry"}
    return {finding.function: finding.source for finding in findings}


def harden(library, folder, level="speculative", **options):
    stanch.harden(library, folder / library.name, isolate=level, without_pku="scrub", **{**ALONE, **options})
    return folder / library.name


def test_every_export_and_pointer_is_reported_until_hardened(tmp_path):
    symbols = run(["nm", "--dynamic", "--defined-only", "--format=just-symbols", hosts.vault()]).stdout.split()
    found = faults(hosts.vault())
    assert set(symbols) < found.keys()
    assert faults(harden(hosts.vault(), tmp_path)) == {}
    assert {file.name for file in tmp_path.iterdir()} == {"libvault.so", "libstanch.so", "stanch.h"}


def test_a_lower_level_does_not_pass_for_a_higher_one(tmp_path):
    library = harden(hosts.vault(), tmp_path, "read")
    assert faults(library, "read") == {}
    assert "does not clear" in faults(library)["vault_dirty"]
    library = harden(hosts.vault(), tmp_path)
    declared = faults(library, "concurrent", policy=POLICY)
    assert "scratch" in declared["vault_expand"]
    assert "declares private" in declared["vault_open"]


@pytest.mark.parametrize(
    ("symbol", "other", "message"),
    [
        (b"stanch_enter", b"stanch_other", "without a gate"),
        (b"stanch_attach", b"stanch_detach", "without a gate"),
        (b"stanch_private_malloc", b"stanch_outside_malloc", "is not protected"),
    ],
)
def test_the_check_reads_the_bytes(tmp_path, symbol, other, message):
    library = harden(hosts.vault(), tmp_path)
    library.write_bytes(library.read_bytes().replace(symbol, other))
    assert message in faults(library)["vault_call"]


def test_one_function_can_be_isolated_alone(tmp_path):
    library = harden(hosts.vault(), tmp_path, function="vault_hash")
    assert faults(library, function="vault_hash") == {}
    assert "vault_call" in faults(library)
    assert run_natively(hosts.Libraries((tmp_path,)).job("ordinary", "callbacks")) == Outcome(0, "")


def test_an_isolated_library_is_never_edited_again(tmp_path):
    library = harden(hosts.vault(), tmp_path)
    before = library.read_bytes()
    assert harden(library, tmp_path).read_bytes() == before
    report = stanch.harden(library, library, timing="off", allow_partial=True)
    assert library.read_bytes() == before
    assert all("already isolated" in finding.reason for finding in report.files[0].findings)
    assert not report.passed


@pytest.mark.parametrize("build", [("gcc", "-O0"), ("gcc", "-Os"), ("clang", "-O2"), ("clang", "-O0")], ids=str)
def test_other_compilers_give_the_same_behaviour(tmp_path, build):
    harden(hosts.vault(*build), tmp_path)
    for scenario in ("arguments_and_results", "allocations", "callbacks", "faults_and_jumps"):
        assert run_natively(hosts.Libraries((tmp_path,)).job("ordinary", scenario)) == Outcome(0, "")


def test_stray_sequences_are_reported_and_one_kind_is_removed(tmp_path):
    source = """
        .globl rotate, restore
        rotate: push rbp; mov eax, edi; mov ebp, esi; rol eax, 15; add edi, ebp; add eax, edi; pop rbp; ret
        restore: mov eax, 0x2fae0f; ret
    """
    library = build_assembly(source)
    findings = stanch.scan(library.path, isolate="read", **ALONE).files[0].findings
    assert sorted(each.source.split()[2] for each in findings if "stray" in each.source) == ["wrpkru", "xrstor"]
    output = harden(library.path, tmp_path, allow_partial=True)
    assert b"\x0f\x01\xef" not in output.read_bytes()
    assert all("xrstor" in source for source in faults(output).values())
    load = f"import ctypes; print(ctypes.CDLL({str(output)!r}).rotate(1, 2))"
    assert run([sys.executable, "-c", load]).stdout == f"{(1 << 15) + 3}\n"


def test_a_variadic_function_is_refused_and_still_works(tmp_path):
    source = """
        #include <stdarg.h>
        long twice(long x) { return 2 * x; }
        long total(int n, ...) { va_list v; va_start(v, n); long s = 0;
            while (n--) s += va_arg(v, long); return twice(s); }
    """
    library = build_library(source).path
    with pytest.raises(stanch.CannotProtect):
        harden(library, tmp_path)
    output = harden(library, tmp_path, allow_partial=True)
    assert faults(output).keys() == {"total"}
    main = "long total(int, ...); int main(void) { return total(9, 1L, 2L, 3L, 4L, 5L, 6L, 7L, 8L, 9L) != 90; }"
    run_against(output, [build_program(main, flags=[library])])


def test_resolvers_and_unloading(tmp_path):
    source = """
        int level(void) { return 1; }
        static int fast(int x) { return x + 1; }
        static void *choose(void) { return fast; }
        int next(int) __attribute__((ifunc("choose")));
    """
    library = harden(build_library(source).path, tmp_path)
    moved = shutil.move(tmp_path, tmp_path.with_name(tmp_path.name + " moved"))
    script = "import _ctypes, ctypes, sys\nfor i in range(3):"
    script += " lib = ctypes.CDLL(sys.argv[1]); print(lib.next(i) + lib.level()); _ctypes.dlclose(lib._handle)"
    assert run([sys.executable, "-c", script, f"{moved}/{library.name}"]).stdout.split() == ["2", "3", "4"]


def test_the_other_checkers_see_through_gates_and_callbacks(tmp_path):
    source = """
        static const volatile char table[256] = {1};
        int lookup(long a, long b, long c, long d, void (*g)(void), long i, unsigned char *key) {
            g();
            return table[*key] + (i < 9 ? table[table[i] & 255] : 0);
        }
    """
    policy = tmp_path / "policy.toml"
    policy.write_text(
        'version = 1\n[functions.lookup]\nargs = ["a", "b", "c", "d", "g", "i", "key"]\nsecret = ["*key"]'
    )
    library = build_library(source).path

    def kinds(path):
        return sorted(finding.kind for finding in stanch.scan(path, policy=policy, function="lookup").files[0].findings)

    assert {"secret-address", "spectre-address"} <= set(kinds(library))
    assert kinds(harden(library, tmp_path)) == kinds(library)
