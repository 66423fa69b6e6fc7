"""Which policy applies to a library: the user's, or else the profile bundled for its SONAME."""

import re
from collections.abc import Collection
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from analyses.policy import Policy
from lifter.elf import Image
from lifter.errors import BadInput
from stanch.files import blaming, read_file, shown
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
    exports = {symbol.name for symbol in image.exports}
    if path is None:
        return _bundled(image.soname or "", exports)
    document = load_document(path)
    policy = _restricted(document.policy, exports) if document.profile else document.policy
    _require_exports(policy if policy.functions else document.policy, exports, path)
    return Chosen(policy, f"Only what {shown(path)} names is secret.")


def load_document(path: Path) -> Document:
    with blaming(path):
        return read_document(read_file(path, FILE_LIMIT + 1))


def _bundled(soname: str, exports: Collection[str]) -> Chosen | None:
    match = _SONAME.fullmatch(soname)
    if match is None or match["stem"] not in {path.stem for path in PROFILES.glob("*.toml")}:
        return None
    whole, profile = load_document(PROFILES / f"{match['stem']}.toml")
    plain = f"{match['stem']}.so{match['major'] or ''}"
    if profile is None or not any(fnmatchcase(plain, pattern) for pattern in profile.sonames):
        return None
    policy, versions = _restricted(whole, exports), ", ".join(profile.tested)
    origin = f"Only what the bundled {match['stem']} profile names is secret. It was tested on {versions}."
    return Chosen(policy, origin) if policy.functions else None


def _restricted(policy: Policy, exports: Collection[str]) -> Policy:
    """Without the functions that this version lacks.

    One that is left with nothing to come `after` goes too: its context would look public, and the function clean.
    """
    kept = {name: function for name, function in policy.functions.items() if name in exports}
    needs = {name: set(function.after) - {name} for name, function in kept.items()}
    while orphans := [name for name in kept if needs[name] and needs[name].isdisjoint(kept)]:
        for name in orphans:
            del kept[name]
    functions = {
        name: replace(function, after=tuple(earlier for earlier in function.after if earlier in kept))
        for name, function in kept.items()
    }
    accepts = tuple(accept for accept in policy.accepts if accept.function in exports)
    return replace(policy, functions=functions, accepts=accepts)


def _require_exports(policy: Policy, exports: Collection[str], path: Path) -> None:
    named = [(f"functions.{key_text(name)}", name) for name in policy.functions]
    named += [(f"accept[{index}].function", accept.function) for index, accept in enumerate(policy.accepts)]
    for key, name in named:
        if name not in exports:
            hint = suggestion(name, sorted(exports))
            raise BadInput(f"{shown(path)}: {key}: the library exports no function {quoted(name)}{hint}")
