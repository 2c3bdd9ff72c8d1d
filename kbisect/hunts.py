"""A whole hunt in the calling thread."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kbisect.engine.events import Event
from kbisect.engine.loop import Engine
from kbisect.errors import UsageError
from kbisect.model.result import Result
from kbisect.model.trial import Trial
from kbisect.session.session import Session


def hunt_to_the_end(
    session: Session, emit: Callable[[Event], None], ask: Callable[[Trial], str | None] = lambda _: None
) -> Result:
    """`ask` gives a person's verdict on a trial, or None to stop for now."""
    engine = Engine(session, emit)
    try:
        result = engine.run()
        while (trial := engine.awaiting) and (verdict := ask(trial)):
            engine.post(lambda: session.mark(trial.number, verdict))
            result = engine.run()
        return result
    finally:
        engine.close()
        release(session)


def release(session: Session) -> None:
    """A session whose hunt never loaded holds nothing, and would only be in the way of its own name."""
    if session.is_writable and not session.state.traits and not session.history.trials:
        shutil.rmtree(session.folder, ignore_errors=True)
    session.close()


def reopen(folder: Path, options: dict[str, Any], may_follow: bool, salvage: bool = False) -> Session:
    """To go on with. With `may_follow`, one that cannot be written to is opened read-only."""
    try:
        session = Session(folder, write=True, salvage=salvage)
    except UsageError:
        if may_follow:
            return Session(folder)
        raise
    try:
        before = session.state.options
        session.state.options = before.updated(**options)
        if session.state.options.lasting() != before:
            session.save_state()
    except BaseException:
        session.close()
        raise
    return session
