"""Runs kbisect in forks of one process that has imported torch, which saves each real hunt three seconds.

All else is as a user has it: the command, its keeper, its templates and its trials are real processes.
"""

# First, since it takes note of the modules that are kbisect's own.
import importlib
import runpy
from unittest import mock

from kbisect.process.child import keeper  # isort: skip

import io
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil

from kbisect.cli.main import main
from kbisect.process import local

with mock.patch.dict(os.environ, TORCHINDUCTOR_COMPILE_THREADS="1"):  # as a template imports them
    for name in ("torch._inductor.compile_fx", "kbisect.workloads.hunt_file.child", "kbisect.analyses.shrink.child"):
        importlib.import_module(name)


def run(function, arguments, cwd, environment, streams):
    for descriptor, path in enumerate(streams):
        os.dup2(os.open(path, os.O_RDWR), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.stdin, sys.argv = open(0), ["kbisect", *arguments]  # noqa: SIM115
    sys.path[:] = [entry for entry in sys.path if os.path.basename(entry) != "tests"]
    globals()[function]()


def script_without_kbisect():
    sys.modules.update(dict.fromkeys(name for name in sys.modules if name.startswith("kbisect")))
    runpy.run_path(sys.argv[1], run_name="__main__")


def command():
    local.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": start_keeper})
    main()


def start_keeper(words, env, cwd, stdout, pass_fds, **others):
    if env != local.HUGE_PAGES | dict(os.environ):  # an Env change needs a new interpreter
        return subprocess.Popen(words, env=env, cwd=cwd, stdout=stdout, pass_fds=pass_fds, **others)
    if pid := os.fork():
        return psutil.Process(pid)
    try:
        os.setsid()
        os.chdir(cwd or ".")
        for descriptor, source in enumerate([os.open(os.devnull, os.O_RDONLY), stdout, stdout]):
            os.dup2(source, descriptor)
        # Not closed, or the objects that own them would later close whatever had taken their numbers.
        for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, *pass_fds}:
            os.dup2(0, descriptor)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        sys.stdout, sys.stderr = (io.TextIOWrapper(io.FileIO(each, "w", False), write_through=True) for each in (1, 2))
        sys.argv = words[words.index("-c") + 1 : -1]
        keeper.main()
    finally:
        os._exit(0)
