"""What must be in place before a trial can run: workers, and the list of changes."""

import copy
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from kbisect.engine import origins, timeouts
from kbisect.engine.conclusion import name_some
from kbisect.engine.events import Event, Note, Output, Preparing
from kbisect.engine.fingerprints import WORKERS, Fingerprinter, digest
from kbisect.engine.references import References
from kbisect.engine.tasks import call_path, options_for_workers, task_for
from kbisect.errors import KbisectError, UsageError, did_you_mean
from kbisect.model.changes import ChangeInfo
from kbisect.model.frames import blamed_frame
from kbisect.model.plain import from_plain
from kbisect.process.local import LocalRunner
from kbisect.process.runner import Hooks, Runner
from kbisect.process.task import Limit, Task
from kbisect.search.model import Request
from kbisect.session.logs import HEAD_BYTES, LogWriter
from kbisect.session.session import Session
from kbisect.wire import Message

_TRIES_WHEN_LOST = 3


class Workers:
    def __init__(self, session: Session, emit: Callable[[Event], None], waiting: Callable[[], None]) -> None:
        self.session, self._emit, self._waiting = session, emit, waiting
        self.runner: Runner | None = None
        self._freshness: Fingerprinter | None = None
        self._said: set[str] = set()
        self.references = References(self)
        self._log: LogWriter | None = None
        self.discovery: tuple[Task, bytes] | None = None  # a run of the command, and its output, yet to be recorded

    @property
    def fingerprinter(self) -> Fingerprinter:
        if self._freshness is None:
            root = Path(origins.locate(self.session)["path"]).parent
            self._freshness = Fingerprinter(root, self.session.state.options)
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

    def load(self) -> Runner:
        if self.runner is None:
            source = origins.locate(self.session)
            hooks = Hooks(
                self.note,
                self.status,
                self._output,
                self.fingerprinter.saw_file,
                self.fingerprinter.saw_modules,
                self._waiting,
            )
            spec = {"source": source, "options": options_for_workers(self.session.state.options)}
            self._log = LogWriter(self.session.log_path("loading"))
            try:
                self.runner = self._new_runner(spec, hooks)
                self.fingerprinter.saw_machine(self.runner.machine)
                self._describe(self.runner)
            except BaseException:
                self.unload()
                raise
            finally:
                self.status("")
        return self.runner

    def _new_runner(self, spec: Message, hooks: Hooks) -> Runner:
        state, cwd = self.session.state, spec["source"]["cwd"]
        if not state.options.ray:
            return LocalRunner(spec, cwd, hooks)
        from kbisect.process.cluster.runner import ClusterRunner  # late, for the sake of the first frame

        return ClusterRunner(spec, cwd, hooks, used_before=state.fingerprint.get("settings", {}).get(WORKERS))

    def unload(self) -> None:
        if self.runner:
            self.runner.close()
            self.fingerprinter.forget()
        self.runner, self.references = None, References(self)
        if self._log:
            self._log.close()
            self._log = None

    def task(self, request: Request, limit: Limit, on_output: Callable[[bytes], None]) -> Task:
        task = task_for(self.session, request, self.load().scratch, limit, on_output)
        task.job |= self.references.about(request)
        return task

    def has_call(self, capture: Request) -> bool:
        """A captured call lives in the scratch folder, and no longer than the workers."""
        return self.runner is not None and self.runner.has(call_path(self.runner.scratch, capture))

    def record_fingerprint(self) -> str:
        """Of what the workers have loaded so far."""
        parts = self.fingerprinter.loaded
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
            if differences := self.fingerprinter.differences(parts):
                # Vouching for old results covers the sources as they are now, and no later edit.
                voucher = f"{name}:{digest(self.fingerprinter.present_state(parts))}"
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

    def _describe(self, runner: Runner) -> None:
        job = {"do": "describe", "discovery": str(runner.scratch / "discovery")}
        task = self.run(job, timeouts.preparation_limit(None))
        if task.answer.get("discovers"):
            if self._remembers_discovery():
                return
            self._discover(job["discovery"])
            task = self.run(job, timeouts.preparation_limit(None))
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
        declared = list(found)
        variables = [change.id for change in found.values() if change.kind == "env"]  # the later wins
        known = [found.pop(change.id, replace(change, present=False)) for change in state.changes]
        for path in task.answer["watch"]:
            self.fingerprinter.saw_file(path)
        meanings = task.answer["traits"]["meanings"]
        for typed in {typed for exact in state.options.only for typed in exact} - {*declared, *meanings}:
            raise UsageError(f"The hunt has no change {typed!r}.{did_you_mean(typed, declared)}")
        state.changes, state.traits = [*known, *found.values()], task.answer["traits"] | {"variables": variables}
        state.fingerprint = copy.deepcopy(self.fingerprinter.loaded)
        self.session.save_state()
        runner.warms_up = state.traits["warms_up"]

    def _remembers_discovery(self) -> bool:
        fingerprint = self.session.state.fingerprint
        if not fingerprint or self.fingerprinter.differences(fingerprint):
            return False
        self.fingerprinter.loaded = copy.deepcopy(fingerprint)
        return True

    def _discover(self, events: str) -> None:
        """Run the command as it is, and see which flags it sets. That is a trial too: the one with everything on."""
        self.status("Running the command to see which flags it sets")
        output = bytearray()

        def keep(data: bytes) -> None:
            output.extend(data)
            del output[:-HEAD_BYTES]
            self._output(data)

        task = self.task(Request(0, "all", clean=True), timeouts.trial_limit(self.chosen_timeout, None, False), keep)
        task.job |= {"discovery": events, "plans": {}}
        self.discovery = (self.load().run(task), bytes(output))

    def run(self, job: Message, limit: Limit, refusal_is_fatal: bool = True) -> Task:
        runner = self.load()
        for _ in range(_TRIES_WHEN_LOST):
            task = runner.run(Task({**self.references.about(Request(0, "")), **job}, limit, self._output))
            if refusal_is_fatal and (refusal := task.answer.get("refusal")):
                frame = blamed_frame(task.verdict.frames) if task.verdict else None
                raise UsageError(refusal + (f"\n  {frame.path}, line {frame.line}" if frame and frame.mine else ""))
            if not task.lost:
                return task
        raise KbisectError(f"The worker keeps dying before it can answer. See {self.session.log_path('loading')}.")

    def status(self, text: str) -> None:
        self._emit(Preparing(text))

    def _output(self, data: bytes) -> None:
        if self._log:
            self._log.write(data)
        self._emit(Output(None, data))
