"""IR to facts, findings and plans that say what to protect. Internal: only the `stanch` package is public."""
