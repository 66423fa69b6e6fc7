import shutil

import pytest

import stanch
from tests.stanch.libraries import leaky


def test_hardening_in_place_follows_the_link_and_keeps_the_mode(tmp_path):
    real = tmp_path / "libleaky.so.1.0"
    shutil.copy(leaky(), real)
    real.chmod(0o750)
    link = tmp_path / "libleaky.so.1"
    link.symlink_to(real.name)
    with real.open("rb") as already_running:
        stanch.harden(link, link)
        assert already_running.read() == leaky().read_bytes()
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o750)
    assert stanch.check(real).passed
    assert sorted(tmp_path.iterdir()) == [link, real]


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (".", "it is a directory"),
        ("libleaky.so.1/out", "Not a directory"),
        ("two/levels/out", "No such file or directory"),
        ("/dev/full", "No space left on device"),
    ],
)
def test_an_unwritable_output(tmp_path, output, cause):
    library = shutil.copy(leaky(), tmp_path)
    for command in (stanch.harden, lambda path, out: stanch.scan(path, output=out)):
        with pytest.raises(stanch.InputError, match=f"cannot write it: {cause}"):
            command(library, tmp_path / output)
    assert [path.name for path in tmp_path.iterdir()] == ["libleaky.so.1"]


def test_a_report_never_replaces_a_library(tmp_path):
    library = shutil.copy(leaky(), tmp_path)
    for attempt in (
        lambda: stanch.scan(library, output=library),
        lambda: stanch.scan(tmp_path, output=library),
        lambda: stanch.harden(library, tmp_path / "out.so", report=library),
        lambda: stanch.harden(library, tmp_path / "out.so", report=tmp_path / "out.so"),
        lambda: stanch.check(library, baseline=library, update_baseline=True),
    ):
        with pytest.raises(stanch.InputError):
            attempt()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [leaky().read_bytes()]
