"""The user's side of a cluster: choosing nodes that are all alike, and handing tasks to their slots."""

import logging
import os
import socket
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import dataclass, field
from typing import Any

from kbisect import wire
from kbisect.errors import UsageError
from kbisect.model.failures import first_line
from kbisect.model.places import PACKAGE
from kbisect.model.trial import Status
from kbisect.process.cluster import shipment
from kbisect.process.cluster.actor import actor_class
from kbisect.process.cluster.messages import Broken, Clock, Discard, Ended, Printed, Recipe, Setup, Start, Update
from kbisect.process.jobs import JobState, RunTrial, Spec
from kbisect.process.messages import Imported, Message, Note, Notice, Output, Preparing
from kbisect.process.runner import SECONDS_A_POLL, Runner, Task
from kbisect.wire import Tagged

_FORWARDED = ("TORCH", "PYTORCH_", "TRITON_", "NVIDIA_TF32_", "CUBLAS_", "CUDA_LAUNCH_", "OMP_", "MKL_NUM_")
# A node that goes down takes its trial first, and that looks like a crash. So a death counts once the node outlives it.
_SECONDS_TO_OUTLIVE = 3.0
_SECONDS_TO_WAIT_FOR_A_SLOT = 600.0
_DEATHS = (Status.CRASH, Status.OUT_OF_MEMORY, Status.TIMEOUT)
_SECONDS_TO_CONNECT, _SECONDS_TO_PROBE = 5, 300
_PROBE = """
import platform, shutil, subprocess, json5, msgpack, msgspec, psutil, cloudpickle, torch
print(f"torch {torch.__version__}, Python {platform.python_version()}")
print(platform.machine(), torch.backends.cpu.get_cpu_capability())
if shutil.which("nvidia-smi"):
    names = subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], capture_output=True, text=True)
    print(" and ".join(sorted(set(names.stdout.splitlines()))))
"""


@dataclass
class Node:
    id: str
    host: str
    slots: int
    gpus_a_slot: int
    kind: str = ""  # its torch and its device, in words
    problem: str = ""


@dataclass(eq=False)
class _Slot:
    node: Node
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
        self._ray, self._connected = connect(str(options.ray))
        self._restore = ExitStack()
        if sys.stdout is sys.__stdout__:  # Ray prints the death of a node there, where the result goes
            self._restore.enter_context(redirect_stdout(sys.stderr))
        try:
            found = survey(self._ray, options.device == "cpu", options.gpus_per_trial or 1, self.waiting)
            chosen, left_out = choose(found, used_before)
            roots = shipment.roots_of(source.shipped)
            self._archive = self._ray.put(shipment.packed(roots, source.cwd))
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
        if not self._queue:
            self._last_dispatch = time.monotonic()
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
            for poll in self._ray.wait(list(polls), num_returns=len(polls), timeout=0)[0]:
                self._hear(polls[poll])
        else:
            time.sleep(seconds)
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
                slot.poll = slot.actor.exchange.remote(wire.pack([*update, *slot.outbox]), SECONDS_A_POLL)
                slot.asked_at, slot.outbox = time.monotonic(), []

    def _open(self, node: Node) -> None:
        resources = {"num_gpus": node.gpus_a_slot, "num_cpus": 0 if node.gpus_a_slot else 1}
        kind = self._ray.remote(actor_class()).options(scheduling_strategy=on_node(self._ray, node.id), **resources)
        actor = kind.remote(self._archive, str(PACKAGE.parent), self._setup)
        self._slots.append(_Slot(node, actor, actor.exchange.remote(wire.pack([]), 0)))

    def _hand(self, task: Task[Any], slot: _Slot) -> None:
        reference = task.job.reference
        recipe = self._recipes.get(reference, [])
        first = recipe[slot.holds.get(reference, 0) :]
        slot.outbox.append(Start(Tagged(task.job), self.spec, task.limit, task.clean, self.warms_up, first))
        if recipe:
            slot.holds[reference] = len(recipe)
        slot.task, self._last_dispatch = task, time.monotonic()

    def _hear(self, slot: _Slot) -> None:
        try:
            events = self._ray.get(slot.poll)
        except self._ray.exceptions.RayError as error:
            self._lose(slot, first_line(str(getattr(error, "cause", None) or "")) or "its node or its process died")
            # Ray also kills a single worker, for memory. On a node that is gone, the new one never gets ready.
            if slot.is_ready:
                self._vacant.append(slot.node)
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
        """Drops a slot. Its task goes back to the head of the queue, unless it was cancelled or lost before."""
        self._slots.remove(slot)
        with suppress(Exception):
            self._ray.kill(slot.actor)
        self.notify(Note(f"A slot on {slot.node.host} was lost ({reason}). What it was running runs again elsewhere."))
        if task := slot.task:
            task.on_output(b"\n[kbisect: this slot was lost, and the trial starts again]\n")
            task.lost = task in self._lost_once  # it may be what kills its slot
            self._lost_once.add(task)
            task.phase, task.seconds, task.ended = "load", 0.0, task.cancelled or task.lost
            if not task.ended:
                self._queue.appendleft(task)


def connect(address: str) -> tuple[Any, bool]:
    """Connects to the cluster. Returns the `ray` module, and whether it was this call that connected it."""
    try:
        import ray
    except ImportError:
        raise UsageError("--ray needs Ray. In kbisect's folder: pip install '.[cluster]'") from None
    if ray.is_initialized():
        return ray, False
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if address != "auto" and not (host and port.isdecimal()):
        raise UsageError(f"--ray takes HOST:PORT, ray://HOST:PORT, auto or off, not {address!r}.")
    try:
        if address != "auto":  # Ray itself would keep trying for many minutes
            socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_CONNECT).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        reason = lines[-1 if lines[0].endswith(":") else 0].rstrip(".")  # a colon announces the server's traceback
        raise UsageError(f"Cannot reach Ray at {address}: {reason}. Is it up? `--ray off` runs here instead.") from None
    return ray, True


def on_node(ray: Any, node: str) -> Any:
    return ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)


def survey(ray: Any, wants_cpu: bool, gpus_a_slot: int, waiting: Callable[[], None]) -> list[Node]:
    def probe(code: str) -> tuple[int, str, str]:  # local, so that it travels by value to nodes without kbisect
        import subprocess
        import sys

        run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        return run.returncode, run.stdout, run.stderr

    asked = {}
    for found in (each for each in ray.nodes() if each["Alive"]):
        gpus = 0 if wants_cpu else int(found["Resources"].get("GPU", 0))
        slots = gpus // gpus_a_slot if gpus else int(found["Resources"].get("CPU", 0))
        if slots:
            task = ray.remote(probe).options(num_cpus=0, scheduling_strategy=on_node(ray, found["NodeID"]))
            node = Node(found["NodeID"], found["NodeManagerHostname"], slots, gpus_a_slot if gpus else 0)
            asked[task.remote(_PROBE)] = node
    give_up = time.monotonic() + _SECONDS_TO_PROBE
    while asked and ray.wait(list(asked), num_returns=len(asked), timeout=0.1)[1] and time.monotonic() < give_up:
        waiting()
    for answer, node in asked.items():
        try:
            status, output, errors = ray.get(answer, timeout=1)
        except ray.exceptions.RayError:
            status, output, errors = 1, "", "it did not answer"
        if status:
            node.problem = (errors.strip().splitlines() or ["importing torch crashed"])[-1]
        else:
            software, cpu, *gpu = output.strip().splitlines()
            node.kind = f"{software}, {(gpu or ['a GPU'])[0] if node.gpus_a_slot else cpu}"
    return list(asked.values())


def choose(nodes: list[Node], used_before: str | None) -> tuple[list[Node], list[str]]:
    """Returns the nodes of the best kind, and why each other node is left out."""
    kinds = defaultdict(list)
    for node in nodes:
        if not node.problem:
            kinds[node.kind].append(node)

    def merit(kind: str) -> tuple[bool, bool, int, str]:  # the session's own kind, then GPUs, then the most slots
        return kind == used_before, kinds[kind][0].gpus_a_slot > 0, sum(node.slots for node in kinds[kind]), kind

    best = max(kinds, key=merit, default=None)
    others = dict.fromkeys(f"{node.host} ({node.problem or node.kind})" for node in nodes if node.kind != best)
    if best is None:
        raise UsageError(f"No node of the cluster can run a trial: {'; '.join(others) or 'none has a CPU or a GPU'}.")
    return kinds[best], list(others)
