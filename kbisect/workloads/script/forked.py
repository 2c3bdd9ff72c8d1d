"""A script that is run in a fork of this process, which has imported its libraries, as `python` would have run it."""

import atexit
import io
import os
import runpy
import shutil
import signal
import subprocess
import sys
import threading
import time
from types import ModuleType
from typing import NoReturn

from kbisect.instrument import process

_HARMLESS_OPTIONS = ("-u", "-B")


def script_words(argv: list[str]) -> list[str] | None:
    """What follows the interpreter, if that is this very one and is given a script or a module and no more."""
    found = shutil.which(argv[0]) or ""
    is_ours = os.path.dirname(found) == os.path.dirname(sys.executable) and os.path.samefile(found, sys.executable)
    words = argv[1:]
    while words and words[0] in _HARMLESS_OPTIONS:
        words = words[1:]
    return words if is_ours and words and (words[0].endswith(".py") or (words[0] == "-m" and words[1:])) else None


class ForkedScript:
    """As much of `subprocess.Popen` as a run needs."""

    def __init__(self, argv: list[str], environment: dict[str, str]) -> None:
        self.returncode: int | None = None
        reading, writing = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            os.close(reading)
            _be_python(script_words(argv) or [], environment, writing)
        os.close(writing)
        self.stdout = open(reading, "rb", buffering=0)  # noqa: SIM115

    def poll(self) -> int | None:
        if self.returncode is None and (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, timeout: float) -> None:
        give_up = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > give_up:
                raise subprocess.TimeoutExpired("", timeout)
            time.sleep(0.001)


def _be_python(words: list[str], environment: dict[str, str], output: int) -> NoReturn:
    code: object = 1
    try:
        for descriptor in (1, 2):
            os.dup2(output, descriptor)
        os.close(output)
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(io.FileIO(each, "w", False), errors="backslashreplace", write_through=True)
            for each in (1, 2)
        )
        os.environ.clear()
        os.environ.update(environment)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.dont_write_bytecode = True
        atexit._clear()
        _run(words)
        code = 0
    except SystemExit as end:
        code = end.code
    except BaseException as error:
        sys.audit("sys.excepthook", sys.excepthook, type(error), error, error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        if not isinstance(code, int | None):
            print(code, file=sys.stderr)
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        os._exit(code if isinstance(code, int) else code is not None)


def _run(words: list[str]) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    is_module = words[0] == "-m"
    sys.argv = [words[0], *words[1 + is_module :]]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0])))
    process.start()
    if is_module:
        runpy._run_module_as_main(words[1])  # type: ignore[attr-defined]
        return
    main.__file__ = os.path.abspath(words[0])
    with open(main.__file__, "rb") as file:
        code = compile(file.read(), main.__file__, "exec", dont_inherit=True)
    exec(code, vars(main))
