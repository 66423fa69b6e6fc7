"""Copying every function of a library, with edits that change no result, to test the rewriter by itself."""

from pathlib import Path

from analyses.spectre.plan import Before, OnEdge
from lifter.elf import load_image
from lifter.ir import START
from lifter.library import Library, lift
from lifter.listing import FIRST_LABEL, Function
from rewriter.additions import Copy, Routine
from rewriter.assembler import assemble
from rewriter.edit import Editor
from rewriter.link import Linked, link

SAMPLES = Path(__file__).parents[2] / "samples" / "linking"
FENCE = "lfence"
PUSH = "lea rsp, [rsp - 128]; push rax; pop rax; lea rsp, [rsp + 128]"
SPILL = """
    lea rsp, [rsp - 128]; push rax; pushfq
    mov eax, 2; again: dec eax; jnz again
    popfq; pop rax; lea rsp, [rsp + 128]
"""


def lift_file(path: Path) -> Library:
    return lift(load_image(path.read_bytes()))


def disturbed(function: Function, text: str) -> Function:
    """With `text` on every edge and in the middle of every block."""
    editor, code = Editor(function), assemble(text)
    editor.insert(OnEdge(START, function.address), code)
    for label, block in function.blocks.items():
        editor.insert(Before(block.instructions[len(block.instructions) // 2].address), code)
        for target in dict.fromkeys(block.exits):
            editor.insert(OnEdge(label, target), code)
    return editor.finish()


def copy_everything(library: Library, text: str = SPILL, stub: str = FENCE) -> Linked:
    routine = Routine(assemble(stub))
    return link(library, [Copy(disturbed(function, text), routine) for function in library.functions.values()])


def without_old_bodies(library: Library, linked: Linked) -> bytes:
    """The output with traps over the code that it claims to have replaced, which shows that the copies run."""
    old, output = library.image.data, bytearray(linked.output)
    kept = [function for function in library.functions.values() if function.address not in linked.tactics]
    kept += [function for function in library.functions.values() if function.unknown]
    needed = {each.address for function in kept for each in function.instructions()}
    patched = {address + index for address in linked.sources for index in range(5) if address < len(old)}
    for function in library.functions.values():
        for each in function.instructions():
            if each.address < FIRST_LABEL and each.address not in needed:
                for address in range(each.address, each.address + len(each.code)):
                    segment = library.image.segment_at(address)
                    offset = address - segment.address + segment.offset
                    near_entry = any(address - back in library.functions for back in range(9))
                    if output[offset] == old[offset] and not near_entry and address not in patched:
                        output[offset] = 0xCC
    return bytes(output)


def install(data: bytes, directory: Path, name: str = "libsample.so") -> Path:
    directory.mkdir(exist_ok=True)
    (directory / name).write_bytes(data)
    return directory / name
