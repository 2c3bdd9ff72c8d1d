"""A trial that has ended, in the light of the others: is its verdict to be believed as it stands?"""

from collections import Counter
from dataclasses import replace

from kbisect.analyses.shadow import parent as shadowing
from kbisect.engine import variants
from kbisect.engine.events import RunningTrial
from kbisect.engine.experience import RETRY_ALONE, RETRY_LONGER, Experience
from kbisect.engine.view import KILLED
from kbisect.model import spread
from kbisect.model.trial import Status, Verdict
from kbisect.process.task import Task

CANCELLED = "cancelled: no longer needed"
_LOSSES_TO_BLAME_THE_TRIAL = 3


class Assessor:
    def __init__(self, experience: Experience) -> None:
        self.experience, self.workers, self.session = experience, experience.workers, experience.session
        self._losses: Counter[int] = Counter()

    def assess(self, attempt: RunningTrial) -> tuple[Verdict, str]:
        """The verdict, and the reason if it is not to be believed."""
        task, verdict = attempt.task, attempt.task.verdict
        self.experience.review()
        if task.lost:
            self._losses[attempt.on] += 1
            lost = Verdict(Status.INVALID, "the process that it was forked from died", "invalid: lost worker")
            return lost, "" if self._losses[attempt.on] >= _LOSSES_TO_BLAME_THE_TRIAL else "its worker was lost"
        if verdict is None:
            reason = KILLED if attempt.killed else CANCELLED
            return Verdict(Status.INVALID, reason, "invalid: skipped"), reason
        if variants.looks_at_calls(attempt.request.variant):
            return replace(verdict, sites=shadowing.rows_of(task.progress, verdict)), ""
        if attempt.request.variant == variants.SANITIZE:
            return verdict, ""
        verdict = self._with_compile_facts(verdict, task)
        if verdict.status in (Status.TIMEOUT, Status.OUT_OF_MEMORY) and not attempt.alone:
            return verdict, RETRY_ALONE
        if verdict.status == Status.TIMEOUT and task.limit.compiling and attempt.on not in self.experience.hurried:
            return verdict, RETRY_LONGER
        if verdict.values and attempt.request.variant.startswith("sizes"):
            return spread.not_finite(verdict) or Verdict(Status.INVALID, "there is no baseline at these sizes"), ""
        if verdict.values is None or verdict.status != Status.PASS:
            return verdict, ""
        if broken := spread.not_finite(verdict):
            return broken, ""
        if runs := spread.sample(self.experience.baseline_values):
            traits = self.session.state.traits
            return spread.judge(verdict, runs, traits.get("atol"), traits.get("rtol")), ""
        return (
            verdict,
            "the baseline's spread was not known yet" if attempt.on and self.experience.baseline_gives_values else "",
        )

    def _with_compile_facts(self, verdict: Verdict, task: Task) -> Verdict:
        state = self.session.state
        facts = verdict.compile = task.answer.get("compile", {})
        if verdict.status.failed and "reads" in task.answer:
            read = set(task.answer["reads"])
            verdict.reads = [change.id for change in state.changes if change.target.partition("[")[0] in read]
        should_compile = self.experience.baseline_compiles or (
            state.traits["compiles"] and state.traits["has_reference"]
        )
        if (
            state.traits["compiles"]
            and not should_compile
            and verdict.status == Status.PASS
            and not facts.get("graphs")
        ):
            self.workers.note("Dynamo made no graph of the test, so nothing that Inductor does is being tried.")
        lost = facts.get("fallbacks") or (
            ["no graph was compiled"] if should_compile and not facts.get("graphs") else []
        )
        if verdict.status != Status.PASS or not lost or state.options.allow_fallback:
            return verdict
        reason = f"it passed, but ran eagerly: {lost[0]} (--allow-fallback accepts that)"
        return replace(verdict, status=Status.INVALID, detail=reason, signature="invalid: compilation lost")
