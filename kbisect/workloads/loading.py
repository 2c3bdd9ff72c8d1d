"""From a session's record of its source to something that can run trials."""

import dataclasses
from pathlib import Path
from typing import Any

from kbisect.changes.gathering import gather
from kbisect.execution.importing import load_hunt
from kbisect.wire import Message
from kbisect.workloads.script.child import CommandWorkload


def load_workload(spec: Message) -> Any:
    source, options = spec["source"], spec["options"]
    if source["kind"] == "command":
        return CommandWorkload(source["argv"], options)
    if source["kind"] == "solutions":
        from kbisect.workloads.kernelbench.child import EvaluationWorkload  # late: a command needs no torch

        return EvaluationWorkload(source["solutions"], options)
    if source["kind"] == "cuda":
        from kbisect.workloads.cuda.child import GateWorkload

        return GateWorkload(source, options)
    if source["kind"] == "workspace":
        from kbisect.workloads.autokernel.child import WorkspaceWorkload

        return WorkspaceWorkload(source, options)
    path = Path(source["path"])
    hunt = load_hunt(path)
    # Only now: the hunt file may set variables that torch reads as it is imported.
    from kbisect.workloads.hunt_file.child import HuntWorkload

    gathered = gather(list(hunt.changes), options)
    overrides = {name: options[name] for name in ("device", "seed") if name in options}
    if "fuzz" in options and not hunt.compiles:
        overrides["compile"] = True
    return HuntWorkload(
        dataclasses.replace(hunt, changes=gathered.changes, **overrides), path, options, gathered.traits
    )
