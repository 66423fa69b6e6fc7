"""Where secrets reach a branch, an address or a slow instruction, and what each attacker sees of it."""
