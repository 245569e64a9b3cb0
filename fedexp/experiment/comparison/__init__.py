"""Compares runs: a table of metrics over seeds, and its plots."""
