"""A lasting cache of precompiled headers and CPU probes, which take Inductor half a minute to make.

torch keys them by its own version, the compiler and the options. They hold nothing of any model.
"""

import time
from contextlib import suppress
from pathlib import Path

from kbisect.model.places import cache_folder

_MOST_BYTES = 4 << 30
# Another kbisect may be using anything this recent.
_LEAST_AGE_SECONDS = 24 * 3600


def toolchain_folder(fallback: Path) -> Path:
    folder = cache_folder("toolchain") or fallback
    with suppress(OSError):
        _trim(folder)
    return folder


def _trim(folder: Path) -> None:
    headers = sorted(((path.stat(), path) for path in folder.glob("headers/*.?ch")), key=lambda each: -each[0].st_atime)
    kept = 0
    for stat, path in headers:
        kept += stat.st_size
        if kept > _MOST_BYTES and time.time() - stat.st_atime > _LEAST_AGE_SECONDS:
            path.unlink()
