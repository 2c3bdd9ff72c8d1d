"""The results of `kbisect validate` and `kbisect mutate`, from a session's trials."""

import os
from collections.abc import Iterator
from itertools import combinations
from typing import Any

from kbisect.engine.view import JournalView
from kbisect.model.changes import ChangeInfo
from kbisect.model.trial import Status, Trial
from kbisect.search.model import Request
from kbisect.workloads.cuda.parent import is_fatal

Row = dict[str, Any]
_MOST_SUITES_TO_TRY_EVERY_CHOICE = 16


def validation(view: JournalView) -> list[Row]:
    return [
        {
            "kernel": change.id,
            "passed": trial.verdict.status == Status.PASS,
            "status": trial.verdict.status,
            "detail": trial.verdict.traceback if trial.verdict.status == Status.COMPILE_ERROR else trial.verdict.detail,
            "suites": [_shown(row) for row in _suites(view, change, trial)[0]],
            "trial": trial.number,
        }
        for change, trial in _judged(view, "cuda")
    ]


def remaining_suites(view: JournalView) -> Request | None:
    """A crash or a hang ends its process, and the suites after it need another."""
    return next(filter(None, (_suites(view, *each)[1] for each in _judged(view, "cuda"))), None)


def mutation(view: JournalView) -> Row | None:
    state = view.session.state
    if not state.source.get("mutates") or not state.traits:
        return None
    # Where KernelBench's rule fails the right kernel too, its failing a mutant shows nothing.
    alarms = {
        change.id: [row["suite"] for row in trial.verdict.suites if row["kernelbench"]]
        for change, trial in _judged(view, "cuda")
    }
    mutants = [_mutant(change, trial, alarms.get(change.kernel, [])) for change, trial in _judged(view, "mutant")]
    return scores(mutants, state.traits["suites"]) | {
        "dropped": {"not_compiling": 0, "same_code": 0} | state.traits["dropped"],
        "kernelbench_false_alarms": sum(map(len, alarms.values())),
    }


def scores(mutants: list[Row], suites: dict[str, list[str]]) -> Row:
    judged = [mutant for mutant in mutants if mutant["status"] != Status.INVALID]
    kernels = {name: own for name in suites if (own := [each for each in judged if each["kernel"] == name])}
    families = dict.fromkeys(mutant["family"] for mutant in judged)
    calm = [mutant["seconds"] for mutant in judged if not mutant["crashed_or_hung"]]
    return {
        **_tally(judged),
        "unjudged": len(mutants) - len(judged),
        "crashed_or_hung": len(judged) - len(calm),
        "per_second": len(calm) / sum(calm) if sum(calm) else None,
        "by_family": {name: _tally([each for each in judged if each["family"] == name]) for name in sorted(families)},
        "by_kernel": {
            name: _tally(own)
            | {
                "by_suite": {suite: sum(suite in each["killed_by"] for each in own) for suite in suites[name]},
                "fewest_suites": fewest_suites(suites[name], [set(each["killed_by"]) for each in own]),
            }
            for name, own in kernels.items()
        },
        "survivors": [{key: each[key] for key in ("id", "family", "diff")} for each in judged if not each["killed_by"]],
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


def _judged(view: JournalView, kind: str) -> Iterator[tuple[ChangeInfo, Trial]]:
    session = view.session
    latest = {seen.on: seen.trial for seen in view.observations} if session.state.source["kind"] == "cuda" else {}
    for place, change in enumerate(session.state.changes if latest else []):
        if change.kind == kind and change.present and 1 << place in latest:
            yield change, session.history.trials[latest[1 << place]]


def _suites(view: JournalView, kernel: ChangeInfo, trial: Trial) -> tuple[list[Row], Request | None]:
    rows = list(trial.verdict.suites)
    while 0 < len(rows) < len(view.session.state.traits["suites"][kernel.id]):
        request = Request(trial.on, "gate", variant=f"suites={len(rows)}")
        if (more := view.side_trial(request.variant, trial.on)) is None:
            return rows, request
        if not more.verdict.suites:
            break
        rows += more.verdict.suites
    return rows, None


def _shown(row: Row) -> Row:
    return {key: row.get(key) for key in ("suite", "status", "trials", "margin", "max_diff", "detail")}
