"""Catching the call that fails, and running variations of it alone."""

import math

from kbisect.analyses.shrink.capture import Capture, Captured
from kbisect.analyses.shrink.plain_repro import plain_scripts
from kbisect.analyses.shrink.repro import call_scripts, script_call_scripts
from kbisect.analyses.shrink.reshaping import vary
from kbisect.execution.swapping import Swapping
from kbisect.model.rows import Report, TensorRow
from kbisect.model.scripts import Framing, Script
from kbisect.model.trial import Status, Verdict
from kbisect.oracle.layouts import layout_in_words
from kbisect.process.jobs import Worker
from kbisect.process.messages import Progress
from kbisect.search.shrink import MADE_UP, Variation


def capture(worker: Worker, wanted: Status, has_backward: bool) -> Capture:
    shadow = Capture(worker, has_backward)
    shadow.path, shadow.wanted = worker.scratch / worker.job.leaves, wanted
    shadow.is_in_script = not worker.workload_as(Swapping).hunt_file
    return shadow


def step(worker: Worker, variation: Variation) -> Verdict:
    call = _varied(worker, variation).call
    names = call.names
    inputs = {name: tensor for name, tensor in call.tensors.items() if name.startswith("input")}
    described = {
        name: TensorRow(
            name=names.get(name, name),
            shape=list(x.shape),
            dtype=str(x.dtype).removeprefix("torch."),
            layout=layout_in_words(x),
        )
        for name, x in inputs.items()
    }
    report = Report(inputs=described, elements=sum(math.prod(x.shape) for x in inputs.values()))
    worker.reporter.send(Progress("call", Verdict(Status.PASS, report=report)))
    # A right kernel need not agree on values that were made up and lie outside the function's domain.
    is_made_up = any(name in MADE_UP for name in variation.simpler)
    return call.judge(worker.workload_as(Swapping).criteria, worker.reporter.phase, must_be_finite=is_made_up)


def scripts(worker: Worker, variation: Variation, signature: str, framing: Framing) -> list[Script]:
    loaded, captured = worker.workload_as(Swapping), _varied(worker, variation)
    plain = list(plain_scripts(captured.call, loaded.criteria, signature, framing, is_script=not loaded.hunt_file))
    stem = worker.scratch / "tensors"
    if not loaded.hunt_file:
        whole = _varied(worker, Variation((), ()))
        calls, options = [captured, whole], worker.order.spec.options
        return plain + script_call_scripts(calls, loaded.criteria, loaded.script, options, stem, signature, framing)
    return plain + call_scripts(captured, loaded.criteria, loaded.hunt_file, stem, signature, framing)


def _varied(worker: Worker, variation: Variation) -> Captured:
    worker.reporter.phase("reference")
    worker.reporter.send(Progress("loading", Verdict(Status.PASS)))  # which stops the clock
    worker.workload_as(Swapping).apply_settings(worker.job.on)
    captured = Captured.load(worker.scratch / worker.job.needs)
    vary(captured.call, captured.axes, variation)
    return captured
