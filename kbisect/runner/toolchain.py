"""kbisect's one lasting cache: precompiled headers and CPU probes, which take Inductor half a minute to make.

torch keys them by its own version, the compiler and the options. They hold nothing of any model.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

_MOST_BYTES = 4 << 30
# Another kbisect may be using anything this recent.
_LEAST_AGE_SECONDS = 24 * 3600


def toolchain_folder(fallback: Path) -> Path:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kbisect" / "toolchain"
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return fallback
    with suppress(OSError):
        _trim(folder)
    return folder if os.access(folder, os.W_OK) else fallback


def _trim(folder: Path) -> None:
    headers = sorted(((path.stat(), path) for path in folder.glob("headers/*.?ch")), key=lambda each: -each[0].st_atime)
    kept = 0
    for stat, path in headers:
        kept += stat.st_size
        if kept > _MOST_BYTES and time.time() - stat.st_atime > _LEAST_AGE_SECONDS:
            path.unlink()
