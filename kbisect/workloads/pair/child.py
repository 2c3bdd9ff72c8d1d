"""A good command and a bad one as the workload. A trial runs a mix of the two."""

import copy
import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from kbisect.errors import UsageError
from kbisect.model.trial import REJECTED, Status, Verdict
from kbisect.process.jobs import Description, RunTrial, Worker
from kbisect.process.messages import Note
from kbisect.wire import Tagged
from kbisect.workloads.pair.differences import ENVIRONMENT, Differences
from kbisect.workloads.pair.traits import PairTraits
from kbisect.workloads.script.child import LoadedCommand
from kbisect.workloads.script.command_run import script_words
from kbisect.workloads.script.discovery import DISCOVERY, CommandTraits, learn
from kbisect.workloads.script.events import Probed, Summary, read_events

_OF_THE_BAD = "-bad"  # ends the names of what the bad command's first run leaves


@dataclass(kw_only=True)
class LoadedPair(LoadedCommand):
    """`argv` is the good command."""

    bad: list[str]

    _has_given_changes = True  # so its own swaps and flags stay as they are
    _keeps_swaps = True

    @cached_property
    def _differences(self) -> Differences:
        return Differences(self.argv, self.bad)

    def check(self) -> None:
        scripts: list[str] = []
        for words in (self._differences.good, self._differences.bad):
            (command := LoadedCommand(words.argv, [], self.options, None, None, None, None, None)).check()
            scripts += command.scripts
        self.scripts = list(dict.fromkeys([*scripts, *self._differences.files]))

    def describe(self, worker: Worker) -> Description:
        self.check()
        events, bad_events = (read_events(worker.scratch / (worker.job.needs + each))[0] for each in ("", _OF_THE_BAD))
        traits, bad = PairTraits(steps=self.steps, is_probed=bool(self.steps)), CommandTraits(steps=self.steps)
        learn(events, traits, self._may_compare, lambda _: True)
        learn(bad_events, bad, self._may_compare, lambda _: True)
        summaries = [each for each in (*events, *bad_events) if isinstance(each, Summary)]
        changes = self._differences.changes({name.partition(".")[0] for each in summaries for name in each.packages})
        for remark in self._differences.remarks:
            worker.reporter.send(Note(remark))
        if not changes:
            raise UsageError("The two commands do not differ in any option, variable, key of a file or package.")
        traits.given, traits.baseline = [each.id for each in changes], "as the good command"
        traits.packages = [each.id for each in changes if each.kind == "package"]
        if pair := self._differences.environments:
            for change in (each for each in changes if each.target in pair.mixable and each.kind == "package"):
                others = sorted(pair.with_needs({change.target}) - {change.target})
                traits.companions[change.id] = [f"{name}=={pair.bad.version(name)}" for name in others]
            # A package that only the bad environment has cannot be taken out of that.
            own = pair.with_needs({each.target for each in changes} & set(pair.mixable) - pair.good.packages.keys())
            traits.companions[ENVIRONMENT] = [f"{name}=={pair.bad.version(name)}" for name in sorted(own)]
        traits.bad_failure = bad.first_failure[0] if bad.first_failure else ""
        is_nan = bad.first_nan is not None and traits.first_nan is None
        traits.bad_trouble = (
            bad.first_failure[1] if bad.first_failure else f"its loss is NaN at step {bad.first_nan}" if is_nan else ""
        )
        traits.kept = list(dict.fromkeys([*traits.kept, *bad.kept, *bad.stuck]))
        traits.watched, traits.draws = sorted({*traits.watched, *bad.watched}), traits.draws or bad.draws
        traits.spans_layouts = traits.is_distributed or bad.is_distributed
        good_ranks, bad_ranks = (
            len({each.rank for each in own if isinstance(each, Probed)} - {None}) or 1 for own in (events, bad_events)
        )
        traits.bad_ranks = bad_ranks if bad_ranks != good_ranks else 0
        traits.compiles |= traits.has_reference and bad.compiles
        # A trial must get as far as the bad command's trouble.
        traits.steps = traits.steps and max(traits.steps, bad.steps or 0, bad.trouble_at or 0)
        traits.calibrates = traits.has_reference and self.options.oracle == "calibrated"
        traits.discovery_counts_as = DISCOVERY
        traits.warms_up &= script_words(self.argv) is not None and bad.warms_up
        traits.libraries = [each for each in traits.libraries if each in bad.libraries]
        return Description(changes, Tagged(traits), self.scripts)

    def trial(self, job: RunTrial, worker: Worker) -> Verdict:
        if job.leaves == DISCOVERY:
            self._run(worker)
            return self._run(_for_the_bad_command(worker))[0]
        verdict, traits = self._run(worker)[0], worker.traits_as(PairTraits)
        is_a_mix = 0 < len(set(job.on) & set(traits.given)) < len(traits.given)
        if (
            is_a_mix
            and verdict.status == Status.EXCEPTION
            and not traits.bad_failure.startswith(verdict.family or verdict.signature)
        ):
            detail = f"the script rejects this mix, which fails as neither command does: {verdict.detail}"
            return replace(verdict, status=Status.INVALID, detail=detail, signature=REJECTED)
        return verdict

    def _command(self, worker: Worker) -> tuple[list[str], dict[str, str]]:
        if worker.job.leaves.startswith(DISCOVERY):
            words = self._differences.bad if worker.job.leaves.endswith(_OF_THE_BAD) else self._differences.good
            return words.argv, words.variables
        return self._differences.mixed(set(worker.job.on), worker.traits_as(PairTraits).packages, worker.folder)


def _for_the_bad_command(worker: Worker) -> Worker:
    """Returns a worker for a second run within the same job, with a folder of its own."""
    order, folder = copy.copy(worker.order), Path(f"{worker.folder}{_OF_THE_BAD}")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    order.job, order.folder = Tagged(replace(worker.job, leaves=DISCOVERY + _OF_THE_BAD)), str(folder)
    return Worker(order, worker.reporter)
