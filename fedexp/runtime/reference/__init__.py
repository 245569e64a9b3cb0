"""Executors that define a program's semantics by interpreting one operation at a time."""
