"""Running the model once, with each swapped function judged call by call against the original.

Each verdict goes to kbisect as it is reached, so a crash loses none of them.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from kbisect.changes.swaps import Function
from kbisect.changes.wrappers import place_of
from kbisect.execution.calls import Call, not_judged, screen
from kbisect.execution.checks import odd_layout
from kbisect.execution.pending import PendingCalls, copy_of
from kbisect.execution.tuning import each_config
from kbisect.execution.unsharded import is_a_rank
from kbisect.execution.workload import SwapWorkload
from kbisect.instrument import internals
from kbisect.instrument.errors import chain_of
from kbisect.instrument.patches import Scope, patch
from kbisect.model.changes import kernel_name
from kbisect.model.failures import verdict_of
from kbisect.model.trial import SIDE_EFFECT, Cause, ConfigRow, SiteRow, Status, Verdict
from kbisect.oracle import limits
from kbisect.oracle.choices import intercepting
from kbisect.oracle.guards import CollectiveError
from kbisect.oracle.heads import StopRun
from kbisect.oracle.layouts import layout_in_words
from kbisect.oracle.leaves import flatten
from kbisect.oracle.reference import ErrorProfile
from kbisect.oracle.tolerance import Criteria
from kbisect.process.jobs import Worker
from kbisect.process.messages import Progress


class Shadow:
    """The judge at each site. The model gets the original's results, so a wrong site cannot make the next look so."""

    follows_replacement, screens, slack = False, True, limits.SITE_SLACK

    def __init__(self, worker: Worker, has_backward: bool) -> None:
        loaded = worker.workload_as(SwapWorkload)
        self.criteria, self.reporter = replace(loaded.criteria, slack=self.slack), worker.reporter
        self.has_backward, self._picks = has_backward or loaded.judges_gradients, loaded.picks
        self.model: Any = None
        self._rows: dict[str, SiteRow] = {}
        self._first_bad: Verdict | None = None
        self._alike: dict[object, int] = defaultdict(int)
        self._in_forward: set[object] = set()  # the sites that have been called outside a backward pass
        self._swept: set[str] = set()  # the kernels whose autotuning configs have been judged
        self._plain: set[str] = set()  # those whose latest call was plainly right, so that the next is screened
        self._errors: dict[object, ErrorProfile] = defaultdict(ErrorProfile)  # the original's, by site
        self._calls = 0
        self._is_judging = self._has_begun = False
        self._pending, self._awaited = PendingCalls(), set[object]()

    @property
    def verdict(self) -> Verdict:
        if self._has_begun:
            with suppress(StopRun), self._judging():
                self._pending.flush()
        judged = sum(row["status"] != Status.INVALID for row in self._rows.values())
        return self._first_bad or Verdict(Status.PASS, f"no site is wrong by itself, of {judged} judged")

    @contextmanager
    def running(self, lifted: Scope, aside: Scope) -> Iterator[None]:
        self.lifted, self._aside, self._has_begun = lifted, aside, True
        with intercepting(), suppress(StopRun):
            yield

    def interpose(self, change_id: str, original: Function, replacement: Function) -> Function:
        # A kernel behind an adapter is compared on its own arguments, so that its repro needs no adapter.
        if adapted := getattr(replacement, "adapted", None):
            return cast(Function, adapted.around(self.interpose(change_id, adapted.reference, adapted.kernel)))

        def site(*args: Any, **kwargs: Any) -> Any:
            if self._is_judging or not self._has_begun:
                return original(*args, **kwargs)
            with self._judging():
                if self._pending.is_due:
                    self._pending.flush()
                held = self._meet(change_id, Call.met(original, replacement, args, kwargs, self.has_backward))
            if self.reporter.current_phase != "run":
                self.reporter.phase("run")
            output = (replacement if self.follows_replacement else original)(*args, **kwargs)
            if held:
                self._pending.add(held, output, partial(self._meet_again, change_id))
            return output

        return site

    @contextmanager
    def _judging(self) -> Iterator[None]:
        with patch(self, "_is_judging", True), self._aside():
            yield

    def _meet(self, change_id: str, call: Call) -> Call | None:
        """Judges a call if it is due. Returns a copy of it, if its real incoming gradients are yet to be seen."""
        if call.module is not None and call.module is self.model:
            call.picks = self._picks
        self._calls += 1
        unjudged = with_outcome(SiteRow(change=change_id, calls=0, status=""), Verdict(Status.INVALID))
        row = self._rows.setdefault(change_id, unjudged)
        if _is_settled(row) or not self._is_due(change_id, call, shapes := shapes_of(call)):
            return None
        row["calls"] += 1
        likeness = (change_id, call.module, str(shapes))
        try:
            with self.lifted() if is_a_rank() else nullcontext():  # a copy of a module must hold no switch
                call = call.alone()
        except CollectiveError as error:
            self.report(row if row["status"] == Status.PASS else with_outcome(row, not_judged(str(error))))
            return None
        self._record(change_id, call)
        if not call.backward or call.picks or likeness in self._awaited or not self._pending.has_room_for(call):
            return None
        self._awaited.add(likeness)
        return copy_of(call)

    def _meet_again(self, change_id: str, call: Call) -> None:
        """Judges a call once more, if a gradient came to it that was not contiguous."""
        if any(map(layout_in_words, call.incoming.values())) and not _is_settled(self._rows[change_id]):
            self._record(change_id, call)

    def _record(self, change_id: str, call: Call) -> None:
        row = self._rows[change_id]
        this = row | {"call": self._calls, "inputs": shapes_of(call)}
        verdict = self._judge(call, this.copy())
        if call.incoming and verdict.status.failed:
            verdict.detail = f"with {odd_layout(replace(call, args=(), kwargs={}))}: {verdict.detail}"
        if verdict.status.failed and verdict.cause != Cause.DEVICE_FAULT:
            backward = call.backward_function() if verdict.status == Status.WRONG_GRADIENT else None
            this |= {"defined_at": place_of(backward), "original_at": place_of(call.original)}
        if _badness(this := with_outcome(this, verdict)) >= _badness(row):
            row = self._rows[change_id] = this
        self.report(row)
        if _is_settled(row) and self._first_bad is None:
            self._first_bad = replace(verdict, detail=f"first bad call, at {change_id}: {verdict.detail}")
        if verdict.cause == Cause.DEVICE_FAULT:
            raise StopRun  # every later call would fail too
        if _is_settled(row) and (kernel := kernel_name(change_id)) not in self._swept:
            self._swept.add(kernel)
            if configs := judge_configs(call, self.criteria):
                self.report(row | {"configs": configs})

    def _judge(self, call: Call, row: SiteRow) -> Verdict:
        def enter(phase: str) -> None:
            self.reporter.phase(phase)
            self.report(row, is_running=phase == "run")

        kernel, margin, output = kernel_name(row["change"]), None, None
        if kernel in self._plain:
            try:
                margin, output = screen(call, self.criteria, lambda: self.report(row, is_running=True))
            except Exception as error:
                return verdict_of(chain_of(error))
        if margin is not None:
            return Verdict(Status.PASS, margin=margin)
        verdict = call.judge(self.criteria, enter, earlier=output, usual=self._errors[row["change"], call.backward])
        is_clear = verdict.margin is not None and verdict.margin <= limits.PLAIN_MARGIN
        if self.screens and verdict.status == Status.PASS and is_clear:
            self._plain.add(kernel)
        else:
            self._plain.discard(kernel)
        return verdict

    def report(self, row: SiteRow, is_running: bool = False, key: str = "") -> None:
        running = "the replacement" if is_running else ""
        self.reporter.send(Progress(key or row["change"], Verdict(Status.PASS, sites=[row]), running))

    def _is_due(self, change_id: str, call: Call, shapes: object) -> bool:
        """Counts a call, and returns whether it is among the few of its site that are judged."""
        # Calls with a backward pass are counted apart, or an evaluation before the training would use all up.
        site = (change_id, call.backward)
        likeness = (site, id(call.module), str(shapes))
        if self._alike[likeness] and internals.backward_task() >= 0 and site in self._in_forward:
            return False  # a checkpoint repeats a call that has been met
        self._in_forward |= {site} if internals.backward_task() < 0 else set()
        self._alike[likeness] += 1
        if call.module is not None and self._alike[likeness] > limits.MOST_ALIKE_CALLS:
            return False
        self._alike[site] += 1
        return self._alike[site] <= limits.MOST_CALLS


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


def judge_configs(call: Call, criteria: Criteria) -> list[ConfigRow]:
    rows = []
    with closing(each_config(lambda: call.judge(criteria))) as configs:
        for kernel, config in configs:
            verdict = call.judge(criteria)
            status = Status.PASS if verdict.signature == SIDE_EFFECT else verdict.status
            rows.append(ConfigRow(kernel=kernel, config=config, status=status.value, detail=verdict.detail))
            if verdict.cause == Cause.DEVICE_FAULT:
                break
    return rows
