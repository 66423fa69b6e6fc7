"""Unwind and exception tables for new code."""
