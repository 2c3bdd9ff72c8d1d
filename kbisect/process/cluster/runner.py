"""The user's side of a cluster: handing tasks to slots, and running again what a lost one had."""

import os
import sys
import time
import uuid
from collections import deque
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from kbisect.errors import UsageError
from kbisect.model.places import PACKAGE
from kbisect.model.plain import from_plain
from kbisect.model.signature import first_line
from kbisect.model.trial import Status, Verdict
from kbisect.process.cluster import nodes, shipping
from kbisect.process.cluster.actor import actor_class
from kbisect.process.runner import Hooks
from kbisect.process.task import Task
from kbisect.wire import Message

_FORWARDED = ("TORCH", "PYTORCH_", "TRITON_", "NVIDIA_TF32_", "CUBLAS_", "CUDA_LAUNCH_")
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
    task: Task | None = None
    outbox: list[Message] = field(default_factory=list)
    holds: dict[str, int] = field(default_factory=dict)  # things in its scratch, and how many jobs went into each
    ending: tuple[float, Message] | None = None
    asked_at: float = 0.0


class ClusterRunner:
    def __init__(self, spec: Message, cwd: str | None, hooks: Hooks, used_before: str | None) -> None:
        options, self.hooks = spec["options"], hooks
        self.warms_up = False
        self.scratch = Path(f"/kbisect-scratch-{uuid.uuid4().hex}")  # a name for each slot's own
        self._slots: list[_Slot] = []
        self._queue: deque[Task] = deque()
        self._lost_once: set[Task] = set()
        self._recipes: dict[str, list[tuple[Message, tuple[float, ...]]]] = {}  # the jobs that made each reference
        self._last_dispatch = time.monotonic()
        hooks.status("Looking at the cluster")
        self._ray, self._connected = nodes.connect(options["ray"])
        self._restore = ExitStack()
        if sys.stdout is sys.__stdout__:  # Ray prints the death of a node there, where the result goes
            self._restore.enter_context(redirect_stdout(sys.stderr))
        try:
            found = nodes.survey(
                self._ray, options.get("device") == "cpu", options.get("gpus_per_trial", 1), hooks.waiting
            )
            chosen, left_out = nodes.choose(found, used_before)
            roots = shipping.roots_of(spec["source"])
            self._archive = self._ray.put(shipping.packed(roots, cwd))
        except BaseException:
            self.close()
            raise
        self.machine = chosen[0].kind
        if left_out:
            hooks.note(f"The trials run on {self.machine}. Other nodes are left out: {'; '.join(left_out)}.")
        # In turns, so that a few jobs are spread over the nodes.
        self._vacant = deque(
            node for turn in range(max(node.slots for node in chosen)) for node in chosen if turn < node.slots
        )
        environment = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
        self._setup = {
            "spec": spec,
            "cwd": cwd,
            "roots": [str(root) for root in roots],
            "scratch": str(self.scratch),
            "search_path": os.environ.get("PYTHONPATH", "").split(os.pathsep),
            "environment": {
                name: value for name, value in environment.items() if not name.endswith(("DIR", "PATH", "HOME"))
            },
        }

    @property
    def slots(self) -> int:
        return max(1, len(self._slots) + len(self._vacant))

    def start(self, task: Task) -> None:
        self._last_dispatch = self._last_dispatch if self._queue else time.monotonic()
        self._queue.append(task)
        self._dispatch()

    def run(self, task: Task) -> Task:
        self.start(task)
        while not task.ended:
            self.hooks.waiting()
            self.pump(_SECONDS_A_POLL)
        return task

    def cancel(self, task: Task) -> None:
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

    def has(self, path: Path) -> bool:
        return any(str(path) in slot.holds for slot in self._slots)

    def discard(self, path: Path) -> None:
        self._recipes.pop(str(path), None)
        for slot in self._slots:
            if slot.holds.pop(str(path), None):
                slot.outbox.append({"discard": str(path)})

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
            left = task.job.get("call") if task.job["do"] == "step" else task.job.get("discovery")
            holders = [slot for slot in self._slots if left in slot.holds]
            idle = [slot for slot in holders or self._slots if slot.is_ready and not slot.task]
            if task.job["do"] == "step" and not holders:
                task.lost = task.ended = True
            elif idle:
                self._hand(task, max(idle, key=lambda slot: slot.holds.get(task.job.get("reference", ""), 0)))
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
                state = [{"cancel": slot.task.cancelled, "limit": astuple(slot.task.limit)}] if slot.task else []
                slot.poll, slot.asked_at = (
                    slot.actor.exchange.remote(state + slot.outbox, _SECONDS_A_POLL),
                    time.monotonic(),
                )
                slot.outbox = []

    def _open(self, node: nodes.Node) -> None:
        resources = {"num_gpus": node.gpus_a_slot, "num_cpus": 0 if node.gpus_a_slot else 1}
        kind = self._ray.remote(actor_class()).options(
            scheduling_strategy=nodes.on_node(self._ray, node.id), **resources
        )
        actor = kind.remote(self._archive, str(PACKAGE.parent), self._setup)
        self._slots.append(_Slot(node, actor, actor.exchange.remote([], 0)))

    def _hand(self, task: Task, slot: _Slot) -> None:
        reference = task.job.get("reference", "")
        recipe = self._recipes.get(reference, [])
        command = {"job": task.job, "environment": task.environment, "clean": task.clean, "warms_up": self.warms_up}
        slot.outbox.append(command | {"limit": astuple(task.limit), "first": recipe[slot.holds.get(reference, 0) :]})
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
        hooks = vars(self.hooks)
        for kind, *fields in events:
            if kind == "broken":
                self._lose(slot, fields[0])
                return
            if kind in hooks:
                hooks[kind](*fields)
            elif not slot.task:
                continue
            elif kind == "printed":
                slot.task.on_output(fields[0])
            elif kind == "clock":
                slot.task.phase, slot.task.seconds = fields
            elif kind == "ended":
                is_death = (fields[0]["verdict"] or {}).get("status") in _DEATHS
                slot.ending = (time.monotonic() + _SECONDS_TO_OUTLIVE if is_death else 0.0, fields[0])
                self.warms_up |= fields[1] and slot.task.job["do"] == "trial"
        if slot.task and slot.ending and slot.asked_at >= slot.ending[0]:
            self._end(slot, slot.task, slot.ending[1])

    def _end(self, slot: _Slot, task: Task, ending: Message) -> None:
        vars(task).update(ending, verdict=ending["verdict"] and from_plain(Verdict, ending["verdict"]), ended=True)
        slot.task = slot.ending = None
        job = task.job
        if job["do"] in ("reference", "calibrate") and not (task.verdict or task.lost):
            self._recipes.setdefault(job["reference"], []).append((job, astuple(task.limit)))
            slot.holds[job["reference"]] = len(self._recipes[job["reference"]])
        elif not task.lost and (left := job.get("call") or (job["do"] == "trial" and job.get("discovery"))):
            slot.holds[left] = 1

    def _lose(self, slot: _Slot, reason: str) -> None:
        """Its task goes back to the head of the queue, as if it had never started."""
        self._slots.remove(slot)
        with suppress(Exception):
            self._ray.kill(slot.actor)
        self.hooks.note(f"A slot on {slot.node.host} was lost ({reason}). What it was running runs again elsewhere.")
        if task := slot.task:
            task.on_output(b"\n[kbisect: this slot was lost, and the trial starts again]\n")
            task.lost = task in self._lost_once  # it may be what kills its slot
            self._lost_once.add(task)
            task.phase, task.seconds, task.ended = "load", 0.0, task.cancelled or task.lost
            self._queue.extendleft([] if task.ended else [task])
