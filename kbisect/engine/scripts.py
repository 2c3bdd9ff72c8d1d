"""Having workers write the scripts that might serve as a finding's repro. Nothing is written to the session."""

import ast
import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from kbisect.analyses.shadow.parent import rows_of
from kbisect.analyses.shrink.parent import capture_of, caught_in
from kbisect.engine import origins, timeouts
from kbisect.engine.conclusion import settings_as_lines
from kbisect.engine.tasks import options_for_workers, task_for
from kbisect.engine.view import JournalView
from kbisect.model.result import Finding
from kbisect.model.trial import Status
from kbisect.process.local import LocalRunner
from kbisect.process.runner import Hooks
from kbisect.search.model import Request
from kbisect.session.session import Session
from kbisect.wire import Message

# Plain PyTorch has one tolerance for all outputs. It is put this far under the error seen, and over the oracle's limit.
_ROOM = 5.0


@dataclass
class Script:
    text: str
    tensors: Path | None
    status: Status  # how it should fail
    detail: str
    needs: str
    control: str | None = None  # a script like it, which must pass


def scripts_for(session: Session, finding: Finding) -> Iterator[Script]:
    """The leanest first. Each one's tensors last until the next is asked for."""
    source = origins.locate(session)
    if (
        source["kind"] in ("command", "solutions", "cuda")
        or finding.kind == "cumulative"
        or (finding.failure_rate or 1) < 1
    ):
        return
    view = JournalView(session)
    view.update()
    spec = {"source": source, "options": options_for_workers(session.state.options)}
    with closing(LocalRunner(spec, source["cwd"], Hooks())) as runner:
        writer = _Writer(view, finding, runner)
        yield from writer.of_the_call()
        yield from writer.of_the_model(source["cwd"])


class _Writer:
    def __init__(self, view: JournalView, finding: Finding, runner: LocalRunner) -> None:
        self.view, self.session, self.finding, self.runner = view, view.session, finding, runner
        self.shrunk = finding.shrunk or {}
        self.witness = self.session.history.trials[finding.witness or 0]
        self.on = view.problem.pinned | (0 if finding.kind == "cure" else self.session.mask(finding.changes))
        self.limit = timeouts.trial_limit(self.witness.timeout, None, False)

    def of_the_call(self) -> Iterator[Script]:
        if (capture := capture_of(self.view, self.finding, self.shrunk.get("sizes", {}))) is None:
            return
        task = self.runner.run(task_for(self.session, capture, self.runner.scratch, self.limit, lambda _: None))
        rows = rows_of(task.progress, task.verdict) if task.verdict else []
        if (caught := caught_in(rows, self.finding.status)) is None:
            return
        shown = self.shrunk if self.shrunk.get("change") == caught["change"] else caught
        fields = {
            "do": "call_scripts",
            "variation": shown.get("variation", {}),
            "signature": shown.get("signature", ""),
        }
        for script in self._ask(capture, fields):
            needs = "torch and the kernel's own file" if script["stands_in"] else "the kernel and the model's classes"
            yield Script(script["text"], Path(script["tensors"]), Status(shown["status"]), shown["detail"], needs)

    def of_the_model(self, cwd: str | None) -> Iterator[Script]:
        used = self.on | self.session.mask(self.finding.changes)
        changes = [change for place, change in enumerate(self.session.state.changes) if used >> place & 1]
        verdict = self.witness.verdict
        are_literal = all(
            change.kind == "env" or (change.kind == "flag" and _is_literal(change.value)) for change in changes
        )
        if not are_literal or verdict.status in (Status.SLOW, Status.OUT_OF_MEMORY, Status.WRONG_GRADIENT):
            return
        error = verdict.mismatch.get("max_abs_error", 0)
        if verdict.status == Status.WRONG_RESULT and not (error and _ROOM**2 < (verdict.margin or 0) < math.inf):
            return
        fields = {"do": "model_scripts", "cwd": cwd, "atol": error / _ROOM if error else math.inf}
        fields["sizes"] = {} if error else self.shrunk.get("sizes", {})
        # What must pass: the same script without a culprit's flags, or with a cure's.
        other = self.on ^ self.session.mask(self.finding.changes)
        controls, scripts = (self._ask(Request(on, ""), fields) for on in (other, self.on))
        for script, control in zip(scripts, controls, strict=False):
            yield Script(script["text"], None, verdict.status, verdict.detail, "the hunt file", control["text"])

    def _ask(self, request: Request, fields: Message) -> list[Message]:
        lines = settings_as_lines(self.session, request.on)
        variables = [line for line in lines if line == "import os" or line.startswith("os.environ")]
        hang = ["import faulthandler", f"faulthandler.dump_traceback_later({self.limit.seconds:.0f} + 1, exit=True)"]
        task = task_for(self.session, request, self.runner.scratch, timeouts.preparation_limit(None), lambda _: None)
        task.job |= {
            "before_torch": variables,
            "after_torch": [line for line in lines if line not in variables],
            "before_call": hang if self.finding.status == Status.TIMEOUT else [],
            **fields,
        }
        return self.runner.run(task).answer.get("scripts", [])  # type: ignore[no-any-return]


def _is_literal(text: str) -> bool:
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return False
    return True
