"""Which policy applies to a library: the user's, the profile they named, or else the profiles that its exports pick."""

import re
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from analyses.policy import Policy
from lifter.elf import Image
from lifter.errors import BadInput
from stanch.errors import InputError
from stanch.files import blaming, read_file, shown
from stanch.inputs.symbols import read_symbols
from stanch.options import PolicyChoice
from stanch.policy.entry import key_text, suggestion
from stanch.policy.locate import Locator
from stanch.policy.reader import FILE_LIMIT, Document, read_document

PROFILES = Path(__file__).parent.parent / "profiles"
# A wheel's copy of a library has hashes and the whole version in its SONAME: libsodium-1a2b3c4d.so.23.3.0.
_SONAME = re.compile(r"(?P<stem>[\w+-]+?)(?:-[0-9a-f]{6,})*\.so(?P<major>\.\d+)?(?:\.\w+)*")
_TELLING_EXPORTS = 8
"""A few names such as `md5_init` could be anyone's, with any signature. This many of one profile's are not chance."""


class Chosen(NamedTuple):
    policy: Policy
    origin: str
    """A sentence for the report's assumptions."""


class _Part(NamedTuple):
    policy: Policy
    source: str
    remark: str = ""


def choose_policy(image: Image, choice: PolicyChoice | Path | None) -> Chosen | None:
    """None if no policy and no profile is for this library.

    A fault in a file raises InputError; a policy that does not fit this library raises BadInput.
    """
    if not isinstance(choice, PolicyChoice):
        choice = PolicyChoice((choice,) if choice else ())
    locator = _locator(image, choice)
    own = [_fitted(path, locator) for path in _own_policies(image, choice)]
    _require_distinct(own)
    named = _profile(profile_path(choice.profile), image, locator) if choice.profile else None
    parts = [named, *own] if named else own or list(_recognised_profiles(image))
    if not parts:
        return None
    sources, verb = " and ".join(part.source for part in parts), "name" if len(parts) > 1 else "names"
    remarks = (part.remark for part in parts if part.remark)
    return Chosen(_merged(parts), " ".join([f"Only what {sources} {verb} is secret.", *remarks]))


def policies_naming(choice: PolicyChoice, soname: str | None) -> list[Path]:
    """Those whose `files` match."""
    names = (*choice.names, soname) if soname else choice.names
    globs = {path: load_document(path).target.files for path in choice.paths}
    return [path for path in globs if any(_matches(glob, name) for glob in globs[path] for name in names)]


def general_policies(choice: PolicyChoice) -> list[Path]:
    """Those without `files`. The last is for every library that no other policy names."""
    return [path for path in choice.paths if not load_document(path).target.files]


def policies_in_use(image: Image, choice: PolicyChoice) -> tuple[Path, ...]:
    """Those of the files that the user chose, by `--policy` or `--profile`, that are for this library."""
    own = _own_policies(image, choice)
    profile = profile_path(choice.profile) if choice.profile else None
    return (*own, profile) if profile and _profile(profile, image, _locator(image, choice)) else own


def load_document(path: Path) -> Document:
    with blaming(path):
        return _parsed(read_file(path, FILE_LIMIT + 1))


_parsed = lru_cache(maxsize=128)(read_document)


def profile_path(name: str) -> Path:
    """Those in the subfolder are never picked by a file's exports."""
    bundled = {path.stem: path for path in sorted(PROFILES.rglob("*.toml"))}
    if path := bundled.get(name) or bundled.get(f"lib{name}"):
        return path
    hint = "; for a file, use --policy" if name.endswith(".toml") else suggestion(name, bundled)
    raise InputError(f"--profile {shown(name)}: no such profile{hint}")


def _own_policies(image: Image, choice: PolicyChoice) -> tuple[Path, ...]:
    return tuple(policies_naming(choice, image.soname) or general_policies(choice)[-1:])


def _locator(image: Image, choice: PolicyChoice) -> Locator:
    return Locator(image, partial(read_symbols, image.data, choice.folder, choice.debug_directories))


def _matches(glob: str, path: str) -> bool:
    """Against the whole path, and each end of it with as many parts as the glob. `!` leads into an archive."""
    glob = glob.removeprefix("./")
    ends = "/".join(re.split("[/!]", path)[-len(glob.lstrip("/").split("/")) :])
    return fnmatchcase(path.removeprefix("./"), glob) or fnmatchcase(ends, glob.lstrip("/"))


def _fitted(path: Path, locator: Locator) -> _Part:
    document = load_document(path)
    try:
        policy = locator.fit(document)
    except BadInput as error:
        raise BadInput(f"{shown(path)}: {error}") from error
    return _Part(_with_source(policy, shown(path), document), shown(path))


def _recognised_profiles(image: Image) -> Iterator[_Part]:
    """By exports alone: which profile applies must not depend on the debug files that a machine happens to have."""
    exports, locator = {symbol.name for symbol in image.exports}, Locator(image)
    for path in sorted(PROFILES.glob("*.toml")):
        policy, profile, _ = load_document(path)
        if profile is None:
            continue
        has_soname = any(fnmatchcase(_plain_soname(image), pattern) for pattern in profile.sonames)
        has_mark = any(fnmatchcase(name, mark) for mark in profile.marks for name in exports)
        has_api = len(exports & policy.functions.keys()) >= min(_TELLING_EXPORTS, len(policy.functions))
        if (has_soname or has_mark or has_api) and (part := _profile(path, image, locator)):
            yield part


def _profile(path: Path, image: Image, locator: Locator) -> _Part | None:
    document = load_document(path)
    policy = locator.fit_profile(document)
    if not policy.functions or document.profile is None:
        return None
    source = f"the bundled {path.stem} profile"
    remark = f"It was tested on {', '.join(document.profile.tested)}."
    if not any(fnmatchcase(_plain_soname(image), pattern) for pattern in document.profile.sonames):
        remark += f" This file's functions are taken to have the signatures of {path.stem}'s there."
    return _Part(_with_source(policy, source, document), source, remark)


def _plain_soname(image: Image) -> str:
    match = _SONAME.fullmatch(image.soname or "")
    return f"{match['stem']}.so{match['major'] or ''}" if match else ""


def _with_source(policy: Policy, source: str, document: Document) -> Policy:
    is_profile = document.profile is not None
    accepts = tuple(replace(accept, source=source, may_be_absent=is_profile) for accept in policy.accepted_ids)
    return replace(policy, accepted_ids=accepts)


def _require_distinct(parts: list[_Part]) -> None:
    first: dict[str, _Part] = {}
    for part in parts:
        for name, function in part.policy.functions.items():
            other = first.setdefault(name, part)
            if other.policy.functions[name] != function:
                both = f"{other.source} and {part.source} are both for it"
                raise BadInput(f"{both}, and disagree on functions.{key_text(name)}")


def _merged(parts: list[_Part]) -> Policy:
    """A later table replaces an earlier one of the same name."""
    owners = {name: part for part in parts for name in part.policy.functions}
    return Policy(
        {name: part.policy.functions[name] for name, part in owners.items()},
        accepts=tuple(accept for part in parts for accept in part.policy.accepts),
        unexported=tuple(symbol for part in parts for symbol in part.policy.unexported if owners[symbol.name] is part),
        accepted_ids=tuple(accept for part in parts for accept in part.policy.accepted_ids),
        bookkeeping={name: count for part in parts for name, count in part.policy.bookkeeping.items()},
        is_for_one_build=any(part.policy.is_for_one_build for part in parts),
    )
