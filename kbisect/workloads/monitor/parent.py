"""A command that has been monitored. Its trials run only the step of one alarm."""

import shlex
from dataclasses import dataclass, replace

from kbisect.engine.view import JournalView
from kbisect.model.result import Result
from kbisect.model.sections import Alarm, Coverage, Monitored
from kbisect.process.jobs import Replay
from kbisect.search.model import Plan
from kbisect.workloads.monitor.news import read_news, worst_kernels
from kbisect.workloads.script.discovery import CommandTraits
from kbisect.workloads.script.parent import Command

NOT_FINITE, SPIKE, KERNEL, EXCEPTION, CRASH = "not_finite", "spike", "kernel", "exception", "crash"
WHOLE_STEP, ONLY_THE_BATCH, NOTHING = "step", "batch", "nothing"


@dataclass(frozen=True, kw_only=True)
class MonitoredCommand(Command):
    """`steps` is one more than the step of the alarm that is hunted."""

    kind, takes_default_steps = "monitored command", False

    def for_alarm(self, alarm: Alarm) -> "MonitoredCommand":
        return replace(self, steps=alarm["step"] + 1)

    def alarm(self, view: JournalView) -> Alarm | None:
        return next((each for each in view.session.history.alarms if each["step"] + 1 == self.steps), None)

    def replay(self, view: JournalView) -> Replay | None:
        alarm = self.alarm(view)
        return (
            Replay(alarm["step"], str(view.session.folder.absolute())) if alarm and alarm["caught"] != NOTHING else None
        )

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        super().explain(view, plan, result)
        history, news = view.session.history, read_news(view.session.folder)
        result.alarms = list(history.alarms)
        result.monitored = Monitored(
            steps=max((each.steps for each in news.values()), default=0),
            status=history.job_status,
            kernels=worst_kernels(news),
            remarks=list(dict.fromkeys(remark for each in news.values() for remark in each.remarks)),
        )

    def cover(self, view: JournalView, coverage: Coverage) -> str:
        reason, alarm = super().cover(view, coverage), self.alarm(view)
        if alarm is None or self._shares_spike(view, alarm):
            return reason
        lacking = {
            WHOLE_STEP: "It may depend on state that a kernel keeps, on timing, or on a variable that is no tensor.",
            ONLY_THE_BATCH: "Only its batch was caught, so it ran on the initial weights.",
            NOTHING: "It was not caught, so the script ran from its beginning, with kbisect's own seed.",
        }
        whole = shlex.join(["kbisect", "run", f"--steps={self.steps}", "--", *self.argv])
        onward = "" if alarm["caught"] == NOTHING else f" `{whole}` runs all the steps up to it."
        return f"Step {alarm['step']} did not fail again. {lacking[alarm['caught']]}{onward} {reason}".strip()

    def beyond_a_pass(self, view: JournalView) -> str:
        if (alarm := self.alarm(view)) is None or not self._shares_spike(view, alarm):
            return ""
        return (
            f"The reference has the same spike at step {alarm['step']}, so no kernel is blamed. It comes from the "
            "data, or from the weights as the optimizer had left them."
        )

    def _shares_spike(self, view: JournalView, alarm: Alarm) -> bool:
        traits = view.traits_as(CommandTraits)
        pairs = zip(alarm.get("spike_above", ()), (traits.first_loss, traits.first_norm), strict=False)
        is_again = all(again is not None and again >= floor for floor, again in pairs if floor is not None)
        return (alarm["kind"], alarm["caught"]) == (SPIKE, WHOLE_STEP) and is_again and traits.has_reference
