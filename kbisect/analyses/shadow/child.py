"""Running the model once, with each swapped function judged call by call against the original.

Each verdict goes to kbisect as it is reached, so nothing is kept here, and a crash loses none of them.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from kbisect.analyses.shadow.autotune import judge_configs
from kbisect.changes.applying import Function
from kbisect.execution.calls import PLAIN_MARGIN, Call
from kbisect.execution.screening import screen
from kbisect.execution.swapping import Swapping
from kbisect.instrument.errors import chain_of
from kbisect.model.failures import verdict_of
from kbisect.model.rows import SiteRow
from kbisect.model.trial import SIDE_EFFECT, Status, Verdict
from kbisect.oracle.choices import intercepting
from kbisect.oracle.following import PartedError
from kbisect.oracle.leaves import flatten
from kbisect.process.jobs import Worker
from kbisect.process.messages import Progress

# A function serves every layer, whereas a module that is called again is mostly in a loop.
_MOST_ALIKE_CALLS_OF_A_MODULE, _MOST_CALLS = 4, 256
# One call has few roundings to average over, and a site that is called wrong may have no trial behind it.
_SLACK = 2.0


class StopRun(PartedError):
    """Ends the run, past any `except Exception` in the model."""


class Shadow:
    """The model goes on with the original's results, so that one wrong site does not make the next look wrong."""

    follows_replacement, screens = False, True

    slack = _SLACK

    def __init__(self, worker: Worker, has_backward: bool) -> None:
        loaded = worker.workload_as(Swapping)
        self.criteria, self.reporter = replace(loaded.criteria, slack=self.slack), worker.reporter
        self.has_backward, self._picks = has_backward or loaded.judges_gradients, loaded.picks
        self.model: Any = None
        self._rows: dict[str, SiteRow] = {}
        self._first_bad: Verdict | None = None
        self._alike: dict[object, int] = defaultdict(int)
        self._swept: set[str] = set()  # the kernels whose autotuning configs have been judged
        self._plain: set[str] = set()  # those whose latest call was plainly right, so that the next is screened
        self._calls = 0
        self._is_judging = self._has_begun = False

    @property
    def verdict(self) -> Verdict:
        judged = sum(row["status"] != Status.INVALID for row in self._rows.values())
        return self._first_bad or Verdict(Status.PASS, f"no site is wrong by itself, of {judged} judged")

    @contextmanager
    def running(self, lifted: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
        self.lifted, self._has_begun = lifted, True
        with intercepting(), suppress(StopRun):
            yield

    def interpose(self, change_id: str, original: Function, replacement: Function) -> Function:
        def site(*args: Any, **kwargs: Any) -> Any:
            if self._is_judging or not self._has_begun:
                return original(*args, **kwargs)
            self._is_judging = True
            try:
                self._meet(change_id, self._call(original, replacement, args, kwargs))
            finally:
                self._is_judging = False
            if self.reporter.current_phase != "run":
                self.reporter.phase("run")
            return (replacement if self.follows_replacement else original)(*args, **kwargs)

        return site

    def _call(self, original: Function, replacement: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        call = Call.met(original, replacement, args, kwargs, self.has_backward)
        if call.module is not None and call.module is self.model:
            call.picks = self._picks
        return call

    def _meet(self, change_id: str, call: Call) -> None:
        self._calls += 1
        row = self._rows.setdefault(
            change_id, with_outcome(SiteRow(change=change_id, calls=0, status=""), Verdict(Status.INVALID))
        )
        if _is_settled(row) or not self._is_due(change_id, call, shapes := shapes_of(call)):
            return
        row["calls"] += 1
        this = row | {"call": self._calls, "inputs": shapes}
        verdict = self._judge(call, this.copy())
        if _badness(this := with_outcome(this, verdict)) >= _badness(row):
            row = self._rows[change_id] = this
        self.report(row)
        if _is_settled(row) and self._first_bad is None:
            self._first_bad = replace(verdict, detail=f"first bad call, at {change_id}: {verdict.detail}")
        if "device fault" in verdict.signature:
            raise StopRun  # every later call would fail too
        if _is_settled(row) and "triton" in sys.modules and (kernel := change_id.partition("@")[0]) not in self._swept:
            self._swept.add(kernel)
            self.report(row | {"configs": judge_configs(call, self.criteria)})

    def _judge(self, call: Call, row: SiteRow) -> Verdict:
        def enter(phase: str) -> None:
            self.reporter.phase(phase)
            self.report(row, is_running=phase == "run")

        kernel, margin, output = row["change"].partition("@")[0], None, None
        if kernel in self._plain:
            try:
                margin, output = screen(call, self.criteria, lambda: self.report(row, is_running=True))
            except Exception as error:
                return verdict_of(chain_of(error))
        if margin is not None:
            return Verdict(Status.PASS, margin=margin)
        verdict = call.judge(self.criteria, enter, earlier=output)
        is_plain = verdict.status == Status.PASS and verdict.margin is not None and verdict.margin <= PLAIN_MARGIN
        (self._plain.add if is_plain and self.screens else self._plain.discard)(kernel)
        return verdict

    def report(self, row: SiteRow, is_running: bool = False, key: str = "") -> None:
        self.reporter.send(
            Progress(key or row["change"], Verdict(Status.PASS, sites=[row]), "the replacement" * is_running)
        )

    def _is_due(self, change_id: str, call: Call, shapes: object) -> bool:
        """Calls with a backward pass are counted apart, or an evaluation before the training would use all up."""
        site = (change_id, call.backward)
        if call.module is not None:
            self._alike[likeness := (site, id(call.module), str(shapes))] += 1
            if self._alike[likeness] > _MOST_ALIKE_CALLS_OF_A_MODULE:
                return False
        self._alike[site] += 1
        return self._alike[site] <= _MOST_CALLS


def with_outcome(row: SiteRow, verdict: Verdict) -> SiteRow:
    return row | {
        "status": verdict.status,
        "margin": verdict.margin,
        "detail": verdict.detail,
        "signature": verdict.signature,
    }


def shapes_of(call: Call) -> dict[str, list[int]]:
    inputs = flatten(call.args, "input") | flatten(call.kwargs, "input")
    return {name: list(leaf.shape) for name, leaf in inputs.items() if isinstance(leaf, torch.Tensor)}


def _is_settled(row: SiteRow) -> bool:
    return Status(row["status"]).failed and row["signature"] != SIDE_EFFECT


def _badness(row: SiteRow) -> tuple[int, float]:
    status = Status(row["status"])
    return (2 + _is_settled(row) if status.failed else status == Status.PASS), row["margin"] or 0.0
