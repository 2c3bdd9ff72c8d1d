"""From a session's record of its source to something that can run trials."""

import dataclasses
from pathlib import Path
from typing import Any

from kbisect.sources.changes import gather
from kbisect.sources.hunt_file import load_hunt
from kbisect.wire import Message
from kbisect.worker.command import CommandWorkload


def load_workload(spec: Message) -> Any:
    source, options = spec["source"], spec["options"]
    if source["kind"] == "command":
        return CommandWorkload(source["argv"], options)
    if source["kind"] == "solutions":
        from kbisect.worker.evaluation import EvaluationWorkload  # late: a command needs no torch

        return EvaluationWorkload(source["solutions"], options)
    if source["kind"] == "cuda":
        from kbisect.worker.gate import GateWorkload

        return GateWorkload(source, options)
    if source["kind"] == "workspace":
        from kbisect.worker.verification import WorkspaceWorkload

        return WorkspaceWorkload(source, options)
    path = Path(source["path"])
    hunt = load_hunt(path)
    # Only now: the hunt file may set variables that torch reads as it is imported.
    from kbisect.worker.workload import HuntWorkload

    gathered = gather(list(hunt.changes), options)
    overrides = {name: options[name] for name in ("device", "seed") if name in options}
    if "fuzz" in options and not hunt.compiles:
        overrides["compile"] = True
    return HuntWorkload(
        dataclasses.replace(hunt, changes=gathered.changes, **overrides), path, options, gathered.traits
    )
