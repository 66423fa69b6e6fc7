"""The one exception that blames the input."""


class BadInput(Exception):
    """The file cannot be analysed. The message is one line that names the cause."""
