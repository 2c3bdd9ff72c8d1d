"""A workload and an analysis are added by a line in the registry, and the engine needs no word of them."""

from kbisect import hunts, registry
from kbisect.session.store import Store

TOY = """
    from dataclasses import dataclass
    from pathlib import Path

    from kbisect.engine.parts import Analysis, Rerun, Workload
    from kbisect.engine.view import JobNeeded
    from kbisect.model.changes import ChangeInfo
    from kbisect.model.options import option
    from kbisect.model.traits import Traits
    from kbisect.model.trial import Status, Verdict
    from kbisect.process.jobs import Description, Job, LoadedWorkload
    from kbisect.search.model import Request
    from kbisect.wire import Tagged

    @dataclass
    class LoadedSum(LoadedWorkload):
        most: int
        def describe(self, worker):
            return Description([ChangeInfo(str(number), "toggle") for number in (1, 2, 40, 70)], Tagged(Traits()), [])
        def trial(self, job, worker):
            return Verdict(Status.PASS if sum(map(int, job.on)) <= self.most else Status.WRONG_RESULT, "too much")

    @dataclass(frozen=True, kw_only=True)
    class Sum(Workload):
        most: int = option(1000)
        kind, title, stem, folder = "sum", "a sum", "sum", Path()
        def load(self, options): return LoadedSum(self.most)
        def rerun(self, changes): return Rerun("sum", changes)

    class MeasureExcess(Job):
        def perform(self, worker) -> Verdict:
            return Verdict(Status.PASS, f"{sum(map(int, self.on)) - worker.workload.most} too much")

    @dataclass(frozen=True)
    class Excess(Analysis):
        excess: bool = option(False)
        def explain(self, view, plan, result):
            for finding in result.findings if self.excess else []:
                request = Request(view.session.mask(finding.changes), "excess", variant="excess")
                finding.detail = view.require(JobNeeded(request, MeasureExcess(), "Measuring")).verdict.detail
"""


def test_a_toy_workload_and_a_toy_analysis_run_save_and_resume(project, monkeypatch):
    project.write("toy.py", TOY)
    monkeypatch.syspath_prepend(project.folder)
    monkeypatch.setenv("PYTHONPATH", str(project.folder))
    import toy

    monkeypatch.setattr(hunts, "WORKLOADS", [*registry.WORKLOADS, toy.Sum])
    monkeypatch.setattr(hunts, "ANALYSES", [*registry.ANALYSES, toy.Excess])
    session = hunts.start_session(toy.Sum(), {"most": 107, "excess": True, "max_trials": 3}, Store())
    assert hunts.hunt_to_the_end(session, lambda _: None).outcome == "stopped"
    (finding,) = hunts.hunt_to_the_end(hunts.reopen(session.folder, {}, False), lambda _: None).findings
    assert (finding.changes, finding.detail) == (["40", "70"], "3 too much")
