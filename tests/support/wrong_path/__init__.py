"""An oracle for Spectre v1 that shares nothing with the analyses: it runs wrong paths in Unicorn and compares them."""
