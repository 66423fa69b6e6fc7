"""Constant-time code behind generic interfaces gets no finding, and the leaks beside it are still found."""

from zipfile import ZipFile

import pytest

import stanch
from tests.support.packages import fetch_wheel
from tests.support.policies import policy_file
from tests.support.system import system_library

ARGON2 = {
    "args": ["t", "m", "lanes", "password", "n", "salt", "salt_n", "out", "out_n"],
    "secret": ["*password"],
    "fixed": {"lanes": 1},
    "size": {"password": "n", "salt": "salt_n", "out": "out_n"},
}


def checked(library, functions=None, **options):
    policy = functions and policy_file(functions)
    (file,) = stanch.check(library, policy=policy, spectre="off", jobs=1, **options).files
    assert file.coverage.unknown_functions == 0
    return file


def leaking(file):
    return {name for finding in file.findings if finding.status == "open" for name in finding.entry_points}


def from_wheel(name, version, module, folder):
    with ZipFile(fetch_wheel(name, version)) as wheel:
        (member,) = (each for each in wheel.namelist() if f"/{module}." in each and each.endswith(".so"))
        return wheel.extract(member, folder)


def test_argon2d_leaks_and_argon2i_does_not():
    file = checked(system_library("libargon2.so.1"), {"argon2i_hash_raw": ARGON2, "argon2d_hash_raw": ARGON2})
    assert leaking(file) == {"argon2d_hash_raw"}


def test_mbed_tls_has_a_constant_time_hmac_and_leaky_big_numbers():
    functions = {
        "mbedtls_md_info_from_type": {"args": ["type"], "fixed": {"type": 6}, "creates": {"md": "return"}},
        "mbedtls_md_hmac": {
            "args": ["md", "key", "key_n", "text", "n", "mac"],
            "after": ["mbedtls_md_info_from_type"],
            "secret": ["*key"],
        },
        "mbedtls_mpi_bitlen": {"args": ["x"], "secret": ["*x[16:24]"]},
    }
    assert leaking(checked(system_library("libmbedcrypto.so.7"), functions)) == {"mbedtls_mpi_bitlen"}


def test_the_lookups_of_a_method_that_a_constructor_left_are_found(tmp_path):
    functions = {
        "AES_start_operation": {"args": ["key", "n", "out"], "secret": ["*key"], "creates": {"aes": "out[0:8]"}},
        "encrypt": {"via": "aes[0:8]", "args": ["aes", "src", "dst", "n"], "after": ["AES_start_operation"]},
    }
    file = checked(from_wheel("pycryptodome", "4.8.1", "_raw_aes", tmp_path), functions)
    assert sum(finding.source == "*key of AES_start_operation" for finding in file.findings) >= 160


@pytest.mark.thorough
def test_the_libsodium_in_pynacl_leaks_only_by_design(tmp_path):
    file = checked(from_wheel("PyNaCl", "1.6.2", "_sodium", tmp_path))
    assert {finding.status for finding in file.findings} == {"accepted"}


def test_the_newer_digests_of_libcrypto_are_constant_time():
    file = checked(system_library("libcrypto.so.3"), function=["sha3-256.*", "blake2b-512.*"])
    assert file.coverage.unexported_under_policy >= 8
    assert not file.findings


@pytest.mark.thorough
def test_libcryptos_gcm_leaks_only_through_tables():
    file = checked(system_library("libcrypto.so.3"), profile="libcrypto-gcm")
    assert {(each.kind, each.status) for each in file.findings} == {
        ("secret-address", "open"),
        ("secret-branch", "accepted"),
    }


def test_libsecp256k1_branches_only_on_what_it_declassifies():
    file = checked(system_library("libsecp256k1.so.1"))
    assert {(finding.status, finding.kind) for finding in file.findings} == {("accepted", "secret-branch")}
    assert not file.warnings


def test_nettles_ecdsa_is_followed_through_its_curve_and_into_gmp():
    file = checked(system_library("libhogweed.so.6"), function=["nettle_ecdsa_sign"])
    timing = {function.name: function.timing for function in file.functions}
    assert timing["_nettle_ecc_mul_g"] != "not-analysed"
    assert any("__gmpn_mul_n" in line and "; a secret crosses" in line for line in file.assumptions)
