"""Writes a shared object with added segments, in which nothing that code can refer to has moved."""
