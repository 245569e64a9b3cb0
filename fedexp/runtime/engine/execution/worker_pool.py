"""The threads that run blocks, each on its own logical device if there are enough."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle

import tensorflow as tf

from fedexp.core.resource_limits import count_usable_cores


class WorkerPool:
    """Thread pool with one worker per entry of `devices`, or else `size` workers on the CPU.

    If neither `size` nor `devices` is set, there is one worker per core, and low-cost stages run
    on the calling thread.
    """

    def __init__(self, size: int | None, devices: Sequence[str] = ()) -> None:
        self.size = len(devices) or min(size or count_usable_cores(), count_usable_cores())
        self._allows_inline = not (size or devices)
        devices = devices or [device.name for device in tf.config.list_logical_devices("CPU")]
        self.is_on_cpu = all("CPU" in device for device in devices)
        self._executor, self._devices = ThreadPoolExecutor(self.size, "fedexp"), cycle(devices)
        self._inline_device, self._thread_state = devices[0], threading.local()

    def map_jobs[Result](
        self, run_job: Callable[[int], Result], job_count: int, max_pending: int, inline: bool
    ) -> Generator[Result, None, None]:
        """Yields `run_job(index)` for each index below `job_count`, in order.

        At most `max_pending` jobs are submitted but unread, which bounds memory. With `inline`
        they run on the calling thread, if the pool allows it.
        """
        if inline and self._allows_inline:
            for index in range(job_count):
                with tf.device(self._inline_device):
                    result = run_job(index)
                yield result
            return
        pending: deque[Future[Result]] = deque()
        try:
            for index in range(job_count):
                pending.append(self._executor.submit(self.run_on_thread_device, run_job, index))
                if len(pending) == max_pending:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def run_on_thread_device[Job, Result](
        self, run_job: Callable[[Job], Result], job: Job
    ) -> Result:
        """Calls `run_job(job)` on the device that is assigned to the current thread."""
        if not hasattr(self._thread_state, "device"):
            self._thread_state.device = next(self._devices)
        with tf.device(self._thread_state.device):
            return run_job(job)

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
