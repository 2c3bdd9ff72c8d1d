"""One Python process of a command: it follows the trial's plan, and appends what it sees to the trial's events."""

from __future__ import annotations

import ast
import atexit
import faulthandler
import importlib.machinery
import importlib.util
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from . import internals, trackers
from .compiler import CompileWatch, around_each_compile, share_toolchain
from .errors import chain_of, is_own_fault, is_own_file
from .flags import FlagOverrides
from .patches import after_import, packages_since, patch, shorten_socket_paths, wrap
from .ranks import Rank
from .steering import steer
from .steering.decisions import Steering

PLAN_VARIABLE, ROOT_VARIABLE, OUTPUT_VARIABLE = "KBISECT_PLAN", "KBISECT_ROOT", "KBISECT_OUTPUT"
MONITOR_VARIABLE = "KBISECT_MONITOR"


class _Appender:
    """A file to append to, which is kept open: in a private view, each opening waits for another process."""

    def __init__(self, path: str) -> None:
        self._path, self._descriptor = path, -1

    def write(self, data: bytes) -> None:
        if not self._is_open():
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        os.write(self._descriptor, data)

    def _is_open(self) -> bool:
        """Tells whether the descriptor is still this file's. The script may have closed it, and opened its own."""
        with suppress(OSError):
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self._path))
        return False


def start() -> None:
    with open(os.environ[PLAN_VARIABLE], encoding="utf-8") as file:
        plan = ast.literal_eval(file.read())

    # In a stand-in for the file system, what precedes each real path.
    stand_in = json.dumps(os.environ.get(ROOT_VARIABLE, ""))[1:-1]

    rank, events = Rank(), _Appender(plan["events"])

    def report(kind: str, **fields: Any) -> None:
        event = {"type": kind, "pid": os.getpid(), "time": time.time(), "rank": rank.number, **fields}
        line = json.dumps(event).replace(stand_in, "")
        with suppress(OSError):
            events.write(line.encode() + b"\n")

    dump = os.open(plan["dump"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    faulthandler.enable(dump)
    faulthandler.register(signal.SIGUSR2, dump)
    # torchrun's @record and pytest would send a crash's stack elsewhere.
    for name in ("enable", "disable"):
        patch(faulthandler, name, lambda *_, **__: None)
    report("start")
    rank.watch(plan["folder"], int(os.environ.get(OUTPUT_VARIABLE, 0)), report)
    at_start = set(sys.modules)

    share_toolchain(plan["toolchain"])
    shorten_socket_paths()
    steer(
        Steering(**plan["steering"]),
        plan["folder"],
        lambda decision: report("said", message={"type": "Decided", "decision": asdict(decision)}),
        lambda text: report("said", message={"type": "Note", "text": text}),
    )
    FlagOverrides(plan, report).install()
    watch = CompileWatch()
    around_each_compile(lambda: report("phase", phase="compile"), lambda: report("phase", phase="run"))

    def summarise() -> None:
        files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
        paths = [os.path.abspath(file) for file in files if isinstance(file, str) and "-packages/" not in file]
        python = {"version": sys.version.split()[0], "path": [os.path.abspath(entry) for entry in sys.path]}
        seen = {"trackers": trackers.in_use(), "files": paths, "packages": packages_since(at_start), "python": python}
        report("summary", compile=watch.summary(), reads=sorted(watch.reads), **seen)

    awaits_variable = awaits_torch = plan["discover"]  # only the first variable that the script sets is reported

    # Python audits every uncaught exception, whichever sys.excepthook the script or torch has put in place.
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        nonlocal awaits_variable, awaits_torch
        if event == "sys.excepthook":
            report("error", **_about(arguments[2]))
        elif event == "import" and awaits_torch and arguments[0].partition(".")[0] == "torch":
            awaits_torch = False
            report("importable", name="torch")
        elif event == "os.putenv" and awaits_variable and (frame := sys._getframe().f_back):
            while frame.f_back and frame.f_code.co_filename.startswith("<frozen"):
                frame = frame.f_back
            if "-packages/" not in frame.f_code.co_filename and not is_own_file(frame.f_code.co_filename):
                awaits_variable = False
                report("variable", imported=list(sys.modules))

    sys.addaudithook(audit)
    atexit.register(summarise)
    after_import("_pytest.runner", lambda runner: _report_failed_tests(runner, report))
    if plan["compares"]:
        after_import("_pytest.config", lambda module: wrap(module.Config, "parse", _parse_without_workers))
    if plan["order"]:
        unseeded: dict[str, str] = {}  # to tell later whether the script has seeded them itself
        after_import("random", lambda module: unseeded.update(random=repr(module.getstate())))
        after_import("numpy.random", lambda module: unseeded.update(numpy=repr(module.get_state()[1][:9])))
        after_import("torch", lambda _: _start_probe(plan, report, summarise, unseeded))


def _start_probe(
    plan: dict[str, Any], report: Callable[..., None], summarise: Callable[[], None], unseeded: dict[str, str]
) -> None:
    """Starts the probe, or reports why it cannot. It needs all of kbisect, which this Python may not have."""
    if lacks := internals.self_check([internals.COMPARING]):
        report("unprobed", why=lacks.rstrip("."))
        return
    try:
        with _with_kbisect(*plan["kbisect"]):
            probe = importlib.import_module("kbisect.workloads.script.probe")
            probe.Probe.of(plan["order"], report, summarise).install(unseeded)
    except (ImportError, SyntaxError) as error:
        report("unprobed", why=f"{sys.executable} cannot import kbisect ({error}). Install it there")
    except Exception as error:
        report("error", chain=chain_of(error), is_own=True)
        raise


def start_monitor() -> None:
    """Has a real job watched once it imports torch. If that cannot be done, the job goes on unwatched."""
    session, stops, whereabouts = ast.literal_eval(os.environ[MONITOR_VARIABLE])

    def begin(_: Any) -> None:
        try:
            with _with_kbisect(*whereabouts):
                importlib.import_module("kbisect.workloads.monitor.child").start(session, stops)
        except Exception as error:
            print(f"kbisect: {sys.executable} cannot be watched, and goes on: {error!r}", file=sys.stderr)

    after_import("torch", begin)


@contextmanager
def _with_kbisect(home: str, libraries: list[str], version: str) -> Iterator[None]:
    """Makes all of kbisect importable for a while, although this Python may not have it installed."""
    usual = sys.path[:]
    sys.path[:] = [*usual, *(libraries if version == sys.implementation.cache_tag else [])]
    try:
        # Only kbisect comes from its own folder. The compiled packages beside it may be for another Python.
        spec = None if "kbisect" in sys.modules else importlib.machinery.PathFinder.find_spec("kbisect", [home])
        if spec and spec.loader:
            sys.modules["kbisect"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["kbisect"])
        yield
    finally:
        sys.path[:] = usual


def _about(error: BaseException) -> dict[str, Any]:
    return {"chain": chain_of(error), "tracker": trackers.blamed(error), "is_own": is_own_fault(error)}


def _parse_without_workers(parse: Callable[..., None], config: Any, *args: Any, **kwargs: Any) -> None:
    """Turns pytest-xdist off. It deals tests out otherwise in each run, so no worker could follow a tape."""
    parse(config, *args, **kwargs)
    if getattr(config.option, "numprocesses", None):
        config.option.numprocesses = 0


def _report_failed_tests(runner: Any, report: Callable[..., None]) -> None:
    errors = {}

    def note_error(make_report: Callable[..., Any], item: Any, call: Any) -> Any:
        errors[item.nodeid] = call.excinfo and _about(call.excinfo.value)
        return make_report(item, call)

    def report_failure(run: Callable[..., Any], item: Any, *args: Any, **kwargs: Any) -> Any:
        outcome = run(item, *args, **kwargs)
        if (about := errors.pop(item.nodeid, None)) and outcome.failed:  # and not, say, expected to fail
            report("error", **about, test=item.nodeid)
        return outcome

    wrap(runner, "call_and_report", report_failure)
    wrap(runner.TestReport, "from_item_and_call", note_error)
