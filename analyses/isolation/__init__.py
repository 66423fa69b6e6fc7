"""What it takes to keep a library's stack, heap and registers from its host, and whether a library does."""
