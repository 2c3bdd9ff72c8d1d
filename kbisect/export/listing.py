"""One line about each saved session."""

from dataclasses import dataclass
from pathlib import Path

from kbisect import hunts
from kbisect.errors import UsageError, name_some
from kbisect.model.result import Result
from kbisect.session.session import Session
from kbisect.session.store import Store, last_activity


@dataclass
class Listing:
    folder: Path
    changed: float
    state: str  # an outcome, running or unreadable
    hunt: str = ""
    result: Result | None = None
    error: str = ""

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def trials(self) -> int:
        return self.result.trials if self.result else 0

    @property
    def summary(self) -> str:
        return "; ".join(name_some(finding.changes) for finding in self.result.findings) if self.result else self.error


def list_sessions(store: Store) -> list[Listing]:
    return [_listing(folder) for folder in store.folders()]


def _listing(folder: Path) -> Listing:
    try:
        session = Session(folder)
        result, title = hunts.current_result(session), hunts.workload_of(session).title
    except UsageError as error:
        return Listing(folder, last_activity(folder), "unreadable", error=str(error))
    state = "running" if session.is_running_elsewhere else result.outcome.value
    return Listing(folder, last_activity(folder), state, title, result)
