"""Tracing of Python functions into typed computations."""
