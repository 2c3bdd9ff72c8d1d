"""Running one form of a captured graph."""

import os
import re
from typing import Any

import torch

from kbisect.instrument import internals
from kbisect.instrument.patches import patch
from kbisect.model.sections import GraphForm
from kbisect.model.trial import GraphReport, Status, Verdict
from kbisect.process.jobs import Worker
from kbisect.process.messages import Progress
from kbisect.repro.graph import Graph, GraphScript

_LONGEST_CODE = 30_000


def outline(worker: Worker) -> Verdict:
    graph = _load(worker)
    report = GraphReport(
        places=[(op["place"] or [["", 0, ""]])[0] for op in graph.ops],
        reads=[[graph.numbers[name] for name in graph.reads(op) if name in graph.numbers] for op in graph.ops],
        calls=len(graph.calls),
        flags=graph.flags,
    )
    return Verdict(Status.PASS, graph=report)


def try_form(worker: Worker, form: GraphForm, keeps_text: bool) -> Verdict:
    worker.reporter.phase("reference")
    graph = _load(worker)
    try:
        script = GraphScript(graph, form, resizes_numbers=bool(form.sizes))
        variables = _run_eagerly(worker, script)
    except Exception:
        if not form.sizes:
            raise
        # A number that equals a size need not be one.
        script = GraphScript(graph, form, resizes_numbers=False)
        variables = _run_eagerly(worker, script)
    report = GraphReport(sizes=script.sizes, inputs=script.input_names, has_layouts=script.has_layouts)
    if keeps_text:
        report |= {"function": script.function, "script": script.text, "needs_file": bool(script.saved), "code": ""}

    def keep_code(code: str) -> None:
        code = re.sub(r"(?m)^# kernel path: .*\n", "", code)
        report["code"] = (report["code"] + code)[:_LONGEST_CODE]
        worker.reporter.send(Progress("graph", Verdict(Status.PASS, graph=report)))

    if keeps_text:
        patch(internals.GraphLowering, "save_output_code", keep_code)
    worker.reporter.send(Progress("graph", Verdict(Status.PASS, graph=report)))
    worker.reporter.phase("run")
    try:
        exec(script.judging, variables)
    except SystemExit as wrong:
        return Verdict(Status.WRONG_RESULT, " ".join(str(wrong).split())[:300])
    return Verdict(Status.PASS)


def _load(worker: Worker) -> Graph:
    return Graph(torch.load(worker.scratch / worker.job.needs, "cpu", mmap=True, weights_only=True))


def _run_eagerly(worker: Worker, script: GraphScript) -> dict[str, Any]:
    """Runs the script's eager part and returns its variables. It is written to a file, since Dynamo reads its lines."""
    path = worker.folder / "repro.py"
    path.write_text(script.text, encoding="utf-8")
    if script.saved:
        torch.save(script.saved, tensors := path.with_suffix(".tensors.pt"))
        if worker.job.leaves:
            os.link(tensors, worker.scratch / worker.job.leaves)
    variables: dict[str, Any] = {"__name__": "repro", "__file__": str(path)}
    exec(compile(script.preparing, path, "exec"), variables)
    return variables
