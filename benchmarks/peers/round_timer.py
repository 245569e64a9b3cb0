"""Times a system's rounds. Under `compare_gpu.py`, systems start together and then take turns."""

import json
import os
import resource
import statistics
import time
from itertools import pairwise
from pathlib import Path

import psutil

WARM_UP_ROUNDS = 2
SIGNAL_VARIABLE = "PEER_SIGNAL_PREFIX"


class RoundTimer:
    def __init__(self, round_count):
        self._round_count, self._end_times = round_count, []
        self._signal_prefix = os.environ.get(SIGNAL_VARIABLE)

    def record_round(self):
        """Call it when a round's results are ready."""
        round_number = len(self._end_times) + 1
        if round_number == 1:
            self._startup_seconds = time.time() - psutil.Process().create_time()
        if round_number == WARM_UP_ROUNDS:
            self._exchange_signals("ready", "start")
        self._end_times.append(time.perf_counter())
        if round_number == self._round_count:
            self._exchange_signals("timed", "finish")

    def print_report(self, system, workload_name, accuracy):
        """Prints one line of JSON, with the median round after the warm-up."""
        steady_times = pairwise(self._end_times[WARM_UP_ROUNDS - 1 :])
        report = {
            "system": system,
            "workload": workload_name,
            "round_s": statistics.median(end - start for start, end in steady_times),
            "first_round_at_s": round(self._startup_seconds, 2),
            "accuracy": round(float(accuracy), 4),
            "main_process_peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        }
        print(json.dumps(report), flush=True)

    def _exchange_signals(self, sent, awaited):
        if self._signal_prefix:
            Path(f"{self._signal_prefix}.{sent}").touch()
            while not Path(f"{self._signal_prefix}.{awaited}").exists():
                time.sleep(0.02)
