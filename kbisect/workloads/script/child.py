"""Any command as the workload. The trial's process starts it, relays its output, and judges how it ended."""

import ast
import itertools
import json
import math
import os
import random
import shlex
import shutil
import socket
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from kbisect import wire
from kbisect.changes import inventory
from kbisect.changes.flags import module_and_key
from kbisect.errors import OwnTrouble, UsageError
from kbisect.execution.workload import SwapWorkload
from kbisect.files.view import Access, View, caches
from kbisect.instrument.process import PLAN_VARIABLE
from kbisect.model import quirks
from kbisect.model.changes import ChangeInfo, Flag
from kbisect.model.failures import own_fault, verdict_of
from kbisect.model.options import Options
from kbisect.model.places import (
    CHECKOUTS,
    booting,
    content_hash,
    files_under,
    is_local_file,
    keeping_boot,
    remove_tree,
    whereabouts,
)
from kbisect.model.ranks import drift
from kbisect.model.trial import CompileStats, Status, Verdict, WrittenFile
from kbisect.oracle import limits
from kbisect.process.child.preparations import WarmUp, import_while_safe
from kbisect.process.jobs import Calibrate, Calibration, Description, Interposed, RunTrial, Worker
from kbisect.process.messages import Imported, Note, Progress, Wrote
from kbisect.wire import Tagged
from kbisect.workloads.script.command_run import CommandRun, Invocation, judge, script_words
from kbisect.workloads.script.discovery import (
    DISCOVERY,
    OWN_HASH_SEED,
    STEPS_BY_DEFAULT,
    CatchStep,
    CommandTraits,
    FlagPlan,
    ProbeOrder,
    discovered_flags,
    imports_as_they_come,
    learn,
    wants_comparing,
)
from kbisect.workloads.script.events import FlagArrived, Probed, Summary, Trouble, Uncaught, Unprobed, read_events

if TYPE_CHECKING:
    from kbisect.oracle.tolerance import Criteria

_PORTS = range(20000, 29000)
_SCRIPTS = (".py", ".sh")
# How much of what a trial wrote is kept to be looked at, and how much if a person judges by it.
_KEPT_BYTES, _KEPT_BYTES_FOR_A_PERSON = 4 << 20, 48 << 20
_MOST_KEPT_FILES, _MOST_NAMED_FILES = 1000, 20


@dataclass
class LoadedCommand(SwapWorkload):
    argv: list[str]
    args: list[str]
    options: Options
    fail_regex: str | None
    metric: str | None
    reset: str | None
    compare: bool | None
    steps: int | None
    _is_warm: bool = False  # its libraries are imported, and it can be run in a fork

    @property
    def criteria(self) -> "Criteria":
        from kbisect.oracle.tolerance import Criteria  # late: a command without torch is hunted without it

        return Criteria(self.options.oracle, precision=self.options.precision)

    @property
    def script(self) -> list[str] | None:
        return words if (words := script_words(self.argv)) and words[0] != "-m" else None

    @property
    def launched_script(self) -> list[str] | None:
        return next((self.argv[place:] for place, word in enumerate(self.argv) if word.endswith(".py")), None)

    def check(self) -> None:
        argv = self.argv
        if not shutil.which(argv[0]):
            hint = f" Run a script through its interpreter: python {argv[0]}" if argv[0].endswith(".py") else ""
            raise UsageError(f"The command {argv[0]!r} was not found, or cannot be executed.{hint}")
        self.scripts = [os.path.abspath(word) for word in argv if word.endswith(_SCRIPTS) and os.path.isfile(word)]
        if argv[1:] and argv[1].endswith(".py") and not os.path.isfile(argv[1]):
            raise UsageError(f"The script {argv[1]} does not exist.")

    @property
    def _has_given_changes(self) -> bool:
        return bool(self.options.flags or self.options.env or self.options.cure or self.args)

    @property
    def _may_compare(self) -> bool:
        return wants_comparing(self.compare, self.metric, self.fail_regex)

    @property
    def _keeps_swaps(self) -> bool:
        """Whether the script's own swaps stay as they are, and are no changes."""
        names_a_swap = any("@" in each for exact in self.options.only for each in exact)
        return self._has_given_changes and (not self._may_compare or bool(self.options.only and not names_a_swap))

    def _is_kept(self, swap: str) -> bool:
        return self._keeps_swaps or (self.options.trusts(swap) and not self.options.only)

    def describe(self, worker: Worker) -> Description:
        self.check()
        sys.path[:0] = [*map(os.path.dirname, self.scripts), os.getcwd()]
        events = read_events(worker.scratch / worker.job.needs)[0] if worker.job.needs else []
        found = [] if self._has_given_changes else discovered_flags(events)
        gathered = inventory.gather([], self.options, known={info.id for info, _ in found})
        plans = {info.id: plan for info, plan in found}
        plans |= {change.id: _plan_of(change) for change in gathered.changes if isinstance(change, Flag)}
        traits = CommandTraits(**vars(gathered.traits), plans=plans, steps=self.steps, is_probed=bool(self.steps))
        traits.given = [change.id for change in gathered.changes] + self.args  # type: ignore[union-attr]
        swaps = learn(events, traits, self._may_compare, self._is_kept)
        traits.may_lack_reference = bool(traits.given) and self.compare is None
        traits.calibrates = traits.has_reference and self.options.oracle == "calibrated"
        traits.discovery_counts_as = self._purpose_of_discovery(traits)
        traits.warms_up &= script_words(self.argv) is not None and not (self.options.reference or traits.classes)
        traits.can_end_early = traits.warms_up and traits.has_reference  # one process, and nothing comes after it
        infos = swaps + [info for info, _ in found] + inventory.describe(gathered.changes, None, Path.cwd())
        infos += [ChangeInfo(words, "arg", value=words) for words in dict.fromkeys(self.args)]
        if unprobed := next((each for each in events if isinstance(each, Unprobed)), None):
            worker.reporter.send(Note(f"No swap could be looked for: {unprobed.why}."))
        elif not (infos or traits.stuck or traits.has_reference or self.options.may_lack_changes):
            lack = "The command makes no swap, and sets no Inductor, Dynamo or functorch flag."
            worker.reporter.send(Note(f"{lack} Give changes with --flag, --env or --arg, or try --cure."))
        return Description(infos, Tagged(traits), self.scripts)

    def _purpose_of_discovery(self, traits: CommandTraits) -> str:
        """Returns which trial the first run counts as. It had no reference to go by, and no given change on."""
        if traits.may_lack_reference:
            is_baseline = not (traits.has_reference or traits.swaps or traits.was_cut or traits.steps)
            return "baseline" if is_baseline and self._has_given_changes and not self.options.only else ""
        return "discovery" if traits.has_reference or traits.given or self._has_given_changes else "all"

    def import_along(self, worker: Worker) -> None:
        libraries = imports_as_they_come(worker.scratch / worker.job.needs)
        if script_words(self.argv) and next(libraries, None):  # the first is torch
            from kbisect.workloads.script.probe import Probe

            Probe.watch_in_a_template(None)
            import_while_safe(libraries)

    def warm_up(self, worker: Worker) -> bool:
        from kbisect.workloads.script.probe import Probe

        self._is_warm, traits = True, worker.traits_as(CommandTraits)
        stop = cast(WarmUp, worker.job).stops_before
        libraries = list(itertools.takewhile(lambda name: name != stop, traits.libraries))
        if Probe.watch and not (traits.is_probed and set(Probe.watch.libraries) <= set(libraries)):
            raise RuntimeError("This template has followed the first run further than a trial may begin.")
        if traits.is_probed:
            Probe.watch_in_a_template(traits.watched)
        import_while_safe([*libraries, "torch.fx.experimental.symbolic_shapes"])
        return traits.is_probed  # with no swaps to watch for, the compiler can be warmed up too

    def trial(self, job: RunTrial, worker: Worker) -> Verdict:
        return self._run(worker)[0]

    def interposed(self, job: Interposed, worker: Worker) -> Verdict:
        return self._run(worker)[0]

    def reference(self, worker: Worker) -> str:
        verdict, _ = self._run(worker)
        if verdict.status != Status.PASS:
            raise RuntimeError(f"with its swaps and flags off, and run eagerly, the script fails: {verdict.detail}")
        return "cpu"  # whatever its device, a template that has only imported libraries stays safe

    def calibrate(self, job: Calibrate, worker: Worker) -> Calibration:
        verdict, probed = self._run(worker)
        if verdict.status != Status.PASS:
            raise RuntimeError(verdict.detail)
        return Calibration(has_ties=any(each.has_ties for each in probed))

    def _run(self, worker: Worker) -> tuple[Verdict, list[Probed]]:
        self.check()
        job, folder, reporter, began = worker.job, worker.folder, worker.reporter, time.time()
        traits, is_first = worker.traits_as(CommandTraits), job.leaves.startswith(DISCOVERY)
        events = worker.scratch / job.leaves if is_first else folder / "events"
        flags = {} if is_first else traits.plans
        plan = _trial_plan(job.on, flags)
        plan |= {"discover": is_first, "steering": asdict(job.steering), "folder": str(folder)}
        plan |= {"events": str(events), "dump": str(folder / "dump"), "toolchain": worker.order.toolchain}
        is_compared = self._may_compare if is_first else traits.has_reference or bool(job.focus)
        reporter.phase("run")
        is_probed = is_first or is_compared or traits.is_probed
        plan["compares"] = is_compared and not is_first
        plan |= self._probe_plan(worker, is_first, is_compared) if is_probed else {"order": ""}
        (folder / "plan").write_text(ascii(plan))
        invocation = self._invocation(worker, is_compared)
        if invocation.is_forked and not is_compared:
            _seed_at_random()
        run = CommandRun(invocation, folder, events, self.fail_regex, self.metric, reporter)
        run.wait()
        _raise_own_trouble(run)
        wrote = self._hand_in_files(worker, run.process.view)
        run.process.view.close()
        summaries = [event for event in run.events if isinstance(event, Summary)]
        for summary in summaries:
            paths = [path for path in summary.files if is_local_file(path) and os.path.isfile(path)]
            # One that was edited during the trial may have been read before the edit.
            files = {path: content_hash(path) if os.path.getmtime(path) < began else "edited" for path in paths}
            reporter.send(Imported(files, summary.packages, None if invocation.is_forked else summary.python))
            for package in summary.trackers:
                reporter.send(Note(f"Trials send nothing through {package}. --allow-uploads leaves it on."))
        probed = [event for event in run.events if isinstance(event, Probed)]
        reports = {int(each.rank): each.weights for each in probed if each.weights and each.rank}
        if row := drift(reports, limits.DRIFT):
            reporter.send(Progress(row["change"], Verdict(Status.PASS, sites=[row])))
        arrived = {event.name for event in run.events if isinstance(event, FlagArrived)}
        given = {change: how.name for change, how in flags.items() if not how.discovered}
        astray = {change for change in job.on if change in given and given[change] not in arrived}
        unrun = set(job.on).intersection(traits.swaps).difference(*(each.ran for each in probed))
        is_judged = isinstance(job, RunTrial) and is_compared and not (is_first or job.focus)
        tapes = {each.parent.name for each in worker.reference.glob("*/events")} if is_judged else set()
        verdict = replace(
            judge(run, tapes),
            idle=sorted({*plan["idle"], *astray, *(unrun if isinstance(job, RunTrial) else ())}),
            compile=_sum_of([summary.compile for summary in summaries]),
            wrote=wrote,
            reads=sorted({name for summary in summaries for name in summary.reads}),
        )
        if is_first:
            last = {"passed": verdict.status == Status.PASS, "detail": verdict.detail, "signature": verdict.signature}
            with events.open("a") as file:
                print(json.dumps({"type": "ended", "pid": 0, "time": 0, "rank": None, **last}), file=file)
        return verdict, probed

    def _command(self, worker: Worker) -> tuple[list[str], dict[str, str]]:
        """Returns the words and the variables of the command with the job's changes on."""
        added = [word for argument in self.args if argument in worker.job.on for word in shlex.split(argument)]
        return self.argv + added, worker.job.environment

    def _invocation(self, worker: Worker, is_compared: bool) -> Invocation:
        job, port = worker.job, str(_free_port())
        (trial_dir := worker.folder / "trial").mkdir()

        def filled(text: str, quote: Any = str) -> str:
            return text.replace("{trial_dir}", quote(str(trial_dir))).replace("{port}", port)

        environment = os.environ | {"KBISECT_TRIAL_DIR": str(trial_dir), "MASTER_PORT": port, "PET_MASTER_PORT": port}
        environment |= {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        if "/" not in self.options.allow_writes:  # in its view, the user's own temporary folder is as safe
            environment["TMPDIR"] = str(worker.scratch.parent)
        environment.pop(quirks.TEST_VARIABLE, None)  # kbisect itself may be run by a test
        if environment.pop(OWN_HASH_SEED, "") and not is_compared:
            del environment["PYTHONHASHSEED"]
        words, variables = self._command(worker)
        environment |= {name: filled(value) for name, value in variables.items()}
        environment = booting(environment) | {PLAN_VARIABLE: str(worker.folder / "plan")}
        words = [keeping_boot(filled(word)) for word in words]
        words[0] = os.path.abspath(words[0]) if os.sep in words[0] else words[0]
        own = [str(kept_in)] if (kept_in := job.focus and job.focus.make_folder()) else []
        if isinstance(job, CatchStep):
            remove_tree(job.wanted.folder)
            job.wanted.folder.mkdir(parents=True)
            own.append(str(job.wanted.folder))
        access = Access(
            os.getcwd(),
            self.options.allow_writes,
            shared=[str(worker.scratch), worker.order.toolchain, *own, *caches(environment)],
            private=[str(worker.scratch / CHECKOUTS)],
            named=[environment["TMPDIR"], os.path.expanduser("~"), *(word.rpartition("=")[2] for word in words[1:])],
        )
        reset = self.reset and filled(self.reset, shlex.quote)
        return Invocation(
            words,
            environment,
            access,
            reset,
            is_forked=self._is_warm and not variables and script_words(words) is not None,
        )

    def _hand_in_files(self, worker: Worker, view: View) -> list[WrittenFile]:
        """Sends what the command wrote, the smallest files first, for as long as there is room. Returns their list."""
        places = {path: view.place_of(path) for path in view.written()}
        places = {path.removeprefix(view.access.cwd + os.sep): place for path, place in places.items()}
        own = (path for path in files_under(str(worker.folder / "trial")) if not os.path.islink(path))
        places |= {os.path.join("{trial_dir}", os.path.relpath(path, worker.folder / "trial")): path for path in own}
        room = _KEPT_BYTES_FOR_A_PERSON if self.options.manual else _KEPT_BYTES
        rows, files = [], dict[str, bytes]()
        with suppress(OSError):  # something that the command has left running may still be at work
            for size, name in sorted((os.path.getsize(place), name) for name, place in places.items()):
                if (room := room - size) >= 0 and len(files) < _MOST_KEPT_FILES and os.access(places[name], os.R_OK):
                    files[name] = Path(places[name]).read_bytes()
                rows.append(WrittenFile(path=name, bytes=size, kept=name in files))
        if files:
            worker.reporter.send(Wrote(files))
        return rows[:_MOST_NAMED_FILES]

    def _probe_plan(self, worker: Worker, is_first: bool, is_compared: bool) -> dict[str, Any]:
        job, traits, timeout = worker.job, worker.traits_as(CommandTraits), self.options.timeout
        steps = (self.steps if is_first else traits.steps) or (STEPS_BY_DEFAULT if is_compared else None)
        is_whole = (
            isinstance(job, RunTrial) and job.parts is None and not (job.focus or is_first or job.replay or job.until)
        )
        steps = job.replay.step + 1 if job.replay else steps
        given = ProbeOrder(
            worker.order,
            steps,
            are_steps_given=bool(self.steps or job.replay),
            is_first=is_first,
            keeps_swaps=self._keeps_swaps,
            seeds=is_compared,
            grace_until=(time.time() + timeout / 2 if timeout else math.inf) if is_first and is_compared else 0.0,
            runs_on=is_whole and traits.may_lack_reference and not self.steps,
        )
        (path := worker.folder / "probe").write_bytes(wire.pack(given))
        return {"order": str(path), "kbisect": whereabouts()}


def _raise_own_trouble(run: CommandRun) -> None:
    """Raises what kbisect itself did to a run, or did wrong in it, since that is no verdict on the command."""
    if run.process.trouble:
        raise OwnTrouble(run.process.trouble)
    for event in run.events:
        if isinstance(event, Trouble):
            raise OwnTrouble(event.why, event.is_fault)
        if isinstance(event, Uncaught) and event.is_own and verdict_of(event.chain).status != Status.OUT_OF_MEMORY:
            raise OwnTrouble(own_fault(event.chain), is_fault=True)


def _seed_at_random() -> None:
    """Seeds the generators as a new interpreter does. All forks of a template would otherwise draw the same numbers."""
    import numpy as np
    import torch

    torch.default_generator.seed()
    np.random.seed()


def _plan_of(flag: Flag) -> FlagPlan:
    module, key = module_and_key(flag.dotted_name)
    entry, value = next(iter(flag.value.items())) if flag.is_entry else (None, flag.value)
    return FlagPlan(f"{module}:{key}", entry, ascii(value))


def _trial_plan(changes: list[str], flags: dict[str, FlagPlan]) -> dict[str, Any]:
    """Returns what a trial does to each flag."""
    # A given flag is held when on. A discovered one is left to the script when on, and dropped when off.
    plan: dict[str, Any] = {"held": {}, "dropped": [], "entries": {}, "idle": []}
    on = set(changes)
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
    """Returns a free port, below those that the system may give to any connection before the command has bound it."""
    for port in random.SystemRandom().sample(_PORTS, 100):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise OwnTrouble(f"No port from {_PORTS.start} to {_PORTS.stop} seems to be free.")


def _sum_of(stats: list[CompileStats]) -> CompileStats:
    if not stats:
        return {}
    return {
        "compiles": sum(each["compiles"] for each in stats),
        "graphs": sum(each["graphs"] for each in stats),
        "breaks": sum(each["breaks"] for each in stats),
        "is_cacheable": any(each["is_cacheable"] for each in stats),
        "fallbacks": sorted({why for each in stats for why in each["fallbacks"]}),
    }
