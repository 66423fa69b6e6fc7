"""Code that is easy to misread: hardening must keep its results, or else refuse."""

import ctypes
import random

import pytest

import stanch
from tests.end_to_end.gadget_checks import assert_every_mode_repairs
from tests.support.build import build_assembly, build_library
from tests.support.gadgets import SAMPLES, leaks_after_a_branch

OPTIONS = {"timing": "off", "jobs": 1}
FETCH = "if (index < length) { uint64_t value = data[index]; OPAQUE(value); return value; } return 2;"
GADGETS = {
    "an array ends where a jump table starts": (
        """extern __attribute__((visibility("hidden"))) const unsigned weights[8];
        HELPER uint64_t sum(const unsigned *at, const unsigned *end) {
            uint64_t total = 0; while (at != end) total += *at++; return total; }
        uint64_t victim(ARGUMENTS) {
            uint64_t s = sum(weights, weights + 8);
            switch (index) {
            case 0: return s + data[0]; case 1: return s * data[1]; case 2: return s ^ data[2];
            case 3: return s - data[3]; case 4: return s << data[0]; case 5: return s >> data[1]; }
            return s; }""",
        '__attribute__((visibility("hidden"))) const unsigned weights[8] = {1, 2, 3, 4, 5, 6, 7, 8};',
    ),
    "a computed goto's table has a hole": (
        f"""HELPER uint64_t step(const uint64_t *data, size_t length, size_t index, size_t op) {{
            static const void *const ops[] = {{[0] = &&zero, [1] = &&one, [4] = &&fetch}};
            goto *ops[op];
            zero: return 0; one: return 1; fetch: {FETCH} }}
        uint64_t victim(ARGUMENTS) {{ return TOUCH(step(data, length, index, length)); }}""",
    ),
    "a method replaces another in its own table": (
        f"""static uint64_t nothing(const uint64_t *data, size_t length, size_t index) {{ return 0; }}
        static uint64_t fetch(const uint64_t *data, size_t length, size_t index) {{ {FETCH} }}
        struct ops {{ void (*setup)(int, struct ops *); uint64_t (*get)(const uint64_t *, size_t, size_t); }};
        static void setup(int level, struct ops *self) {{ self->get = fetch; }}
        static struct ops ops = {{setup, nothing}};
        __attribute__((constructor)) static void start(void) {{ ops.setup(1, &ops); }}
        uint64_t victim(ARGUMENTS) {{ return TOUCH(ops.get(data, length, index)); }}""",
    ),
}


@pytest.mark.parametrize("name", GADGETS)
def test_gadget(name, subtests, tmp_path):
    first, *others = GADGETS[name]
    library = build_library(*others, f'#include "gadget.h"\n{first}', flags=["-O2", "-I", SAMPLES]).path
    leaks = leaks_after_a_branch(library)
    assert leaks
    assert_every_mode_repairs(library, leaks, subtests, tmp_path, weaken=False)


def hardened(built, directory):
    (report,) = stanch.harden(built.path, directory / "out.so", allow_partial=True, **OPTIONS).files
    return ctypes.CDLL(str(directory / "out.so")), report


def function(text, rest=""):
    source = f".globl f; .type f, @function; f: .cfi_startproc; {text}; .cfi_endproc; {rest}"
    return build_assembly(source.replace("; ", "\n"))


def test_constants_that_the_linker_puts_beside_the_code_are_not_patched(tmp_path):
    load_and_return = bytes.fromhex("8b07 83c001 c3")
    tables = [load_and_return + random.Random(seed).randbytes(10) for seed in range(3)]
    source = "".join(f"static const unsigned char t{n}[] = {{{str(list(t))[1:-1]}}};" for n, t in enumerate(tables))
    source += "const void *const tables[] = {t0, t1, t2};"
    library, _ = hardened(build_library(source, flags=["-O2", "-fuse-ld=gold"]), tmp_path)
    assert [ctypes.string_at(at, 16) for at in (ctypes.c_void_p * 3).in_dll(library, "tables")] == tables


def test_an_untyped_export_that_is_no_sensible_code_is_not_patched(tmp_path):
    box = bytes.fromhex("637c777bf26b6fc53001672bfed7ab76")
    library, report = hardened(
        function("mov eax, [rdi]; ret", f".globl box; box: .byte {str(list(box))[1:-1]}"), tmp_path
    )
    assert bytes((ctypes.c_ubyte * 16).in_dll(library, "box")) == box
    assert [each.name for each in report.functions if each.status == "unknown"] == ["box"]


def test_a_table_whose_base_also_serves_constants_stays_where_it_is(tmp_path):
    jump = "lea r10, [rip+table]; and edi, 1; movsxd rax, dword ptr [r10+4*rdi]; add rax, r10; jmp rax"
    cases = "even: mov eax, [r10-4]; ret; odd: mov eax, [r10-8]; ret"
    data = ".section .rodata; .long 11, 22; table: .long even-table, odd-table, 0"
    library, report = hardened(function(f"{jump}; {cases}", data), tmp_path)
    assert (library.f(0), library.f(1)) == (22, 11)
    assert all("base register" in finding.reason for finding in report.findings)


def test_a_scratch_register_that_outlives_a_call_through_a_pointer_is_kept(tmp_path):
    call = "lea rax, [rip+helper]; mov r11d, 1000; call rax; add eax, r11d; ret"
    helper = "helper: .cfi_startproc; movzx eax, byte ptr [rdi]; add eax, 1; ret; .cfi_endproc"
    library, _ = hardened(function(call, helper), tmp_path)
    assert library.f(b"\x07") == 1008


def test_a_function_with_no_unwind_entry_and_a_null_dereference_is_analysed():
    source = """static int method(const int *p, long n) { const int *q = n ? p : 0; if (!n) *(volatile int *)p = 0;
        return p[*q]; } void *get(void) { return method; }"""
    built = build_library(source, flags=["-O2", "-fno-asynchronous-unwind-tables"])
    (report,) = stanch.scan(built.path, **OPTIONS).files
    assert hex(built.symbols["method"]) in {each.address for each in report.functions if each.status == "leaky"}


@pytest.mark.parametrize(
    ("source", "flags", "reason"),
    [
        ('extern "C" int f(int *p) { asm volatile("int3"); return *p; }', [], "breakpoint"),
        ("int f(volatile int *p) { try { return *p; } catch (...) { return 1; } }", ["-fnon-call-exceptions"], "pad"),
        (
            "int f(int n) { static void *volatile to[] = {&&a, &&b}; goto *to[n]; a: return 1; b: return n; }",
            [],
            "label",
        ),
    ],
)
def test_code_that_control_flow_does_not_show_makes_its_function_unknown(source, flags, reason):
    built = build_library(source, compiler="g++", flags=["-O2", *flags], suffix=".cc")
    (report,) = stanch.scan(built.path, **OPTIONS).files
    assert [each for each in report.functions if each.status == "unknown" and reason in each.reason]
