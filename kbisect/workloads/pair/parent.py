"""The workload of `--good`. The good command is the reference, and each difference from it is a change."""

import os
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from kbisect import wire
from kbisect.engine.fingerprints import digest
from kbisect.engine.parts import Rerun, Workload, only
from kbisect.engine.view import JournalView
from kbisect.errors import UsageError, name_some
from kbisect.model.changes import ChangeInfo
from kbisect.model.options import Options
from kbisect.model.result import Result
from kbisect.model.sections import Coverage, RunDifference
from kbisect.model.trial import BY_DESIGN, Effect
from kbisect.process.jobs import Preloaded, RunTrial
from kbisect.process.messages import Imported, Note
from kbisect.search.model import Plan
from kbisect.search.planner import Planner
from kbisect.workloads.pair.differences import LAUNCHER
from kbisect.workloads.pair.effects import Effects, PairSearch
from kbisect.workloads.pair.traits import PairTraits
from kbisect.workloads.pair.words import Words
from kbisect.workloads.script.discovery import DISCOVERY
from kbisect.workloads.script.parent import Command, against_the_reference


def paired(workload: Workload, good: str | list[str] | None) -> Workload:
    """Returns the workload of a bad command and this good one, or the workload as it is if there is none."""
    if good is None:
        return workload
    if workload.kind != Command.kind:
        raise UsageError("--good is for a plain command, as in `kbisect run --good 'python a.py' -- python b.py`.")
    try:
        words = shlex.split(good) if isinstance(good, str) else list(map(str, good))
    except ValueError as error:
        raise UsageError(f"--good cannot be split into words: {error}.") from None
    if not words:
        raise UsageError("--good takes the command that works, in quotes.")
    return wire.convert(wire.to_builtins(workload) | {"good": words}, CommandPair)


@dataclass(frozen=True, kw_only=True)
class CommandPair(Command):
    good: list[str]  # `argv` is the bad command

    kind, is_checked, has_two_sources = "command pair", False, True
    traits_type = PairTraits

    @property
    def settings(self) -> dict[str, str]:
        programs = [shutil.which(Words.of(each).launcher[0]) or "" for each in (self.good, self.argv)]
        folders = (folder for each in programs for folder in Path(each).parent.parent.glob("lib/python*/*-packages"))
        installed = [sorted(name for name in os.listdir(each) if name.endswith("-info")) for each in folders]
        return {"the two commands' environments": digest(installed)}

    def check(self, options: Options) -> None:
        given = {"--arg": self.args, "--flag": options.flags, "--env": options.env, "--cure": options.cure}
        for flag in (flag for flag, value in given.items() if value):
            raise UsageError(f"{flag} does not go with --good. Put that difference in the bad command.")
        super().check(options)

    def load(self, options: Options) -> Preloaded:
        from kbisect.workloads.pair.child import LoadedPair

        return LoadedPair(
            self.good, [], options, self.fail_regex, self.metric, self.reset, self.compare, self.steps, bad=self.argv
        )

    def heard(self, imported: Imported) -> list[Imported | Note]:
        """Leaves the packages out if trials differ in them. `settings` stands for those."""
        has_one_environment = Words.of(self.good).launcher[0] == Words.of(self.argv).launcher[0]
        return [imported if has_one_environment else Imported(imported.files)]

    def rerun(self, changes: list[str]) -> Rerun:
        return Rerun("run", [*only(changes), f"--good={shlex.join(self.good)}", "--", *self.argv])

    def discovery(self, view: JournalView) -> RunTrial:
        return RunTrial(leaves=DISCOVERY)

    def planner(self, view: JournalView) -> Planner | None:
        options = view.session.state.options
        return (
            PairSearch(view.problem, view.verdict_of, _launcher(view))
            if view.traits.has_reference and not (options.only or options.manual)
            else None
        )

    def as_of_today(self, view: JournalView, on: int) -> int:
        """Holds the differences that are by design equal, where all are asked for."""
        return on & ~self._effects(view).held if on == view.allowed else on

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        super().explain(view, plan, result)
        effects, companions = self._effects(view).of, view.traits_as(PairTraits).companions
        for found in plan.discoveries:  # where it shows only in company, each member has the company's effect
            for bit, effect in effects.items():
                if bit & found.changes and found.kind == "culprit" and not (effect and effect.is_fault):
                    effects[bit] = view.verdict_of(found.witness).effect or Effect.FAILS
        result.differences = [
            RunDifference(id=change.id, effect=effects.get(1 << place), good=change.default, bad=change.value)
            for place, change in enumerate(view.session.state.changes)
            if change.present
        ]
        # A package that needs the culprit brings that with it, and so fails too.
        taken = [
            {*each.changes, *(name for change in each.changes for name in companions.get(change, []))}
            for each in result.findings
        ]
        result.findings = [
            each for each, own in zip(result.findings, taken, strict=True) if not any(other < own for other in taken)
        ]
        for finding in result.findings:
            finding.companions = [name for change in finding.changes for name in companions.get(change, [])]
            finding.next_command = self._next_command(view.changes(view.session.mask(finding.changes)))

    def is_editable(self, view: JournalView, flag: ChangeInfo) -> bool:
        return False

    def _effects(self, view: JournalView) -> Effects:
        """Returns the effects by every trial that there has been, since an edit seldom changes what is by design."""
        trials = view.session.history.trials.values()
        outdated = [
            view.observe(each) for each in trials if not (each.variant or each.set_aside or view.is_current(each))
        ]
        is_rechecked = view.session.history.recheck_after is not None
        observations = [*view.observations, *(outdated if is_rechecked else [])]
        return Effects(view.problem, observations, view.verdict_of, _launcher(view))

    def _next_command(self, changes: list[ChangeInfo]) -> str:
        """Returns the command that goes on from a package to its first bad release."""
        packages = [
            each for each in changes if each.kind == "package" and "==" in each.id and each.default[:1].isdigit()
        ]
        if not packages:
            return ""
        package, python = packages[0], Words.of(self.good).launcher[0]
        build = f"{shlex.quote(python)} -m pip install --quiet --target {{build_dir}} {package.target}=={{value}}"
        words = ["--compare", "--along", f"{package.default},{package.value}", "--build", build]
        return shlex.join(["kbisect", "run", *words, "--", "env", "PYTHONPATH={build_dir}", *self.good])

    def _cover_kernels(self, view: JournalView, coverage: Coverage) -> str:
        """Lists the swaps of both commands as held against the reference, which is the good command."""
        traits = view.traits_as(PairTraits)
        coverage["kernels"] = against_the_reference(traits)
        verdicts = [view.verdict_of(seen.trial) for seen in view.observations if seen.on]
        if traits.bad_ranks and all(each.processes != traits.bad_ranks for each in verdicts):
            excuses = (each.detail.partition(", so ")[0] for each in verdicts if each.signature == BY_DESIGN)
            return (
                f"The two layouts were not compared: {next(excuses, 'no trial with the other ranks was judged')}. Give "
                "both the same initial weights and the same samples in each step, and turn dropout off."
            )
        if traits.bad_trouble:
            return (
                f"The bad command fails as it stands ({traits.bad_trouble}), but it passes once the options that are "
                "meant to change the result are as in the good one. Give those to both commands to search the rest."
            )
        # Nobody installs a release in order to change the weights, the data or the settings.
        held = self._effects(view).held & view.allowed
        unjudged = [each.id for each in view.changes(held) if held == view.allowed or each.kind == "package"]
        if not unjudged:
            return ""
        return (
            f"{name_some(unjudged)} could not be judged, since the run then starts from other weights, data or "
            "settings. Load the same weights and batches in both commands, or look for the fault in that difference."
        )


def _launcher(view: JournalView) -> int:
    """Returns the bit of the launcher's change, if that may alter the number of ranks."""
    return view.session.mask([LAUNCHER]) & view.allowed if view.traits_as(PairTraits).spans_layouts else 0
