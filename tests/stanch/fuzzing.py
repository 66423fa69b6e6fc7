"""Seeded damage to every kind of file that stanch parses: `python -m tests.stanch.fuzzing TARGET FIRST_SEED COUNT`.

It runs under a 4 GiB cap, gives each case 60 s, and prints one line for each: its seed and the gate's exit status.
"""

import gzip
import random
import resource
import signal
import struct
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from elftools.elf.elffile import ELFFile

import stanch
from tests.stanch.libraries import POLICY, clean, deb, leaky, patched, tar, vault, wheel
from tests.support.build import build_library

EXTREMES = [0, 1, 0x7F, 0xFF, 0x1000, 0xFFFF, 0x7FFFFFFF, 0xFFFFFFFF, 1 << 40, (1 << 63) - 1, (1 << 64) - 1]
SECTIONS = {
    "tables": (".dynamic", ".dynsym", ".dynstr", ".gnu.hash", ".rela.dyn", ".rela.plt", ".init_array"),
    "unwind": (".eh_frame", ".eh_frame_hdr", ".gcc_except_table"),
    "code": (".text", ".init", ".plt", ".plt.got", ".rodata"),
    "debug": (".debug_info", ".debug_line", ".debug_abbrev", ".symtab", ".shstrtab"),
}
TARGETS = ["truncation", "headers", *SECTIONS, "wheel", "deb", "baseline"]
TANGLED = """
int visit(int);
static thread_local int depth;
static int twice(const char *p) { return 2 * p[*p]; }
int (*hook)(const char *) = twice;
int dispatch(unsigned code, const char *p) {
    try {
        switch (code) {
        case 0: return visit(p[p[0]]) + 1;
        case 1: return hook(p) - depth++;
        case 2: throw code;
        case 3: return dispatch(p[1], p + 2) * 3;
        case 4: return 1000 / p[4];
        }
    } catch (int thrown) { return p[thrown]; }
    return 0;
}
"""


def corrupt(data, regions, source):
    for _ in range(source.choice([1, 1, 2, 4])):
        width = source.choice([1, 1, 2, 4, 8])
        offset = source.choice(source.choice(regions)) // width * width
        value = source.choice(EXTREMES) if source.random() < 0.5 else source.getrandbits(64)
        data = patched(data, offset, struct.pack("<Q", value)[:width])
    return data


def damaged(target, built, source):
    library = built.unstripped if target == "debug" else built.path
    data = library.read_bytes()
    if target == "truncation":
        return data[: source.randrange(len(data))]
    if target in ("wheel", "deb"):
        files = {"libclean.so": clean().read_bytes(), "libleaky.so": leaky().read_bytes()}
        archive = wheel(files) if target == "wheel" else tar(files)
        marker = b"PK" if target == "wheel" else b"ustar"
        headers = [at for at in range(len(archive)) if archive.startswith(marker, at)]
        regions = [range(at, at + 46) if target == "wheel" else range(at - 257, at) for at in headers]
        archive = corrupt(archive, [range(len(archive)), *regions], source)
        if target == "wheel":
            return archive
        package = deb(gzip.compress(archive), "data.tar.gz")
        return corrupt(package, [range(200)], source) if source.random() < 0.3 else package
    with library.open("rb") as stream:
        elf = ELFFile(stream)
        sections = [section for section in elf.iter_sections() if section.name in SECTIONS.get(target, ())]
        regions = [range(each["sh_offset"], each["sh_offset"] + each["sh_size"]) for each in sections]
        headers = [range(64), range(64, 64 + 56 * elf["e_phnum"]), range(elf["e_shoff"], len(data))]
    return corrupt(data, regions or headers, source)


def verdict(target, source, folder):
    path = folder / "case"
    if target == "baseline":
        data = Path(__file__).with_name("baseline-version1.json").read_bytes()
        path.write_bytes(corrupt(data, [range(len(data))], source))
        return stanch.check(leaky(), baseline=path, jobs=1).exit_status
    tangled = build_library(TANGLED, compiler="g++", flags=["-O2", "-g"], suffix=".cc")
    built, policy = source.choice([(vault("-g"), POLICY), (tangled, None)])
    path.write_bytes(damaged(target, built, source))
    if target in ("wheel", "deb"):
        return stanch.check(path, jobs=1).exit_status
    if source.random() < 0.3:
        with suppress(stanch.InputError):
            stanch.harden(path, folder / "out.so", policy=policy, allow_partial=True, jobs=1)
    return stanch.check(path, policy=policy, jobs=1, output=folder / "report.html").exit_status


def main(target, first, count):
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(int(first), int(first) + int(count)):
            print(seed, end=" ", flush=True)
            signal.alarm(60)
            try:
                print(int(verdict(target, random.Random(f"{target} {seed}"), Path(folder))))
            except stanch.InputError:
                print(2)


if __name__ == "__main__":
    main(*sys.argv[1:])
