"""Machine code for the repair of timing leaks."""
