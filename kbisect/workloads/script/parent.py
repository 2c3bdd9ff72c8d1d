"""Any command as a workload."""

import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from kbisect.engine.parts import Rerun, Workload, only
from kbisect.engine.view import JournalView
from kbisect.errors import UsageError, name_some
from kbisect.model.changes import ChangeInfo
from kbisect.model.options import Options, option, require_count
from kbisect.model.result import Result
from kbisect.process.jobs import Preloaded, RunTrial
from kbisect.search.model import Plan
from kbisect.workloads.script.traits import DISCOVERY, OWN_HASH_SEED, CommandTraits

_OWN = {"in_repro": True, "only_for": "a command, as in `kbisect run {} ... -- python train.py`"}


@dataclass(frozen=True, kw_only=True)
class Command(Workload):
    argv: list[str]
    args: list[str] = option([], flags=("--arg",), **_OWN)  # changes: words to add to its end
    fail_regex: str | None = option(None, **_OWN)
    metric: str | None = option(None, **_OWN)
    reset: str | None = option(None, **_OWN)
    compare: bool | None = option(None, **_OWN)
    steps: int | None = option(None, **_OWN)

    kind = "command"
    traits_type = CommandTraits
    starts_interpreter = is_steerable = True

    @property
    def folder(self) -> Path:
        return Path(self.cwd or "")

    @property
    def title(self) -> str:
        return shlex.join([Path(self.argv[0]).name, *self.argv[1:]])

    @property
    def stem(self) -> str:
        return Path(next((word for word in self.argv if word.endswith((".py", ".sh"))), self.argv[0])).stem

    @property
    def settings(self) -> dict[str, str]:
        return {} if os.sep in self.argv[0] else {f"which {self.argv[0]} is run": str(shutil.which(self.argv[0]))}

    @property
    def variables(self) -> dict[str, str]:
        """A set has one order in a fork of the template and in a new interpreter."""
        return {} if "PYTHONHASHSEED" in os.environ else {"PYTHONHASHSEED": "0", OWN_HASH_SEED: "1"}

    def check(self, options: Options) -> None:
        if options.dtype or options.compile:
            raise UsageError("--dtype and --compile need a hunt file. A command chooses those itself.")
        require_count("--steps", self.steps, 1)
        for flag, pattern in (("--fail-regex", self.fail_regex), ("--metric", self.metric)):
            try:
                re.compile(pattern or "")
            except re.error as error:
                raise UsageError(f"{flag} is no regular expression: {error}.") from None
        for argument in self.args:
            try:
                shlex.split(argument)
            except ValueError as error:
                raise UsageError(f"--arg {argument!r} cannot be split into words: {error}.") from None

    def load(self, options: Options) -> Preloaded:
        from kbisect.workloads.script.child import LoadedCommand

        return LoadedCommand(
            self.argv, self.args, options, self.fail_regex, self.metric, self.reset, self.compare, self.steps
        )

    def rerun(self, changes: list[str]) -> Rerun:
        return Rerun("run", [*only(changes), "--", *self.argv])

    def discovery(self, view: JournalView) -> RunTrial | None:
        options = view.session.state.options
        if (options.flags or options.env or options.cure or self.args) and not self.compare:
            return None
        return RunTrial(leaves=DISCOVERY)

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        traits = view.traits_as(CommandTraits)
        result.steps = traits.steps if traits.was_cut else None
        result.stuck = [{"change": change, "why": why} for change, why in traits.stuck.items()]
        for finding in result.findings:
            changes = view.changes(view.session.mask(finding.changes))
            finding.made_at = {each.id: "{}:{}".format(*each.made_at) for each in changes if each.made_at}
        caveats = [result.reason]
        if traits.stuck:
            caveats.append(f"{name_some(list(traits.stuck))} cannot be turned off, and so could not be judged.")
        if traits.why_not_compared:
            caveats.append(
                f"No tensor was compared: {traits.why_not_compared}. Install it there, or give --no-compare."
            )
        elif self.compare and not traits.has_reference and not result.findings and plan.baseline_failure is None:
            caveats.append("Nothing could be compared: the command called no module and no compiled function.")
        result.reason = " ".join(filter(None, caveats))

    def is_editable(self, view: JournalView, flag: ChangeInfo) -> bool:
        plan = view.traits_as(CommandTraits).plans.get(flag.id)
        return not (plan and plan.discovered)
