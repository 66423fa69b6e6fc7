from pathlib import Path

import pytest

from lifter.elf import Image, Symbol
from lifter.errors import BadInput
from stanch.errors import InputError
from stanch.policy import choice, choose_policy

VERSION_1 = Path(__file__).with_name("version1.toml")
EXPORTS = ("toy_set_key", "toy_encrypt", "macs_differ")


def image(soname, exports=EXPORTS):
    return Image(b"", [], soname, exports=[Symbol(name, 0, 0) for name in exports])


@pytest.fixture
def profile(tmp_path, monkeypatch):
    path = tmp_path / "libtoy.toml"
    path.write_text(VERSION_1.read_text() + '[profile]\nsonames = ["libtoy.so.[23]"]\ntested = ["2.1"]\n')
    monkeypatch.setattr(choice, "PROFILES", tmp_path)
    return path


@pytest.mark.parametrize("soname", ["libtoy.so.2", "libtoy-1a2b3c.so.3", "libtoy-1a2b3c4d-99ffee00.so.2.3.0"])
def test_a_profile_is_picked_by_soname(profile, soname):
    chosen = choose_policy(image(soname), None)
    assert tuple(chosen.policy.functions) == EXPORTS
    assert "tested on 2.1" in chosen.origin


@pytest.mark.parametrize("soname", [None, "libtoy.so.4", "libtoy.so.23", "libtoy-extra.so.2", "../libtoy.so.2"])
def test_other_libraries_have_no_profile(profile, soname):
    assert choose_policy(image(soname), None) is None


def test_a_profile_tolerates_missing_exports(profile):
    policy = choose_policy(image("libtoy.so.2", EXPORTS[:2]), None).policy
    assert (tuple(policy.functions), policy.accepts) == (EXPORTS[:2], ())


def test_a_function_whose_key_setup_is_missing_is_left_out_and_not_called_clean(profile):
    assert list(choose_policy(image("libtoy.so.2", EXPORTS[1:]), None).policy.functions) == ["macs_differ"]


def test_a_profile_that_matches_no_export_does_not_apply(profile):
    assert choose_policy(image("libtoy.so.2", ["other"]), None) is None
    with pytest.raises(BadInput, match="exports no function"):
        choose_policy(image("libtoy.so.2", ["other"]), profile)


def test_a_policy_replaces_the_profile(profile, tmp_path):
    (tmp_path / "own").write_text("version = 1\nfunctions.toy_encrypt.args = []")
    assert list(choose_policy(image("libtoy.so.2"), tmp_path / "own").policy.functions) == ["toy_encrypt"]


@pytest.mark.parametrize("export", ["toy_setkey", "a_long_vendor_prefix_in_front_of_toy_set_key"])
def test_a_misspelt_function_gets_the_nearest_export(export):
    with pytest.raises(BadInput, match=rf'version1.toml: functions.toy_set_key: .* did you mean "{export}"\?'):
        choose_policy(image(None, [export, *EXPORTS[1:]]), VERSION_1)


@pytest.mark.parametrize(("name", "cause"), [("absent.toml", "No such file"), (".", "a directory")])
def test_an_unreadable_policy_is_named(tmp_path, name, cause):
    with pytest.raises(InputError, match=f"{tmp_path / name}: .*{cause}"):
        choose_policy(image(None), tmp_path / name)
