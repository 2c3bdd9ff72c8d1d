"""How results, findings and trials are put into words, the same in every view."""

import re
from collections import Counter
from typing import Any, cast

from kbisect.engine.events import TrialClock
from kbisect.errors import name_some, runs_in_words
from kbisect.export.text import count, one_line
from kbisect.model.changes import kernel_name
from kbisect.model.ranks import ranks_in_words
from kbisect.model.result import Finding, FindingKind, Outcome, Result
from kbisect.model.sections import (
    AUTOGRAD,
    FLOAT64,
    ORIGINAL,
    REFERENCE,
    Alarm,
    CoveredKernel,
    KernelDiagnosis,
    Location,
    SourceLine,
)
from kbisect.model.trial import Check, Effect, Status, Trial, Verdict
from kbisect.session.history import History

_MOST_HIDDEN, _MOST_KERNELS = 3, 12
_MOST_COMMITS = 8
_MOST_LAYERS = 5
_AGAINST: dict[str | None, str] = {
    ORIGINAL: "its original",
    REFERENCE: "its reference",
    AUTOGRAD: "autograd on its own forward",
    FLOAT64: "float64",
}
_EFFECTS: dict[str | None, str] = {
    Effect.FAILS: "makes it fail",
    Effect.FORWARD: "changes a result",
    Effect.BACKWARD: "changes a gradient",
    Effect.UPDATE: "changes an update",
    Effect.DATA: "other data, so held equal",
    Effect.WEIGHTS: "other initial weights, so held equal",
    Effect.SETTINGS: "other hyperparameters or precision, so held equal",
    Effect.ROUNDING: "only rounding",
    Effect.NONE: "no effect",
    None: "not known",
}
Row = dict[str, Any]


def headline(result: Result) -> str:
    if result.recheck:
        return _recheck_headline(result)
    if result.validation:
        return gate_headline(result)
    if rows := result.evaluations:
        right, fast = sum(row["accuracy_pass"] for row in rows), sum(row["status"] == "pass" for row in rows)
        return f"{right} of {count(len(rows), 'solution')} right, and {fast} of those at least as fast as the reference"
    if (about := result.monitored) and not result.trials:
        alarms = count(len(result.alarms), "alarm") if result.alarms else "No alarm"
        status = about["status"]
        ending = " so far" if status is None else f". The job ended with status {status}" if status else ""
        return f"{alarms} in {count(about['steps'], 'step')}{ending}"
    trials = count(result.trials - result.diff_trials or result.trials, "trial")
    kinds = {finding.kind for finding in result.findings}
    found = count(len(result.findings), kinds.pop() if kinds in ({"culprit"}, {"cure"}) else "finding")
    if first := next((each for each in result.findings if each.first_bad), None):
        found = f"{'a range that holds ' if first.kind == FindingKind.RANGE else ''}the first bad {first.first_bad}"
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
    steps = f", in step {result.hunted_step['step']} alone" if result.hunted_step else steps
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
    ops = Counter[str]()
    blamed = {kernel_name(finding.changes[0]) for finding in result.findings if finding.check}
    for kernel in coverage["kernels"] if coverage["compared"] else []:
        why = f"{'trusted' if kernel.get('trusted') else 'NOT JUDGED'}: {kernel.get('why')}"
        is_judged = kernel["against"] in _AGAINST
        if kernel["against"] == FLOAT64:
            ops[kernel_name(kernel["id"])] += kernel["calls"] or 0
        elif not (is_judged and is_brief) and kernel_name(kernel["id"]) not in blamed:
            fate = f"held against {_AGAINST[kernel['against']]}" if is_judged else why
            fate += f": {kernel['why']}" if kernel["against"] == REFERENCE and kernel.get("why") else ""
            groups.setdefault((kernel_name(kernel["id"]), fate), []).append(kernel)
    for (name, fate), kernels in sorted(groups.items(), key=lambda each: each[1][0]["against"] in _AGAINST)[
        :_MOST_KERNELS
    ]:
        calls = sum(each["calls"] or 0 for each in kernels)
        where = f"{name} at {len(kernels)} sites" if kernels[1:] else kernels[0]["id"]
        lines.append(f"  {where}, {count(calls, 'call')}: {fate}" if calls else f"  {where}: {fate}")
    if len(groups) > _MOST_KERNELS:
        lines.append(f"  and {count(len(groups) - _MOST_KERNELS, 'more kernel')}, which --json lists")
    if ops and not is_brief:
        lines.append(f"  torch's own {name_some([*ops])}, {count(ops.total(), 'call')}: held against float64")
    if coverage["never_ran"]:
        lines.append(f"Patched in, and never ran: {name_some(coverage['never_ran'])}.")
    return lines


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
    """Returns all that a result says beside its findings."""
    stages = {
        "eager": "eager (Dynamo alone)",
        "aot_eager": "aot_eager (Dynamo passes)",
        "inductor": "inductor (eager and aot_eager pass)",
    }
    lines = [f"It first fails at the stage {stages[result.stage]}."] if result.stage else []
    if result.submodule:
        lines.append(f"Compiling {result.submodule} alone is enough to fail.")
    elif result.submodule is not None:
        lines.append("No submodule fails when it alone is compiled.")
    if (all_on := result.recheck and result.recheck["all_on"]) and all_on["status"] != Status.PASS:
        lines.append(f"With everything on (trial {all_on['trial']}): {all_on['detail']}")
    if result.steps and not result.hunted_step:
        lines.append(f"Each trial was judged for {count(result.steps, 'step')}. For a later fault, give --steps.")
    return (
        lines
        + monitor_lines(result)
        + step_lines(result)
        + coverage_lines(result)
        + quantised_lines(result)
        + difference_lines(result)
        + score_lines(result)
        + gate_lines(result)
        + verification_lines(result)
        + kernel_lines(result)
        + site_remarks(result)
    )


def alarm_line(alarm: Alarm) -> str:
    where = f" on {ranks_in_words(alarm['ranks'])}" if alarm["ranks"] else ""
    site = f", while {alarm['site']} ran" if alarm["site"] and alarm["site"] not in alarm["reason"] else ""
    kept = {"step": "The step was caught.", "batch": "Only its batch was caught."}.get(alarm["caught"], "")
    return one_line(f"Step {alarm['step']}{where}: {alarm['reason']}{site}. {kept}".strip(), 1000)


def monitor_lines(result: Result) -> list[str]:
    """Returns a monitored job's alarms, and until it is hunted, how its kernels did."""
    lines = [f"Alarm {number}. {alarm_line(each)}" for number, each in enumerate(result.alarms[:_MOST_KERNELS], 1)]
    if not (about := result.monitored) or result.trials:
        return lines
    for name in list(dict.fromkeys(kernel_name(each["id"]) for each in about["kernels"]))[:_MOST_KERNELS]:
        own = [each for each in about["kernels"] if each["id"].startswith(f"{name}@")]
        fate = {"pass": "right", "invalid": "NOT JUDGED"}.get(own[0]["status"], "wrong")
        if fate == "right" and (unjudged := sum(each["status"] == "invalid" for each in own)):
            fate = f"NOT JUDGED at {unjudged} of its {len(own)} sites"
        lines.append(f"  {name}, checked on {count(sum(each['calls'] for each in own), 'call')}: {fate}")
    return lines + about["remarks"]


def step_lines(result: Result) -> list[str]:
    if not (about := result.hunted_step):
        return []
    lines = [f"Its trials run step {about['step']} alone, from the state in which it was caught."]
    if samples := about["samples"]:
        which = f"{'samples' if samples[1:] else 'sample'} {runs_in_words(samples)}"
        others = "also fails" if about["others_fail"] else "does not fail"
        lines.append(f"It fails on {which} alone, of {about['batch']} (from 0). The rest of the batch {others}.")
    return lines


def difference_lines(result: Result) -> list[str]:
    """Returns the differences between two commands, with a line for each effect."""
    by_effect = {effect: [each["id"] for each in result.differences if each["effect"] == effect] for effect in _EFFECTS}
    lines = [f"  {_EFFECTS[effect]}: {name_some(ids, _MOST_KERNELS)}" for effect, ids in by_effect.items() if ids]
    is_known = any(each["effect"] for each in result.differences)
    return [f"The commands differ in {count(len(result.differences), 'way')}.", *lines] if is_known else []


def quantised_lines(result: Result) -> list[str]:
    if not (about := result.quantised):
        return []
    layers = about["layers"]
    lines = [
        f"Quantising {count(len(layers), 'layer')} moves the output by {about['harm']:.1%}. The worst, each alone:"
    ]
    lines += [f"  {each['harm']:>7.2%}  {each['id']}" for each in layers[:_MOST_LAYERS]]
    if not about["leave"]:
        return [*lines, "None stands out from its peers."]
    sites = name_some([each.partition("@")[2] for each in about["leave"]], _MOST_KERNELS)
    return [*lines, f"With {sites} left unquantised, it moves by {about['harm_without']:.1%}."]


def site_remarks(result: Result) -> list[str]:
    """Returns what the shadow run saw and no finding says."""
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
    def error(row: KernelDiagnosis) -> str:
        return "" if row["max_abs_error"] is None else f"max error {row['max_abs_error']:.3g}"

    rows = [
        f"  {row['correctness']:<6}{row['kernel_type']} (rank {row['rank']})  {error(row)}  {row['reason']}".rstrip()
        for row in result.diagnosis
    ]
    return ["Each kernel alone:", *rows] if rows else []


def purpose(trial: Trial | TrialClock) -> str:
    """Returns why a trial ran. A proof's many baselines are called controls, or they would look like a loop."""
    return "control" if trial.purpose == "proof" and not trial.on else trial.purpose


def status_words(trial: Trial) -> str:
    """Returns how a trial ended. One of a diff may be handed the reference's tensors, so its pass clears nothing."""
    status = trial.verdict.status
    return "measured" if trial.purpose == "diff" and (status == Status.PASS or status.is_wrong) else status.words


_DIFF_RUNS = {"diff=free": "errors as they add up", "diff=own": "each module on the reference's inputs"}


def remarks(history: History, trial: Trial) -> str:
    """Returns remarks on a trial, each in brackets, such as why it does not count as it stands."""
    found = [
        one_line(re.sub(r"^([0-9a-f]{10})[0-9a-f]{30,}$", r"\1", trial.at), 50),
        trial.set_aside,
        "outdated" if history.is_outdated(trial) else "",
        "ran ahead" if trial.number in history.spare else "",
        "all off again, to rule out luck or an outage" if purpose(trial) == "control" and not trial.at else "",
    ]
    if trial.purpose not in ("capture", "gate"):
        variant = trial.variant.partition(" #")[0]
        found.append(_DIFF_RUNS.get(variant) or one_line(variant.partition("=")[2], 50))
    found += [f"marked {history.marks[trial.number]}"] if trial.number in history.marks else []
    found += [f"{len(trial.verdict.idle)} never ran"] if trial.verdict.idle else []
    return "".join(f"({remark}) " for remark in found if remark and remark != trial.verdict.detail)


def written_lines(verdict: Verdict) -> list[str]:
    """Returns a line for each file that a trial wrote in its private view."""
    return [
        f"wrote {row['path']} ({count(row['bytes'], 'byte')}{'' if row['kept'] else ', too large to keep'})"
        for row in verdict.wrote
    ]


def recheck_fact(finding: Finding) -> str:
    about = finding.rechecked
    assert about
    trials = f"{'trials' if len(about['trials']) > 1 else 'trial'} {runs_in_words(about['trials'])}"
    gone = f", without {name_some(about['gone'])}, which the hunt no longer has" if about["gone"] else ""
    words = {"fixed": "it passes", "fails": "it fails as before", "changed": "it fails in another way"}
    ending = f": {about['detail']}" if about["detail"] and about["detail"] != finding.detail else "."
    return f"Now {words.get(finding.now or '', 'it cannot be judged')} ({trials}){gone}{ending}"


def location_lines(location: Location) -> list[str]:
    """Returns the descent into the compiler, as far as it has come."""

    def at(source: SourceLine | None) -> str:
        if not source:
            return ""
        return f"{source['file']}:{source['line']}" + (f", in {source['module']}" if source["module"] else "")

    unknown = "not known" if location["complete"] else "..."
    source, left = location["source"], location.get("suspects")
    decision = (
        f"{location['name']} ({location['kind']})".replace("_shapes)", " shapes)") if location["name"] else unknown
    )
    rows = [("stage", location["stage"] or unknown), ("graph", location["graph"] or unknown)]
    rows.append(("decision", f"{count(left, 'suspect')} left" if left else decision))
    rows += [("line", at(source)), ("", source["text"])] if source else []
    rows += [("with", f"{each['name']} ({each['kind']})  {at(each['source'])}".strip()) for each in location["with"]]
    rows += [("when on", name_some(location["changes"]))] if location["changes"] else []
    rows += [("proof", f"trials {runs_in_words(location['proof'])}")] if location["proof"] else []
    if shrunk := location.get("shrunk"):
        more = "; resume with --shrink N for more steps" if "out_of_budget" in shrunk else ""
        rows.append(("shrunk", f"to {shrunk['ops']} of {count(shrunk['captured_ops'], 'op')}{more}"))
    return [f"{label:<10}{text}" for label, text in rows] + location["remarks"]


def location_listings(location: Location) -> dict[str, str]:
    """Returns the pieces of Python to show under the descent, by their titles."""
    shrunk = location.get("shrunk") or {}
    listings = {
        "The smallest graph that fails": shrunk.get("function", ""),
        "A workaround, to paste before torch.compile runs": "\n".join(location["workaround"]),
    }
    return {title: text for title, text in listings.items() if text}


def finding_title(finding: Finding) -> str:
    return (f"[{finding.now}] " if finding.now else "") + _kind_of(finding)


def _kind_of(finding: Finding) -> str:
    size = len(finding.changes)
    if finding.kind == FindingKind.RANGE:
        return f"The first bad {finding.first_bad} is one of these {size}: {finding.status.words}"
    if finding.first_bad:
        return f"First bad {finding.first_bad}: {finding.status.words}"
    if not finding.minimal:
        return f"This configuration fails ({finding.status.words}); it was not narrowed down"
    if finding.kind == FindingKind.CUMULATIVE:
        return f"Cumulative {finding.status.words}: no one change is at fault; small effects add up, as in these {size}"
    if finding.kind == FindingKind.LOCATION:
        return f"Under torch.compile: {finding.status.words}"
    if finding.kind == FindingKind.CURE:
        return f"Cure for the {finding.status.words}" + (f": these {size} together" if size > 1 else "")
    if finding.check:
        return f"Culprit: {finding.status.words}, by the check `{finding.check}`"
    when = " in eager" if finding.phase == "reference" else ""
    return f"Culprit: {finding.status.words}{when}" + (f", only with these {size} together" if size > 1 else "")


def finding_facts(finding: Finding) -> list[str]:
    """Returns what there is to know about a finding, beyond its changes."""
    facts = [recheck_fact(finding)] if finding.rechecked else []
    facts += ["{hash:.10} {subject} ({author}, {date})".format(**each) for each in finding.commits[-_MOST_COMMITS:]]
    facts += [finding.detail] if finding.detail else []
    if finding.kind == FindingKind.RANGE:
        facts.append(
            f"The last one fails. The others gave no verdict on it: {name_some(finding.stepped_round) or 'excluded'}."
        )
    facts += [f"It shows on {ranks_in_words(finding.ranks)}."] if finding.ranks else []
    facts += [f"Kernel-wide: {kernel} failed at every other site tried too." for kernel in finding.kernel_wide]
    facts += [f"{change} is put in at {place}." for change, place in finding.made_at.items()]
    facts += (
        [f"It only loads with {name_some(finding.companions, _MOST_KERNELS)}, which came with it."]
        if finding.companions
        else []
    )
    for name in dict.fromkeys(kernel_name(row["change"]) for row in finding.sites):
        sites = [row for row in finding.sites if row["change"].startswith(f"{name}@")]
        places = name_some([row["change"].partition("@")[2] for row in sites])
        if name == Check.REPLICAS:
            facts.append(f"The ranks drift apart: {sites[0]['detail']}")
        else:
            facts.append(f"It turns on {name}, which is wrong on its own calls at {places}: {sites[0]['detail']}")
    facts += (
        [f"Its {'backward pass' if finding.is_in_backward else 'code'} is at {finding.defined_at}."]
        if finding.defined_at
        else []
    )
    facts += [f"It ran on the backend {finding.backend}."] if finding.backend else []
    facts += ["It is right on another backend, which the lines below pick."] if finding.check and finding.lines else []
    facts += [f"Sanitizer: {finding.sanitizer['detail']}"] if finding.sanitizer else []
    for kernel in dict.fromkeys(row["kernel"] for row in finding.configs):
        rows = [row for row in finding.configs if row["kernel"] == kernel]
        wrong = [row["config"] for row in rows if row["status"] in ("wrong_result", "wrong_gradient")]
        right = sum(row["status"] == "pass" for row in rows)
        which = f"wrong with {'; '.join(wrong)}, and right with {right}" if right else "right with none"
        facts.append(f"Of the {len(rows)} autotuning configs of {kernel}, it is {which}.")
    if finding.only_covers:
        facts.append("This only covers the fault: the compiler still makes the decision that is at fault.")
    if finding.hidden_by:
        facts.append(f"Hidden when this is on too: {name_some(finding.hidden_by)}.")
    if finding.unproven:
        facts.append(f"Not proved: without {name_some(finding.unproven)} it fails in another way or cannot be judged.")
    facts += [f"With {name_some(each['with'])} too, it fails otherwise: {each['detail']}" for each in finding.variants]
    if finding.contributors:
        shares = [
            f"{each['change']} ({each['margin']:.0%})" for each in finding.contributors if each["margin"] is not None
        ]
        facts.append(f"Largest alone, as a share of the limit: {', '.join(shares)}.")
    sentence, rate = "", finding.failure_rate
    if rate is not None and finding.kind != FindingKind.CURE:
        sentence = "Fails every time. " if rate == 1 else f"Flaky: fails {rate:.0%} of the time. "
    sentence += f"Confidence {finding.confidence:.1%}. " if finding.confidence else ""
    sentence += f"Proof: trials {runs_in_words(finding.proof)}." if finding.proof else ""
    onward = (
        ["To find its first bad release, add the versions between to this:", finding.next_command]
        if finding.next_command
        else []
    )
    return [*facts, *([sentence.strip()] if sentence else []), *shrunk_facts(finding.shrunk or {}), *onward]


def shrunk_facts(shrunk: dict[str, Any]) -> list[str]:
    facts = []
    if "sizes" in shrunk:
        facts.append(f"Smallest sizes: {', '.join(f'{name}={size}' for name, size in shrunk['sizes'].items())}.")
    if "inputs" in shrunk:
        inputs = []
        for each in shrunk["inputs"].values():
            name, shape = each.get("name") and f"{each['name']}:", "×".join(map(str, each["shape"])) or "scalar"
            inputs.append(" ".join(filter(None, [name, each["layout"], each["dtype"], shape])))
        sizes = f"{count(shrunk['elements'], 'element')}, from {shrunk['captured_elements']:,}"
        facts.append(f"Smallest call: {shrunk['change']} on {name_some(inputs) or 'no tensor'} ({sizes}).")
    facts += shrunk.get("facts", [])
    if "out_of_budget" in shrunk:
        facts.append("Shrinking has used its budget; resume with --shrink N for more steps.")
    return facts


def finding_text(finding: Finding) -> str:
    changes = [f"    {change}" for change in finding.changes]
    return "\n".join([finding_title(finding), *changes, *finding_facts(finding), *finding.lines])


def part_in_proof(finding: Finding, on: list[str], pinned: list[str]) -> str:
    """Returns in words how a trial's changes differ from the finding's."""
    if finding.first_bad:
        return (on[-1] if on else "the good end") + (", before it" if not set(on) & set(finding.changes) else "")
    lacking = [change for change in finding.changes if change not in on]
    beyond = [change for change in on if change not in finding.changes and change not in pinned]
    if not lacking and not beyond:
        return "the set itself"
    return "; ".join(f"{word} {name_some(ids)}" for word, ids in (("without", lacking), ("with", beyond)) if ids)


def gate_headline(result: Result) -> str:
    passed, total = sum(row["passed"] for row in result.validation), len(result.validation)
    did = "pass the gate" if any(row["suites"] for row in result.validation) else "compile"
    gate = f"{passed} of {total} kernels {did}"
    if not result.mutation:
        return gate
    refused = f"; {gate}, and only those are mutated" if passed < total else ""
    return f"{_share(result.mutation)} mutants killed{refused}"


def gate_lines(result: Result) -> list[str]:
    lines = []
    for kernel in (row for row in result.validation if not (result.mutation and row["passed"])):
        for suite in kernel["suites"]:
            if suite["status"] == Status.PASS:
                remark = f"{suite['margin']:.2f} of the limit"
            else:
                remark = "" if suite["max_diff"] is None else f"largest difference {suite['max_diff']:.3g}; "
                remark += suite["detail"]
            lines.append(f"{_word(suite['status'])}  {kernel['kernel']:<11} {suite['suite']:<22} {remark}")
        if not kernel["suites"]:
            lines.append(f"{_word(kernel['status'])}  {kernel['kernel']:<11} {kernel['detail'] or 'compiles'}")
    return lines + (_mutation_lines(result.mutation) if result.mutation and result.mutation["total"] else [])


def _mutation_lines(scores: Row) -> list[str]:
    lines = [
        f"\nSurvived: {each['id']} ({each['family']})\n{each['diff'].split(chr(10), 3)[3]}"
        for each in scores["survivors"]
    ]
    lines += ["", *(f"{name:<17}{_share(tally)}" for name, tally in scores["by_family"].items())]
    for name, kernel in scores["by_kernel"].items():
        fewest = "; ".join(kernel["fewest_suites"]) or "none"
        lines += ["", f"{name}: {_share(kernel)}. These suites alone kill as many: {fewest}."]
        lines += [f"  {suite:<24}{_share(kernel | {'killed': killed})}" for suite, killed in kernel["by_suite"].items()]
    dropped, theirs = scores["dropped"], scores | {"killed": scores["killed_by_kernelbench_rule"]}
    return [
        *lines,
        "",
        f"KernelBench's rule, on the same runs, kills {_share(theirs)}.",
        f"{scores['crashed_or_hung']} crashed or hung, and {scores['unjudged']} could not be judged. Dropped: "
        f"{dropped['not_compiling']} that do not compile, and {dropped['same_code']} that compile to the same code.",
    ]


def _share(tally: Row) -> str:
    killed, total = tally["killed"], tally["total"]
    return f"{killed} of {total}" + (f" ({killed / total:.0%})" if total else "")


def _word(status: str) -> str:
    return "PASS" if status == Status.PASS else "FAIL"
