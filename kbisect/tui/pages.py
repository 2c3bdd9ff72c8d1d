"""The text of the detail pane: a trial, two trials side by side, or the result."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from rich.highlighter import ReprHighlighter
from rich.style import Style
from rich.text import Text

from kbisect.engine.events import TrialClock
from kbisect.export import wording
from kbisect.export.sources import SourceListing
from kbisect.export.text import count, duration, one_line, printable, times, with_class
from kbisect.export.wording import finding_facts, finding_title, location_lines, location_listings
from kbisect.model.changes import short_flag_name
from kbisect.model.result import Finding, Result
from kbisect.model.sections import Location
from kbisect.model.trial import SIDE_EFFECT, Frame, Mismatch, Status, Trial, Verdict
from kbisect.session.session import Session
from kbisect.tui.palette import Palette

_MOST_CHANGES, _MOST_SITES = 30, 12
_LONGEST_MESSAGE = 3000
_MOST_OWN_FRAMES = 12
_HEAT = "·░░░▒▒▒▓▓█"


def trial_page(session: Session, trial: Trial | TrialClock, palette: Palette, unfolded: bool) -> Text:
    if isinstance(trial, TrialClock):
        return _joined(Text.assemble(("▶ running", palette.accent)), _changes(session, trial.on, "On", palette))
    verdict = trial.verdict
    return _joined(
        Text("\n").join(filter(None, [_summary(session, trial, palette), Text(one_line(verdict.detail, 1000))])),
        Text(f"{verdict.report['speedup']:.2f} times the reference's speed" if "speedup" in verdict.report else ""),
        _sites(verdict.sites if trial.purpose == "shadow" else [], palette),
        _heat_map(verdict.mismatch, palette),
        _traceback(verdict, palette, unfolded),
        _changes(session, session.mask(verdict.idle), "Never ran", palette) if verdict.idle else Text(),
        _changes(session, trial.on, "On", palette),
        _written(verdict, palette),
    )


def _written(verdict: Verdict, palette: Palette) -> Text:
    lines = [one_line(line) for line in wording.written_lines(verdict)]
    return Text("\n".join([*lines, "F unpacks them."]) if lines else "", palette.dim)


def comparison_page(session: Session, first: Trial, second: Trial, palette: Palette) -> Text:
    def side(trial: Trial, other: Trial) -> Text:
        title = Text.assemble((f"#{trial.number} ", "bold"), _summary(session, trial, palette))
        own = _changes(session, trial.on & ~other.on, f"Only in #{trial.number}", palette)
        return Text("\n").join(filter(None, [title, Text(one_line(trial.verdict.detail)), own]))

    shared = f"On in both: {(first.on & second.on).bit_count()}."
    if first.verdict.status.failed and second.verdict.status.failed:
        is_same = first.verdict.signature == second.verdict.signature
        shared += " The same failure." if is_same else " Different failures."
    return _joined(side(first, second), side(second, first), Text(shared))


def result_page(result: Result, palette: Palette) -> Text:
    lacking = [f"Lacks a tool, no bug: {', '.join(finding.changes)}" for finding in result.missing_tools]
    findings = [finding_page(finding, palette, is_brief=bool(result.recheck)) for finding in result.findings]
    return _joined(
        *findings or [Text.assemble((wording.headline(result), "bold"))],
        descent_page(result.location, palette) if result.location else Text(),
        *(Text(printable(line)) for line in ["\n".join(wording.diagnosis(result)), *lacking, result.reason]),
        Text("\n".join(["Found before an edit:", *wording.earlier_lines(result)] if result.earlier_findings else [])),
    )


def finding_page(finding: Finding, palette: Palette, is_brief: bool = False) -> Text:
    style = palette.finding(finding)
    facts = finding_facts(finding)[: 1 if is_brief else None]
    lines = [Text.assemble((finding_title(finding), "bold"))]
    lines += [
        Text.assemble((f"  {one_line(with_class(short_flag_name(change), finding.classes.get(change)))}", style))
        for change in finding.changes[:_MOST_CHANGES]
    ]
    lines += [Text(f"  and {len(finding.changes) - _MOST_CHANGES} more")] if finding.changes[_MOST_CHANGES:] else []
    return Text("\n").join(lines + [Text(one_line(fact, 1000)) for fact in facts + finding.lines])


def descent_page(location: Location, palette: Palette) -> Text:
    def row(line: str) -> Text:
        text = Text(one_line(line, 1000), palette.standing("culprit") if line.startswith("decision") else "")
        text.highlight_regex(r"^\w[\w ]{7}  (?=\S)", Style(color="default", bold=False) + palette.dim)
        return text

    return Text("\n").join(map(row, location_lines(location)))


def location_page(location: Location, palette: Palette) -> Text:
    listings = location_listings(location).items()
    return _joined(
        Text(one_line(location["detail"], 1000)),
        descent_page(location, palette),
        *(Text.assemble((f"{title}:\n", palette.dim), python_page(text, palette)) for title, text in listings),
    )


def python_page(source: str, palette: Palette, language: str = "python") -> Text:
    from rich.syntax import Syntax  # late, for the sake of the first frame

    code = Syntax("", language, theme="ansi_dark" if palette.dark else "ansi_light").highlight(printable(source))
    code.rstrip()
    return code if palette.has_colour else Text(code.plain)  # in grey, some colours are all but black


def listing_page(listing: SourceListing, palette: Palette) -> Text:
    """Returns source with its line numbers, and a mark beside the line that matters."""
    lines = python_page(listing.text, palette, listing.language).split(allow_blank=True)
    if not listing.first_line:
        return Text("\n").join(lines)
    width = len(str(listing.first_line + len(lines)))
    return Text("\n").join(
        Text.assemble(("▌" if number == listing.line else " ", palette.bad), (f"{number:>{width}} ", palette.dim), line)
        for number, line in enumerate(lines, listing.first_line)
    )


def welcome_page(palette: Palette) -> Text:
    steps = [
        ("a", "runs the search"),
        ("space", "switches a change"),
        ("r", "tries your selection"),
        ("?", "lists every key"),
    ]
    return Text("\n").join(Text.assemble((f"{key:>5}  ", palette.accent), words) for key, words in steps)


def _joined(*parts: Text) -> Text:
    return Text("\n\n").join(part for part in parts if part)


def _summary(session: Session, trial: Trial, palette: Palette) -> Text:
    glyph, style = palette.status(trial)
    margin = trial.verdict.margin
    facts = [f"in {trial.phase}"] if trial.verdict.frames else []
    if margin and margin < float("inf"):
        facts.append(f"worst tensor of the run: {times(margin)} its limit")
    if compiled := trial.verdict.compile:
        facts.append(f"{count(compiled['graphs'], 'graph')}, {count(compiled['breaks'], 'break')}")
    facts += [duration(trial.seconds), wording.remarks(session.history, trial).strip()]
    return Text.assemble(
        (f"{glyph} {wording.status_words(trial)}", style), (f"  {' · '.join(filter(None, facts))}", palette.dim)
    )


def _changes(session: Session, on: int, title: str, palette: Palette) -> Text:
    ids = session.ids(on)
    lines = [Text.assemble((f"{title}: {len(ids) or 'nothing'}", palette.dim))]
    lines += [Text(f"  {one_line(short_flag_name(change))}") for change in ids[:_MOST_CHANGES]]
    lines += [Text.assemble((f"  and {len(ids) - _MOST_CHANGES:,} more", palette.dim))] if ids[_MOST_CHANGES:] else []
    return Text("\n").join(lines)


def site_error(row: Mapping[str, Any], palette: Palette) -> Text:
    """Returns a site's own error in the shadow run, as a share of the limit."""
    status, margin = Status(row["status"]), row.get("margin")
    if row.get("signature") == SIDE_EFFECT:
        return Text.assemble(("side effect", palette.warning))
    if status == Status.INVALID or margin is None or margin == float("inf"):
        return Text.assemble((status.words, palette.bad) if status.failed else ("not judged", palette.dim))
    return Text.assemble((times(margin), palette.bad if margin > 1 else palette.dim))


def _sites(rows: Sequence[Mapping[str, Any]], palette: Palette) -> Text:
    lines = [Text.assemble(("The error of each site's own call, over its limit:", palette.dim))] if rows else []
    for row in rows[:_MOST_SITES]:
        error = site_error(row, palette)
        error.align("right", 12)
        lines.append(Text.assemble(error, f"  {one_line(row['change'])}"))
    return Text("\n").join(lines)


def _heat_map(mismatch: Mismatch, palette: Palette) -> Text:
    if not mismatch.get("heat"):
        return Text()
    title = f"Where, in {one_line(mismatch['tensor'])} {mismatch['shape']} {mismatch['dtype']}:"
    rows = [
        Text.assemble(*((_HEAT[int(level)], palette.bad if int(level) else palette.dim) for level in row))
        for row in mismatch["heat"]
    ]
    return Text("\n").join([Text.assemble((title, palette.dim)), *rows])


def _traceback(verdict: Verdict, palette: Palette, unfolded: bool) -> Text:
    """Returns a traceback with the user's frames first, innermost on top. The libraries' follow, folded."""
    if not verdict.traceback:
        return Text()
    frames = verdict.frames[::-1]
    own, others = [frame for frame in frames if frame.mine], [frame for frame in frames if not frame.mine]
    lines = [_frame(frame, palette) for frame in (frames if unfolded else own[:_MOST_OWN_FRAMES])]
    if others and not unfolded:
        libraries = ", ".join(dict.fromkeys(_library(frame.path) for frame in others))
        fold = f"▸ {count(len(others), 'frame')} in {libraries} (T unfolds)"
        lines.append(Text.assemble((one_line(fold), palette.dim)))
        lines += [_frame(others[0], palette)] if not own else []
    stack_lines = 1 + sum(2 if frame.source else 1 for frame in frames) if frames else 0  # with the heading
    message = [line for line in verdict.traceback.split("\n") if line][stack_lines:]
    if len(message) > 1:  # a long one, such as a compiler's log
        text = "\n".join(message)
        cut = "\n[the output pane has the rest]" if len(text) > _LONGEST_MESSAGE else ""
        lines += [Text(), ReprHighlighter()(Text(printable(text[:_LONGEST_MESSAGE]) + cut))]
    return Text("\n").join(lines)


def _frame(frame: Frame, palette: Palette) -> Text:
    place = Text.assemble(
        (one_line(f"{os.path.basename(frame.path)}:{frame.line}"), palette.accent if frame.mine else palette.dim),
        (one_line(f" in {frame.function}"), "bold" if frame.mine else palette.dim),
    )
    if not frame.source:
        return place
    source = one_line(frame.source)
    return Text.assemble(place, "\n  ", python_page(source, palette) if frame.mine else (source, palette.dim))


def _library(path: str) -> str:
    return path.partition("-packages/")[2].partition("/")[0] or ("torch" if "/torch/" in path else "Python")
