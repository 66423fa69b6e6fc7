"""Helpers for the tests and the benchmarks. None of them imports the code under test."""
