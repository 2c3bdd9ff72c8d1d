"""The sessions folder: naming, finding, creating and removing sessions."""

import os
import re
import shutil
import tempfile
from itertools import count
from pathlib import Path

from kbisect.errors import UsageError, did_you_mean, resume_command
from kbisect.session.journal import JOURNAL_FILE, is_locked
from kbisect.session.session import Session
from kbisect.session.state import STATE_FILE, State, sync_folder, write_state

_LONGEST_NAME_BYTES = 200


def is_session(folder: Path) -> bool:
    return os.path.isfile(folder / STATE_FILE) or os.path.isfile(folder / JOURNAL_FILE)


def last_activity(folder: Path) -> float:
    files = [folder / JOURNAL_FILE, folder / STATE_FILE]
    return max((file.stat().st_mtime for file in files if file.exists()), default=0.0)


class Store:
    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        self.root = Path(root or os.environ.get("KBISECT_SESSIONS") or "sessions").expanduser().absolute()

    def folders(self) -> list[Path]:
        """Returns every session's folder, the latest first."""
        found = [path for path in self.root.glob("*") if not path.name.startswith(".") and is_session(path)]
        return sorted(found, key=last_activity, reverse=True)

    def find(self, reference: str | os.PathLike[str] | None) -> Path:
        """Returns the folder of the session with this name or path; with neither, of the latest."""
        if reference is None:
            if folders := self.folders():
                return folders[0]
            raise UsageError(f"There is no session in {self.root}. Name another folder with --sessions.")
        reference = os.fspath(reference)
        path = Path(reference).expanduser().absolute()
        named = [self.root / reference] if _is_plain_name(reference) else []
        for folder in (*named, path, *([path.parent] if path.name in (STATE_FILE, JOURNAL_FILE) else [])):
            if is_session(folder):
                return folder.resolve()
        nearest = did_you_mean(reference, [folder.name for folder in self.folders()])
        raise UsageError(f"There is no session {reference!r} in {self.root}.{nearest} `kbisect sessions` lists them.")

    def create(self, state: State, name: str | None, stem: str) -> Session:
        """Creates a session named `name`, or else after `stem`. It appears whole or not at all."""
        if name is not None:
            self._check_free(name)
        stem = re.sub(r"[^\w.-]+", "-", stem).strip(".-")[:40] or "hunt"
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            draft = Path(tempfile.mkdtemp(prefix=".new-", dir=self.root))
            try:
                draft.chmod(self.root.stat().st_mode & 0o775 | 0o700)
                (draft / "logs").mkdir()
                (draft / JOURNAL_FILE).touch()
                write_state(draft, state)
                folder = self._claim(draft, name, stem)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            sync_folder(self.root)
        except OSError as error:
            raise UsageError(
                f"Cannot make a session in {self.root}: {error.strerror}. Name another folder with --sessions."
            ) from error
        return Session(folder, write=True)

    def rename(self, folder: Path, name: str) -> Path:
        self._check_free(name)
        self._check_idle(folder)
        try:
            return folder.rename(self.root / name)
        except OSError as error:
            raise UsageError(f"Cannot rename {folder.name}: {error.strerror}.") from error

    def delete(self, folder: Path) -> None:
        self._check_idle(folder)
        try:
            shutil.rmtree(folder)
        except OSError as error:
            raise UsageError(f"Cannot delete {folder.name}: {error.strerror or error}.") from error

    def _claim(self, draft: Path, name: str | None, stem: str) -> Path:
        if name is not None:
            return draft.rename(self.root / name)
        for number in count(1):
            folder = self.root / f"{stem}-{number}"
            try:
                if not os.path.lexists(folder):
                    return draft.rename(folder)
            except OSError:
                if not os.path.lexists(folder):  # otherwise another kbisect took the name first
                    raise
        raise AssertionError

    def _check_free(self, name: str) -> None:
        if not _is_plain_name(name):
            raise UsageError(f"{name!r} cannot name a session. Use a short name with no slash and no leading dot.")
        if os.path.lexists(self.root / name):
            raise UsageError(f"{self.root / name} exists. Go on with {resume_command(name)}, or choose another name.")

    def _check_idle(self, folder: Path) -> None:
        if is_locked(folder / JOURNAL_FILE):
            raise UsageError(f"The session {folder.name} is in use by another kbisect. Stop that one first.")


def _is_plain_name(name: str) -> bool:
    return (
        bool(name.strip())
        and name.isprintable()
        and not name.startswith(".")
        and not {"/", "\\"} & set(name)
        and len(name.encode()) <= _LONGEST_NAME_BYTES
    )
