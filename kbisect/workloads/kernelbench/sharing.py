"""Jobs on one device: a few judge side by side, and each is timed alone."""

import fcntl
import os
import time
from contextlib import suppress

import torch

from kbisect.process.jobs import Worker

_SIDE_BY_SIDE = 4  # on a GPU, whose memory they share


class DeviceShare:
    """Its locks go with the process. The job's clock stops as it waits."""

    def __init__(self, worker: Worker, device: str) -> None:
        name = "" if device == "cpu" else os.environ.get("CUDA_VISIBLE_DEVICES", "").replace("/", "-")
        count = 2 + _SIDE_BY_SIDE * (device != "cpu")
        paths = [worker.scratch / f"device-{name}-{number}.lock" for number in range(count)]
        self._gate, self._use, *self._seats = (os.open(path, os.O_CREAT | os.O_RDWR) for path in paths)
        self._reporter = worker.reporter

    def share(self, then: str) -> None:
        self._take(fcntl.LOCK_SH, then)

    def have_alone(self, then: str) -> None:
        self._take(fcntl.LOCK_EX, then)

    def _take(self, how: int, then: str) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._reporter.phase("waiting")
        fcntl.flock(self._use, fcntl.LOCK_UN)
        while self._seats:
            with suppress(BlockingIOError):
                fcntl.flock(self._seats[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._seats = []
            self._seats = self._seats[1:] + self._seats[:1]
            time.sleep(0.02 * bool(self._seats))
        # Whoever waits to be alone holds the gate, or newcomers would keep it waiting for ever.
        fcntl.flock(self._gate, fcntl.LOCK_EX)
        fcntl.flock(self._use, how)
        fcntl.flock(self._gate, fcntl.LOCK_UN)
        self._reporter.phase(then)
