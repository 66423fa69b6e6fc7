"""From a policy file's bytes to the model. Nothing is ignored: a key that did nothing could hide a secret."""

import re
import tomllib
from collections.abc import Collection
from typing import NamedTuple

from analyses.findings import LeakKind
from analyses.policy import RETURN, Accept, Depth, Descriptor, FunctionPolicy, Place, Policy
from lifter.errors import BadInput
from stanch.policy.entry import Entry, quoted, suggestion

VERSION = 1
FILE_LIMIT = 4 << 20
MOST_ARGUMENTS = 64
_LARGEST = 1 << 47
_LARGEST_RECORD = 1 << 16
_FUNCTION_KEYS = ("args", "secret", "public", "declassify", "size", "values", "after", "loop_bound", "descriptor")
_ISOLATION_KEYS = ("scratch", "private_heap", "result_registers")
_RESULT_REGISTERS = ("rax", "rdx", "xmm0", "xmm1", "ymm0")
_ACCEPTABLE = (LeakKind.SECRET_BRANCH, LeakKind.SECRET_ADDRESS, LeakKind.SECRET_LATENCY)
_NUMBER = r"\s*(0x[0-9a-fA-F]{1,16}|[0-9]{1,19})\s*"
_PLACE = re.compile(rf"(\*?)\s*(\w+)\s*(?:\[{_NUMBER}:{_NUMBER}\])?")


class Profile(NamedTuple):
    sonames: tuple[str, ...]
    """Patterns for the SONAMEs whose functions have these signatures."""
    tested: tuple[str, ...]


class Document(NamedTuple):
    """A policy as written, not yet compared with a library."""

    policy: Policy
    profile: Profile | None


def read_document(data: bytes) -> Document:
    root = Entry(_parse_toml(data))
    version = root.required("version", f"begin the file with version = {VERSION}")
    if version.number(0, _LARGEST) != VERSION:
        version.fail(f"this stanch reads version {VERSION}, not {version.value}")
    keys = root.table(("version", "profile", "functions", "accept"))
    tables = root.required("functions", "add a [functions.NAME] table for each export to analyse").table()
    if not tables:
        keys["functions"].fail("lists no function")
    functions = {name: _function(name, entry, tables) for name, entry in tables.items()}
    accepts = tuple(map(_accept, keys["accept"].items())) if "accept" in keys else ()
    return Document(Policy(functions, accepts), _profile(keys["profile"]) if "profile" in keys else None)


def _parse_toml(data: bytes) -> object:
    if len(data) > FILE_LIMIT:
        raise BadInput(f"too large: the limit for a policy is {FILE_LIMIT >> 20} MiB")
    try:
        text = data.decode("utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"line {line} is not UTF-8 text: save the policy as UTF-8") from error
    except (ValueError, RecursionError) as error:
        # Quoting the line shows what an editor hides, such as a no-break space.
        lines = [
            text.split("\n")[int(number) - 1] for number in re.findall(r"at line (\d+), column \d+\)$", str(error))
        ]
        raise BadInput(": ".join(["not valid TOML", str(error), *(quoted(line[:100]) for line in lines)])) from error


def _function(name: str, entry: Entry, functions: Collection[str]) -> FunctionPolicy:
    keys = entry.table((*_FUNCTION_KEYS, *_ISOLATION_KEYS))
    args = _arguments(entry.required("args", "list the function's arguments in order"))

    def listed(key: str) -> list[Entry]:
        return keys[key].items() if key in keys else []

    def by_argument(key: str) -> dict[str, Entry]:
        return keys[key].table(args, "one of args") if key in keys else {}

    size = {
        argument: _size(argument, item, args, by_argument("size")) for argument, item in by_argument("size").items()
    }
    return FunctionPolicy(
        name,
        args,
        secret=tuple(_place(item, args, size) for item in listed("secret")),
        public=tuple(_place(item, args, size) for item in listed("public")),
        declassify=tuple(_place(item, (*args, RETURN), size) for item in listed("declassify")),
        size=size,
        values={argument: item.number(-1 << 63, (1 << 64) - 1) for argument, item in by_argument("values").items()},
        after=tuple(item.one_of(functions, "a function of this policy") for item in listed("after")),
        scratch=tuple(item.one_of(size, "an argument with a size") for item in listed("scratch")),
        private_heap="private_heap" in keys and keys["private_heap"].flag(),
        result_registers=tuple(
            item.one_of(_RESULT_REGISTERS, "a result register") for item in listed("result_registers")
        )
        if "result_registers" in keys
        else None,
        loop_bound=keys["loop_bound"].number(1, (1 << 31) - 1) if "loop_bound" in keys else None,
        descriptor=_descriptor(keys["descriptor"]) if "descriptor" in keys else None,
    )


def _descriptor(entry: Entry) -> Descriptor:
    entry.table(("name", "offset"))
    name = entry.required("name", "give the text that the record points to").text()
    offset = entry.required("offset", "give the bytes from that pointer to the function's")
    return Descriptor(name, offset.number(-_LARGEST_RECORD, _LARGEST_RECORD))


def _arguments(entry: Entry) -> tuple[str, ...]:
    names: list[str] = []
    for item in entry.items():
        name = item.text()
        if not name.isidentifier() or name == RETURN:
            item.fail(f"{quoted(name)} cannot name an argument: give a plain C name, without a type or a star")
        if name in names:
            item.fail(f"{quoted(name)} is listed twice")
        if len(names) == MOST_ARGUMENTS:
            entry.fail(f"the limit is {MOST_ARGUMENTS} arguments")
        names.append(name)
    return tuple(names)


def _size(argument: str, entry: Entry, args: Collection[str], pointers: Collection[str]) -> int | str:
    if not isinstance(entry.value, str):
        return entry.number(0, _LARGEST)
    if entry.text().isdecimal():
        entry.fail("write a number without quotes")
    if (length := entry.one_of(args, "one of args")) in pointers:
        entry.fail(f"{quoted(length)} is a pointer, so it cannot be the size of {quoted(argument)}")
    return length


def _place(entry: Entry, names: Collection[str], size: dict[str, int | str]) -> Place:
    text = entry.text()
    match = _PLACE.fullmatch(text) or entry.fail(f"{quoted(text)} has none of the forms n, *p, p[0:16] and *p[8:16]")
    star, name, *bounds = match.groups()
    if name == RETURN and name not in names:
        entry.fail('"return" can only be declassified')
    if name not in names:
        entry.fail(f"{quoted(name)} is not one of args{suggestion(name, names)}")
    if bounds[0] is None:
        return Place(name, Depth.MEMORY if star else Depth.VALUE)
    start, end = (int(bound, 16 if bound.startswith("0x") else 10) for bound in bounds)
    limit = size.get(name)
    if start >= end:
        entry.fail(f"{quoted(text)} is empty: a range is the first byte and the one past the last")
    if end > (limit := limit if isinstance(limit, int) else _LARGEST):
        entry.fail(f"{quoted(text)} ends past the size of {quoted(name)}, which is {limit}")
    if star and end - start != 8:
        entry.fail(f"{quoted(text)} follows a pointer, which takes 8 bytes; for the bytes themselves, drop the star")
    return Place(name, Depth.POINTEE if star else Depth.MEMORY, (start, end))


def _accept(entry: Entry) -> Accept:
    keys = entry.table(("function", "kind", "count", "reason"))
    return Accept(
        function=entry.required("function", "name the export that leaks").text(),
        kind=LeakKind(entry.required("kind", "say what it leaks through").one_of(_ACCEPTABLE, "a kind of timing leak")),
        reason=entry.required("reason", "say why the leak is by design").text(),
        count=keys["count"].number(1, _LARGEST) if "count" in keys else None,
    )


def _profile(entry: Entry) -> Profile:
    entry.table(("sonames", "tested"))
    sonames = entry.required("sonames", "list the libraries that it describes").items()
    tested = entry.required("tested", "list the versions that it was tested on").items()
    return Profile(tuple(item.text() for item in sonames), tuple(item.text() for item in tested))
