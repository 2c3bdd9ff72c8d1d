"""How results and trials are put into words, the same in every view."""

import re
from collections import Counter
from typing import Any, cast

from kbisect.engine.events import RunningTrial
from kbisect.errors import name_some
from kbisect.export.gate_wording import gate_headline, gate_lines
from kbisect.export.text import count, one_line
from kbisect.model.coverage import CoveredKernel
from kbisect.model.result import Outcome, Result
from kbisect.model.trial import Status, Trial, Verdict
from kbisect.session.history import History

_MOST_HIDDEN, _MOST_KERNELS = 3, 12


def headline(result: Result) -> str:
    if result.recheck:
        return _recheck_headline(result)
    if result.validation:
        return gate_headline(result)
    if rows := result.evaluations:
        right, fast = sum(row["accuracy_pass"] for row in rows), sum(row["status"] == "pass" for row in rows)
        return f"{right} of {count(len(rows), 'solution')} right, and {fast} of those at least as fast as the reference"
    trials = count(result.trials, "trial")
    kinds = {finding.kind for finding in result.findings}
    found = count(len(result.findings), kinds.pop() if kinds in ({"culprit"}, {"cure"}) else "finding")
    if first := next((each for each in result.findings if each.first_bad), None):
        found = f"{'a range that holds ' * (first.kind == 'range')}the first bad {first.first_bad}"
    hidden = "a site is" if len(result.hidden_sites) == 1 else f"each of {len(result.hidden_sites)} sites is"
    return {
        Outcome.FOUND: f"Found {found if result.findings else 'the fault in the compiler'} in {trials}",
        Outcome.NO_FAILURE: f"No failure in {trials}{_extent(result)}"
        + (f", but {hidden} wrong by itself" if result.hidden_sites else "")
        + (f" ({count(result.compared, 'tensor')} compared in each)" if result.compared else ""),
        Outcome.BASELINE_FAILS: f"The baseline fails ({trials})",
        Outcome.INCONCLUSIVE: f"Inconclusive after {trials}",
        Outcome.STOPPED: f"Stopped after {trials}" + (f", with {found} so far" if result.findings else ""),
    }[result.outcome]


def _extent(result: Result) -> str:
    """Returns the words that say how little a pass may cover."""
    coverage = result.coverage
    steps = f", in the first {count(result.steps, 'step')}" if result.steps else ""
    return steps + (f", by {coverage['judged_by']}" if coverage and coverage["judged_by"] else "")


def coverage_lines(result: Result) -> list[str]:
    """Returns a line on the passes that were compared, and one for each kernel with all its sites."""
    if not (coverage := result.coverage) or result.evaluations or result.validation or result.verification:
        return []
    passes = (("forward", "forward pass"), ("backward", "backward pass"), ("update", "update"))
    counts = [count(number, noun) for key, noun in passes if (number := cast(int, coverage.get(key)))]
    # Beside a finding, the kernels that were judged go without saying.
    is_brief = bool(result.findings) or result.outcome == Outcome.STOPPED
    lines = [f"Compared in each trial: {', '.join(counts)}."] if counts and not is_brief else []
    groups: dict[tuple[str, str], list[CoveredKernel]] = {}
    for kernel in coverage["kernels"] if coverage["compared"] else []:
        why = f"{'trusted' if kernel.get('trusted') else 'NOT JUDGED'}: {kernel.get('why')}"
        if not (kernel["against"] and is_brief):
            fate = f"held against its {kernel['against']}" if kernel["against"] else why
            groups.setdefault((kernel["id"].partition("@")[0], fate), []).append(kernel)
    for (name, fate), kernels in sorted(groups.items(), key=lambda each: bool(each[1][0]["against"]))[:_MOST_KERNELS]:
        calls = sum(each["calls"] or 0 for each in kernels)
        where = f"{name} at {len(kernels)} sites" if kernels[1:] else kernels[0]["id"]
        lines.append(f"  {where}, {count(calls, 'call')}: {fate}" if calls else f"  {where}: {fate}")
    if len(groups) > _MOST_KERNELS:
        lines.append(f"  and {count(len(groups) - _MOST_KERNELS, 'more kernel')}, which --json lists")
    return lines + (
        [f"Patched in, and never ran: {name_some(coverage['never_ran'])}."] if coverage["never_ran"] else []
    )


def _recheck_headline(result: Result) -> str:
    assert result.recheck is not None
    counts = Counter(finding.now or "not judged" for finding in result.findings)
    states = ", ".join(f"{number} {'fail' if now == 'fails' and number > 1 else now}" for now, number in counts.items())
    if not result.recheck["complete"]:
        return f"Rechecking {count(len(result.findings), 'finding')}"
    all_on = result.recheck["all_on"]
    together = f"With everything on: {Status(all_on['status']).words}" if all_on else ""
    return ". ".join(filter(None, [f"Rechecked: {states}" if states else "No finding to recheck", together]))


def earlier_lines(result: Result) -> list[str]:
    return [
        f"{each.now or 'not rechecked':<14} {one_line(name_some(each.changes))} ({each.status.words})"
        for each in result.earlier_findings
    ]


def score_lines(result: Result) -> list[str]:
    if not (result.evaluations and result.scores):
        return []
    counts = ", ".join(f"{number} {Status(status).words}" for status, number in result.scores["counts"].items())
    return [counts, "  ".join(f"fast_{p} {share:.0%}" for p, share in result.scores["fast_p"].items())]


def diagnosis(result: Result) -> list[str]:
    """All that a result says beside its findings."""
    stages = {
        "eager": "eager (Dynamo alone)",
        "aot_eager": "aot_eager (Dynamo passes)",
        "inductor": "inductor (eager and aot_eager pass)",
    }
    lines = [f"It first fails at the stage {stages[result.stage]}."] if result.stage else []
    if result.submodule is not None:
        lines.append(
            f"Compiling {result.submodule} alone is enough to fail."
            if result.submodule
            else "No submodule fails when it alone is compiled."
        )
    if (all_on := result.recheck and result.recheck["all_on"]) and all_on["status"] != Status.PASS:
        lines.append(f"With everything on (trial {all_on['trial']}): {all_on['detail']}")
    if result.steps:
        lines.append(f"Each trial was judged for {count(result.steps, 'step')}. For a later fault, give --steps.")
    return (
        lines
        + coverage_lines(result)
        + score_lines(result)
        + gate_lines(result)
        + verification_lines(result)
        + kernel_lines(result)
        + site_remarks(result)
    )


def site_remarks(result: Result) -> list[str]:
    """What the shadow run saw and no finding says."""
    if any(set(finding.changes) & set(result.hidden_sites) for finding in result.findings):
        return []
    rows = {row["change"]: row for row in result.sites}
    lines = [
        f"Wrong by itself, though the model's output hides it: {change}: {rows[change]['detail']}"
        for change in result.hidden_sites[:_MOST_HIDDEN]
    ]
    more = result.hidden_sites[_MOST_HIDDEN:]
    return lines + ([f"So are {name_some(more)}."] if more else [])


def verification_lines(result: Result) -> list[str]:
    if not (about := result.verification):
        return []
    speed = about["end_to_end_speedup"]
    times = f"{about['new_time_ms']:.4g} ms against {about['ref_time_ms']:.4g} ms" if speed else ""
    lines = [f"With all kernels: {about['correctness']}." + (f" End to end: {speed:.2f}× ({times})." if speed else "")]
    lines += [f"  {kernel['name']}: {count(kernel['sites'], 'site')}" for kernel in about["kernels"] if kernel["sites"]]
    lines += [f"Matched nothing, and so not tried: {', '.join(about['unmatched'])}."] if about["unmatched"] else []
    return lines + ([f"Listed, but not optimised yet: {', '.join(about['missing'])}."] if about["missing"] else [])


def kernel_lines(result: Result) -> list[str]:
    def error(row: dict[str, Any]) -> str:
        return "" if row["max_abs_error"] is None else f"max error {row['max_abs_error']:.3g}"

    rows = [
        f"  {row['correctness']:<6}{row['kernel_type']} (rank {row['rank']})  {error(row)}  {row['reason']}".rstrip()
        for row in result.diagnosis
    ]
    return ["Each kernel alone:", *rows] if rows else []


def purpose(trial: Trial | RunningTrial) -> str:
    """A proof runs the baseline again and again, which would look like a loop."""
    return "control" if trial.purpose == "proof" and not trial.on else trial.purpose


def remarks(history: History, trial: Trial) -> str:
    """Why a trial does not count as it stands, in brackets."""
    found = [
        one_line(re.sub(r"^([0-9a-f]{10})[0-9a-f]{30,}$", r"\1", trial.at), 50),
        trial.set_aside,
        "outdated" if history.is_outdated(trial) else "",
        "ran ahead" if trial.number in history.spare else "",
        "all off again, to rule out luck or an outage" if purpose(trial) == "control" and not trial.at else "",
    ]
    found += (
        [one_line(trial.variant.partition("=")[2].partition(" #")[0], 50)]
        if trial.purpose not in ("capture", "gate")
        else []
    )
    found += [f"marked {history.marks[trial.number]}"] if trial.number in history.marks else []
    found += [f"{len(trial.verdict.idle)} never ran"] if trial.verdict.idle else []
    return "".join(f"({remark}) " for remark in found if remark and remark != trial.verdict.detail)


def written_lines(verdict: Verdict) -> list[str]:
    """Returns a line for each file that a trial wrote in its private view."""
    return [
        f"wrote {row['path']} ({count(row['bytes'], 'byte')}{'' if row['kept'] else ', too large to keep'})"
        for row in verdict.wrote
    ]
