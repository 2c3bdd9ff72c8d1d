"""Everything that must be in place before a trial can run: workers, the list of changes and the reference."""

import copy
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kbisect.bits import members
from kbisect.engine import origins, timeouts
from kbisect.engine.conclusion import name_some
from kbisect.engine.events import Event, Note, Output, Preparing
from kbisect.engine.freshness import Freshness, digest
from kbisect.errors import KbisectError, UsageError, did_you_mean
from kbisect.hunt.changes import ChangeInfo
from kbisect.hunt.frames import blamed_frame
from kbisect.hunt.plain import from_plain, to_plain
from kbisect.hunt.trial import Status
from kbisect.runner.local import Hooks, LocalRunner
from kbisect.runner.task import Limit, Task
from kbisect.search.model import Request
from kbisect.session.logs import HEAD_BYTES, LogWriter
from kbisect.session.session import Session
from kbisect.wire import Message

_TRIES_WHEN_LOST = 3


class Bench:
    def __init__(self, session: Session, emit: Callable[[Event], None], waiting: Callable[[], None]) -> None:
        self.session, self._emit, self._waiting = session, emit, waiting
        self.runner: LocalRunner | None = None
        self._freshness: Freshness | None = None
        self._said: set[str] = set()
        self._references: set[str] = set()
        self._log: LogWriter | None = None
        self._declared: list[str] = []
        self.discovery: tuple[Task, bytes] | None = None  # a run of the command, and its output, yet to be recorded

    @property
    def freshness(self) -> Freshness:
        if self._freshness is None:
            root = Path(origins.locate(self.session)["path"]).parent
            self._freshness = Freshness(root, self.session.state.options)
        return self._freshness

    @property
    def chosen_timeout(self) -> float | None:
        return self.session.state.options.timeout or self.session.state.traits.get("timeout")

    def note(self, text: str) -> None:
        """Said once."""
        if text not in self._said:
            self._said.add(text)
            if text not in self.session.history.notes:
                self.session.record("note", text=text)
            self._emit(Note(text))

    def load(self) -> LocalRunner:
        if self.runner is None:
            source = origins.locate(self.session)
            hooks = Hooks(
                self.note,
                self._status,
                self._output,
                self.freshness.saw_file,
                self.freshness.saw_modules,
                self._waiting,
            )
            spec = {"source": source, "options": to_plain(self.session.state.options)}
            self._log = LogWriter(self.session.log_path("loading"))
            self.runner = LocalRunner(spec, source["cwd"], hooks)
            try:
                self._describe(self.runner)
            except BaseException:
                self.unload()
                raise
            finally:
                self._status("")
        return self.runner

    def unload(self) -> None:
        if self.runner:
            self.runner.close()
            self.freshness.forget()
        self.runner, self._references = None, set()
        if self._log:
            self._log.close()
            self._log = None

    def prepare_reference(self, on: int, in_flight: list[int]) -> Task | None:
        """Returns the task that failed, if the untouched model does not run or does not repeat itself."""
        subject = self._subject(on)
        if not self.session.state.traits["has_reference"] or subject in self._references:
            return None
        for unused in self._references - set(map(self._subject, in_flight)):
            shutil.rmtree(self._about(unused)["reference"], ignore_errors=True)
            self._references.remove(unused)
        try:
            failed = self._compute_reference(subject)
        finally:
            self._status("")
        if failed is None:
            self._references.add(subject)
        elif subject and failed.verdict:
            detail = f"The problem itself fails: {failed.verdict.detail}"
            failed.verdict = replace(failed.verdict, status=Status.INVALID, detail=detail)
        return failed

    def _compute_reference(self, subject: str) -> Task | None:
        traits, about = self.session.state.traits, self._about(subject)
        limit = timeouts.preparation_limit(self.chosen_timeout)
        self._status("Computing the reference" + (f" for {Path(subject).stem}" if subject else ""))
        task = self._run({"do": "reference", **about}, limit, refusal_is_fatal=not subject)
        if task.verdict:
            return task
        if task.answer["device"] != "cpu":
            self.load().warms_up = False
        if traits["calibrates"]:
            self._status("Calibrating against float64")
            self._calibrate(about)
        # In an eager hunt the baseline is the reference's second run. Otherwise that takes a run of its own.
        if traits["compiles"] or subject:
            again = self._run({"do": "trial", "on": [], "parts": [], **about}, limit)
            return again if again.verdict and again.verdict.status != Status.PASS else None
        return None

    def _subject(self, on: int) -> str:
        """Which reference judges this set: a hunt has one, and each KernelBench problem has its own."""
        if self.session.state.source["kind"] != "solutions":
            return ""
        return self.session.state.changes[max(0, on.bit_length() - 1)].target

    def _about(self, subject: str) -> Message:
        return {"subject": subject, "reference": str(self.load().scratch / f"reference-{digest(subject)}")}

    def task(self, request: Request, limit: Limit, on_output: Callable[[bytes], None]) -> Task:
        changes = [self.session.state.changes[index] for index in members(request.on)]
        rank = {change: place for place, change in enumerate(self._declared)}
        variables = sorted((change for change in changes if change.kind == "env"), key=lambda change: rank[change.id])
        environment = {change.target: change.value for change in variables}
        question, _, subject = request.variant.partition("=")
        job: Message = {
            "do": "trial",
            "on": [change.id for change in changes],
            **self._about(self._subject(request.on)),
        }
        job["untouched"] = {name: os.environ.get(name) for name in environment}
        job |= {"stage": subject if question == "stage" else ""} | (
            {"parts": subject.split()} if question == "parts" else {}
        )
        if self.session.state.source["kind"] != "command":
            return Task(job, limit, on_output, environment, request.clean)
        # A command starts its own interpreter anyway, so its variables need no template of their own.
        job |= {
            "environment": environment,
            "variables": list(environment),
            "plans": self.session.state.traits.get("plans", {}),
        }
        if not self.session.history.trials:
            job["leave_alone"] = [self.session.folder.parent.stat().st_ino, *_own_streams()]
        return Task(job, limit, on_output, clean=request.clean)

    def record_fingerprint(self) -> str:
        """Of what the workers have loaded so far."""
        parts = self.freshness.loaded
        if (name := digest(parts)) not in self.session.history.fingerprints:
            self.session.record("fingerprint", id=name, parts=copy.deepcopy(parts))
        return name

    def review_results(self) -> None:
        """Decide anew which recorded results still hold, and say what changed."""
        history, keep = self.session.history, self.session.state.options.keep_results
        outdated: set[str] = set()
        kept: set[str] = set()
        changed: dict[str, None] = {}
        for name, parts in history.fingerprints.items():
            if differences := self.freshness.differences(parts):
                # Vouching for old results covers the sources as they are now, and no later edit.
                voucher = f"{name}:{digest(self.freshness.present_state(parts))}"
                kept |= {voucher} if keep or voucher in history.kept else set()
                outdated |= set() if voucher in kept else {name}
                if voucher not in history.kept and (name not in history.outdated or keep):
                    changed |= dict.fromkeys(differences)
        if (outdated, kept) != (history.outdated, history.kept):
            self.session.record("outdated", fingerprints=sorted(outdated), kept=sorted(kept))
        if changed:
            fate = "still count, as you asked" if keep else "are kept as hints only (--keep-results makes them count)"
            last = max(history.trials, default=0)
            self.note(f"Changed since trial {last}: {name_some(list(changed))}. Earlier results {fate}.")

    def _describe(self, runner: LocalRunner) -> None:
        job = {"do": "describe", "discovery": str(runner.scratch / "discovery")}
        task = self._run(job, timeouts.preparation_limit(None))
        if task.answer.get("discovers"):
            if self._remembers_discovery():
                self._declared = [change.id for change in self.session.state.changes]
                return
            self._discover(job["discovery"])
            task = self._run(job, timeouts.preparation_limit(None))
            if not task.answer["changes"] and not task.verdict:
                self.note(
                    "The command sets no Inductor, Dynamo or functorch flag. "
                    "Give changes with --flag, --env or --arg, or try --cure."
                )
        if verdict := task.verdict:
            frame = blamed_frame(verdict.frames)
            place = f"\n  {frame.path}, line {frame.line}: {frame.source}" if frame else ""
            doing = "Loading the hunt" if task.phase == "load" else "Building the model"
            raise UsageError(f"{doing} failed: {verdict.detail}{place}\nMend that and run again.")
        state = self.session.state
        found = {change["id"]: from_plain(ChangeInfo, change) for change in task.answer["changes"]}
        self._declared = list(found)
        known = [found.pop(change.id, replace(change, present=False)) for change in state.changes]
        for path in task.answer["watch"]:
            self.freshness.saw_file(path)
        meanings = task.answer["traits"]["meanings"]
        for typed in {typed for exact in state.options.only for typed in exact} - {*self._declared, *meanings}:
            raise UsageError(f"The hunt has no change {typed!r}.{did_you_mean(typed, self._declared)}")
        state.changes, state.traits = [*known, *found.values()], task.answer["traits"]
        state.fingerprint = copy.deepcopy(self.freshness.loaded)
        self.session.save_state()
        runner.warms_up = state.traits["warms_up"]

    def _remembers_discovery(self) -> bool:
        fingerprint = self.session.state.fingerprint
        if not fingerprint or self.freshness.differences(fingerprint):
            return False
        self.freshness.loaded = copy.deepcopy(fingerprint)
        return True

    def _discover(self, events: str) -> None:
        """Run the command as it is, and see which flags it sets. That is a trial too: the one with everything on."""
        self._status("Running the command to see which flags it sets")
        output = bytearray()

        def keep(data: bytes) -> None:
            output.extend(data)
            del output[:-HEAD_BYTES]
            self._output(data)

        task = self.task(Request(0, "all", clean=True), timeouts.trial_limit(self.chosen_timeout, None, False), keep)
        task.job |= {"discovery": events, "plans": {}}
        self.discovery = (self.load().run(task), bytes(output))

    def _calibrate(self, about: Message) -> None:
        limit = timeouts.preparation_limit(self.chosen_timeout, in_float64=True)
        task = self._run({"do": "calibrate", "whole": False, **about}, limit)
        if task.verdict and task.verdict.status == "exception":
            task = self._run({"do": "calibrate", "whole": True, **about}, limit)
        model = f"The model of {Path(about['subject']).stem}" if about["subject"] else "The model"
        if task.verdict:
            self.note(f"{model} does not run in float64 ({task.verdict.detail}), so tolerances go by dtype alone.")
        elif failed := task.answer["failed"]:
            self.note(
                f"Float64 gave another result for {name_some(failed)}, so the tolerance there goes by dtype alone."
            )

    def _run(self, job: Message, limit: Limit, refusal_is_fatal: bool = True) -> Task:
        runner = self.load()
        for _ in range(_TRIES_WHEN_LOST):
            task = runner.run(Task({**self._about(""), **job}, limit, self._output))
            if refusal_is_fatal and (refusal := task.answer.get("refusal")):
                frame = blamed_frame(task.verdict.frames) if task.verdict else None
                raise UsageError(refusal + (f"\n  {frame.path}, line {frame.line}" if frame and frame.mine else ""))
            if not task.lost:
                return task
        raise KbisectError(f"The worker keeps dying before it can answer. See {self.session.log_path('loading')}.")

    def _status(self, text: str) -> None:
        self._emit(Preparing(text))

    def _output(self, data: bytes) -> None:
        if self._log:
            self._log.write(data)
        self._emit(Output(None, data))


def _own_streams() -> list[int]:
    """The inodes of kbisect's own output, which may have been sent to a file beside the command."""
    inodes = []
    for descriptor in (1, 2):
        with suppress(OSError):
            inodes.append(os.fstat(descriptor).st_ino)
    return inodes
