"""A session as one self-contained HTML page."""

from jinja2 import Environment, PackageLoader, StrictUndefined

import kbisect
from kbisect import hunts
from kbisect.export import divergence, finding_wording, pictures, text, wording
from kbisect.export.pairs import pair_matrix
from kbisect.export.strip import StripPainter
from kbisect.hunts import current_result
from kbisect.model.changes import short_flag_name
from kbisect.session.session import Session

_STRIP_WIDTH = 48
_MOST_IDS_A_TRIAL = 40


def render_report(session: Session) -> str:
    templates = Environment(
        loader=PackageLoader("kbisect.export"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    result = current_result(session)
    return templates.get_template("report.html").render(
        session=session,
        hunt=hunts.workload_of(session).title,
        result=result,
        pairs=pair_matrix(session, result) if session.state.options.fuzz is not None else None,
        short=short_flag_name,
        trials=dict(sorted(session.history.trials.items())),
        changes=[change for change in session.state.changes if change.present],
        strip=StripPainter(session.present, _STRIP_WIDTH).paint,
        most_ids=_MOST_IDS_A_TRIAL,
        wording=wording,
        finding_wording=finding_wording,
        plain=text,
        diff=divergence,
        pictures=pictures,
        version=kbisect.__version__,
    )
