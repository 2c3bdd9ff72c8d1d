"""A job in an interpreter of its own, with no line to kbisect: for a profiler, a sanitizer or a timer to run."""

import sys
from pathlib import Path

from kbisect import wire
from kbisect.process.jobs import Order, Worker
from kbisect.process.messages import Reporter


def main() -> None:
    order = wire.unpack(Path(sys.argv[1]).read_bytes(), Order)
    order.job.value.perform(Worker(order, Reporter()))
