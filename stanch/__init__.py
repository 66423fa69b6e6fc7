"""Finds and removes side-channel leaks in prebuilt x86-64 crypto libraries."""

from stanch.api import check, confirm, harden, scan
from stanch.errors import CannotProtect, InputError, StanchError
from stanch.report import Coverage, ExitStatus, FileReport, Finding, Function, Report

__all__ = [
    "CannotProtect",
    "Coverage",
    "ExitStatus",
    "FileReport",
    "Finding",
    "Function",
    "InputError",
    "Report",
    "StanchError",
    "check",
    "confirm",
    "harden",
    "scan",
]
