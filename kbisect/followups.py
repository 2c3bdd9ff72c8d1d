"""Asking a session for a diff or a recheck, for the command line, the app and Python alike."""

import os
import shlex
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

from kbisect import hunts
from kbisect.analyses.divergence.parent import usual_set
from kbisect.engine.events import Event
from kbisect.engine.loop import Engine
from kbisect.errors import UsageError, did_you_mean
from kbisect.model.places import files_under
from kbisect.model.result import Outcome, Result
from kbisect.session.session import Session

SECONDS_BETWEEN_LOOKS = 0.2


def is_done(result: Result, changes: list[str] | None = None) -> bool:
    found = result.divergence
    return bool(found and found["complete"] and (changes is None or set(changes) == set(found["changes"])))


def diff(
    session: Session,
    emit: Callable[[Event], None],
    trial: int | None = None,
    only: list[str] | None = None,
    finding: int | None = None,
) -> Result:
    """Runs what the diff needs, and none of the search."""
    engine = Engine(hunts.planner_of(session), emit)
    try:
        if not session.state.traits:
            engine.reload()
        engine.planner.ask({"diff": True, "diff_of": _chosen(engine, trial, only, finding)})
        engine.until = is_done
        return as_a_diff(engine.run())
    finally:
        engine.close()
        hunts.release(session)


def as_a_diff(result: Result) -> Result:
    """Returns the result with the outcome of the diff in the place of the search's."""
    if not (divergence := result.divergence) or not divergence["complete"]:
        reason = f"Go on with `kbisect diff {shlex.quote(result.session)}`."
        return replace(result, outcome=Outcome.STOPPED, reason=reason)
    if not divergence["compared"]:
        return replace(result, outcome=Outcome.INCONCLUSIVE, reason=divergence["remarks"][0])
    is_found = result.first_divergence or divergence["not_finite"]
    return replace(result, outcome=Outcome.FOUND if is_found else Outcome.NO_FAILURE, reason="")


def _chosen(engine: Engine, trial: int | None, only: list[str] | None, finding: int | None) -> list[str]:
    session, view = engine.session, engine.view
    if sum(each is not None for each in (trial, only, finding)) > 1:
        raise UsageError("Give one of --trial, --only and --finding.")
    if trial is not None:
        return session.ids(session.trial(trial).on)
    if only is not None:
        ids, known = view.traits.ids_of(only), session.ids(view.present)
        for typed in (each for each in ids if each not in known):
            raise UsageError(f"The hunt has no change {typed!r}.{did_you_mean(typed, known)}")
        return ids
    result = hunts.current_result(session)
    if finding is None and result.divergence and not is_done(result):
        return result.divergence["changes"]
    standing = (each for each in result.failures if each.now != "fixed")
    return session.ids(usual_set(view, result.failure(finding) if finding is not None else next(standing, None)))


def recheck(session: Session, emit: Callable[[Event], None]) -> Result:
    with closing(Engine(hunts.planner_of(session), emit)) as engine:
        engine.recheck()
        return engine.run()


def exit_code(result: Result) -> int:
    """Returns a recheck's exit code: 0 if all is well, 3 if it is incomplete, and otherwise 1."""
    return min(result.outcome.exit_code, 1) if result.recheck and result.recheck["complete"] else 3


class SaveWatcher:
    def __init__(self, session: Session) -> None:
        self.session, self._unseen = session, hunts.located(session).unseen_sources
        self._settled = self._last = self._stamps()

    def has_saved(self) -> bool:
        """Returns whether a source was saved since it last said so. It waits for a look that finds no new write."""
        before, self._last = self._last, self._stamps()
        if self._last != before:  # an editor may write in several goes
            return False
        settled, self._settled = self._settled, self._last
        return any(self._last.get(path) != stamp for path, stamp in settled.items())

    def _stamps(self) -> dict[str, tuple[int, int] | None]:
        stamps: dict[str, tuple[int, int] | None] = {}
        for path in [*hunts.source_files(self.session), *self._unseen]:
            for file in files_under(str(path)):
                stamps[file] = None
                with suppress(OSError):
                    stamps[file] = ((status := os.stat(file)).st_mtime_ns, status.st_size)
        return stamps
