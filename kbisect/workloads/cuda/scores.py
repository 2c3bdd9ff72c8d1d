"""The results of `kbisect validate` and `kbisect mutate`, from a session's trials."""

import os
from collections.abc import Iterator
from itertools import combinations
from typing import Any

from kbisect.engine.view import JournalView
from kbisect.model.changes import ChangeInfo
from kbisect.model.rows import SuiteRow
from kbisect.model.trial import Status, Trial
from kbisect.workloads.cuda.jobs import is_fatal
from kbisect.workloads.cuda.traits import CudaTraits

Row = dict[str, Any]
_MOST_SUITES_TO_TRY_EVERY_CHOICE = 16


def validation(kernel: ChangeInfo, trial: Trial) -> Row:
    verdict = trial.verdict
    return {
        "kernel": kernel.id,
        "passed": verdict.status == Status.PASS,
        "status": verdict.status,
        "detail": verdict.traceback if verdict.status == Status.COMPILE_ERROR else verdict.detail,
        "suites": list(map(shown, verdict.suites)),
        "trial": trial.number,
    }


def mutation(view: JournalView, traits: CudaTraits) -> Row:
    # Where KernelBench's rule fails the right kernel too, its failing a mutant shows nothing.
    alarms = {
        change.id: [row["suite"] for row in trial.verdict.suites if row["kernelbench"]]
        for change, trial in judged(view, "cuda")
    }
    mutants = [_mutant(change, trial, alarms.get(change.kernel, [])) for change, trial in judged(view, "mutant")]
    return scores(mutants, traits.suites) | {
        "dropped": {"not_compiling": 0, "same_code": 0} | traits.dropped,
        "kernelbench_false_alarms": sum(map(len, alarms.values())),
    }


def scores(mutants: list[Row], suites: dict[str, list[str]]) -> Row:
    counted = [mutant for mutant in mutants if mutant["status"] != Status.INVALID]
    kernels = {name: own for name in suites if (own := [each for each in counted if each["kernel"] == name])}
    families = dict.fromkeys(mutant["family"] for mutant in counted)
    calm = [mutant["seconds"] for mutant in counted if not mutant["crashed_or_hung"]]
    return {
        **_tally(counted),
        "unjudged": len(mutants) - len(counted),
        "crashed_or_hung": len(counted) - len(calm),
        "per_second": len(calm) / sum(calm) if sum(calm) else None,
        "by_family": {name: _tally([each for each in counted if each["family"] == name]) for name in sorted(families)},
        "by_kernel": {
            name: _tally(own)
            | {
                "by_suite": {suite: sum(suite in each["killed_by"] for each in own) for suite in suites[name]},
                "fewest_suites": fewest_suites(suites[name], [set(each["killed_by"]) for each in own]),
            }
            for name, own in kernels.items()
        },
        "survivors": [
            {key: each[key] for key in ("id", "family", "diff")} for each in counted if not each["killed_by"]
        ],
        "mutants": mutants,
    }


def fewest_suites(suites: list[str], killers: list[set[str]]) -> list[str]:
    """Exact for a usual number of suites, and greedy beyond."""
    left = {frozenset(each) for each in killers if each}
    if len(suites) <= _MOST_SUITES_TO_TRY_EVERY_CHOICE:
        choices = (choice for size in range(len(suites) + 1) for choice in combinations(suites, size))
        return list(next(choice for choice in choices if all(each.intersection(choice) for each in left)))
    chosen = []
    while left:
        chosen.append(max(suites, key=lambda suite: sum(suite in each for each in left)))
        left = {each for each in left if chosen[-1] not in each}
    return chosen


def _tally(mutants: list[Row]) -> Row:
    killed = sum(bool(mutant["killed_by"]) for mutant in mutants)
    return {
        "total": len(mutants),
        "killed": killed,
        "kill_rate": killed / len(mutants) if mutants else None,
        "killed_by_kernelbench_rule": sum(bool(mutant["kernelbench_killed_by"]) for mutant in mutants),
    }


def _mutant(change: ChangeInfo, trial: Trial, alarms: list[str]) -> Row:
    path, line = change.defined_at or ("", 0)
    rows, name = trial.verdict.suites, os.path.basename(path)
    before, after = change.default.split("\n"), change.value.split("\n")
    diff = [f"--- {name}", f"+++ {name}", f"@@ -{line},{len(before)} +{line},{len(after)} @@"]
    return {
        "id": change.id,
        "kernel": change.kernel,
        "family": change.target,
        "status": trial.verdict.status if rows else Status.INVALID,
        "killed_by": [row["suite"] for row in rows if row["status"] != Status.PASS],
        "kernelbench_killed_by": [row["suite"] for row in rows if row["kernelbench"] and row["suite"] not in alarms],
        "crashed_or_hung": is_fatal(trial.verdict),
        "seconds": trial.seconds,
        "diff": "\n".join([*diff, *(f"-{each}" for each in before), *(f"+{each}" for each in after)]),
        "trial": trial.number,
    }


def judged(view: JournalView, kind: str) -> Iterator[tuple[ChangeInfo, Trial]]:
    session = view.session
    latest = {seen.on: seen.trial for seen in view.observations}
    for place, change in enumerate(session.state.changes if latest else []):
        if change.kind == kind and change.present and 1 << place in latest:
            yield change, session.history.trials[latest[1 << place]]


def shown(row: SuiteRow) -> Row:
    return {key: row.get(key) for key in ("suite", "status", "trials", "margin", "max_diff", "detail")}
