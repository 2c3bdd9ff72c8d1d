"""From a session's record of its source to something that can run trials."""

import dataclasses
from pathlib import Path
from typing import Any

from kbisect.hunt.assignments import parse_flag_value, split_assignment
from kbisect.hunt.changes import Change, Env, Flag, full_flag_name
from kbisect.sources.configs import resolve
from kbisect.sources.hunt_file import load_hunt
from kbisect.wire import Message


def load_workload(spec: Message) -> Any:
    path = Path(spec["source"]["path"])
    hunt = load_hunt(path)
    # Only now: the hunt file may set variables that torch reads as it is imported.
    from kbisect.worker.workload import HuntWorkload

    options = spec["options"]
    overrides = {name: options[name] for name in ("device", "seed") if name in options}
    added = [change for change in typed_changes(options) if change not in hunt.changes]
    return HuntWorkload(dataclasses.replace(hunt, changes=[*hunt.changes, *added], **overrides), path.parent)


def typed_changes(options: Message) -> list[Change]:
    """Those given by `--flag` and `--env`."""
    changes: list[Change] = []
    for assignment in options.get("flags", []):
        name, text = split_assignment(assignment, "--flag")
        slot = resolve(full_flag_name(name))
        changes.append(Flag(name, parse_flag_value(name, text, slot.get(), slot.is_boolean)))
    return changes + [Env(*split_assignment(assignment, "--env")) for assignment in options.get("env", [])]
