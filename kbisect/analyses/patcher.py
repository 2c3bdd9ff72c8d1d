"""The control for a culprit from a patch function: the function may fail even with none of its pieces bound."""

from kbisect.engine.parts import Analysis
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.process.jobs import RunTrial
from kbisect.search.model import Discovery, Plan, Request


class PatcherControl(Analysis):
    def objection(self, view: JournalView, plan: Plan, discovery: Discovery) -> str:
        if not view.traits.patchers or discovery.kind != "culprit" or plan.request or view.session.state.options.manual:
            return ""
        if not any(change.kernel in view.traits.patchers for change in view.changes(discovery.changes)):
            return ""
        request = Request(discovery.changes | view.problem.pinned, "control", variant="unbound")
        activity = "Checking that the patch function is harmless without that piece"
        control = view.require(JobNeeded(request, RunTrial(binds_pieces=False), activity))
        if control.verdict.signature != (failure := view.verdict_of(discovery.witness)).signature:
            return ""
        return (
            f"A patch function fails even with all of its replacements undone ({failure.detail}). "
            "So it does something else too, such as setting a flag. Give that as a change of its own."
        )
