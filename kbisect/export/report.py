"""A session as one self-contained HTML page."""

from collections import Counter
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

import kbisect
from kbisect import hunts
from kbisect.bits import members, within
from kbisect.export import divergence, pictures, text, wording
from kbisect.model.changes import short_flag_name
from kbisect.model.result import Result
from kbisect.model.trial import Status
from kbisect.session.session import Session

_STRIP_WIDTH = 48
_MOST_IDS_A_TRIAL = 40
_MOST_LABELLED = 48
NEVER_MET, ONLY_IN_FAILURES = "never met", "met only in failing trials"


def render_report(session: Session) -> str:
    templates = Environment(
        loader=PackageLoader("kbisect.export"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    result = hunts.current_result(session)
    return templates.get_template("report.html").render(
        session=session,
        hunt=hunts.workload_of(session).title,
        result=result,
        pairs=pair_matrix(session, result) if session.state.options.fuzz is not None else None,
        short=short_flag_name,
        trials=dict(sorted(session.history.trials.items())),
        changes=[change for change in session.state.changes if change.present],
        strip=text.StripPainter(session.present, _STRIP_WIDTH).paint,
        most_ids=_MOST_IDS_A_TRIAL,
        wording=wording,
        plain=text,
        diff=divergence,
        pictures=pictures,
        version=kbisect.__version__,
    )


@dataclass
class Pairs:
    ids: list[str]  # those in findings first
    rows: list[list[str]]  # a status for each pair; the diagonal is each flag by itself
    counts: dict[str, int]  # over all pairs, labelled or not
    total_flags: int


def pair_matrix(session: Session, result: Result) -> Pairs:
    places = members(session.present & ~session.mask(result.pinned))
    passed, met = dict.fromkeys(places, 0), dict.fromkeys(places, 0)
    for trial in session.history.trials.values():
        if not trial.set_aside and not session.history.is_outdated(trial):
            for place in met.keys() & members(trial.on):
                met[place] |= trial.on
                passed[place] |= trial.on if trial.verdict.status == Status.PASS else 0
    causes = [
        (session.mask(finding.changes), finding.status.value) for finding in result.findings + result.missing_tools
    ]
    causes = [cause for cause in causes if cause[0].bit_count() <= 2]
    guilty = sum({1 << place for mask, _ in causes for place in members(mask)})

    def status(first: int, second: int) -> str:
        pair = 1 << first | 1 << second
        if pair & guilty and (found := next((word for mask, word in causes if within(mask, pair)), None)):
            return found
        return "pass" if passed[first] >> second & 1 else ONLY_IN_FAILURES if met[first] >> second & 1 else NEVER_MET

    counts: Counter[str] = Counter()
    for index, first in enumerate(places):
        for second in places[:index]:
            if session.state.changes[first].target != session.state.changes[second].target:
                counts[status(first, second)] += 1
    shown = sorted(places, key=lambda place: not guilty >> place & 1)[:_MOST_LABELLED]
    rows = [[status(first, second) for second in shown[: index + 1]] for index, first in enumerate(shown)]
    return Pairs([session.state.changes[place].id for place in shown], rows, counts, len(places))
