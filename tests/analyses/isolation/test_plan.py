"""What the plan concludes from small functions, as gcc and clang compile them."""

import pytest

from analyses.isolation.plan import plan_isolation
from analyses.isolation.records import Results
from analyses.policy import FunctionPolicy, Policy
from lifter.elf import load_image
from lifter.library import lift
from tests.support.build import build_assembly, build_library

HEADERS = "".join(f"#include <{name}.h>\n" for name in ("emmintrin", "stdarg", "stdlib", "string", "sys/mman"))
PRELUDE = f"""{HEADERS}
#define APART static __attribute__((noinline))
#define USE(p) (((volatile char *)(p))[0] = 1, ((volatile char *)(p))[1])
struct big {{ long words[12]; }};
void elsewhere(void *);
"""
SIX = "long a, long b, long c, long d, long e, long g"


class Planned:
    def __init__(self, built, level="speculative", **declared):
        library = lift(load_image(built.path.read_bytes()))
        policy = Policy({"f": FunctionPolicy("f", **declared)}) if declared else None
        self.plan = plan_isolation(library, set(library.functions), level, policy, jobs=1)
        self.entry = built.symbols["f"]
        self.gate = self.plan.gates.get(self.entry)


@pytest.fixture(params=["gcc", "clang"])
def planned(request):
    return lambda source, **options: Planned(build_library(PRELUDE + source, compiler=request.param), **options)


@pytest.mark.parametrize(
    ("source", "size"),
    [
        (f"long f({SIX}) {{ return a + g; }}", 0),
        (f"int f({SIX}, int h, int i, int j) {{ return j; }}", 24),
        (
            f"long h({SIX}, long x, long y) {{ return y; }}"
            f"long f({SIX}, long x, long y) {{ return h(1,b,c,d,e,g,x,y); }}",
            16,
        ),
        ("long f(struct big s, unsigned i) { return s.words[4 + i % 8]; }", 96),
        (f"long f({SIX}, long h) {{ _Alignas(64) char x[64]; elsewhere(x); elsewhere(alloca(a)); return h; }}", 8),
    ],
)
def test_stack_arguments_are_counted(planned, source, size):
    assert planned(source).gate.stack_bytes == size


@pytest.mark.parametrize(
    "source",
    [
        "long f(int n, ...) { va_list v; va_start(v, n); long s = 0; while (n--) s += va_arg(v, long); return s; }",
        "int f(struct big s) { elsewhere(&s); return 0; }",
        "long f(struct big s, long i) { return s.words[i]; }",
    ],
)
def test_stack_arguments_that_cannot_be_counted_are_refused_unless_declared(planned, source):
    found = planned(source)
    assert found.gate is None
    assert "cannot be counted" in found.plan.refused[found.entry]
    assert planned(source, args=tuple("abcdefghij")).gate.stack_bytes == 32


@pytest.mark.parametrize(
    ("source", "kept"),
    [
        ("double f(double *p) { return *p; }", Results.XMM0),
        ("double f(double x, double *p) { return *p = x * x; }", Results.XMM0),
        ("double f(int c, double x) { return c ? x : 0; }", Results.XMM0),
        (
            "APART double g(double x, char *p) { if (*p) { elsewhere(p); abort(); } return x; }"
            "double f(double x, char *p) { return g(x * 2, p); }",
            Results.XMM0,
        ),
        ("double f(char *text) { return strtod(text, 0); }", Results.XMM0),
        ("__m128i f(__m128i *p) { return p[0] ^ p[1]; }", Results.XMM0),
        ("_Complex double f(double *p) { return __builtin_complex(p[0], p[2]); }", Results.XMM0 | Results.XMM1),
        ("__int128 f(long a, long *p) { return (__int128)(*p = a * a) << 64 | 1; }", Results.RAX | Results.RDX),
    ],
)
def test_results_are_kept(planned, source, kept):
    assert kept in planned(source).gate.results


COPY = "void f(__m128i *to, __m128i *from) { __m128i x = from[0], y = from[1]; to[0] = x ^ y; to[1] = x + y; }"


def test_vectors_that_were_only_worked_on_are_cleared_from_speculative_up(planned):
    assert not planned(COPY).gate.results & (Results.XMM0 | Results.XMM1)
    assert Results.XMM0 | Results.XMM1 in planned(COPY, level="read").gate.results


def test_a_policy_overrides_the_results(planned):
    assert planned(COPY, args=(), result_registers=()).gate.results == Results(0)
    assert planned(COPY, args=(), result_registers=("xmm0",)).gate.results == Results.XMM0


def test_a_wide_result_is_kept_whole():
    assert Results.YMM0 in Planned(build_assembly(".globl f; f: vmovdqu ymm0, [rdi]; ret")).gate.results


@pytest.mark.parametrize(
    "source",
    [
        "int f(void) { char *p = malloc(9); int r = USE(p); free(p); return r; }",
        "APART void *get(long n) { char *p = calloc(n, 1); if (!p) abort(); return p; }"
        "int f(long n) { char *p = get(n); int r = USE(p); free(p); return r; }",
        "int f(long n) { void *p; if (posix_memalign(&p, 64, n)) return 0; int r = USE(p); free(p); return r; }",
        "int f(long n) { char *p = mmap(0, n, 3, 34, -1, 0); int r = USE(p); munmap(p, n); return r; }",
        "static char *kept; int f(long n) { kept = malloc(n); return 0; } int g(void) { return USE(kept); }",
    ],
)
def test_allocations_that_stay_inside_are_private(planned, source):
    plan = planned(source).plan
    assert (len(plan.private), len(plan.readable)) == (1, 0)


@pytest.mark.parametrize(
    "source",
    [
        "void *f(void) { return malloc(9); }",
        "char *f(char *s) { char *p = malloc(99); return p ? strcpy(p + 16, s) : 0; }",
        "int f(void **out) { *out = malloc(9); return 0; }",
        "int f(void **out) { return posix_memalign(out, 64, 9); }",
        "int f(void) { elsewhere(malloc(9)); return 0; }",
        "int f(void) { void *p = malloc(9); elsewhere(&p); return 0; }",
        "int f(void (*g)(int, void *)) { char *p = malloc(9); g(1, p + 1); free(p); return 0; }",
        f"int f(void (*h)({SIX}, void *)) {{ h(1, 2, 3, 4, 5, 6, malloc(9)); return 0; }}",
        "int f(void (*g)(struct big)) { struct big s = {{0}}; s.words[3] = (long)malloc(9); g(s); return 0; }",
        "APART void put(void **out, void *p) { *out = p; } int f(void **out) { put(out, malloc(9)); return 0; }",
        "static char *kept; int f(void) { kept = malloc(9); return 0; } char *g(void) { return kept; }",
        "static char *kept[2]; int f(void) { kept[1] = malloc(9); return 0; } char **g(void) { return kept; }",
        "char *shared; int f(void) { shared = malloc(9); return 0; }",
    ],
)
def test_allocations_that_escape_stay_readable_unless_declared(planned, source):
    plan = planned(source).plan
    assert (len(plan.private), len(plan.readable)) == (0, 1)
    assert len(planned(source, args=(), private_heap=True).plan.declared) == 1


@pytest.mark.parametrize(
    ("call", "certain", "stack_bytes"),
    [
        ("g(1, 2)", 2, 0),
        ("g(1, 2, 3, 4, 5, 6, 7)", 6, 8),
        ("g(1, *s)", 1, 96),
    ],
)
def test_a_callback_gets_its_arguments_and_no_more(planned, call, certain, stack_bytes):
    source = f"int f(void (*g)(), struct big *s) {{ rand(); {call}; return 0; }}"
    found = planned(source)
    (site,) = (site for (function, _), site in found.plan.callbacks.items() if function == found.entry)
    assert site.certain >= certain
    assert stack_bytes <= site.stack_bytes <= stack_bytes + 8
    assert site.integers <= max(certain + 1, 3) or stack_bytes


def test_a_call_through_a_tls_descriptor_is_no_callback():
    built = build_library("__thread int x; int f(void) { return x; }", flags=["-O2", "-mtls-dialect=gnu2"])
    found = Planned(built)
    assert not [function for function, _ in found.plan.callbacks if function == found.entry]
