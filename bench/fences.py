"""How often each inserted lfence runs in one call of each libsodium workload, as counted by callgrind."""

import argparse
import tempfile
from bisect import bisect_right
from collections import Counter
from pathlib import Path

import capstone
from elftools.elf.elffile import ELFFile

from bench.common import add_modes, hardened, print_table
from bench.sodium import SONAME
from bench.workloads import WORKLOADS, program
from tests.support.hardened import Hardened
from tests.support.modes import DEFAULT
from tests.support.process import run


class Code:
    """The instructions of a hardened library, and the function of the original that each belongs to."""

    def __init__(self, library: Hardened):
        with library.path.open("rb") as file:
            self._segments = [(part["p_vaddr"], part.data()) for part in ELFFile(file).iter_segments("PT_LOAD")]
        self._disassembler = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
        self._names = {}
        old_end = max(int(function["address"], 16) for function in library.report["functions"])
        for function in library.report["functions"]:
            entry = int(function["address"], 16)
            self._names[entry] = function["name"]
            first = next(text for text in self.text(entry, 2) if text != "endbr64")
            if first.startswith("jmp 0x") and (copy := int(first.split()[1], 16)) > old_end:
                self._names[copy] = function["name"]
        self._starts = sorted(self._names)

    def text(self, address: int, count: int) -> list[str]:
        for start, data in self._segments:
            if start <= address < start + len(data):
                code = data[address - start :][: 15 * count]
                return [f"{row[2]} {row[3]}".strip() for row in self._disassembler.disasm_lite(code, address, count)]
        return []

    def place(self, address: int) -> str:
        start = self._starts[bisect_right(self._starts, address) - 1]
        return f"{self._names[start]}+{address - start:#x}"


def executions(library: Path, workload: str) -> Counter[int]:
    """How often each link-time address of `library` runs in one call."""
    with tempfile.NamedTemporaryFile("r") as profile:
        callgrind = ["valgrind", "--tool=callgrind", f"--callgrind-out-file={profile.name}", "--toggle-collect=timed_*"]
        layout = ["--dump-instr=yes", "--dump-line=no", "--compress-pos=no", "--compress-strings=no", "--skip-plt=no"]
        result = run([*callgrind, *layout, program(), library], input=f"0 {WORKLOADS[workload]} 1\n")
        lines = iter(profile.read().splitlines())
    base, counts, owner = int(result.stdout.split()[0]), Counter[int](), ""
    for line in lines:
        if line.startswith("ob="):
            owner = line.removeprefix("ob=")
        elif line.startswith("calls="):
            next(lines)  # The cost of the callee, which has lines of its own.
        elif line.startswith("0x") and owner in (str(library.resolve()), "???"):
            # Code outside .text has no owner, and is listed by its address in memory.
            address, count = line.split()
            counts[int(address, 16) - (base if owner == "???" else 0)] += int(count)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_modes(parser, [DEFAULT])
    parser.add_argument("--workload", default="", help="only those whose name has this in it")
    parser.add_argument("--top", type=int, default=8, help="how many fences to list for each workload")
    options = parser.parse_args()

    for mode in options.modes:
        library = hardened(SONAME, mode)
        code = Code(library)
        for workload in (name for name in WORKLOADS if options.workload.lower() in name.lower()):
            counts = executions(library.path, workload)
            fences = Counter({address: n for address, n in counts.items() if code.text(address, 1) == ["lfence"]})
            print(f"\n{workload}, {mode}: {fences.total()} fences among {counts.total()} instructions")
            rows = [
                (count, hex(address), code.place(address), "; ".join(code.text(address, 4)[1:]))
                for address, count in fences.most_common(options.top)
            ]
            print_table(["runs", "address", "in the copy of", "followed by"], rows)
        print(f"\nThe addresses are those of {library.path}")


if __name__ == "__main__":
    main()
