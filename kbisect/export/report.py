"""A session as one self-contained HTML page."""

from jinja2 import Environment, PackageLoader, StrictUndefined

import kbisect
from kbisect.engine import origins
from kbisect.engine.conclusion import current_result
from kbisect.export import wording
from kbisect.export.strip import StripPainter
from kbisect.session.session import Session

_STRIP_WIDTH = 48
_MOST_IDS_A_TRIAL = 40


def render_report(session: Session) -> str:
    templates = Environment(
        loader=PackageLoader("kbisect.export"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: wording.printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("report.html").render(
        session=session,
        hunt=origins.title(session.state.source),
        result=current_result(session),
        trials=dict(sorted(session.history.trials.items())),
        changes=[change for change in session.state.changes if change.present],
        strip=StripPainter(session.present, _STRIP_WIDTH).paint,
        most_ids=_MOST_IDS_A_TRIAL,
        wording=wording,
        version=kbisect.__version__,
    )
