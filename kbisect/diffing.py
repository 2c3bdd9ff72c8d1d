"""Asking a session for a diff, for the command line, the app and Python alike."""

import shlex
from collections.abc import Callable
from dataclasses import replace

from kbisect import hunts
from kbisect.analyses.divergence.parent import usual_set
from kbisect.engine.events import Event
from kbisect.engine.loop import Engine
from kbisect.errors import UsageError, did_you_mean
from kbisect.model.result import Outcome, Result
from kbisect.session.session import Session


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
    """With the outcome of the diff, and not that of the search."""
    if not (divergence := result.divergence) or not divergence["complete"]:
        return replace(
            result, outcome=Outcome.STOPPED, reason=f"Go on with `kbisect diff {shlex.quote(result.session)}`."
        )
    if not divergence["compared"]:
        return replace(result, outcome=Outcome.INCONCLUSIVE, reason=divergence["remarks"][0])
    is_found = result.first_divergence or divergence["not_finite"]
    return replace(result, outcome=Outcome.FOUND if is_found else Outcome.NO_FAILURE, reason="")


def _chosen(engine: Engine, trial: int | None, only: list[str] | None, finding: int | None) -> list[str]:
    session, view = engine.session, engine.view
    if sum(each is not None for each in (trial, only, finding)) > 1:
        raise UsageError("Give one of --trial, --only and --finding.")
    if trial is not None:
        if trial not in session.history.trials:
            raise UsageError(
                f"{session.name} has no trial {trial}. `kbisect show {shlex.quote(session.name)} --trials` lists them."
            )
        return session.ids(session.history.trials[trial].on)
    if only is not None:
        ids, known = (
            [each for typed in only for each in view.traits.meanings.get(typed, [typed])],
            session.ids(view.present),
        )
        for typed in (each for each in ids if each not in known):
            raise UsageError(f"The hunt has no change {typed!r}.{did_you_mean(typed, known)}")
        return ids
    result = hunts.current_result(session)
    if finding is not None and not 1 <= finding <= len(result.failures):
        raise UsageError(
            f"{session.name} has no finding {finding}. `kbisect show {shlex.quote(session.name)}` prints what it has."
        )
    if finding is None and result.divergence and not is_done(result):
        return result.divergence["changes"]
    standing = (each for each in result.failures if each.now != "fixed")
    return session.ids(usual_set(view, result.failures[finding - 1] if finding else next(standing, None)))
