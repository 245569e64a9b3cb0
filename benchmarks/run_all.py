"""Repeats the measurements of docs/performance.md, and fails at the end if a limit is exceeded.

    python benchmarks/run_all.py [PART ...]

A part is one of the other scripts in this directory, or `peers`. That requires the comparison's
directory, which PEERS names, and permission to create a network namespace.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).parent
SCRIPTS = "core", "commands", "data", "rounds", "models", "sweeps", "scale"


def build_command(part):
    if part in SCRIPTS:
        return [sys.executable, BENCHMARK_DIRECTORY / f"{part}.py"]
    fedexp_command = shlex.join([sys.executable, str(BENCHMARK_DIRECTORY / "peer_workload.py")])
    comparison = Path(os.environ["PEERS"], "compare.py")
    return [
        sys.executable,
        comparison,
        "--peers",
        "pfl",
        "fedjax",
        "tff",
        "--fedexp",
        fedexp_command,
    ]


def main():
    available = [*SCRIPTS, "peers"] if "PEERS" in os.environ else SCRIPTS
    parts, failed_parts = sys.argv[1:] or available, []
    if unknown := set(parts).difference(available):
        sys.exit(f"Unknown parts: {', '.join(sorted(unknown))}.\n\n{__doc__}")
    for part in parts:
        print(f"\n## {part}\n", flush=True)
        if subprocess.run(build_command(part)).returncode:
            failed_parts.append(part)
    sys.exit(f"Failed or exceeded a limit: {', '.join(failed_parts)}." if failed_parts else 0)


if __name__ == "__main__":
    main()
