"""Gates and calls into the isolation runtime."""
