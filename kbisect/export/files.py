"""Writing an export where the user asked for it."""

from pathlib import Path

from kbisect.errors import UsageError
from kbisect.model import secrets


def write_export(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(secrets.hidden(text), encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error


def unused_path(path: Path) -> Path:
    """`path`, or a numbered name beside it."""
    names = (path.with_stem(f"{path.stem}-{number}") for number in range(2, 10_000))
    return next(name for name in (path, *names) if not name.exists())
