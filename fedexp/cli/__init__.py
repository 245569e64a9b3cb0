"""The command line: one module for each command, whose `main` returns the exit status."""
