"""Any command as the workload. The trial's process starts it, relays its output, and judges how it ended."""

import ast
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kbisect.changes import inventory
from kbisect.changes.configs import module_and_key
from kbisect.changes.gathering import gather
from kbisect.errors import UsageError
from kbisect.instrument.process import PLAN_VARIABLE
from kbisect.model.changes import ChangeInfo, Flag
from kbisect.model.options import Options
from kbisect.model.places import PACKAGE, content_hash, is_local_file
from kbisect.model.rows import CompileStats
from kbisect.model.trial import Status, Verdict
from kbisect.process.jobs import Description, LoadedWorkload, RunTrial, Worker
from kbisect.process.messages import Imported, Note
from kbisect.wire import Tagged
from kbisect.workloads.script.events import FlagArrived, FlagSet, Summary, read_events
from kbisect.workloads.script.running import CommandRun
from kbisect.workloads.script.traits import CommandTraits, FlagPlan
from kbisect.workloads.script.verdicts import judge

_BOOT = PACKAGE / "instrument" / "boot"
_IS_PLAIN = shlex.quote(str(_BOOT)) == str(_BOOT)
_SCRIPTS = (".py", ".sh")


@dataclass
class LoadedCommand(LoadedWorkload):
    argv: list[str]
    args: list[str]
    options: Options
    fail_regex: str | None
    metric: str | None
    reset: str | None

    def __post_init__(self) -> None:
        argv = self.argv
        if not shutil.which(argv[0]):
            hint = f" Run a script through its interpreter: python {argv[0]}" if argv[0].endswith(".py") else ""
            raise UsageError(f"The command {argv[0]!r} was not found, or cannot be executed.{hint}")
        self.scripts = [os.path.abspath(word) for word in argv if word.endswith(_SCRIPTS) and os.path.isfile(word)]
        if argv[1:] and argv[1].endswith(".py") and not os.path.isfile(argv[1]):
            raise UsageError(f"The script {argv[1]} does not exist.")

    def describe(self, worker: Worker) -> Description:
        sys.path[:0] = [*map(os.path.dirname, self.scripts), os.getcwd()]
        found = _discovered(worker.scratch / worker.job.needs) if worker.job.needs else []
        gathered = gather([], self.options, known={info.id for info, _ in found})
        infos = [info for info, _ in found] + inventory.describe(gathered.changes, None, Path.cwd())
        infos += [ChangeInfo(words, "arg", value=words) for words in dict.fromkeys(self.args)]
        if not infos:
            advice = "Give changes with --flag, --env or --arg, or try --cure."
            worker.reporter.send(Note(f"The command sets no Inductor, Dynamo or functorch flag. {advice}"))
        plans = {info.id: plan for info, plan in found}
        plans |= {change.id: _plan_of(change) for change in gathered.changes if isinstance(change, Flag)}
        return Description(infos, Tagged(CommandTraits(**vars(gathered.traits), plans=plans)), self.scripts)

    def trial(self, job: RunTrial, worker: Worker) -> Verdict:
        folder, reporter, began = worker.folder, worker.reporter, time.time()
        events = worker.scratch / job.leaves if job.leaves else folder / "events"
        (trial_dir := folder / "trial").mkdir()
        flags = {} if job.leaves else worker.traits_as(CommandTraits).plans
        plan = _trial_plan(job, flags)
        plan |= {"events": str(events), "dump": str(folder / "dump"), "toolchain": worker.order.toolchain}
        (folder / "plan").write_text(ascii(plan))
        port = str(_free_port())

        def filled(text: str, quote: Any = str) -> str:
            return text.replace("{trial_dir}", quote(str(trial_dir))).replace("{port}", port)

        environment = os.environ | {"KBISECT_TRIAL_DIR": str(trial_dir), "MASTER_PORT": port, "PET_MASTER_PORT": port}
        environment |= {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        environment |= {name: filled(value) for name, value in job.environment.items()}
        reporter.phase("run")
        if self.reset and (status := subprocess.call(filled(self.reset, shlex.quote), shell=True, env=environment)):
            return Verdict(Status.INVALID, f"--reset exited with status {status}", "invalid: reset")
        search_path = os.pathsep.join(filter(None, [str(_BOOT), environment.get("PYTHONPATH")]))
        environment |= {"PYTHONPATH": search_path, PLAN_VARIABLE: str(folder / "plan")}
        words = self.argv + [word for argument in self.args if argument in job.on for word in shlex.split(argument)]
        run = CommandRun(
            [_keeping_boot(filled(word)) for word in words], environment, events, self.fail_regex, self.metric, reporter
        )
        run.wait()
        summaries = [event for event in run.events if isinstance(event, Summary)]
        for summary in summaries:
            paths = [path for path in summary.files if is_local_file(path) and os.path.isfile(path)]
            # One that was edited during the trial may have been read before the edit.
            files = {path: content_hash(path) if os.path.getmtime(path) < began else "edited" for path in paths}
            reporter.send(Imported(files, summary.packages, summary.python))
        arrived = {event.name for event in run.events if isinstance(event, FlagArrived)}
        astray = [change for change in job.on if change in flags and flags[change].name not in arrived]
        return replace(
            judge(run, folder / "dump"),
            idle=sorted({*plan["idle"], *astray}),
            compile=_sum_of([summary.compile for summary in summaries]),
            reads=sorted({name for summary in summaries for name in summary.reads}),
        )


def _keeping_boot(word: str) -> str:
    """`env PYTHONPATH=. python ...` would lose what carries the changes into Python, and so would `sh -c` with that."""
    return re.sub(r"(?<![\w$])PYTHONPATH=", lambda found: f"{found[0]}{_BOOT}{os.pathsep}", word) if _IS_PLAIN else word


def _discovered(events: Path) -> list[tuple[ChangeInfo, FlagPlan]]:
    """Each flag that the command set, with the last value that it gave it."""
    found = {}
    for event in read_events(events)[0]:
        if isinstance(event, FlagSet):
            target = f"{event.module}.{event.key}" + ("" if event.entry is None else f"[{event.entry!r}]")
            info = ChangeInfo(
                f"{target}={event.value}", "flag", target=target, value=event.value, default=event.default
            )
            found[target] = (info, FlagPlan(f"{event.module}:{event.key}", event.entry, discovered=True))
    return list(found.values())


def _plan_of(flag: Flag) -> FlagPlan:
    module, key = module_and_key(flag.dotted_name)
    entry, value = next(iter(flag.value.items())) if flag.is_entry else (None, flag.value)
    return FlagPlan(f"{module}:{key}", entry, ascii(value))


def _trial_plan(job: RunTrial, flags: dict[str, FlagPlan]) -> dict[str, Any]:
    """A given flag is held when on. A discovered one is left to the script when on, and dropped when off."""
    plan: dict[str, Any] = {"held": {}, "dropped": [], "entries": {}, "idle": []}
    plan |= {"discover": bool(job.leaves), "stage": job.stage}
    on = set(job.on)
    holders: dict[str, str] = {}
    for change, how in flags.items():
        name, entry = how.name, how.entry
        if how.discovered == (change in on):
            continue
        ruling = None if how.discovered else [ast.literal_eval(how.value)]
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


def _sum_of(stats: list[CompileStats]) -> CompileStats:
    if not stats:
        return {}
    return {
        "compiles": sum(each["compiles"] for each in stats),
        "graphs": sum(each["graphs"] for each in stats),
        "breaks": sum(each["breaks"] for each in stats),
        "fallbacks": sorted({why for each in stats for why in each["fallbacks"]}),
    }
