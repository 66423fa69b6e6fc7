from pathlib import Path

import pytest

from analyses.findings import LeakKind
from analyses.policy import Accept, Depth, FunctionPolicy, Place
from lifter.errors import BadInput
from stanch.policy.reader import FILE_LIMIT, read_document

VERSION_1 = Path(__file__).with_name("version1.toml").read_bytes()
HEAD = 'version = 1\n[functions.f]\nargs = ["ctx", "key", "length"]\n'
ACCEPT = HEAD + '[[accept]]\nfunction = "f"\n'


def test_version_1_is_read_in_full():
    policy = read_document(VERSION_1).policy
    assert policy.functions["toy_encrypt"] == FunctionPolicy(
        "toy_encrypt",
        ("toy", "block"),
        secret=(Place("block"), Place("toy", Depth.MEMORY, (4, 36)), Place("toy", Depth.POINTEE, (8, 16))),
        public=(Place("toy", Depth.MEMORY, (0, 4)),),
        after=("toy_set_key",),
    )
    assert policy.functions["macs_differ"] == FunctionPolicy(
        "macs_differ",
        ("computed", "received", "count"),
        secret=(Place("computed", Depth.MEMORY),),
        declassify=(Place("return"), Place("received", Depth.MEMORY)),
        size={"computed": "count", "received": "count"},
        values={"count": 20},
        scratch=("received",),
        loop_bound=64,
    )
    assert policy.accepts == (Accept("macs_differ", LeakKind.SECRET_BRANCH, "the tag is used once", 1),)


@pytest.mark.parametrize(
    "saved",
    [
        VERSION_1.replace(b"\n", b"\r\n"),
        b"\xef\xbb\xbf" + VERSION_1,
        b"\xef\xbb\xbf" + VERSION_1.replace(b"\n", b"\r\n").rstrip(),
        VERSION_1.replace(b'"*toy[8:16]"', b'" * toy [ 08 : 16 ] "'),
    ],
    ids=["crlf", "bom", "both", "spaces"],
)
def test_the_way_it_was_saved_makes_no_difference(saved):
    assert read_document(saved) == read_document(VERSION_1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", '"version" is missing'),
        ("version = 2\nnovelty = 1", "version: this stanch reads version 1, not 2"),
        ("version = true", "version: must be a whole number, not true"),
        ("version = 1", '"functions" is missing'),
        ("version = 1\n[functions]", "functions: lists no function"),
        ("version = 1\n[function.f]", 'function: not a known key; did you mean "functions"?'),
        ("version = 1\n[functions.f]", 'functions.f: "args" is missing'),
        ('version = 1\n[functions.f]\nargs = ["a", "a"]', 'functions.f.args[1]: "a" is listed twice'),
        ('version = 1\n[functions.f]\nargs = ["*a"]', '"*a" cannot name an argument'),
        ('version = 1\n[functions."a\\u001b\\nb"]', 'functions."a\\u001b\\nb": "args" is missing'),
        (HEAD + "secret = [*key]", "not valid TOML: Invalid value (at line 4, column 11)"),
        ("version =\u00a01", '"version =\\U000000a01"'),
        pytest.param(HEAD + "secret = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param(HEAD + "#" * FILE_LIMIT, "too large", id="large"),
        (HEAD + 'secrets = ["*key"]', 'functions.f.secrets: not a known key; did you mean "secret"?'),
        (HEAD + 'secret = "*key"', "functions.f.secret: must be a list, not a string"),
        (HEAD + 'secret = ["*kee"]', 'functions.f.secret[0]: "kee" is not one of args; did you mean "key"?'),
        (HEAD + 'secret = ["*z"]', "the choices are ctx, key, length"),
        (HEAD + 'secret = ["ctx->key"]', "has none of the forms"),
        (HEAD + 'secret = ["return"]', "can only be declassified"),
        (HEAD + 'secret = ["ctx[16:16]"]', "is empty"),
        (HEAD + 'secret = ["*ctx[0:32]"]', "drop the star"),
        (HEAD + 'public = ["ctx[0:33]"]\nsize = { ctx = 32 }', 'ends past the size of "ctx", which is 32'),
        (HEAD + "size = { cxt = 1 }", 'functions.f.size.cxt: not one of args; did you mean "ctx"?'),
        (HEAD + 'size = { key = "len" }', 'did you mean "length"?'),
        (HEAD + 'size = { key = "16" }', "without quotes"),
        (HEAD + 'size = { key = "key" }', "is a pointer"),
        (HEAD + "size = { key = -1 }", "functions.f.size.key: must be at least 0"),
        (HEAD + "values = { length = 1.5 }", "must be a whole number, not 1.5"),
        (HEAD + 'after = ["g"]', '"g" is not a function of this policy'),
        (HEAD + 'scratch = ["ctx"]', '"ctx" is not an argument with a size'),
        (HEAD + "loop_bound = 0", "must be at least 1"),
        (HEAD + "[accept]", "accept: must be a list, not a table"),
        (ACCEPT + 'kind = "secret-branch"', 'accept[0]: "reason" is missing'),
        (ACCEPT + 'kind = "secret-branch"\nreason = " "', "accept[0].reason: must not be empty"),
        (ACCEPT + 'kind = "secret_branch"', 'did you mean "secret-branch"?'),
    ],
)
def test_a_fault_is_named_with_its_key(text, message):
    with pytest.raises(BadInput) as caught:
        read_document(text.encode())
    assert message in str(caught.value)
    assert str(caught.value).isprintable()


def test_another_encoding_is_refused_with_the_remedy():
    with pytest.raises(BadInput, match="save the policy as UTF-8"):
        read_document(VERSION_1.decode().encode("utf-16"))
