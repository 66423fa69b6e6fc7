"""ELF bytes to functions, a call graph and SSA. Internal: only the `stanch` package is public."""
