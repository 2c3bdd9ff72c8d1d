"""One Python process of a command: it follows the trial's plan, and appends what it sees to the trial's events."""

from __future__ import annotations

import ast
import atexit
import faulthandler
import importlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from .compiler import CompileWatch, around_each_compile, share_toolchain
from .errors import chain_of
from .flags import FlagOverrides
from .hooks import after_import
from .imports import packages_since
from .overlay import Overlay
from .steering import steer
from .steering.decisions import Steering

PLAN_VARIABLE = "KBISECT_PLAN"


def start() -> None:
    with open(os.environ[PLAN_VARIABLE], encoding="utf-8") as file:
        plan = ast.literal_eval(file.read())

    def report(kind: str, **fields: Any) -> None:
        line = json.dumps(
            {"type": kind, "pid": os.getpid(), "time": time.time(), "rank": os.environ.get("RANK"), **fields}
        )
        with suppress(OSError), open(plan["events"], "ab", buffering=0) as events:
            events.write(line.encode() + b"\n")

    dump = os.open(plan["dump"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    faulthandler.enable(dump)
    faulthandler.register(signal.SIGUSR2, dump)
    # torchrun's @record and pytest would send a crash's stack elsewhere.
    faulthandler.enable = faulthandler.disable = lambda *_, **__: None  # type: ignore[assignment]
    report("start")
    at_start = set(sys.modules)

    share_toolchain(plan["toolchain"])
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
        seen = {"files": paths, "packages": packages_since(at_start), "python": python}
        report("summary", compile=watch.summary(), reads=sorted(watch.reads), **seen)

    variables: list[bytes] = []

    # Python audits every uncaught exception, whichever sys.excepthook the script or torch has put in place.
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "sys.excepthook":
            report("error", chain=chain_of(arguments[2]))
        elif event == "os.putenv" and plan["discover"] and not variables and (frame := sys._getframe().f_back):
            while frame.f_back and frame.f_code.co_filename.startswith("<frozen"):
                frame = frame.f_back
            if "-packages/" not in frame.f_code.co_filename and "kbisect" not in str(frame.f_globals.get("__name__")):
                variables.append(arguments[0])
                report("variable", imported=list(sys.modules))

    sys.addaudithook(audit)
    atexit.register(summarise)
    after_import("_pytest.runner", lambda runner: _report_failed_tests(runner, report))
    if plan["order"]:
        unseeded: dict[str, str] = {}  # to tell later whether the script has seeded them itself
        after_import("random", lambda module: unseeded.update(random=repr(module.getstate())))
        after_import("numpy.random", lambda module: unseeded.update(numpy=repr(module.get_state()[1][:9])))
        after_import("torch", lambda _: _start_probe(plan, report, summarise, unseeded))


def _start_probe(
    plan: dict[str, Any], report: Callable[..., None], summarise: Callable[[], None], unseeded: dict[str, str]
) -> None:
    """The probe needs all of kbisect, which this Python may not have installed."""
    if plan["overlay"]:
        Overlay(*plan["overlay"]).install()
    home, libraries, version = plan["kbisect"]
    usual = sys.path[:]
    sys.path[:] = [home, *usual, *(libraries if version == sys.implementation.cache_tag else [])]
    try:
        probe = importlib.import_module("kbisect.workloads.script.probe")
        probe.Probe.of(plan["order"], report, summarise).install(unseeded)
    except (ImportError, SyntaxError) as error:
        report("unprobed", why=f"{sys.executable} cannot import kbisect ({error})")
    finally:
        sys.path[:] = usual


def _report_failed_tests(runner: Any, report: Callable[..., None]) -> None:
    run, make = runner.call_and_report, runner.TestReport.from_item_and_call
    errors = {}

    def from_item_and_call(item: Any, call: Any) -> Any:
        errors[item.nodeid] = call.excinfo and chain_of(call.excinfo.value)
        return make(item, call)

    def call_and_report(item: Any, *args: Any, **kwargs: Any) -> Any:
        outcome = run(item, *args, **kwargs)
        if (chain := errors.pop(item.nodeid, None)) and outcome.failed:  # and not, say, expected to fail
            report("error", chain=chain, test=item.nodeid)
        return outcome

    runner.call_and_report, runner.TestReport.from_item_and_call = call_and_report, from_item_and_call
