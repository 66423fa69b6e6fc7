"""Machine locations, numbered so that a set of them is one integer mask."""

from collections.abc import Iterator

type Location = int
type Mask = int

_GENERAL = ["rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", *(f"r{n}" for n in range(8, 16))]
# "sf" also stands for the parity and adjust flags; "x87" for the whole floating-point stack.
NAMES = [
    *_GENERAL,
    *("cf", "of", "zf", "sf"),
    *(f"zmm{n}" for n in range(32)),
    *(f"k{n}" for n in range(8)),
    *(f"mm{n}" for n in range(8)),
    "x87",
]

RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11, R12, R13, R14, R15 = range(16)
CF, OF, ZF, SF = range(16, 20)
ZMM0, K0, MM0, X87 = 20, 52, 60, 68
COUNT = len(NAMES)


def mask_of(*locations: Location) -> Mask:
    return sum({1 << location for location in locations})


def members(mask: int) -> Iterator[int]:
    """The set bits of `mask`, lowest first."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def width(location: Location) -> int:
    """How many bits a location holds."""
    return 512 if ZMM0 <= location < K0 else 64


ALL = (1 << COUNT) - 1
GENERAL = mask_of(*range(16))
FLAGS = mask_of(CF, OF, ZF, SF)
VECTORS = mask_of(*range(ZMM0, K0))

# The System V ABI.
ARGUMENTS = (RDI, RSI, RDX, RCX, R8, R9)
ABI_READS = mask_of(*ARGUMENTS, RAX, RSP, *range(ZMM0, ZMM0 + 8))
ABI_RESULTS = mask_of(RAX, RDX, ZMM0, ZMM0 + 1, X87)
CALLEE_SAVED = mask_of(RBX, RBP, R12, R13, R14, R15)
CALLER_SAVED = ALL & ~CALLEE_SAVED & ~mask_of(RSP)
