"""The jobs that look at single calls."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from kbisect.analyses.shadow.child import Shadow
from kbisect.analyses.shrink.capture import Capture, Captured
from kbisect.analyses.shrink.repro import call_scripts
from kbisect.analyses.shrink.reshaping import vary
from kbisect.changes.applying import AppliedChanges
from kbisect.execution.instance import ModelInstance, autocast_of
from kbisect.model.declaration import Hunt
from kbisect.model.plain import to_plain
from kbisect.model.trial import Status
from kbisect.oracle.layouts import layout_in_words
from kbisect.oracle.rules import Criteria
from kbisect.process.child.reporter import Reporter
from kbisect.wire import Message

# One call has few roundings to average over, and a site that is called wrong may have no trial behind it.
_SLACK = 2.0


class SiteJobs:
    hunt: Hunt
    shared: tuple[object, ...]
    hunt_file: str

    @property
    def criteria(self) -> Criteria:
        raise NotImplementedError

    def prepared_test(self, compile_with: bool) -> Callable[[], object]:
        raise NotImplementedError

    def shadow(self, job: Message, reporter: Reporter) -> Message:
        shadow = Shadow(self.hunt, replace(self.criteria, slack=_SLACK), reporter)
        return self._run_with(shadow, AppliedChanges(self.hunt.changes, job["on"], shadow.interpose), reporter)

    def capture(self, job: Message, reporter: Reporter) -> Message:
        capture = Capture(self.hunt, self.criteria, reporter)
        capture.applied = AppliedChanges(self.hunt.changes, job["on"], capture.interpose)
        capture.path, capture.wanted = Path(job["call"]), Status(job["status"])
        return self._run_with(capture, capture.applied, reporter)

    def step(self, job: Message, reporter: Reporter) -> Message:
        """One variation of the captured call."""
        call = self._varied(job, reporter).call
        tensors = call.tensors
        inputs = {name: tensor for name, tensor in tensors.items() if name.startswith("input")}
        described = {
            name: {"shape": list(x.shape), "dtype": str(x.dtype).removeprefix("torch."), "layout": layout_in_words(x)}
            for name, x in inputs.items()
        }
        reporter.progress("call", {"inputs": described, "elements": sum(math.prod(x.shape) for x in inputs.values())})
        # A right kernel need not agree on values that were made up and lie outside the function's domain.
        is_made_up = {"values", "parameters"} & set(job["variation"].get("simpler", []))
        return {"verdict": to_plain(call.judge(self.criteria, reporter.phase, must_be_finite=bool(is_made_up)))}

    def call_scripts(self, job: Message, reporter: Reporter) -> Message:
        return {"scripts": call_scripts(self._varied(job, reporter), self.criteria, self.hunt_file, job)}

    def _varied(self, job: Message, reporter: Reporter) -> Captured:
        reporter.phase("reference")
        reporter.progress("loading", {})  # which stops the clock
        swaps = set(job["swaps"])
        AppliedChanges(self.hunt.changes, [each for each in job["on"] if each not in swaps]).apply_before_build()
        captured = Captured.load(job["call"])
        vary(captured.call, captured.axes, job["variation"])
        return captured

    def _run_with(self, shadow: Shadow, applied: AppliedChanges, reporter: Reporter) -> Message:
        """Eagerly, whatever the hunt says: these instruments would alter a compiled graph."""
        hunt = self.hunt
        reporter.phase("build")
        applied.apply_before_build(has_model=hunt.model is not None)

        def run() -> None:
            if hunt.test:
                self.prepared_test(False)()
                return
            instance.seed_call()
            with torch.set_grad_enabled(hunt.judges_gradients), autocast_of(hunt, instance.device_type):
                instance.model(*instance.args, **instance.kwargs)

        if hunt.model:
            with applied.patches():
                instance = ModelInstance.build(hunt, self.shared)
            applied.apply_to(instance.model)
            shadow.model = instance.model
        reporter.phase("run")
        with applied.patches():
            return {"verdict": to_plain(shadow.run(run))}
