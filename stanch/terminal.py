"""Everything that stanch says to a terminal."""

import os
import shutil
import sys
from typing import TextIO

from stanch.errors import InputError

_CLEAR_LINE = "\r\x1b[K"


def printable(text: str) -> str:
    """Spells out control characters, so that a name from a binary cannot move the cursor or forge a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def wants_colour(stream: TextIO) -> bool:
    return _is_terminal(stream) and not os.environ.get("NO_COLOR")


def show_progress(step: str) -> None:
    """Keeps the current step on one line of standard error. It starts no thread, since the analyses fork."""
    if _is_terminal(sys.stderr):
        sys.stderr.write(_CLEAR_LINE + printable(step)[: shutil.get_terminal_size().columns - 1])
        sys.stderr.flush()


def say(message: str) -> None:
    show_progress("")
    print(f"stanch: {printable(message)}", file=sys.stderr)


def write_standard_output(data: bytes) -> None:
    show_progress("")
    try:
        with open(sys.stdout.fileno(), "wb", closefd=False) as stream:
            stream.write(data)
    except BrokenPipeError:
        pass  # the reader has seen enough, and the exit status is still the verdict
    except OSError as error:
        raise InputError(f"standard output: cannot write it: {error.strerror}") from error


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"
