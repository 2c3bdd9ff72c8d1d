"""The jobs that work on a captured graph. Neither is a trial, since the workload does not run."""

from dataclasses import dataclass, field, replace

from kbisect.model.trial import Status, Verdict
from kbisect.process.jobs import Job, JobState, Worker


@dataclass(frozen=True)
class GraphForm:
    """A smaller or simpler form of the graph."""

    ops: list[int]
    sizes: list[tuple[int, int]] = field(default_factory=list)  # each in the place of another
    real: list[str] | None = None  # the inputs that keep their values; None for all
    calls: str = "all"  # or only the "last", or the last with "dynamic" shapes
    is_dynamic: bool = False
    flags: list[str] = field(default_factory=list)
    has_backward: bool = False
    has_layouts: bool = True  # strides and aliasing
    is_strict: bool = False  # a tighter tolerance
    workaround: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class OutlineGraph(Job[Verdict]):
    is_trial, is_instrumented, compiles = False, True, True

    def perform(self, worker: Worker) -> Verdict:
        from kbisect.analyses.compiler import child

        return child.outline(worker)


@dataclass(kw_only=True)
class TryGraph(Job[Verdict]):
    form: GraphForm
    keeps_text: bool = False
    is_trial, is_instrumented, compiles = False, True, True

    def perform(self, worker: Worker) -> Verdict:
        from kbisect.analyses.compiler import child

        return child.try_form(worker, self.form, self.keeps_text)

    def trials(self, state: JobState[Verdict]) -> list[tuple[list[str], JobState[Verdict]]]:
        if verdict := state.verdict:
            reached = state.progress.get("graph")
            if reached is None:  # it failed in eager
                verdict = Verdict(Status.INVALID, verdict.detail)
            report = reached.verdict.graph if reached else {}
            state.verdict = replace(verdict, graph=report, traceback="", frames=[], compile={})
        return super().trials(state)
