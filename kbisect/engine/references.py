"""Having the reference computed and calibrated before the first trial that needs it."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from kbisect.engine import timeouts, variants
from kbisect.engine.conclusion import name_some
from kbisect.engine.fingerprints import digest
from kbisect.model.trial import Status
from kbisect.process.task import Task
from kbisect.search.model import Request
from kbisect.wire import Message

if TYPE_CHECKING:
    from kbisect.engine.workers import Workers


class References:
    """A hunt has one. So has each KernelBench problem, and each choice of a hunt's sizes."""

    def __init__(self, workers: "Workers") -> None:
        self._bench, self._session = workers, workers.session
        self._ready: set[str] = set()

    def about(self, request: Request) -> Message:
        """The fields of a job that say which reference judges it."""
        state, instance = self._session.state, ""
        if state.source["kind"] == "solutions" and state.changes:
            instance = state.changes[max(0, request.on.bit_length() - 1)].target
        sizes = variants.job_fields(request.variant).get("sizes", {})
        folder = self._bench.load().scratch / f"reference-{digest([instance, sizes])}"
        return {"subject": instance, "sizes": sizes, "reference": str(folder), "plans": state.traits.get("plans", {})}

    def prepare(self, request: Request, in_flight: list[Request]) -> Task | None:
        """Returns the task that failed, if the untouched model does not run or does not repeat itself."""
        about = self.about(request)
        is_needed = self._session.state.traits["has_reference"] and not variants.looks_at_calls(request.variant)
        if not is_needed or about["reference"] in self._ready:
            return None
        for unused in self._ready - {self.about(each)["reference"] for each in in_flight}:
            self._bench.load().discard(Path(unused))
            self._ready.remove(unused)
        try:
            failed = self._compute(about)
        finally:
            self._bench.status("")
        if failed is None:
            self._ready.add(about["reference"])
        elif failed.verdict and (about["subject"] or about["sizes"]):
            whose = "The problem itself" if about["subject"] else "At these sizes the untouched model"
            detail = f"{whose} fails: {failed.verdict.detail}"
            failed.verdict = replace(
                failed.verdict, status=Status.INVALID, detail=detail, signature="invalid: reference"
            )
        return failed

    def _compute(self, about: Message) -> Task | None:
        workers, traits, instance = self._bench, self._session.state.traits, about["subject"]
        is_main = not (instance or about["sizes"])
        limit = timeouts.preparation_limit(workers.chosen_timeout)
        if not about["sizes"]:
            workers.status("Computing the reference" + (f" for {Path(instance).stem}" if instance else ""))
        task = workers.run({"do": "reference", **about}, limit, refusal_is_fatal=is_main)
        if task.verdict:
            return task
        if task.answer["device"] != "cpu":
            workers.load().warms_up = False
        if traits["calibrates"]:
            self._calibrate(about)
        # In an eager hunt the baseline is the reference's second run. Otherwise that takes a run of its own.
        if (traits["compiles"] and is_main) or instance:
            again = workers.run({"do": "trial", "on": [], "parts": [], **about}, limit)
            return again if again.verdict and again.verdict.status != Status.PASS else None
        return None

    def _calibrate(self, about: Message) -> None:
        workers = self._bench
        workers.status("" if about["sizes"] else "Calibrating against float64")
        limit = timeouts.preparation_limit(workers.chosen_timeout, in_float64=True)
        task = workers.run({"do": "calibrate", "whole": False, **about}, limit)
        if task.verdict and task.verdict.status == "exception":
            task = workers.run({"do": "calibrate", "whole": True, **about}, limit)
        model = f"The model of {Path(about['subject']).stem}" if about["subject"] else "The model"
        if about["sizes"]:
            return
        if task.verdict:
            workers.note(f"{model} does not run in float64 ({task.verdict.detail}), so tolerances go by dtype alone.")
        elif failed := task.answer["failed"]:
            workers.note(
                f"Float64 gave another result for {name_some(failed)}, so the tolerance there goes by dtype alone."
            )
