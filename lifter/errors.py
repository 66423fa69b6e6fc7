"""The exceptions that blame the input."""


class BadInput(Exception):
    """The file cannot be analysed. The message is one line that names the cause."""


class OtherKindOfFile(BadInput):
    """The file is not damaged: it was never meant to be an x86-64 shared object."""
