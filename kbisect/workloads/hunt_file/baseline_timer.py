"""A second process that runs the workload with no change on, for a trial to time itself against, turn by turn."""

import os
import socket
import subprocess
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from kbisect import wire
from kbisect.oracle.timing import timer_of
from kbisect.process.jobs import Job, LoadedWorkload, Worker


class BaselineDiedError(Exception):
    pass


class Timeable(LoadedWorkload):
    @abstractmethod
    def untouched(self) -> Callable[[], object]:
        """Returns a function that runs the workload once, with no change on."""


@dataclass(kw_only=True)
class ServeTimes(Job[None]):
    descriptor: int
    warm_up: int | None

    def perform(self, worker: Worker) -> None:
        with suppress(EOFError, ConnectionError), socket.socket(fileno=self.descriptor) as channel:
            wire.receive(channel, bool)
            timer = timer_of(worker.workload_as(Timeable).untouched(), self.warm_up)
            while True:
                wire.send(channel, timer())
                wire.receive(channel, bool)


class BaselineTimer:
    def __init__(self, worker: Worker, warm_up: int | None) -> None:
        """Starts the second process, which must happen before any change is applied."""
        self._channel, theirs = socket.socketpair()
        job, ambient = ServeTimes(descriptor=theirs.fileno(), warm_up=warm_up), worker.order.ambient
        if ambient or not worker.was_loaded:
            environment = {name: value for name, value in (os.environ | ambient).items() if value is not None}
            subprocess.Popen(worker.standalone(job), env=environment, pass_fds=[theirs.fileno()])
        elif os.fork() == 0:
            try:
                self._channel.close()
                job.perform(worker)
            finally:
                os._exit(0)
        theirs.close()

    def turn(self) -> float:
        try:
            wire.send(self._channel, True)
            return wire.receive(self._channel, float)
        except (EOFError, OSError) as error:
            raise BaselineDiedError from error
