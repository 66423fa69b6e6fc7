"""What to repair and why that is safe. `rewriter.timing` turns it into machine code."""
