"""Running the model once, with each swapped function judged call by call against the original.

Each verdict goes to kbisect as it is reached, so nothing is kept here, and a crash loses none of them.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from kbisect.changes.applying import Function
from kbisect.execution.calls import Call
from kbisect.model.declaration import Hunt
from kbisect.model.trial import SIDE_EFFECT, Status, Verdict
from kbisect.oracle.rules import Criteria
from kbisect.process.child.reporter import Reporter
from kbisect.wire import Message

# A function serves every layer, whereas a module that is called again is mostly in a loop.
_MOST_ALIKE_CALLS_OF_A_MODULE, _MOST_CALLS = 4, 256


class StopRun(BaseException):
    """Ends the run, past any `except Exception` in the model."""


class Shadow:
    """The model goes on with the original's results, so that one wrong site does not make the next look wrong."""

    follows_replacement = False

    def __init__(self, hunt: Hunt, criteria: Criteria, reporter: Reporter) -> None:
        self.hunt, self.criteria, self.reporter = hunt, criteria, reporter
        self.model: Any = None
        self._rows: dict[str, Message] = {}
        self._first_bad: Verdict | None = None
        self._alike: dict[object, int] = defaultdict(int)
        self._calls = 0
        self._is_judging = self._has_begun = False

    @property
    def verdict(self) -> Verdict:
        judged = sum(row["status"] != Status.INVALID for row in self._rows.values())
        return self._first_bad or Verdict(Status.PASS, f"no site is wrong by itself, of {judged} judged")

    def run(self, workload: Callable[[], object]) -> Verdict:
        self._has_begun = True
        with suppress(StopRun):
            workload()
        return self.verdict

    def interpose(self, change_id: str, original: Function, replacement: Function) -> Function:
        def site(*args: Any, **kwargs: Any) -> Any:
            if self._is_judging or not self._has_begun:
                return original(*args, **kwargs)
            self._is_judging = True
            try:
                self._meet(change_id, self._call(original, replacement, args, kwargs))
            finally:
                self._is_judging = False
            self.reporter.phase("run")
            return (replacement if self.follows_replacement else original)(*args, **kwargs)

        return site

    def _call(self, original: Function, replacement: Function, args: tuple[Any, ...], kwargs: Message) -> Call:
        module = args[0] if args and isinstance(args[0], torch.nn.Module) else None
        call = Call(original, replacement, module, args[module is not None :], kwargs)
        wants_gradients = self.hunt.judges_gradients and torch.is_grad_enabled()
        call.backward = wants_gradients and any(tensor.requires_grad for tensor in call.tensors.values())
        if torch.is_autocast_enabled(call.device_type):
            call.autocast = torch.get_autocast_dtype(call.device_type)
        if module is not None and module is self.model:
            call.picks = {name: pick for name in ("outputs", "loss") if (pick := getattr(self.hunt, name))}
        return call

    def _meet(self, change_id: str, call: Call) -> None:
        self._calls += 1
        row = self._rows.setdefault(change_id, {"change": change_id, "calls": 0, **outcome_of(Verdict(Status.INVALID))})
        if _is_settled(row) or not self._is_due(change_id, call, row["calls"]):
            return
        row["calls"] += 1
        about = {"call": self._calls, "inputs": shapes_of(call)}
        verdict = self._judge(call, row | about)
        if _badness(outcome_of(verdict)) >= _badness(row):
            row |= about | outcome_of(verdict)
        self.reporter.progress(change_id, row)
        if _is_settled(row) and self._first_bad is None:
            self._first_bad = replace(verdict, detail=f"first bad call, at {change_id}: {verdict.detail}")
        if "device fault" in verdict.signature:
            raise StopRun  # every later call would fail too

    def _judge(self, call: Call, row: Message) -> Verdict:
        def enter(phase: str) -> None:
            self.reporter.phase(phase)
            self.reporter.progress(row["change"], row | {"is_running": phase == "run"})

        return call.judge(self.criteria, enter)

    def _is_due(self, change_id: str, call: Call, judged: int) -> bool:
        if call.module is None:
            return judged < _MOST_CALLS
        likeness = (change_id, id(call.module), str(shapes_of(call)))
        self._alike[likeness] += 1
        return judged < _MOST_CALLS and self._alike[likeness] <= _MOST_ALIKE_CALLS_OF_A_MODULE


def outcome_of(verdict: Verdict) -> Message:
    return {name: getattr(verdict, name) for name in ("status", "margin", "detail", "signature")}


def shapes_of(call: Call) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in call.tensors.items() if name.startswith("input")}


def _is_settled(row: Message) -> bool:
    return Status(row["status"]).failed and row["signature"] != SIDE_EFFECT


def _badness(row: Message) -> tuple[int, float]:
    status = row["status"]
    return (2 + _is_settled(row) if status.failed else status == Status.PASS), row["margin"] or 0.0
