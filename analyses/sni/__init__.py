"""Speculative non-interference: a wrong path transmits only what the right path reveals anyway."""
