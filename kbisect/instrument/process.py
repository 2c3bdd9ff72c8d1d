"""One Python process of a command: it follows the trial's plan, and appends what it sees to the trial's events."""

from __future__ import annotations

import ast
import atexit
import faulthandler
import json
import os
import signal
import sys
import time
from contextlib import suppress
from typing import Any

from .compiler import CompileWatch, around_each_compile, share_toolchain, stop_at_stage
from .errors import chain_of
from .flags import FlagOverrides
from .imports import packages_since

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
    report("start")
    at_start = set(sys.modules)

    share_toolchain(plan["toolchain"])
    if plan["stage"]:
        stop_at_stage(plan["stage"])
    FlagOverrides(plan, report).install()
    watch = CompileWatch()
    around_each_compile(lambda: report("phase", phase="compile"), lambda: report("phase", phase="run"))

    def summarise() -> None:
        files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
        paths = [os.path.abspath(file) for file in files if isinstance(file, str) and "-packages/" not in file]
        python = {"version": sys.version.split()[0], "path": [os.path.abspath(entry) for entry in sys.path]}
        seen = {"files": paths, "packages": packages_since(at_start), "python": python}
        report("summary", compile=watch.summary(), reads=sorted(watch.reads), **seen)

    # Python audits every uncaught exception, whichever sys.excepthook the script or torch has put in place.
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "sys.excepthook":
            report("error", chain=chain_of(arguments[2]))

    sys.addaudithook(audit)
    atexit.register(summarise)
