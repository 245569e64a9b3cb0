"""Prints measurements beside their limits, and fails if any limit is exceeded."""

import sys
import time


def time_call(function):
    """Calls `function`, and returns the elapsed seconds and its result."""
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def report_measurements(measurements):
    """Prints a table, and exits. Each measurement is a name, a value, and a limit or `None`."""
    has_failed = False
    print("| measurement | value | limit |\n|---|---|---|")
    for name, value, limit in measurements:
        is_exceeded = limit is not None and value > limit
        has_failed |= is_exceeded
        print(f"| {name} | {value:.3f} | {limit or ''}{' EXCEEDED' * is_exceeded} |", flush=True)
    sys.exit(has_failed)
