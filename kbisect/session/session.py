"""One session folder, open to read or to write."""

import copy
import shlex
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from kbisect.bits import mask_of, members
from kbisect.errors import UsageError, resume_command
from kbisect.model.options import Options
from kbisect.model.trial import Trial
from kbisect.session import journal
from kbisect.session.history import VERDICTS, History, Policy
from kbisect.session.state import FORMAT_VERSION, STATE_FILE, read_state, write_state


class Session:
    def __init__(self, folder: Path, *, write: bool = False, salvage: bool = False) -> None:
        self.folder = folder
        self.history = History(Policy())
        self.was_refused = False  # the last try to load its hunt ended in bad input
        self._journal = folder / journal.JOURNAL_FILE
        self._read_upto = 0
        self._writer: journal.JournalWriter | None = None
        self._state_stamp: object = None
        self._read_state()
        if not self._journal.exists() and not salvage:
            raise UsageError(self._damage("is missing"))
        try:
            if write:
                self._lock()
            self.refresh(salvage)
            if write:
                self._set_aside_torn_tail()
        except BaseException:
            self.close()
            raise

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def is_writable(self) -> bool:
        return self._writer is not None

    @property
    def is_running_elsewhere(self) -> bool:
        return not self._writer and journal.is_locked(self._journal)

    def refresh(self, salvage: bool = False) -> bool:
        """Takes in what has been appended since the last look, and returns whether there was anything."""
        try:
            with self._journal.open("rb") as file:
                file.seek(self._read_upto)
                found = journal.scan(file.read())
        except OSError as error:
            raise UsageError(f"Cannot read {self._journal}: {error.strerror}.") from error
        salvaged = salvage or any(record.get("type") == "salvaged" for record in found.records)
        if found.damage and not salvaged and (found.records or not self._read_upto):
            raise UsageError(self._damage(f"is damaged at byte {self._read_upto + found.damage[0]}"))
        if found.records:
            # The state is saved before the records that rely on it, so it is read after them.
            self._read_state()
        try:
            for record in found.records:
                self.history.apply(record)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UsageError(f"{self._journal} holds a record that this kbisect cannot read ({error!r}).") from error
        self._read_upto += found.end
        self._check_changes_match()
        if found.damage and salvage:
            self._set_aside_torn_tail()
            self.record("salvaged")
            self.record("note", text=f"{len(found.damage)} damaged places in the journal were skipped.")
        return bool(found.records)

    def record(self, kind: str, **fields: Any) -> None:
        """Appends a record to the journal. It is on disk when this returns."""
        if self._writer is None:
            raise UsageError(f"The session {self.name} is open read-only.")
        if self.state.format_version < FORMAT_VERSION:
            self.save_state()  # first, so that an older kbisect never reads a newer record
        record = {"type": kind, **fields}
        try:
            self._writer.append(record)
        except OSError as error:
            raise self._cannot_write(error) from error
        self._read_upto = self._journal.stat().st_size
        self.history.apply(record)

    def mark(self, trial: int, verdict: str) -> None:
        if verdict not in VERDICTS:
            raise UsageError(f"A verdict is good, bad or skip, not {verdict!r}.")
        self.record("mark", trial=self.trial(trial).number, verdict=verdict)

    def trial(self, number: int) -> Trial:
        if number not in self.history.trials:
            listing = f"`kbisect show {shlex.quote(self.name)} --trials`"
            raise UsageError(f"{self.name} has no trial {number}. {listing} lists them.")
        return self.history.trials[number]

    def save_state(self) -> None:
        try:
            write_state(self.folder, self.state)
        except OSError as error:
            raise self._cannot_write(error) from error
        self._apply_policy()

    def set_options(self, options: Options, analyses: dict[str, Any] | None = None) -> None:
        state, analyses = self.state, self.state.analyses | (analyses or {})
        is_news = (options.lasting(), analyses) != (state.options.lasting(), state.analyses)
        if is_news:
            self.record("options")  # the recorded result no longer holds
        state.options, state.analyses = options, analyses
        if is_news:
            self.save_state()

    def snapshot(self) -> Self:
        """Returns a read-only copy that nothing recorded later will alter, for another thread to read."""
        still = copy.copy(self)
        still._writer, still.state = None, copy.copy(self.state)
        still.history = History(**{name: copy.copy(value) for name, value in vars(self.history).items()})
        still.history.side_trials = {variant: trials[:] for variant, trials in self.history.side_trials.items()}
        still.history.baseline.values = self.history.baseline.values[:]
        return still

    def log_path(self, trial: int | str) -> Path:
        return self.folder / "logs" / (f"{trial:04d}.log" if isinstance(trial, int) else f"{trial}.log")

    def ids(self, mask: int) -> list[str]:
        return [self.state.changes[index].id for index in members(mask)]

    def mask(self, ids: Iterable[str]) -> int:
        wanted = set(ids)
        return mask_of(index for index, change in enumerate(self.state.changes) if change.id in wanted)

    @property
    def present(self) -> int:
        return mask_of(index for index, change in enumerate(self.state.changes) if change.present)

    def close(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read_state(self) -> None:
        stamp = None
        with suppress(OSError):
            stat = (self.folder / STATE_FILE).stat()
            stamp = (stat.st_ino, stat.st_mtime_ns, stat.st_size)
        if stamp is None or stamp != self._state_stamp:
            self.state, self._state_stamp = read_state(self.folder), stamp
            self._apply_policy()

    def _apply_policy(self) -> None:
        if (policy := self.state.policy) != self.history.policy:
            self.history = self.history.under(policy)

    def _lock(self) -> None:
        try:
            self._writer = journal.JournalWriter(self._journal)
        except BlockingIOError:
            raise UsageError(
                f"The session {self.name} is in use by another kbisect. Stop that one first, or follow it with "
                f"`kbisect tui {shlex.quote(str(self.folder))}`."
            ) from None
        except OSError as error:
            raise self._cannot_write(error) from error

    def _set_aside_torn_tail(self) -> None:
        """Moves a record that a kill left half written to the logs, so that it never ends up in mid-journal."""
        with self._journal.open("rb") as file:
            file.seek(self._read_upto)
            tail = file.read()
        if tail and self._writer:
            try:
                aside = self.log_path(f"torn-record-{time.time_ns()}")
                aside.parent.mkdir(exist_ok=True)
                aside.write_bytes(tail)
                self._writer.cut(self._read_upto)
            except OSError as error:
                raise self._cannot_write(error) from error

    def _check_changes_match(self) -> None:
        if any(trial.on.bit_length() > len(self.state.changes) for trial in self.history.trials.values()):
            raise UsageError(f"{self._journal} names changes that session.pkl lacks: they are from different sessions.")

    def _damage(self, problem: str) -> str:
        return (
            f"{self._journal} {problem}. Nothing was changed. {resume_command(self.folder, '--salvage')} goes on with "
            "every record that is whole."
        )

    def _cannot_write(self, error: OSError) -> UsageError:
        return UsageError(
            f"Cannot write to {self.folder}: {error.strerror}. The trials recorded so far are safe; mend that and run "
            f"{resume_command(self.folder)}."
        )
