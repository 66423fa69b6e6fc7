"""Spectre v1: the checkers, and the planners that say where protection goes."""
