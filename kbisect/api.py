"""kbisect from Python."""

import os
from typing import Any

from kbisect.hunt.options import Options
from kbisect.hunt.result import Result

PathLike = str | os.PathLike[str]


def run(path: PathLike, *, name: str | None = None, sessions: PathLike | None = None, **options: Any) -> Result:
    """Run the hunt in the file at `path`, as `kbisect run` does. The options are that command's, with underscores.

    Raises `UsageError` for bad input.
    """
    # Late, because every worker and hunt file imports this package, and none of them needs the engine.
    from kbisect.engine import blocking, origins
    from kbisect.session.store import Store

    store = Store(sessions)
    session = origins.start_session(origins.file_source(path, store), Options().updated(**options), store, name)
    return blocking.hunt_to_the_end(session, lambda _: None)
