"""Plans to machine code, and machine code into the ELF file. Internal: only the `stanch` package is public."""
