"""The hunt's files, and kbisect's own, packed for a slot. It unpacks them under their original paths, in a mirror."""

import io
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path

from kbisect.errors import UsageError
from kbisect.model.places import PACKAGE

_LARGEST_FILE, _MOST_BYTES, _MOST_FILES = 32 << 20, 512 << 20, 50_000
_PROJECT_MARKS = (".git", "pyproject.toml", "setup.py")
_NOT_SHIPPED = {"__pycache__", "node_modules"}


def roots_of(folders: Iterable[Path]) -> list[Path]:
    """Returns the folders to ship: kbisect's own, and each folder's project, or the folder itself if it has none."""
    roots = {PACKAGE} | {_project_of(folder) for folder in folders if not folder.is_relative_to(PACKAGE)}
    for root in roots & {Path.home(), *Path.home().parents}:
        raise UsageError(f"All of {root} would be sent to the cluster. Give the hunt's files a folder of their own.")
    return sorted(root for root in roots if root == PACKAGE or not any(other in root.parents for other in roots))


def packed(roots: Iterable[Path], cwd: str | None) -> tuple[bytes, list[str]]:
    """Returns an archive, and the paths left out for their size, which a slot links to on a shared file system."""
    archive, large, names, total = io.BytesIO(), [], set(), 0
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as zipped:
        zipped.mkdir((cwd or "/empty").lstrip("/") or "empty")
        for root in roots:
            for folder, folders, files in os.walk(root):
                folders[:] = [name for name in folders if _is_shipped(Path(folder, name))]
                large += [os.path.join(folder, name) for name in folders if os.path.islink(Path(folder, name))]
                for path in (Path(folder, name) for name in files if not name.startswith(".")):
                    if path in names or not (path.is_file() and os.access(path, os.R_OK)):
                        continue
                    names.add(path)
                    if (size := path.stat().st_size) > _LARGEST_FILE:
                        large.append(str(path))
                    elif (total := total + size) > _MOST_BYTES or len(names) > _MOST_FILES:
                        raise UsageError(
                            f"{root} is too large to send to the cluster: the limits are {_MOST_BYTES >> 20} MiB and "
                            f"{_MOST_FILES:,} files. Give the hunt a folder of its own, with a pyproject.toml."
                        )
                    else:
                        zipped.write(path, str(path).lstrip("/"))
    return archive.getvalue(), large


def _project_of(folder: Path) -> Path:
    above = (each for each in (folder, *folder.parents) if each not in (Path.home(), Path("/")))
    return next((each for each in above if any((each / mark).exists() for mark in _PROJECT_MARKS)), folder)


def _is_shipped(folder: Path) -> bool:
    is_ours_or_a_venv = any((folder / mark).exists() for mark in ("session.pkl", "pyvenv.cfg", "conda-meta"))
    return not (folder.name.startswith(".") or folder.name in _NOT_SHIPPED or is_ours_or_a_venv)
