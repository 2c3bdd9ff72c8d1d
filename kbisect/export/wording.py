"""How results, trials and times are put into words, the same in every view."""

import re
import time
from collections import Counter
from typing import Any

from kbisect.engine.events import RunningTrial
from kbisect.errors import name_some
from kbisect.export.gate_wording import gate_headline, gate_lines
from kbisect.model import secrets
from kbisect.model.location import Location, SourceLine
from kbisect.model.result import Finding, Outcome, Result
from kbisect.model.trial import Status, Trial
from kbisect.session.history import History

_MOST_HIDDEN, _MOST_COMMITS = 3, 8
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Outside text with each control code spelled out, so that it cannot steer a terminal, and no secret."""
    return _UNPRINTABLE.sub(lambda found: found.group().encode("unicode_escape").decode(), secrets.hidden(text))


def one_line(text: str, longest: int = 300) -> str:
    text = printable(secrets.hidden(text)[: longest + 1]).replace("\n", "\\n").replace("\t", " ")
    return text if len(text) <= longest else text[: longest - 1] + "…"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.2f}s" if seconds < 1 else f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest:02d}s" if minutes else f"{rest}s"
    return f"{minutes // 60}h{minutes % 60:02d}m"


def age(moment: float) -> str:
    seconds = time.time() - moment
    for size, unit in ((86400, "day"), (3600, "hour"), (60, "minute")):
        if seconds >= size:
            return f"{count(int(seconds // size), unit)} ago"
    return "just now"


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
        Outcome.NO_FAILURE: f"No failure in {trials}"
        + (f", but {hidden} wrong by itself" if result.hidden_sites else "")
        + (f" ({count(result.compared, 'tensor')} compared in each)" if result.compared else ""),
        Outcome.BASELINE_FAILS: f"The baseline fails ({trials})",
        Outcome.INCONCLUSIVE: f"Inconclusive after {trials}",
        Outcome.STOPPED: f"Stopped after {trials}" + (f", with {found} so far" if result.findings else ""),
    }[result.outcome]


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


def recheck_fact(finding: Finding) -> str:
    about = finding.rechecked or {}
    trials = f"trial{'s' * bool(about['trials'][1:])} {_runs(about['trials'])}"
    gone = f", without {name_some(about['gone'])}, which the hunt no longer has" if about["gone"] else ""
    words = {"fixed": "it passes", "fails": "it fails as before", "changed": "it fails in another way"}
    return f"Now {words.get(finding.now or '', 'it cannot be judged')} ({trials}){gone}" + (
        f": {about['detail']}" if about["detail"] and about["detail"] != finding.detail else "."
    )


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
        lines.append(f"Each trial was ended after {count(result.steps, 'step')}. For a later fault, give --steps.")
    lines += [
        f"On in every run, since it cannot be turned off: {row['change']}: {row['why']}."
        for row in result.stuck[:_MOST_HIDDEN]
    ]
    return (
        lines
        + score_lines(result)
        + gate_lines(result)
        + verification_lines(result)
        + kernel_lines(result)
        + site_remarks(result)
    )


def location_lines(location: Location) -> list[str]:
    """The descent, as far as it has come."""

    def at(source: SourceLine | None) -> str:
        return (
            f"{source['file']}:{source['line']}" + (f", in {source['module']}" if source["module"] else "")
            if source
            else ""
        )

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
    rows += [("proof", f"trials {_runs(location['proof'])}")] if location["proof"] else []
    if shrunk := location.get("shrunk"):
        more = "; resume with --shrink N for more steps" * ("out_of_budget" in shrunk)
        rows.append(("shrunk", f"to {shrunk['ops']} of {count(shrunk['captured_ops'], 'op')}{more}"))
    return [f"{label:<10}{text}" for label, text in rows] + location["remarks"]


def location_listings(location: Location) -> dict[str, str]:
    """Python to show under the descent, by its title."""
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
    if finding.kind == "range":
        return f"The first bad {finding.first_bad} is one of these {size}: {finding.status.words}"
    if finding.first_bad:
        return f"First bad {finding.first_bad}: {finding.status.words}"
    if not finding.minimal:
        return f"This configuration fails ({finding.status.words}); it was not narrowed down"
    if finding.kind == "cumulative":
        return f"Cumulative {finding.status.words}: no one change is at fault; small effects add up, as in these {size}"
    if finding.kind == "location":
        return f"Under torch.compile: {finding.status.words}"
    if finding.kind == "cure":
        return f"Cure for the {finding.status.words}" + (f": these {size} together" if size > 1 else "")
    when = " in eager" if finding.phase == "reference" else ""
    return f"Culprit: {finding.status.words}{when}" + (f", only with these {size} together" if size > 1 else "")


def finding_facts(finding: Finding) -> list[str]:
    """What there is to know beyond the changes themselves."""
    facts = [recheck_fact(finding)] if finding.rechecked else []
    facts += ["{hash:.10} {subject} ({author}, {date})".format(**each) for each in finding.commits[-_MOST_COMMITS:]]
    facts += [finding.detail] if finding.detail else []
    if finding.kind == "range":
        facts.append(
            f"The last one fails. The others gave no verdict on it: {name_some(finding.stepped_round) or 'excluded'}."
        )
    facts += [f"Kernel-wide: {kernel} failed at every other site tried too." for kernel in finding.kernel_wide]
    facts += [f"{change} is put in at {place}." for change, place in finding.made_at.items()]
    facts += [f"Sanitizer: {finding.sanitizer['detail']}"] if finding.sanitizer else []
    for kernel in dict.fromkeys(row["kernel"] for row in finding.configs):
        rows = [row for row in finding.configs if row["kernel"] == kernel]
        wrong = [row["config"] for row in rows if row["status"] in ("wrong_result", "wrong_gradient")]
        right = sum(row["status"] == "pass" for row in rows)
        which = f"wrong with {'; '.join(wrong)}" if right else "right with none"
        facts.append(
            f"Of the {len(rows)} autotuning configs of {kernel}, it is {which}"
            + f", and right with {right}" * bool(right)
            + "."
        )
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
    rate = finding.failure_rate
    sentence = (
        ""
        if rate is None or finding.kind == "cure"
        else "Fails every time. "
        if rate == 1
        else f"Flaky: fails {rate:.0%} of the time. "
    )
    sentence += f"Confidence {finding.confidence:.1%}. " if finding.confidence else ""
    sentence += f"Proof: trials {_runs(finding.proof)}." if finding.proof else ""
    return [*facts, *[sentence.strip()] * bool(sentence), *shrunk_facts(finding.shrunk or {})]


def shrunk_facts(shrunk: dict[str, Any]) -> list[str]:
    facts = []
    if "sizes" in shrunk:
        facts.append(f"Smallest sizes: {', '.join(f'{name}={size}' for name, size in shrunk['sizes'].items())}.")
    if "inputs" in shrunk:
        inputs = [
            " ".join(
                filter(
                    None,
                    [
                        each.get("name") and f"{each['name']}:",
                        each["layout"],
                        each["dtype"],
                        "×".join(map(str, each["shape"])) or "scalar",
                    ],
                )
            )
            for each in shrunk["inputs"].values()
        ]
        sizes = f"{count(shrunk['elements'], 'element')}, from {shrunk['captured_elements']:,}"
        facts.append(f"Smallest call: {shrunk['change']} on {name_some(inputs) or 'no tensor'} ({sizes}).")
    stopped = ["Shrinking has used its budget; resume with --shrink N for more steps."] * ("out_of_budget" in shrunk)
    return [*facts, *shrunk.get("facts", []), *stopped]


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


def finding_text(finding: Finding) -> str:
    return "\n".join(
        [
            finding_title(finding),
            *(f"    {change}" for change in finding.changes),
            *finding_facts(finding),
            *finding.lines,
        ]
    )


def _runs(numbers: list[int]) -> str:
    """1, 4-7, 9"""
    spans: list[list[int]] = []
    for number in numbers:
        if spans and number == spans[-1][-1] + 1:
            spans[-1].append(number)
        else:
            spans.append([number])
    return ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 2 else ", ".join(map(str, span)) for span in spans)


def part_in_proof(finding: Finding, on: list[str], pinned: list[str]) -> str:
    """How a trial's set stands to the finding's."""
    if finding.first_bad:
        return (on[-1] if on else "the good end") + ", before it" * (not set(on) & set(finding.changes))
    lacking = [change for change in finding.changes if change not in on]
    beyond = [change for change in on if change not in finding.changes and change not in pinned]
    if not lacking and not beyond:
        return "the set itself"
    return "; ".join(f"{word} {name_some(ids)}" for word, ids in (("without", lacking), ("with", beyond)) if ids)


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
