"""Catching the call that fails, and running variations of it alone."""

import math

from kbisect.analyses.shrink.capture import Capture, Captured
from kbisect.analyses.shrink.repro import call_scripts
from kbisect.analyses.shrink.reshaping import vary
from kbisect.changes.applying import AppliedChanges
from kbisect.model.rows import Report, TensorRow
from kbisect.model.scripts import Framing, Script
from kbisect.model.trial import Status, Verdict
from kbisect.oracle.layouts import layout_in_words
from kbisect.process.jobs import Worker
from kbisect.process.messages import Progress
from kbisect.search.shrink import MADE_UP, Variation
from kbisect.workloads.hunt_file.child import LoadedHunt


def capture(worker: Worker, wanted: Status, has_backward: bool) -> Verdict:
    loaded = worker.workload_as(LoadedHunt)
    shadow = Capture(loaded.hunt, loaded.criteria, worker.reporter, has_backward)
    shadow.path, shadow.wanted = worker.scratch / worker.job.leaves, wanted
    return shadow.run(loaded, worker.job.on)


def step(worker: Worker, variation: Variation) -> Verdict:
    call = _varied(worker, variation).call
    inputs = {name: tensor for name, tensor in call.tensors.items() if name.startswith("input")}
    described = {
        name: TensorRow(shape=list(x.shape), dtype=str(x.dtype).removeprefix("torch."), layout=layout_in_words(x))
        for name, x in inputs.items()
    }
    report = Report(inputs=described, elements=sum(math.prod(x.shape) for x in inputs.values()))
    worker.reporter.send(Progress("call", Verdict(Status.PASS, report=report)))
    # A right kernel need not agree on values that were made up and lie outside the function's domain.
    is_made_up = any(name in MADE_UP for name in variation.simpler)
    return call.judge(worker.workload_as(LoadedHunt).criteria, worker.reporter.phase, must_be_finite=is_made_up)


def scripts(worker: Worker, variation: Variation, signature: str, framing: Framing) -> list[Script]:
    loaded, captured = worker.workload_as(LoadedHunt), _varied(worker, variation)
    return call_scripts(captured, loaded.criteria, loaded.hunt_file, worker.scratch / "tensors", signature, framing)


def _varied(worker: Worker, variation: Variation) -> Captured:
    worker.reporter.phase("reference")
    worker.reporter.send(Progress("loading", Verdict(Status.PASS)))  # which stops the clock
    AppliedChanges(worker.workload_as(LoadedHunt).hunt.changes, worker.job.on).apply_before_build()
    captured = Captured.load(worker.scratch / worker.job.needs)
    vary(captured.call, captured.axes, variation)
    return captured
