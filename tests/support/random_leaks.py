"""Small random C functions with secret branches, lookups, divisions and loops. Every access stays within its buffer."""

import random

ARGUMENTS = {"args": ["key", "out", "number"], "secret": ["*key"], "size": {"key": 32, "out": 64}}
_PRELUDE = """
#include <stdint.h>
#define BRANCH __asm__ volatile("");
static const uint8_t bytes[256] = {%s};
static const uint32_t words[64] = {%s};
static __attribute__((noinline)) uint32_t helper(uint8_t *out, uint32_t x) { out[7] ^= x; return x * 5 + out[8]; }
"""


def program(seed: int, count: int) -> str:
    """Its functions are f0, f1 and so on."""
    source = random.Random(seed)
    tables = (",".join(str(source.getrandbits(bits)) for _ in range(length)) for bits, length in ((8, 256), (32, 64)))
    return _PRELUDE % tuple(tables) + "".join(_Function(source).text(f"f{index}") for index in range(count))


class _Function:
    def __init__(self, source: random.Random) -> None:
        self.source, self.counters = source, []

    def text(self, name: str) -> str:
        body = self._block(2, 3)
        head = f"uint32_t {name}(const uint8_t *key, uint8_t *out, uint32_t number)"
        return f"{head} {{\nuint32_t a = key[0], b = number, c = key[1] << 8 | key[2];\n{body}return a ^ b + c;\n}}\n"

    def _block(self, depth: int, most: int = 2) -> str:
        return "".join(self._statement(depth) + "\n" for _ in range(self.source.randint(1, most)))

    def _statement(self, depth: int) -> str:
        simple = [self._assignment, self._assignment, self._store]
        compound = [self._choice, self._choice, self._choice, self._loop, self._secret_loop, self._exit]
        return self.source.choice(simple + compound if depth else simple)(depth - 1)

    def _assignment(self, _: int) -> str:
        return f"{self.source.choice('abc')} {self.source.choice(['+=', '^=', '='])} {self._value(2)};"

    def _store(self, _: int) -> str:
        index = self.source.choice([self._public(), self._public(), f"({self._value(0)}) & 63"])
        return f"out[{index}] {self.source.choice(['=', '+='])} {self._value(1)};"

    def _choice(self, depth: int) -> str:
        otherwise = f" else {{\n{self._block(depth)}}}" if self.source.random() < 0.5 else ""
        return f"if ({self._condition()}) {{ BRANCH\n{self._block(depth)}}}{otherwise}"

    def _exit(self, _: int) -> str:
        way = self.source.choice([f"return {self._value(1)}", *(["break"] if self.counters else [])])
        return f"if ({self._condition()}) {{ BRANCH {way}; }}"

    def _loop(self, depth: int, limit: str | None = None) -> str:
        counter = f"i{len(self.counters)}"
        self.counters.append(counter)
        body = self._block(depth + (limit is None and len(self.counters) == 1))
        self.counters.pop()
        limit = limit or self.source.choice(["3", "6", "(number & 7)"])
        return f"for (uint32_t {counter} = 0; {counter} < {limit}; {counter}++) {{ BRANCH\n{body}}}"

    def _secret_loop(self, depth: int) -> str:
        return f"{{ uint32_t n = key[{self._public()}] & 7; {self._loop(depth, 'n')} }}"

    def _condition(self) -> str:
        def test() -> str:
            forms = ["({}) & 1", "(uint8_t)({}) < 100", "(int8_t)({}) >= 0"]
            return self.source.choice(forms).format(self._value(1))

        return self.source.choice(
            [test(), test(), f"({test()}) && ({test()})", f"({test()}) || ({test()})", "number & 16"]
        )

    def _public(self) -> str:
        return self.source.choice([str(self.source.randrange(32)), *self.counters])

    def _value(self, depth: int) -> str:
        leaves = [*"abc", f"key[{self._public()}]", f"out[{self._public()}]"]
        if not depth or self.source.random() < 0.3:
            return self.source.choice(leaves)
        forms = ["({} + {})", "({} ^ {} >> 3)", "bytes[(uint8_t)({})]", "words[({}) & 63]"] * 2
        forms += ["({} / ({} | 1))", "helper(out, {})"]
        return self.source.choice(forms).format(self._value(depth - 1), self._value(depth - 1))
