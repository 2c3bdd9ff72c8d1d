"""A private view outside a hunt: for a repro that runs the user's script, and for `kbisect doctor`."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import NoReturn

from kbisect.errors import OwnTrouble, UsageError
from kbisect.files.process import ViewedProcess, execute
from kbisect.files.view import Access, View, caches
from kbisect.instrument import trackers
from kbisect.instrument.process import ROOT_VARIABLE
from kbisect.model.places import SCRATCH, booting, python_calling, real_path, remove_tree
from kbisect.process.child import orphans

_TICK = 0.05


def command(argv: list[str], cwd: str, allow_writes: list[str], allow_uploads: bool = False) -> list[str]:
    """Returns a command that runs `argv` in a private view. It ends as that does, or with 2 if the view fails it."""
    return python_calling(__name__, json.dumps([argv, cwd, allow_writes, allow_uploads]))


def restart(cwd: str, allow_writes: list[str], allow_uploads: bool) -> None:
    """Starts this script anew in a private view, unless it has one."""
    if "KBISECT_TRIAL_DIR" in os.environ:
        os.chdir(os.environ.get(ROOT_VARIABLE, "") + real_path(os.path.abspath(cwd)))
        return
    if not os.path.isfile(sys.argv[0]):
        raise UsageError("protect_files() is for a script that is run as `python FILE`.")
    argv = [sys.executable, "-B", "-X", "faulthandler", os.path.abspath(sys.argv[0]), *sys.argv[1:]]
    sys.stdout.flush()
    execute(command(argv, os.path.abspath(cwd), allow_writes, allow_uploads), dict(os.environ))


def kind_in_force() -> tuple[bool, str]:
    """Returns whether a command that is run in this folder gets a private view; and its kind, or why it gets none."""
    done = subprocess.run(command([], os.getcwd(), []), capture_output=True, text=True)
    return done.returncode == 0, (done.stdout or done.stderr).strip()


def main() -> None:
    orphans.adopt_orphans()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    folder = tempfile.mkdtemp(prefix=SCRATCH)
    try:
        status = _run(folder, *json.loads(sys.argv[1]))
    except OwnTrouble as trouble:
        print(trouble, file=sys.stderr)
        status = UsageError.exit_code
    finally:
        orphans.kill_children()
        remove_tree(folder)
    if status < 0:
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def _run(folder: str, argv: list[str], cwd: str, allow_writes: list[str], allow_uploads: bool) -> int:
    os.mkdir(own := os.path.join(folder, "trial"))
    environment = os.environ | {"TMPDIR": tempfile.gettempdir(), "KBISECT_TRIAL_DIR": own}
    environment = booting(environment if allow_uploads else trackers.switched_off(environment, own))

    def work(view: View) -> NoReturn:
        if not argv:
            print(view.name, flush=True)
            os._exit(0)
        execute([argv[0], *map(view.inward, argv[1:])], view.environment(environment))

    named = [environment["TMPDIR"], os.path.expanduser("~"), *argv[1:]]
    process = ViewedProcess(folder, Access(cwd, allow_writes, [folder, *caches(environment)], named=named), work)
    while process.poll() is None and not process.trouble:
        process.wait(_TICK)
    if process.trouble:
        raise OwnTrouble(process.trouble)
    process.view.close()
    return process.returncode or 0
