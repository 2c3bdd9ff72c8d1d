"""The user's side of a cluster: handing tasks to slots, and running again what a lost one had."""

import os
import sys
import time
from collections import deque
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import dataclass, field
from typing import Any

from kbisect import wire
from kbisect.errors import UsageError
from kbisect.model.places import PACKAGE
from kbisect.model.signature import first_line
from kbisect.model.trial import Status
from kbisect.process.cluster import nodes, shipping
from kbisect.process.cluster.actor import actor_class
from kbisect.process.cluster.messages import Broken, Clock, Discard, Ended, Printed, Recipe, Setup, Start, Update
from kbisect.process.jobs import JobState, RunTrial, Spec
from kbisect.process.messages import Imported, Message, Note, Notice, Output, Preparing
from kbisect.process.runner import Runner
from kbisect.process.task import Task
from kbisect.wire import Tagged

_FORWARDED = ("TORCH", "PYTORCH_", "TRITON_", "NVIDIA_TF32_", "CUBLAS_", "CUDA_LAUNCH_", "OMP_", "MKL_NUM_")
_SECONDS_A_POLL = 0.05
# A node that goes down takes its trial first, and that looks like a crash. So a death counts once the node outlives it.
_SECONDS_TO_OUTLIVE = 3.0
_SECONDS_TO_WAIT_FOR_A_SLOT = 600.0
_DEATHS = (Status.CRASH, Status.OUT_OF_MEMORY, Status.TIMEOUT)


@dataclass(eq=False)
class _Slot:
    node: nodes.Node
    actor: Any
    poll: Any  # the exchange under way
    is_ready: bool = False
    task: Task[Any] | None = None
    outbox: list[Message] = field(default_factory=list)
    holds: dict[str, int] = field(default_factory=dict)  # things in its scratch, and how many jobs went into each
    ending: tuple[float, JobState[Any]] | None = None
    asked_at: float = 0.0


class ClusterRunner(Runner):
    def __init__(self, spec: Spec, *hooks: Any, used_before: str | None) -> None:
        super().__init__(spec, *hooks)
        options, source = spec.options, spec.source.value
        self._slots: list[_Slot] = []
        self._queue: deque[Task[Any]] = deque()
        self._lost_once: set[Task[Any]] = set()
        self._recipes: dict[str, Recipe] = {}
        self._last_dispatch = time.monotonic()
        self.notify(Preparing("Looking at the cluster"))
        self._ray, self._connected = nodes.connect(str(options.ray))
        self._restore = ExitStack()
        if sys.stdout is sys.__stdout__:  # Ray prints the death of a node there, where the result goes
            self._restore.enter_context(redirect_stdout(sys.stderr))
        try:
            found = nodes.survey(self._ray, options.device == "cpu", options.gpus_per_trial or 1, self.waiting)
            chosen, left_out = nodes.choose(found, used_before)
            roots = shipping.roots_of(source.shipped)
            self._archive = self._ray.put(shipping.packed(roots, source.cwd))
        except BaseException:
            self.close()
            raise
        self.machine = chosen[0].kind
        if left_out:
            self.notify(Note(f"The trials run on {self.machine}. Other nodes are left out: {'; '.join(left_out)}."))
        # In turns, so that a few jobs are spread over the nodes.
        self._vacant = deque(
            node for turn in range(max(node.slots for node in chosen)) for node in chosen if turn < node.slots
        )
        environment = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
        environment = {name: value for name, value in environment.items() if not name.endswith(("DIR", "PATH", "HOME"))}
        search_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        self._setup = wire.pack(Setup(spec, list(map(str, roots)), search_path, environment))

    @property
    def slots(self) -> int:
        return max(1, len(self._slots) + len(self._vacant))

    def start(self, task: Task[Any]) -> None:
        self._last_dispatch = self._last_dispatch if self._queue else time.monotonic()
        self._queue.append(task)
        self._dispatch()

    def cancel(self, task: Task[Any]) -> None:
        task.cancelled = True
        if task in self._queue:
            self._queue.remove(task)
            task.ended = True

    def pump(self, seconds: float) -> None:
        polls = {slot.poll: slot for slot in self._slots if slot.poll}
        if polls:
            self._ray.wait(list(polls), timeout=seconds)
        else:
            time.sleep(seconds)
        for poll in self._ray.wait(list(polls), num_returns=len(polls), timeout=0)[0] if polls else []:
            self._hear(polls[poll])
        self._dispatch()

    def has(self, name: str) -> bool:
        return any(name in slot.holds for slot in self._slots)

    def discard(self, name: str) -> None:
        self._recipes.pop(name, None)
        for slot in self._slots:
            if slot.holds.pop(name, None):
                slot.outbox.append(Discard(name))

    def close(self) -> None:
        with suppress(Exception):  # the cluster may be gone, and then so are the workers
            if closing := [slot.actor.close.remote() for slot in self._slots if slot.is_ready]:
                self._ray.wait(closing, num_returns=len(closing), timeout=10)
            for slot in self._slots:
                self._ray.kill(slot.actor)
        self._slots = []
        if self._connected:
            self._ray.shutdown()
        self._restore.close()

    def _dispatch(self) -> None:
        for task in list(self._queue):
            # What a capture or a discovery left lies in one slot, and cannot be made again without running the hunt.
            able = [slot for slot in self._slots if not task.job.needs or task.job.needs in slot.holds]
            if task.job.needs and not able:
                task.lost = task.ended = True
            elif idle := [slot for slot in able if slot.is_ready and not slot.task]:
                self._hand(task, max(idle, key=lambda slot: slot.holds.get(task.job.reference, 0)))
            else:
                continue
            self._queue.remove(task)
        while self._vacant and len(self._queue) > sum(not slot.is_ready for slot in self._slots):
            self._open(self._vacant.popleft())
        is_stuck = time.monotonic() - self._last_dispatch > _SECONDS_TO_WAIT_FOR_A_SLOT
        if self._queue and not any(slot.is_ready for slot in self._slots) and (is_stuck or not self._slots):
            raise UsageError("No slot of the cluster is left or free. The trials so far are saved; resume once one is.")
        for slot in self._slots:
            if not slot.poll and (slot.task or slot.outbox):
                update = [Update(slot.task.cancelled, slot.task.limit)] if slot.task else []
                slot.poll = slot.actor.exchange.remote(wire.pack([*update, *slot.outbox]), _SECONDS_A_POLL)
                slot.asked_at, slot.outbox = time.monotonic(), []

    def _open(self, node: nodes.Node) -> None:
        resources = {"num_gpus": node.gpus_a_slot, "num_cpus": 0 if node.gpus_a_slot else 1}
        kind = self._ray.remote(actor_class()).options(
            scheduling_strategy=nodes.on_node(self._ray, node.id), **resources
        )
        actor = kind.remote(self._archive, str(PACKAGE.parent), self._setup)
        self._slots.append(_Slot(node, actor, actor.exchange.remote(wire.pack([]), 0)))

    def _hand(self, task: Task[Any], slot: _Slot) -> None:
        reference = task.job.reference
        recipe = self._recipes.get(reference, [])
        first = recipe[slot.holds.get(reference, 0) :]
        slot.outbox.append(Start(Tagged(task.job), self.spec, task.limit, task.clean, self.warms_up, first))
        slot.holds |= {reference: len(recipe)} if recipe else {}
        slot.task, self._last_dispatch = task, time.monotonic()

    def _hear(self, slot: _Slot) -> None:
        try:
            events = self._ray.get(slot.poll)
        except self._ray.exceptions.RayError as error:
            self._lose(slot, first_line(str(getattr(error, "cause", None) or "")) or "its node or its process died")
            # Ray also kills a single worker, for memory. On a node that is gone, the new one never gets ready.
            self._vacant.extend([slot.node] if slot.is_ready else [])
            return
        slot.poll, slot.is_ready = None, True
        task = slot.task
        ended: Any = Ended[task.job.reply_type() if task else Any]  # type: ignore[misc]
        for event in wire.unpack(events, list[Notice | Broken | Printed | Clock | ended]):
            match event:
                case Broken(reason):
                    self._lose(slot, reason)
                    return
                case Note() | Output() | Imported():
                    self.notify(event)
                case Printed(data) if task:
                    task.on_output(data)
                case Clock(phase, seconds) if task:
                    task.phase, task.seconds = phase, seconds
                case Ended(state, warms_up) if task:
                    is_death = state.verdict and state.verdict.status in _DEATHS
                    slot.ending = (time.monotonic() + _SECONDS_TO_OUTLIVE if is_death else 0.0, state)
                    self.warms_up |= warms_up and isinstance(task.job, RunTrial)
        if task and slot.ending and slot.asked_at >= slot.ending[0]:
            self._end(slot, task, slot.ending[1])

    def _end(self, slot: _Slot, task: Task[Any], state: JobState[Any]) -> None:
        vars(task).update(vars(state))
        slot.task = slot.ending = None
        job = task.job
        if job.writes_reference and not (task.verdict or task.lost):
            self._recipes.setdefault(job.reference, []).append((Tagged(job), task.limit))
            slot.holds[job.reference] = len(self._recipes[job.reference])
        elif job.leaves and not task.lost:
            slot.holds[job.leaves] = 1

    def _lose(self, slot: _Slot, reason: str) -> None:
        """Its task goes back to the head of the queue, as if it had never started."""
        self._slots.remove(slot)
        with suppress(Exception):
            self._ray.kill(slot.actor)
        self.notify(Note(f"A slot on {slot.node.host} was lost ({reason}). What it was running runs again elsewhere."))
        if task := slot.task:
            task.on_output(b"\n[kbisect: this slot was lost, and the trial starts again]\n")
            task.lost = task in self._lost_once  # it may be what kills its slot
            self._lost_once.add(task)
            task.phase, task.seconds, task.ended = "load", 0.0, task.cancelled or task.lost
            self._queue.extendleft([] if task.ended else [task])
