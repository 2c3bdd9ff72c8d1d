"""A finding, and its place in the compiler, in words."""

from typing import Any

from kbisect.errors import name_some
from kbisect.export.text import count
from kbisect.model.location import Location, SourceLine
from kbisect.model.result import Finding

_MOST_COMMITS = 8


def recheck_fact(finding: Finding) -> str:
    about = finding.rechecked or {}
    trials = f"trial{'s' * bool(about['trials'][1:])} {_runs(about['trials'])}"
    gone = f", without {name_some(about['gone'])}, which the hunt no longer has" if about["gone"] else ""
    words = {"fixed": "it passes", "fails": "it fails as before", "changed": "it fails in another way"}
    return f"Now {words.get(finding.now or '', 'it cannot be judged')} ({trials}){gone}" + (
        f": {about['detail']}" if about["detail"] and about["detail"] != finding.detail else "."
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
