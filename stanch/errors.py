"""The exceptions that the API raises."""

from stanch.report import Report


class StanchError(Exception):
    """The base of every exception that stanch raises on purpose. The message is one line."""


class InputError(StanchError):
    """Bad usage or input, or an output that cannot be written. The command exits 2."""


class CannotProtect(StanchError):
    """`harden` would leave a site unprotected or unknown, so it wrote no library. The command exits 1."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message, report)
        self.report = report

    def __str__(self) -> str:
        return str(self.args[0])
