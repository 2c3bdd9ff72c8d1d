"""Asking a session for a recheck, once or on each save, for the command line, the app and Python alike."""

import os
from collections.abc import Callable
from contextlib import suppress

from kbisect import hunts
from kbisect.engine.events import Event
from kbisect.engine.loop import Engine
from kbisect.model.places import files_under
from kbisect.model.result import Result
from kbisect.session.session import Session

SECONDS_BETWEEN_LOOKS = 0.2


def recheck(session: Session, emit: Callable[[Event], None]) -> Result:
    engine = Engine(hunts.planner_of(session), emit)
    try:
        engine.recheck()
        return engine.run()
    finally:
        engine.close()


def exit_code(result: Result) -> int:
    """1 unless all is well."""
    return min(result.outcome.exit_code, 1) if result.recheck and result.recheck["complete"] else 3


class SaveWatcher:
    def __init__(self, session: Session) -> None:
        self._session, self._unseen = session, hunts.located(session).unseen_sources
        self._settled = self._last = self._stamps()

    def has_saved(self) -> bool:
        """Since it last said so. An editor may write in several goes, so it waits for a quiet look."""
        before, self._last = self._last, self._stamps()
        if self._last != before:
            return False
        settled, self._settled = self._settled, self._last
        return any(self._last.get(path) != stamp for path, stamp in settled.items())

    def _stamps(self) -> dict[str, tuple[int, int] | None]:
        stamps: dict[str, tuple[int, int] | None] = {}
        for path in [*hunts.source_files(self._session), *self._unseen]:
            for file in files_under(str(path)):
                stamps[file] = None
                with suppress(OSError):
                    stamps[file] = ((status := os.stat(file)).st_mtime_ns, status.st_size)
        return stamps
