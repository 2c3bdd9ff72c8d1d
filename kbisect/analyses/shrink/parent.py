"""Narrowing past the site: first a hunt's own sizes, by trials, then the one call that fails, by steps.

A step runs that call alone, in a process of its own. It is no trial, since the workload does not run.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from kbisect.engine import variants
from kbisect.engine.fingerprints import digest
from kbisect.engine.view import JournalView
from kbisect.model.result import Finding
from kbisect.model.trial import SIDE_EFFECT, Status, Verdict
from kbisect.search.model import Request
from kbisect.search.shrink import FAILS, OTHER, PASSES, Variation, shrink
from kbisect.session.session import Session
from kbisect.wire import Message

_STEPS_BY_DEFAULT, _SECONDS_BY_DEFAULT = 150, 120.0
# A smaller case that fails by a hair may be honest rounding, which a mended kernel would show too.
_CLEAR_MARGIN = 4.0
_SIMPLIFICATIONS = {
    "layout": "layout",
    "indices": "has_indices",
    "values": "has_values",
    "parameters": "has_parameters",
}
_NEEDS = {
    "layout": "Only with a {layout} input: a contiguous copy passes.",
    "indices": "The indices matter: it passes when they are all 0.",
    "values": "The input's values matter: it passes on small whole numbers.",
    "parameters": "The parameters' values matter: it passes on small whole numbers.",
}


@dataclass
class Step:
    capture: Request
    variation: Message

    @property
    def call(self) -> str:
        return call_key(self.capture)


@dataclass
class Shrunk:
    summary: dict[str, Any] = field(default_factory=lambda: {"facts": [], "steps": 0, "complete": False})
    trial: Request | None = None  # what is needed next: this, or the step
    step: Step | None = None


class _OutOfBudgetError(Exception):
    pass


def call_key(capture: Request) -> str:
    return digest([hex(capture.on), capture.variant])


def capture_of(view: JournalView, finding: Finding, sizes: dict[str, int]) -> Request | None:
    session = view.session
    on = session.mask(finding.changes) | view.problem.pinned
    has_swap = any(change.is_swap and on >> place & 1 for place, change in enumerate(session.state.changes))
    if not has_swap or finding.kind != "culprit" or finding.status in (Status.SLOW, Status.OUT_OF_MEMORY):
        return None
    return Request(on, "capture", variant=variants.capturing(finding.status, sizes))


def unlike(session: Session, findings: list[Finding]) -> list[Finding]:
    """Without those in which the same kernels fail in the same way as in an earlier one, at other sites."""
    kernels = {change.id: change.kernel for change in session.state.changes if change.is_swap} if findings[1:] else {}
    first: dict[object, Finding] = {}
    for finding in findings:
        likeness = (finding.signature, *sorted(kernels.get(change) or change for change in finding.changes))
        earlier = first.setdefault(likeness, finding)
        finding.like = None if earlier is finding else earlier.changes
    return list(first.values())


def shrunk_so_far(view: JournalView, finding: Finding) -> Shrunk | None:
    """None if there is nothing to shrink. With a flaky failure, a pass would show nothing."""
    state = view.session.state
    is_steady = finding.kind == "culprit" and finding.minimal and finding.failure_rate == 1
    if not is_steady or state.options.shrink == 0 or state.options.manual or finding.status == Status.SLOW:
        return None
    if not (state.traits.get("sizes") or capture_of(view, finding, {})):
        return None
    shrinker = _Shrinker(view, finding)
    with suppress(_OutOfBudgetError):
        shrinker.shrink_sizes()
        if not shrinker.shrunk.trial:
            shrinker.shrink_call()
        shrinker.shrunk.summary["complete"] = not (shrinker.shrunk.trial or shrinker.shrunk.step)
    return shrinker.shrunk


class _Shrinker:
    def __init__(self, view: JournalView, finding: Finding) -> None:
        self.view, self.session, self.finding = view, view.session, finding
        self.shrunk = Shrunk()
        self._spent: dict[object, float] = {}

    def shrink_sizes(self) -> None:
        declared: dict[str, int] = self.session.state.traits.get("sizes", {})
        on = self.session.mask(self.finding.changes) | self.view.problem.pinned
        witness = self.session.history.trials[self.finding.witness or 0].verdict

        lacking: list[Request] = []

        def verdict_at(variation: Variation, on: int) -> Verdict | None:
            variant = variants.sized(dict(zip(declared, variation.sizes, strict=True)))
            if (trial := self.view.side_trial(variant, on)) is None:
                lacking.append(Request(on, "shrink", variant=variant))
                return None
            self._spend((variation.sizes, on), trial.seconds)
            return trial.verdict

        def outcome_of(variation: Variation) -> str | None:
            if variation.sizes == tuple(declared.values()):
                return FAILS
            if (verdict := verdict_at(variation, on)) is None:
                return None
            if verdict.signature != witness.signature or not _is_clear(verdict.margin, witness.margin):
                return PASSES if verdict.status == Status.PASS and not verdict.idle else OTHER
            if self.session.state.traits["has_reference"]:
                return FAILS
            baseline = verdict_at(variation, self.view.problem.pinned)  # a test may fail at these sizes by itself
            return None if baseline is None else FAILS if baseline.status == Status.PASS else OTHER

        if declared:
            state = shrink(list(declared.items()), [], outcome_of, has_windows=False)
            self.shrunk.summary["sizes"] = dict(zip(declared, state.best.sizes, strict=True))
            self.shrunk.summary["facts"] += state.facts
            if state.wanted:
                self._check_budget()
                self.shrunk.trial = lacking[-1]

    def shrink_call(self) -> None:
        summary = self.shrunk.summary
        if (capture := capture_of(self.view, self.finding, summary.get("sizes", {}))) is None:
            return
        if (trial := self.view.side_trial(capture.variant, capture.on)) is None:
            self._check_budget()
            self.shrunk.trial = capture
            return
        if (caught := caught_in(trial.verdict.sites, self.finding.status)) is None:
            return
        history, kept = self.session.history, caught["kept"]
        steps = {
            _key(step["variation"]): step
            for step in history.steps.get(call_key(capture), [])
            if step["fingerprint"] not in history.outdated
        }
        axes = [(name, size) for name, size in kept["axes"]]
        as_it_is = Variation(tuple(size for _, size in axes), (0,) * len(axes))
        wanted: Variation | None = as_it_is
        if first := steps.get(as_it_is):
            if first["status"] != caught["status"]:
                return  # it needs the model round it

            def outcome_of(variation: Variation) -> str | None:
                if (step := steps.get(variation)) is None:
                    return None
                self._spend(variation, step["seconds"])
                is_alike = step["signature"] == first["signature"] and _is_clear(step["margin"], first["margin"])
                is_right = step["status"] == Status.PASS or step["signature"] == SIDE_EFFECT != first["signature"]
                return FAILS if is_alike else PASSES if is_right else OTHER

            state = shrink(axes, [name for name, trait in _SIMPLIFICATIONS.items() if kept[trait]], outcome_of, True)
            best, wanted = steps[state.best], state.wanted
            summary |= {
                name: best[name] for name in ("inputs", "elements", "status", "detail", "signature", "variation")
            }
            summary |= {"change": caught["change"], "captured_elements": kept["elements"]}
            summary["facts"] += [_NEEDS[name].format(**kept) for name in state.needed] + state.facts
        if wanted:
            self._check_budget()
            self.shrunk.step = Step(capture, {name: list(value) for name, value in wanted._asdict().items()})

    def _spend(self, what: object, seconds: float) -> None:
        self._spent[what] = seconds
        self.shrunk.summary["steps"] = len(self._spent)

    def _check_budget(self) -> None:
        chosen = self.session.state.options.shrink
        seconds = math.inf if chosen else _SECONDS_BY_DEFAULT
        if len(self._spent) >= (chosen or _STEPS_BY_DEFAULT) or sum(self._spent.values()) > seconds:
            self.shrunk.summary["out_of_budget"] = True
            raise _OutOfBudgetError


def caught_in(sites: list[Message], wanted: Status) -> Message | None:
    """The call that a capture saved: the one that failed, or the one in which the process died."""
    rows = [row for row in sites if row.get("kept") and Status(row["status"]).failed]
    return next((row for row in rows if row["status"] in (wanted, Status.WRONG_RESULT)), None)


def _key(variation: Message) -> Variation:
    return Variation(**{name: tuple(value) for name, value in variation.items()})


def _is_clear(margin: float | None, first: float | None) -> bool:
    return margin is None or first is None or margin >= min(_CLEAR_MARGIN, first / 2)
