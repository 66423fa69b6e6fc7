"""Idioms of real libraries that must give no finding, each beside the same code with a leak in it."""

import pytest

import stanch
from tests.analyses.timing.analysed import verdict
from tests.support.build import build_library
from tests.support.policies import policy_file

PRELUDE = """#include <stdint.h>\n#include <stdlib.h>\n#include <string.h>\n#include <unistd.h>
#define APART __attribute__((noipa))
#define PUBLISH(pointer) __asm__ volatile("" : : "r"(pointer) : "memory")
static volatile uint8_t table[256];
APART static int quiet(const uint8_t *key) { return *key * 3; }
APART static int loud(const uint8_t *key) { return table[*key]; }
"""
USE = {"use": {"args": ["key", "n"], "secret": ["*key"]}}
either_way = pytest.mark.parametrize("leaks", [False, True])


def built(source, leaks):
    return build_library(f"#define LEAKS {int(leaks)}\n{PRELUDE}{source}", flags=["-O2", "-w"]).path


def has_leak(source, leaks, functions=USE, extra=""):
    found = verdict(built(source, leaks), functions, extra=extra)
    assert not found.unknown
    return bool(found.leaks)


@either_way
def test_a_dispatch_variable_holds_only_what_the_library_can_put_there(leaks):
    source = """static struct state { long calls; int (*run)(const uint8_t *); } state = {0, quiet};
    APART static void install(struct state *to, int (*run)(const uint8_t *)) { if (run) to->run = run; }
    void start(void) { install(&state, LEAKS ? loud : 0); }
    int use(const uint8_t *key, size_t n) { return state.run(key) + 1; }
    static int (*other)(const uint8_t *) = loud;
    void forget(void) { other = quiet; }
    int unlisted(const uint8_t *bytes) { return other(bytes); }"""
    assert has_leak(source, leaks) == leaks


@either_way
def test_a_search_through_a_table_finds_only_the_entries_that_match(leaks):
    source = """static const struct entry { int id, bits; int (*run)(const uint8_t *); } all[] = {
        {1, 128, quiet}, {2, 128, loud}, {1, 192, quiet}, {3, 64, loud}, {1, 256, LEAKS ? loud : quiet}, {0}};
    APART static const struct entry *find(const struct entry *at, int id, int bits) {
        for (; at->run; at++) if (at->id == id && at->bits == bits) return at;
        return 0;
    }
    int use(const uint8_t *key, size_t n) { const struct entry *it = find(all, 1, n); return it ? it->run(key) : 0; }"""
    assert has_leak(source, leaks) == leaks


@either_way
def test_a_loop_of_short_reads_stays_in_its_buffer(leaks):
    source = """const char device[] = "/dev/urandom";
    APART static void fill(int file, uint8_t *to, size_t left) {
        for (ssize_t got; left && (got = read(file, to, left)) > 0; to += got) left -= got;
    }
    int use(int file) {
        struct { uint8_t key[32], index; } state = {0};
        fill(file, state.key, 32 + LEAKS);
        return table[state.index];
    }"""
    assert has_leak(source, leaks, {"use": {"args": ["file"]}}) == leaks


@either_way
def test_a_context_whose_setup_failed_is_not_used(leaks):
    source = """struct ctx { int (*run)(const uint8_t *); };
    int setup(struct ctx *ctx, int n) { if (n < 0) return -1; ctx->run = LEAKS && n > 9 ? loud : quiet; return 0; }
    void unlisted(struct ctx *ctx) { ctx->run = loud; }
    int use(struct ctx *ctx, const uint8_t *key) { return ctx->run(key); }"""
    functions = {
        "setup": {"args": ["ctx", "n"], "size": {"ctx": 8}},
        "use": {"args": ["ctx", "key"], "secret": ["*key"], "after": ["setup"]},
    }
    assert has_leak(source, leaks, functions) == leaks


@pytest.mark.parametrize("after", [["one", "two"], ["two", "one"]])
@either_way
def test_each_function_that_creates_the_object_is_tried(leaks, after):
    source = """static const struct curve { int (*run)(const uint8_t *); } curves[] = {{LEAKS ? loud : quiet}, {quiet}};
    const struct curve *one(void) { return &curves[0]; }
    const struct curve *two(void) { return &curves[1]; }
    int use(const struct curve *curve, const uint8_t *key) { return curve->run(key); }"""
    functions = {name: {"args": [], "creates": {"curve": "return"}} for name in after}
    functions["use"] = {"args": ["curve", "key"], "secret": ["*key"], "after": after}
    assert has_leak(source, leaks, functions) == leaks


@either_way
def test_bookkeeping_is_followed_only_with_a_secret(leaks):
    source = """APART int record(const uint8_t *text) { return loud(text); }
    int use(const uint8_t *key, size_t n) { return n ? quiet(key) : record(LEAKS ? key : "empty") + 1; }"""
    found = verdict(built(source, leaks), USE, extra="[bookkeeping]\nrecord = 1\n")
    assert (bool(found.leaks), any("bookkeeping" in line for line in found.assumptions)) == (leaks, not leaks)


def test_accepting_a_branch_changes_no_other_id(tmp_path):
    source = """int use(const uint8_t *key, size_t n) {
        volatile int chosen = 0;
        if (key[0] == 7) chosen = table[0];
        if (chosen == 7) table[1] = 0;
        if (key[1] == 7) table[2] = 0;
        return 0;
    }"""
    library, policy = build_library(PRELUDE + source, flags=["-O0", "-w"]).path, tmp_path / "policy.toml"

    def findings(extra=""):
        policy.write_text(policy_file(USE).read_text() + extra)
        found = stanch.check(library, policy=policy, spectre="off", jobs=1).files[0].findings
        return [(each.id, each.status) for each in sorted(found, key=lambda each: int(each.address, 16))]

    (first, _), _, last = findings()
    assert findings(f'[[accept]]\nids = ["{first}"]\nreason = "public"') == [(first, "accepted"), last]


@either_way
def test_a_log_handler_gets_only_what_the_format_names(leaks):
    source = """#include <stdarg.h>
    void (*handler)(const char *, va_list);
    APART static void say(const char *format, ...) {
        va_list all;
        va_start(all, format), handler(format, all), va_end(all);
    }
    int use(const uint8_t *key, size_t n) {
        volatile uint8_t copy[16] = {key[0]};
        if (n) say(LEAKS ? "%zu %p" : "%zu", n, key);
        return copy[0];
    }"""
    (boundary,) = [line for line in verdict(built(source, leaks), USE).assumptions if "secret crosses" in line]
    assert ("a secret crosses" in boundary) == leaks


@pytest.mark.parametrize(
    "values", ["n, n, n, n, n, n, (size_t)*key", "n, (struct wide){{n, n, *key}}"], ids=["seventh", "record"]
)
def test_a_secret_is_followed_through_the_stack_into_a_variadic_function(values):
    source = f"""#include <stdarg.h>
    struct wide {{ size_t words[3]; }};
    APART static int pick(int count, ...) {{
        va_list all;
        va_start(all, count);
        size_t last = va_arg(all, size_t);
        if (count == 2) last = va_arg(all, struct wide).words[2];
        else while (--count) last = va_arg(all, size_t);
        return table[last & 255];
    }}
    int use(const uint8_t *key, size_t n) {{ return pick({2 if "wide" in values else 7}, {values}) + 1; }}"""
    assert has_leak(source, True)


@pytest.mark.parametrize("rounds", [[1, 2], [1, 2, 3]])
def test_each_value_of_a_fixed_argument_is_tried(rounds):
    source = "int use(const uint8_t *key, size_t n) { return n == 1 || n == 2 ? quiet(key) : loud(key); }"
    assert has_leak(source, True, {"use": USE["use"] | {"fixed": {"n": rounds}}}) == (3 in rounds)


@either_way
def test_what_a_failed_call_leaves_is_kept_from_the_path_that_goes_on(leaks):
    source = """struct ctx { int (*volatile run)(const uint8_t *); };
    APART static int start(struct ctx *ctx, size_t n) {
        ctx->run = loud;
        if (n > 9) return -1;
        return ctx->run = quiet, 0;
    }
    int use(const uint8_t *key, size_t n) {
        struct ctx ctx;
        if (start(&ctx, n) == (LEAKS ? 0 : -1)) return 0;
        return ctx.run(key);
    }"""
    assert has_leak(source, leaks) == leaks


def test_an_alloca_in_a_loop_is_followed():
    source = """int use(const uint8_t *key, size_t n) {
        int sum = 0;
        for (size_t i = 0; i < n; i++) sum += loud(memcpy(__builtin_alloca(n), key, 1));
        return sum;
    }"""
    path = build_library(PRELUDE + source, compiler="clang", flags=["-O2", "-w", "-Dnoipa=noinline"]).path
    assert verdict(path, USE).leaks


def test_a_leak_far_below_thousands_of_calls_is_found_and_its_neighbour_is_clean():
    levels = [
        f"APART static void level{depth}(uint8_t *to, size_t n) {{ {f'level{depth - 1}(to, n); ' * 6} }}"
        for depth in range(1, 9)
    ]
    source = """APART static void level0(uint8_t *to, size_t n) { while (n-- && to[n]) to[n] += 3; }
    LEVELS
    int use(const uint8_t *key, size_t n) {
        uint8_t *secret = malloc(n), *known = calloc(1, n);
        memcpy(secret, key, n), level8(secret, n), level8(known, n);
        return table[known[0]];
    }""".replace("LEVELS", "\n".join(levels))
    found = verdict(built(source, True), USE)
    assert not found.unknown
    assert {leak.kind for leak in found.leaks} == {"secret-branch"}


def test_spectre_protection_does_not_mix_the_tables_of_a_dispatch_variable(tmp_path):
    source = """struct state { size_t words[8]; };
    static void start_left(struct state *it, const uint8_t *key) { it->words[0] = *key, it->words[1] = 0; }
    static void start_right(struct state *it, const uint8_t *key) { it->words[0] = 0, it->words[1] = *key; }
    static int end_left(struct state *it, size_t n) { return n < 200 ? table[table[n + it->words[1]]] : 0; }
    static int end_right(struct state *it, size_t n) { return n < 200 ? table[table[n + it->words[0]]] : 1; }
    static const struct methods { void (*start)(struct state *, const uint8_t *); int (*end)(struct state *, size_t); }
        left = {start_left, end_left}, right = {start_right, end_right}, *chosen = &left;
    void choose(int which) { chosen = which ? &left : &right; }
    void start(struct state *it, const uint8_t *key) { chosen->start(it, key); }
    int end(struct state *it, size_t n) { return chosen->end(it, n); }
    int use(const uint8_t *key, size_t n) { struct state it; start(&it, key); return end(&it, n) + 1; }"""
    report = stanch.harden(built(source, False), tmp_path / "libsample.so", policy=policy_file(USE))
    assert report.passed
    assert {(each.kind.split("-")[0], each.status) for each in report.files[0].findings} == {("spectre", "repaired")}


# In each, a bound that is missed lets the key run over `mode`, which is then used as an index.
BOUNDED_WRITES = {
    "an int that is tested and then subtracted": """struct ctx { uint8_t pad[64]; size_t mode; };
    int use(const uint8_t *key, unsigned n, struct ctx *ctx) {
        if (n >= 64) return -1;
        memcpy(ctx->pad + n, key, 64 - n);
        PUBLISH(ctx);
        return table[ctx->mode & 255];
    }""",
    "gcc's inline copy": """struct ctx { uint32_t before; uint8_t key[32]; uint32_t mode; };
    int use(const uint8_t *key, unsigned n, struct ctx *ctx) {
        if (n > 32) return -1;
        memcpy(ctx->key, key, n);
        PUBLISH(ctx);
        return table[ctx->before & 255] + table[ctx->mode & 255];
    }""",
    "a length beyond another buffer's index": """struct ctx { uint8_t mac[16], buffer[16]; size_t mode, tag_length; };
    int use(const uint8_t *key, unsigned n, struct ctx *ctx) {
        ctx->buffer[ctx->mode] = *key;
        for (size_t i = 0; i < ctx->tag_length; i++) ctx->mac[i] ^= key[i];
        PUBLISH(ctx);
        return table[ctx->mode & 255];
    }""",
    "a buffer between its index and a method": """static int other(void) { return 3; }
    struct ctx { unsigned used; uint8_t buffer[48]; int (*method)(void); size_t mode; };
    int use(const uint8_t *key, unsigned n, struct ctx *ctx) {
        ctx->method = other;
        PUBLISH(ctx);
        ctx->buffer[ctx->used] = *key;
        PUBLISH(ctx);
        return table[ctx->mode & 255];
    }""",
}


@pytest.mark.parametrize("name", BOUNDED_WRITES)
def test_a_write_stays_in_its_buffer(name):
    policy = {"use": {"args": ["key", "n", "ctx"], "secret": ["*key"]}}
    found = verdict(built(BOUNDED_WRITES[name], False), policy)
    assert not found.leaks
    assert not found.unknown


@either_way
def test_a_constructor_that_follows_itself_settles_on_part_of_a_key(leaks):
    source = """struct ctx { uint8_t key[16], text[16]; };
    static struct ctx *last;
    struct ctx *make(const uint8_t *key, const uint8_t *text) {
        struct ctx *new = calloc(1, sizeof *new), *old = last;
        memcpy(new->key, key + 24, 16), memcpy(new->text, text, 16), last = new;
        return old;
    }
    int use(struct ctx *ctx) { return quiet(ctx->key) + loud(LEAKS ? ctx->key : ctx->text); }"""
    make = {"args": ["key", "text"], "secret": ["key[24:40]"], "creates": {"ctx": "return"}}
    assert has_leak(source, leaks, {"make": make, "use": {"args": ["ctx"], "after": ["make"]}}) == leaks
