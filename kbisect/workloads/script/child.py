"""Any command as the workload. The trial's process starts it, relays its output, and judges how it ended."""

import ast
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from kbisect.changes import inventory
from kbisect.changes.configs import module_and_key
from kbisect.changes.gathering import gather
from kbisect.errors import UsageError
from kbisect.instrument.process import PLAN_VARIABLE
from kbisect.model.changes import ChangeInfo, Flag
from kbisect.model.places import PACKAGE, content_hash, is_local_file
from kbisect.model.plain import to_plain
from kbisect.model.trial import Status, Verdict
from kbisect.process.child.reporter import Reporter
from kbisect.wire import Message
from kbisect.workloads.script.running import CommandRun, read_events
from kbisect.workloads.script.verdicts import judge

_BOOT = PACKAGE / "instrument" / "boot"
_SCRIPTS = (".py", ".sh")
_MOST_FILES_TO_WATCH = 20_000
_UNWATCHED_FOLDERS = {".git", "__pycache__", ".venv", "venv", "node_modules"}


class CommandWorkload:
    def __init__(self, argv: list[str], options: Message) -> None:
        self.argv, self.options = argv, options
        if not shutil.which(argv[0]):
            hint = f" Run a script through its interpreter: python {argv[0]}" if argv[0].endswith(".py") else ""
            raise UsageError(f"The command {argv[0]!r} was not found, or cannot be executed.{hint}")
        self.scripts = [os.path.abspath(word) for word in argv if word.endswith(_SCRIPTS) and os.path.isfile(word)]
        if argv[1:] and argv[1].endswith(".py") and not os.path.isfile(argv[1]):
            raise UsageError(f"The script {argv[1]} does not exist.")

    def describe(self, job: Message, reporter: Reporter) -> Message:
        """The plan of each change goes back with it, so that no trial needs torch in order to start the command."""
        sys.path[:0] = [*map(os.path.dirname, self.scripts), os.getcwd()]
        discovers = not any(self.options.get(name) for name in ("flags", "env", "args", "cure"))
        found = _discovered(Path(job["discovery"])) if discovers else []
        gathered = gather([], self.options, known={info.id for info, _ in found})
        infos = [info for info, _ in found] + inventory.describe(gathered.changes, None, Path.cwd())
        infos += [ChangeInfo(words, "arg", value=words) for words in dict.fromkeys(self.options.get("args", []))]
        plans = {info.id: plan for info, plan in found}
        plans |= {change.id: _plan_of(change) for change in gathered.changes if isinstance(change, Flag)}
        traits = {
            **gathered.traits,
            "device": "",
            "compiles": False,
            "warms_up": False,
            "has_reference": False,
            "plans": plans,
        }
        return {
            "changes": [to_plain(info) for info in infos],
            "traits": traits,
            "watch": self.scripts,
            "discovers": discovers,
        }

    def trial(self, job: Message, reporter: Reporter) -> Message:
        folder, began = Path(job["folder"]), time.time()
        events = Path(job.get("discovery") or folder / "events")
        (trial_dir := folder / "trial").mkdir()
        plan: Message = _trial_plan(job) | {
            "events": str(events),
            "dump": str(folder / "dump"),
            "toolchain": job["toolchain"],
        }
        (folder / "plan").write_text(ascii(plan))
        port = str(_free_port())

        def filled(text: str, quote: Any = str) -> str:
            return text.replace("{trial_dir}", quote(str(trial_dir))).replace("{port}", port)

        environment = os.environ | {name: filled(os.environ[name]) for name in job["variables"]}
        environment |= {"KBISECT_TRIAL_DIR": str(trial_dir), "MASTER_PORT": port, "PET_MASTER_PORT": port}
        environment |= {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        reporter.phase("run")
        reset = self.options.get("reset")
        if reset and (status := subprocess.call(filled(reset, shlex.quote), shell=True, env=environment)):
            return {
                "verdict": to_plain(Verdict(Status.INVALID, f"--reset exited with status {status}", "invalid: reset"))
            }

        search_path = os.pathsep.join(filter(None, [str(_BOOT), environment.get("PYTHONPATH")]))
        environment |= {"PYTHONPATH": search_path, PLAN_VARIABLE: str(folder / "plan")}
        arguments = [
            word for argument in self.options.get("args", []) if argument in job["on"] for word in shlex.split(argument)
        ]
        run = CommandRun([filled(word) for word in self.argv + arguments], environment, events, self.options, reporter)
        run.wait()

        summaries = [event for event in run.events if event["type"] == "summary"]
        for path in {
            path for summary in summaries for path in summary["files"] if is_local_file(path) and os.path.isfile(path)
        }:
            # One that was edited during the trial may have been read before the edit.
            reporter.send("source", path=path, hash=content_hash(path) if os.path.getmtime(path) < began else "edited")
        verdict = replace(judge(run, folder / "dump", self.options), idle=plan["idle"])
        return {
            "verdict": to_plain(verdict),
            "compile": _sum_of([summary["compile"] for summary in summaries]),
            "reads": sorted({name for summary in summaries for name in summary["reads"]}),
            "packages": sorted({name for summary in summaries for name in summary["packages"]}),
            "notes": _written_here(began, job["leave_alone"]) if "leave_alone" in job and not reset else [],
        }


def _discovered(events: Path) -> list[tuple[ChangeInfo, Message]]:
    """Each flag that the command set, with the last value that it gave it."""
    found = {}
    for event in read_events(events):
        if event["type"] == "flag":
            target = f"{event['module']}.{event['key']}" + ("" if event["entry"] is None else f"[{event['entry']!r}]")
            info = ChangeInfo(
                f"{target}={event['value']}", "flag", target=target, value=event["value"], default=event["default"]
            )
            found[target] = (
                info,
                {"name": f"{event['module']}:{event['key']}", "entry": event["entry"], "discovered": True},
            )
    return list(found.values())


def _plan_of(flag: Flag) -> Message:
    module, key = module_and_key(flag.dotted_name)
    entry, value = next(iter(flag.value.items())) if flag.is_entry else (None, flag.value)
    return {"name": f"{module}:{key}", "entry": entry, "value": ascii(value), "discovered": False}


def _trial_plan(job: Message) -> Message:
    """A given flag is held when on. A discovered one is left to the script when on, and dropped when off."""
    plan: Message = {
        "held": {},
        "dropped": [],
        "entries": {},
        "idle": [],
        "discover": "discovery" in job,
        "stage": job["stage"],
    }
    on = set(job["on"])
    holders: dict[str, str] = {}
    for change, how in job["plans"].items():
        name, entry = how["name"], how["entry"]
        if how["discovered"] == (change in on):
            continue
        ruling = None if how["discovered"] else [ast.literal_eval(how["value"])]
        if entry is not None:
            plan["entries"].setdefault(name, {})[entry] = ruling
        elif ruling is None:
            plan["dropped"].append(name)
        else:
            plan["idle"] += [holders[name]] if name in holders else []
            plan["held"][name], holders[name] = ruling[0], change
    return plan


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _sum_of(summaries: list[Message]) -> Message:
    totals: Message = {key: sum(summary[key] for summary in summaries) for key in ("compiles", "graphs", "breaks")}
    return (
        totals | {"fallbacks": sorted({why for summary in summaries for why in summary["fallbacks"]})}
        if summaries
        else {}
    )


def _written_here(since: float, leave_alone: list[int]) -> list[str]:
    """A warning, if the command wrote in its working folder. `leave_alone` are the inodes that kbisect writes to."""
    written, seen = [], 0
    for folder, folders, files in os.walk("."):
        folders[:] = [
            name
            for name in folders
            if name not in _UNWATCHED_FOLDERS and os.lstat(Path(folder, name)).st_ino not in leave_alone
        ]
        for path in (Path(folder, name) for name in files):
            if os.path.lexists(path) and (stat := path.lstat()).st_ctime >= since and stat.st_ino not in leave_alone:
                written.append(str(path))
        if (seen := seen + len(files)) > _MOST_FILES_TO_WATCH:
            break
    if not written:
        return []
    return [
        f"The command wrote in its working folder ({', '.join(sorted(written)[:3])}), and it will run many times. Send "
        "its output to {trial_dir} or $KBISECT_TRIAL_DIR, or clean up with --reset."
    ]
