"""Connecting to Ray, and choosing nodes that are all alike."""

import logging
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kbisect.errors import UsageError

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


def connect(address: str) -> tuple[Any, bool]:
    """Ray, and whether this call connected it."""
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
            asked[task.remote(_PROBE)] = Node(
                found["NodeID"], found["NodeManagerHostname"], slots, gpus and gpus_a_slot
            )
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
    """The kind that the session has used, or else the GPUs, or else the most slots. And why the rest are left out."""
    kinds = defaultdict(list)
    for node in nodes:
        if not node.problem:
            kinds[node.kind].append(node)

    def merit(kind: str) -> tuple[bool, bool, int, str]:
        return kind == used_before, kinds[kind][0].gpus_a_slot > 0, sum(node.slots for node in kinds[kind]), kind

    best = max(kinds, key=merit, default=None)
    others = dict.fromkeys(f"{node.host} ({node.problem or node.kind})" for node in nodes if node.kind != best)
    if best is None:
        raise UsageError(f"No node of the cluster can run a trial: {'; '.join(others) or 'none has a CPU or a GPU'}.")
    return kinds[best], list(others)
