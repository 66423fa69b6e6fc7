import stanch
from tests.support.build import build_library

SELF_TESTING = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
int reference_path(char *path) {
    Dl_info self;
    return dladdr(reference_path, &self) && sprintf(path, "%s.hmac", self.dli_fname);
}
"""


def warnings_for(source, out):
    return stanch.harden(build_library(source).path, out, timing="off").files[0].warnings


def test_a_library_that_looks_for_its_own_checksum_gets_a_warning(tmp_path):
    assert any("own hash" in warning for warning in warnings_for(SELF_TESTING, tmp_path / "out.so"))


def test_an_ordinary_library_gets_none(tmp_path):
    assert warnings_for("int first(int *p) { return *p; }", tmp_path / "out.so") == []
