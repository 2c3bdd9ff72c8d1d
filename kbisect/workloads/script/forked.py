"""A script that is run in a fork of this process, which has imported its libraries, as `python` would have run it."""

import atexit
import io
import os
import runpy
import shutil
import signal
import sys
import tempfile
import threading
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


def be_python(argv: list[str], environment: dict[str, str]) -> NoReturn:
    """Runs the command in this process, and ends the process as Python would."""
    code: object = 1
    try:
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(io.FileIO(each, "w", False), errors="backslashreplace", write_through=True)
            for each in (1, 2)
        )
        # In a stand-in for the file system, a folder of the user's on PYTHONPATH is another.
        before, after = (each.get("PYTHONPATH", "").split(os.pathsep) for each in (os.environ, environment))
        moved = dict(zip(map(os.path.abspath, before), after[1:], strict=False))
        sys.path[:] = [moved.get(entry) or entry for entry in sys.path]
        os.environ.clear()
        os.environ.update(environment)
        tempfile.tempdir = None
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.dont_write_bytecode = True
        atexit._clear()
        _run(script_words(argv) or [])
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
