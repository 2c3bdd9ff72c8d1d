"""Starting, reopening and running a session, with the workload and the analyses that it names."""

import dataclasses
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from kbisect import wire
from kbisect.demos import find_demo
from kbisect.engine import workers
from kbisect.engine.conclusion import conclude
from kbisect.engine.events import Event
from kbisect.engine.loop import Engine
from kbisect.engine.parts import Analysis, Workload
from kbisect.engine.planner import SessionPlanner
from kbisect.errors import UsageError, did_you_mean
from kbisect.model import secrets
from kbisect.model.changes import ChangeInfo
from kbisect.model.options import Options, options_of
from kbisect.model.places import DEMOS
from kbisect.model.project import over_defaults, read_defaults
from kbisect.model.result import Result
from kbisect.model.trial import Trial, Verdict
from kbisect.process.gpus import visible_gpus
from kbisect.registry import ANALYSES, WORKLOADS
from kbisect.session.session import Session
from kbisect.session.state import State
from kbisect.session.store import Store
from kbisect.workloads.hunt_file.parent import DemoHunt, HuntFile
from kbisect.workloads.ordered.parent import ORDERING, ordered
from kbisect.workloads.pair.parent import paired
from kbisect.workloads.script.parent import Command

T = TypeVar("T", Options, Workload, Analysis)
IN_BUNDLE, THIS_PYTHON = "{bundle}", "{python}"  # stand for paths in the session of a bundle


def start_session(workload: Workload, given: dict[str, Any], store: Store, name: str | None = None) -> Session:
    """Creates a session. `given` holds its own, its workload's and its analyses' options; None means the default."""
    workload = paired(ordered(workload, *map(given.get, ORDERING)), given.get("good"))
    given = {name: value for name, value in given.items() if name not in (*ORDERING, "good")}
    project, defaults = read_defaults(Path(workload.cwd or workload.folder).absolute())
    # A run that is judged by its output must reach its end, so a default does not cut it short.
    is_compared = given.get("compare") is not False and not (given.get("metric") or given.get("fail_regex"))
    suits = {"reference": workload.is_checked, "steps": workload.takes_default_steps and is_compared}
    defaults = {name: value for name, value in defaults.items() if suits.get(name, True)}
    given = over_defaults(given, defaults) | {"project_references": defaults.get("reference")}
    others = {name: how for kind in WORKLOADS for name, how in options_of(kind).items()}
    known = [*ORDERING, "good", *others, *vars(Options()), *(name for kind in ANALYSES for name in options_of(kind))]
    for option, value in given.items():
        if option not in known:
            raise UsageError(f"There is no option {option!r}.{did_you_mean(option, known)}")
        if value and option not in options_of(workload) and (how := others.get(option)) and how.only_for:
            raise UsageError(f"{how.flags[0]} is for {how.only_for.format(how.flags[0])}.")
    workload, options = _updated(workload, given), _updated(Options(), given)
    workload.check(options)
    workload.check_references(options)
    if options.gpus_per_trial and not options.ray and options.gpus_per_trial > len(gpus := visible_gpus()):
        raise UsageError(f"--gpus-per-trial is {options.gpus_per_trial}, but {len(gpus)} GPUs are visible.")
    analyses = _checked([kind() for kind in ANALYSES], given, workload)
    session = store.create(State(as_saved(workload), options, analyses), name, workload.stem)
    # The saved options lack those that hold for this command only.
    session.state.options = wire.convert(secrets.restored(wire.to_builtins(options)), Options)
    if defaults:
        words = (f"{name.replace('_', '-')} = {value}" for name, value in defaults.items())
        session.record("note", text=f"Defaults from {project}: {'; '.join(words)}.")
    return session


def demo_workload(name: str) -> Workload:
    demo = find_demo(name)
    if demo.is_script:
        return Command(argv=[sys.executable, str(DEMOS / demo.file)], cwd=os.getcwd())
    return DemoHunt(name=name)


def typed_workload(words: list[str], store: Store) -> Workload:
    """Returns a hunt file for a lone Python file, and else a command, which may start with variables as in a shell."""
    if len(words) == 1 and words[0].endswith(".py"):
        return HuntFile.at(words[0], store)
    return Command(argv=["env", *words] if "=" in words[0] else words, cwd=os.getcwd())


def discovered(workload: Workload, emit: Callable[[Event], None]) -> tuple[list[ChangeInfo], Verdict, Result]:
    """Returns the changes that a hunt would search, its first run's verdict and its result. It leaves no session."""
    with tempfile.TemporaryDirectory() as folder, start_session(workload, {}, Store(folder)) as session:
        with closing(Engine(planner_of(session), emit)) as engine:
            engine.reload()
        return session.state.changes, session.history.trials[1].verdict, current_result(session)


def workload_of(session: Session) -> Workload:
    """Returns the workload as it was saved, with a bundle's placeholders turned into paths."""
    with _reading(session):
        source = session.state.source
        workload = wire.convert(source, {each.kind: each for each in WORKLOADS}[source["kind"]])
    return workload.moved(IN_BUNDLE, session.folder.resolve().parent.parent).moved(THIS_PYTHON, sys.executable)


def as_saved(workload: Workload) -> dict[str, Any]:
    return {"kind": workload.kind, **wire.to_builtins(workload)}


def located(session: Session) -> Workload:
    return workers.located(session, workload_of(session))


def source_files(session: Session) -> list[Path]:
    """Returns the user's own files and folders that any trial has depended on."""
    workload = workload_of(session)
    with suppress(UsageError):
        workload = located(session)
    fingerprints = [session.state.fingerprint, *session.history.fingerprints.values()]
    names = (Path(os.path.normpath(workload.folder / name)) for each in fingerprints for name in each.get("files", {}))
    return list(dict.fromkeys([*workload.files, *names]))


def planner_of(session: Session) -> SessionPlanner:
    with _reading(session):
        workload = workload_of(session)
        return SessionPlanner(session, workload, [wire.convert(session.state.analyses, each) for each in ANALYSES])


def current_result(session: Session) -> Result:
    """Returns the session's result from its journal alone. Runs nothing and writes nothing."""
    if session.history.result:
        session.history.result.session = session.name
        return session.history.result
    planner = planner_of(session)
    with _reading(session):
        return conclude(planner, planner.plan())[0]


def hunt_to_the_end(
    session: Session, emit: Callable[[Event], None], ask: Callable[[Trial], str | None] = lambda _: None
) -> Result:
    """Runs the hunt and closes its session. `ask` gives a person's verdict on a trial, or None to stop for now."""
    engine = Engine(planner_of(session), emit)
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
    """Closes a session, and deletes it if its hunt was refused from the start, so that its name is free again."""
    if session.is_writable and session.was_refused and not session.state.traits and not session.history.trials:
        shutil.rmtree(session.folder, ignore_errors=True)
    session.close()


def reopen(folder: Path, given: dict[str, Any], may_follow: bool, salvage: bool = False) -> Session:
    """Opens a session to go on with. With `may_follow`, one that cannot be written to is opened read-only."""
    try:
        session = Session(folder, write=True, salvage=salvage)
    except UsageError:
        if may_follow:
            return Session(folder)
        raise
    try:
        if moved_to := given.get("hunt"):
            _follow(session, Path(moved_to).expanduser().resolve())
        planner = planner_of(session)
        old, new = (_checked(planner.analyses, each, planner.workload) for each in ({}, given))
        session.set_options(_updated(session.state.options, given), new if new != old else None)
    except BaseException:
        session.close()
        raise
    return session


def _follow(session: Session, path: Path) -> None:
    if not path.exists():
        raise UsageError(f"--hunt names {path}, which does not exist.")
    workload = workload_of(session).found_at(path, session.folder.parent)
    workload.located(session.folder)
    session.state.source = as_saved(workload)
    session.save_state()


def _updated(holder: T, given: dict[str, Any]) -> T:
    values: dict[str, Any] = {}
    for field in dataclasses.fields(holder):
        if (value := given.get(field.name)) is not None:
            values[field.name] = bool(value) if type(field.default) is bool else value
    return dataclasses.replace(holder, **values)


def _checked(analyses: Sequence[Analysis], given: dict[str, Any], workload: Workload) -> dict[str, Any]:
    """Checks each analysis with the given options, and returns all their options as a session saves them."""
    saved: dict[str, Any] = {}
    for analysis in (_updated(each, given) for each in analyses):
        analysis.check(workload)
        saved |= wire.to_builtins(analysis)
    return saved


@contextmanager
def _reading(session: Session) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:  # undamaged, but not in a form that we know
        raise UsageError(f"{session.folder} holds something that this kbisect cannot read ({error!r}).") from error
