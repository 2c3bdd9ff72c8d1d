"""A session for a colleague: one zip with the user's own sources, the report, the versions and a repro."""

import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypedDict

from kingfisher_sdk import Scanner

from kbisect import hunts
from kbisect.errors import UsageError, name_some
from kbisect.export.report import render_report
from kbisect.export.repro import refuse_to_overwrite_sources, run_script, versions, write_standalone
from kbisect.export.text import unused_path, write_export
from kbisect.model import secrets
from kbisect.model.places import CAUGHT, MONITOR, files_under, is_user_file
from kbisect.session import journal
from kbisect.session.logs import WRITTEN
from kbisect.session.session import Session
from kbisect.session.state import STATE_FILE, State, read_state, write_state
from kbisect.session.store import Store

_MOST_UNPACKED_BYTES = 4 << 30
_PROJECT, _SESSIONS = "project", "sessions"
# Kingfisher hides a match that only supports another rule. That may be a user's name, or the secret half of a pair.
_SECRET_HALF = re.compile(r"secret|password|token")


class Blanked(TypedDict):
    """A place at which a secret has been taken out."""

    file: str
    line: int | None  # None in a file that is no text
    secret: str  # its name


@dataclass
class Bundle:
    path: Path
    files: dict[str, int] = field(default_factory=dict)  # their sizes
    left_out: list[str] = field(default_factory=list)  # logs and tensors for which there was no room
    reproduces: bool = False
    output: str = ""  # of its repro
    blanked: list[Blanked] = field(default_factory=list)

    @property
    def blanked_lines(self) -> list[str]:
        """A sentence for each secret that was taken out, which says where."""
        places: dict[str, list[str]] = {}
        for each in self.blanked:
            places.setdefault(each["secret"], []).append(each["file"] + (f":{each['line']}" if each["line"] else ""))
        return [f"Blanked the secret {name} in {name_some(found, 4)}." for name, found in places.items()]


def write_bundle(session: Session, path: Path, added: list[Path], most_megabytes: float) -> Bundle:
    refuse_to_overwrite_sources(session, path)
    workload, result = hunts.located(session), hunts.current_result(session)
    if workload.unseen_sources:
        raise UsageError("A hunt over commits needs its repository. Send the commit's hash, and `kbisect report`.")
    sources, room = _sources(session, added), int(most_megabytes * 1e6)
    anchors = [workload.folder, Path(workload.cwd or workload.folder), *(each.parent for each in sources)]
    root, bundle = Path(os.path.commonpath(anchors)), Bundle(path)
    _check_room({str(each): each.stat().st_size for each in sources}, room)
    with tempfile.TemporaryDirectory() as temporary:
        stage = Path(temporary).resolve() / "bundle"
        project, copy = stage / _PROJECT, stage / _SESSIONS / session.name
        for anchor in anchors:
            (project / anchor.relative_to(root)).mkdir(parents=True, exist_ok=True)
        for source in sources:
            _copy(source, project / source.relative_to(root))
        portable = workload.moved(sys.executable, hunts.THIS_PYTHON).bundled(root, f"{hunts.IN_BUNDLE}/{_PROJECT}")
        copy.mkdir(parents=True)
        # What this user has allowed on this machine is not for a colleague's.
        options = replace(session.state.options, ray=None, allow_writes=[], allow_uploads=False)
        state = replace(session.state, source=hunts.as_saved(portable), options=options)
        _write_session(copy, state, session)
        write_export(stage / "report.html", render_report(session))
        write_export(stage / "versions.txt", versions(session) + "\n")

        def placing(file: str) -> str | None:
            return str(_PROJECT / Path(file).relative_to(root)) if Path(file).is_relative_to(root) else None

        names = [f"finding-{number}.py" for number in range(1, len(result.failures) + 1)]
        made = [
            write_standalone(session, each, stage / name, placing)
            for each, name in zip(result.failures, names, strict=True)
        ]
        folders = filter(None, map(placing, _import_roots(sources)))
        write_export(stage / "repro.py", _repro(session.name, sorted(folders), names if all(made) else []))
        room -= _check_room({name: os.path.getsize(name) for name in files_under(str(stage))}, room)
        for extra in _extras(session):
            if (room := room - extra.stat().st_size) >= 0:
                _copy(extra, copy / extra.relative_to(session.folder))
            else:
                bundle.left_out.append(str(extra.relative_to(session.folder)))
        bundle.blanked = _blank_secrets(stage, copy, state, session)
        _zip(stage, bundle)
        status, bundle.output = run_script(stage / "repro.py", allow_uploads=False)
        bundle.reproduces = status == 1
    return bundle


def unpack(path: Path) -> Path:
    """Unpacks a bundle into a new folder in the working one, and returns its session's folder. Nothing in it is run."""
    folder = unused_path(Path.cwd() / path.stem.replace(".", "-"))
    try:
        with zipfile.ZipFile(path) as archive:
            members = _as_written(archive.infolist())
            for name in [each.filename for each in members]:
                if not (folder / name).resolve().is_relative_to(folder.resolve()):
                    raise UsageError(f"{path} would write outside its folder ({name}), so it was not unpacked.")
            if sum(each.file_size for each in members) > _MOST_UNPACKED_BYTES:
                raise UsageError(f"{path} would take over {_MOST_UNPACKED_BYTES >> 30} GiB, so it was not unpacked.")
            for member in members:
                written = Path(archive.extract(member, folder))  # `extract` makes no links
                written.chmod(written.stat().st_mode | member.external_attr >> 16 & 0o100)
        found = Store(folder / _SESSIONS).folders()
        if len(found) != 1 or not read_state(found[0]).traits:  # without them, opening it would load its hunt
            raise UsageError(f"{path} is no bundle of kbisect's: it holds no session that has run.")
    except (OSError, zipfile.BadZipFile, RuntimeError, UsageError) as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise error if isinstance(error, UsageError) else UsageError(f"Cannot unpack {path}: {error}.") from None
    return found[0]


def _as_written(members: list[zipfile.ZipInfo]) -> list[zipfile.ZipInfo]:
    """Undoes what zipping a bundle again does to its names: backslashes, a folder round it, and macOS's additions."""
    for each in members:
        each.filename = each.filename.replace("\\", "/")
    members = [each for each in members if not each.filename.startswith("__MACOSX/")]
    states = (re.fullmatch(rf"(.*/)?{_SESSIONS}/[^/]+/{STATE_FILE}", each.filename) for each in members)
    top = min((found[1] or "" for found in states if found), key=len, default="")
    for each in members:
        each.filename = each.filename.removeprefix(top)
    return [each for each in members if each.filename]


def _write_session(folder: Path, state: State, session: Session) -> None:
    write_state(folder, state)
    (folder / journal.JOURNAL_FILE).write_bytes(b"".join(map(journal.frame, session.history.records)))


def _blank_secrets(stage: Path, copy: Path, state: State, session: Session) -> list[Blanked]:
    """Takes each secret that any staged file holds out of all of them, and returns where."""
    files = sorted(each for each in stage.rglob("*") if each.is_file())
    learn_from(files)
    for each in files:
        if secrets.may_be_in(data := each.read_bytes()):
            each.chmod(each.stat().st_mode | 0o200)
            each.write_bytes(secrets.hidden(data))
    _write_session(copy, state, session)  # anew, since blanking breaks the lengths and checksums in its files
    return [place for each in files for place in blanked_in(each, str(each.relative_to(stage)))]


def _sources(session: Session, added: list[Path]) -> list[Path]:
    for path in added:
        if not path.exists():
            raise UsageError(f"--add names {path}, which does not exist.")
    own = [each for each in hunts.source_files(session) if each.exists() and is_user_file(str(each))]
    files = (file for each in [*own, *added] for file in files_under(os.path.abspath(each)))
    return sorted(set(map(Path, files)))


def _import_roots(sources: list[Path]) -> set[str]:
    """Returns the folders that the modules were found in, be it through PYTHONPATH or an editable install."""
    modules = [each for each in sources if each.suffix == ".py"]
    return {str(next(folder for folder in each.parents if folder / "__init__.py" not in modules)) for each in modules}


def _extras(session: Session) -> list[Path]:
    """Returns the files of a session that go in only if there is room, such as logs, the smallest first."""
    files = [Path(each) for each in files_under(str(session.folder)) if Path(each).parent.name != WRITTEN]
    # A caught step holds the user's weights and data.
    files = [each for each in files if each.relative_to(session.folder).parts[0] not in (CAUGHT, MONITOR)]
    return sorted((each for each in files if each.name not in (STATE_FILE, journal.JOURNAL_FILE)), key=os.path.getsize)


def _check_room(sizes: dict[str, int], room: int) -> int:
    """Returns the total of the sizes, and refuses one that is over `room`."""
    if (total := sum(sizes.values())) > room:
        by_size = sorted(sizes, key=lambda name: -sizes[name])
        largest = name_some([f"{os.path.basename(name)} ({sizes[name] / 1e6:.1f} MB)" for name in by_size])
        raise UsageError(
            f"It would hold {total / 1e6:.1f} MB, and the limit is {room / 1e6:g}: {largest}. Raise it with --max-size."
        )
    return total


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(secrets.hidden(source.read_bytes()))
    shutil.copymode(source, target)


def _repro(name: str, folders: list[str], scripts: list[str]) -> str:
    template = (Path(__file__).parent / "templates/bundle_repro.txt").read_text()
    return template.replace("SETTINGS", f"SESSION = {name!r}\nIMPORT_FROM = {folders!r}\nWITHOUT_KBISECT = {scripts!r}")


def _zip(stage: Path, bundle: Bundle) -> None:
    try:
        bundle.path.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(bundle.path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            for each in sorted(stage.rglob("*")):
                if each.is_file() or not any(each.iterdir()):
                    archive.write(each, each.relative_to(stage))
            bundle.files = {each.filename: each.file_size for each in archive.infolist() if not each.is_dir()}
    except OSError as error:
        raise UsageError(f"Cannot write {bundle.path}: {error.strerror}.") from error


def learn_from(files: Iterable[Path]) -> None:
    """Remembers each secret in these files, so that it is hidden from now on. Nothing leaves this machine."""
    scanner = Scanner()
    for path in files:
        data = path.read_bytes()
        for found in scanner.scan(data):
            place = found.to_dict()["location"]
            value = os.fsdecode(data[place["start_offset"] : place["end_offset"]])
            is_secret = found.visible or _SECRET_HALF.search(found.rule_id)
            if is_secret and len(value) >= secrets.SHORTEST and "${secret" not in value:
                secrets.remember(found.rule_id.rpartition(".")[2], value)
        for name, value in secrets.settings_in(os.fsdecode(data), is_code=path.suffix == ".py"):
            secrets.remember(name, value)


def blanked_in(path: Path, name: str) -> Iterator[Blanked]:
    """Yields the first place of each secret that is hidden in a file."""
    text, seen = os.fsdecode(path.read_bytes()), set()
    for found in secrets.PLACEHOLDER.finditer(text):
        if found[1] not in seen:
            seen.add(found[1])
            line = None if "\0" in text else text.count("\n", 0, found.start()) + 1
            yield Blanked(file=name, line=line, secret=found[1])
