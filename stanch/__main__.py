"""`python -m stanch`."""

from stanch.cli import main

main()
