"""Which policy applies to a library: the user's, or else the profile bundled for its SONAME."""

import re
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from analyses.policy import Descriptor, Policy
from lifter.elf import Image, Symbol
from lifter.errors import BadInput
from stanch.files import blaming, read_file, shown
from stanch.policy.descriptors import described_functions
from stanch.policy.entry import key_text, quoted, suggestion
from stanch.policy.reader import FILE_LIMIT, Document, read_document

PROFILES = Path(__file__).parent.parent / "profiles"
# A wheel's copy of a library has hashes and the whole version in its SONAME: libsodium-1a2b3c4d.so.23.3.0.
_SONAME = re.compile(r"(?P<stem>[\w+-]+?)(?:-[0-9a-f]{6,})*\.so(?P<major>\.\d+)?(?:\.\w+)*")


class Chosen(NamedTuple):
    policy: Policy
    origin: str
    """A sentence for the report's assumptions."""


def choose_policy(image: Image, path: Path | None) -> Chosen | None:
    """None if there is no `path` and no profile for the library.

    A fault in the file raises InputError; a policy that does not fit this library raises BadInput.
    """
    if path is None:
        return _bundled(image)
    document = load_document(path)
    whole = _located(document.policy, image)
    policy = _restricted(whole, image) if document.profile else whole
    _require_functions(policy if policy.functions else whole, image, path)
    return Chosen(policy, f"Only what {shown(path)} names is secret.")


def load_document(path: Path) -> Document:
    with blaming(path):
        return read_document(read_file(path, FILE_LIMIT + 1))


def _bundled(image: Image) -> Chosen | None:
    match = _SONAME.fullmatch(image.soname or "")
    if match is None or match["stem"] not in {path.stem for path in PROFILES.glob("*.toml")}:
        return None
    whole, profile = load_document(PROFILES / f"{match['stem']}.toml")
    plain = f"{match['stem']}.so{match['major'] or ''}"
    if profile is None or not any(fnmatchcase(plain, pattern) for pattern in profile.sonames):
        return None
    policy, versions = _restricted(_located(whole, image), image), ", ".join(profile.tested)
    origin = f"Only what the bundled {match['stem']} profile names is secret. It was tested on {versions}."
    return Chosen(policy, origin) if policy.functions else None


def _located(policy: Policy, image: Image) -> Policy:
    """With the functions that their descriptors lead to. A guess among several could get a signature wrong."""
    exports = {symbol.name for symbol in image.exports}
    wanted = {name: each.descriptor for name, each in policy.functions.items() if each.descriptor}
    found = {name: described_functions(image, each) for name, each in wanted.items() if name not in exports}
    return replace(policy, unexported=tuple(Symbol(name, at[0], 0) for name, at in found.items() if len(at) == 1))


def _present(policy: Policy, image: Image) -> set[str]:
    described = {name for name, function in policy.functions.items() if function.descriptor}
    return {symbol.name for symbol in image.exports} - described | {symbol.name for symbol in policy.unexported}


def _restricted(policy: Policy, image: Image) -> Policy:
    """Without the functions that this version lacks.

    One that is left with nothing to come `after` goes too: its context would look public, and the function clean.
    """
    present = _present(policy, image)
    kept = {name: function for name, function in policy.functions.items() if name in present}
    needs = {name: set(function.after) - {name} for name, function in kept.items()}
    while orphans := [name for name in kept if needs[name] and needs[name].isdisjoint(kept)]:
        for name in orphans:
            del kept[name]
    functions = {
        name: replace(function, after=tuple(earlier for earlier in function.after if earlier in kept))
        for name, function in kept.items()
    }
    accepts = tuple(accept for accept in policy.accepts if accept.function in present)
    return replace(policy, functions=functions, accepts=accepts)


def _require_functions(policy: Policy, image: Image, path: Path) -> None:
    present = _present(policy, image)
    for name, function in policy.functions.items():
        if function.descriptor and name not in present:
            cause = _why_not_found(name, function.descriptor, image)
            raise BadInput(f"{shown(path)}: functions.{key_text(name)}.descriptor: {cause}")
    named = [(f"functions.{key_text(name)}", name) for name in policy.functions]
    named += [(f"accept[{index}].function", accept.function) for index, accept in enumerate(policy.accepts)]
    for key, name in named:
        if name not in present:
            hint = suggestion(name, sorted(present))
            raise BadInput(f"{shown(path)}: {key}: the library exports no function {quoted(name)}{hint}")


def _why_not_found(name: str, descriptor: Descriptor, image: Image) -> str:
    if any(symbol.name == name for symbol in image.exports):
        return f"the library exports a function {quoted(name)}: drop the descriptor, or give the table another name"
    count = len(described_functions(image, descriptor))
    where = f"{descriptor.offset} bytes from a pointer to {quoted(descriptor.name)}"
    return f"{count} different functions are pointed to {where}" if count else f"no function is pointed to {where}"
