"""A private view against the real thing: the same operations give the same answers, and the old files stay."""

import ctypes
import errno
import multiprocessing
import os
import shutil
import stat
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from forbidding import forbid
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from support import snapshot

from kbisect.errors import OwnTrouble
from kbisect.files import linux
from kbisect.files.process import ViewedProcess
from kbisect.files.view import Access
from kbisect.model.places import remove_tree

NOBODY, PR_SET_DUMPABLE = 65534, 4
LARGE = (1 << 20) + 1  # a stand-in copies no such file merely because it is looked at
OLD = {"a": b"old a", "b": b"b" * LARGE, "d/a": b"old d/a", "d/b": b"old d/b", "d/e/a": b"old d/e/a", "e/a": b""}
PATHS = st.sampled_from([*OLD, "d", "d/e", "e", "n", "n/a", "d/n", "l", "m", "m/a", "../outside", "../n", "d/../a"])
MACHINES = {
    "overlay": ("overlay", [], False),
    "overlay, ordinary user": ("overlay", [], True),
    "stand-in": ("stand-in", ["namespaces"], False),
    "stand-in, ordinary user": ("stand-in", ["namespaces"], True),
    "stand-in, first Landlock": ("stand-in", ["namespaces"], False),
}


def write(path, mode, data):
    with open(path, mode) as file:
        file.write(data)


def describe(path):
    status = os.stat(path)
    return stat.S_IFMT(status.st_mode), stat.S_IMODE(status.st_mode), stat.S_ISREG(status.st_mode) and status.st_size


def everything():
    found = {}
    for folder, folders, files in os.walk(".."):
        for path in (os.path.join(folder, name) for name in folders + files):
            found[path] = [answer(each, [path]) for each in ("describe", "read")]
    return found


OPERATIONS = {
    "write": write,
    "describe": describe,
    "everything": everything,
    "read": lambda path: hash(Path(path).read_bytes()),
    "list": lambda path: sorted(os.listdir(path)),
    "rmtree": shutil.rmtree,
    "copy": shutil.copy,
    "shell": lambda line: subprocess.run(line, shell=True, capture_output=True).returncode,
    "age": lambda path: (os.utime(path, (1, 1)), os.stat(path).st_mtime),
} | {name: getattr(os, name) for name in ("remove", "mkdir", "rmdir", "rename", "symlink", "chmod", "truncate")}


def answer(name, arguments):
    try:
        return OPERATIONS[name](*arguments)
    except OSError as error:
        return errno.errorcode.get(error.errno, "an error")


def serve(connection):
    with suppress(EOFError):
        while request := connection.recv():
            connection.send(answer(*request))
    os._exit(0)


def lay(top):
    for name, data in {**OLD, "../outside": b"old outside"}.items():
        (top / "work" / name).parent.mkdir(parents=True, exist_ok=True)
        (top / "work" / name).write_bytes(data)
    (top / "work/l").symlink_to("d/a")
    (top / "work/m").symlink_to("d/e")


class Script:
    """A process that does what it is told in a folder with old files, in a private view or alone."""

    def __init__(self, machine, is_viewed, allowed=()):
        kind, forbidden, is_ordinary = MACHINES[machine]
        self.base = Path(tempfile.mkdtemp())
        self.top = self.base / "top"
        lay(self.top)
        if is_ordinary := is_ordinary and os.geteuid() == 0:
            subprocess.run(["chown", "-Rh", f"{NOBODY}:{NOBODY}", self.base], check=True)
        self.before = snapshot(self.top)
        self._connection, theirs = multiprocessing.Pipe()
        if (pid := os.fork()) == 0:
            try:
                self._supervise(machine, theirs, forbidden, is_ordinary, is_viewed, allowed)
            finally:
                os._exit(1)
        self._pid = pid
        theirs.close()
        if is_viewed and (got := self._connection.recv()) != kind:
            self.end()
            pytest.skip(f"this machine has no {kind}: {got}")

    def _supervise(self, machine, connection, forbidden, is_ordinary, is_viewed, allowed):
        if is_ordinary:
            os.setgroups([])
            os.setgid(NOBODY)
            os.setuid(NOBODY)
            ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)
        os.chdir(self.top / "work")
        if not is_viewed:
            serve(connection)
        forbid(*forbidden)
        if "first Landlock" in machine:
            linux.landlock_version = lambda: 1
        (scratch := self.base / "scratch").mkdir()
        try:
            access = Access(".", list(allowed), [str(scratch)])
            process = ViewedProcess(str(scratch), access, lambda view: (connection.send(view.name), serve(connection)))
        except OwnTrouble as error:
            connection.send(str(error))
            return
        process.wait(600)
        connection.send((process.trouble, sorted(process.view.written())))
        process.view.close()

    def __call__(self, name, *arguments):
        self._connection.send((name, arguments))
        return self._connection.recv()

    def end(self):
        """Returns its trouble and what it wrote, if it had a view, and the real files as they are now."""
        report = None
        with suppress(OSError, EOFError):
            self._connection.send(None)
            report = self._connection.recv()
        os.waitpid(self._pid, 0)
        after = snapshot(self.top)
        remove_tree(self.base)
        return report, after


class SameAsAlone(RuleBasedStateMachine):
    def __init__(self, machine):
        super().__init__()
        self.viewed, self.alone = Script(machine, is_viewed=True), Script(machine, is_viewed=False)

    def both(self, *request):
        assert self.viewed(*request) == self.alone(*request)

    @rule(path=PATHS, mode=st.sampled_from(["wb", "ab", "r+b", "xb"]), data=st.sampled_from([b"", b"new"]))
    def write(self, path, mode, data):
        self.both("write", path, mode, data)

    @rule(name=st.sampled_from(["read", "list", "describe", "remove", "mkdir", "rmdir", "rmtree", "age"]), path=PATHS)
    def on_one_path(self, name, path):
        self.both(name, path)

    @rule(name=st.sampled_from(["rename", "copy"]), source=PATHS, other=PATHS)
    def on_two_paths(self, name, source, other):
        self.both(name, source, other)

    @rule(to=st.sampled_from(["a", "b", "e", "nowhere"]), path=PATHS)
    def link(self, to, path):
        self.both("symlink", to, path)

    @rule(path=PATHS, mode=st.sampled_from([0o700, 0o755]))
    def chmod(self, path, mode):
        self.both("chmod", path, mode)

    @rule(path=PATHS)
    def truncate(self, path):
        self.both("truncate", path, 2)

    @rule(line=st.sampled_from(["rm -rf {}", "echo x >> {}", "mv {} moved", "cp -rL {} copied"]), path=PATHS)
    def in_a_child_program(self, line, path):
        self.both("shell", line.format(path))

    def teardown(self):
        seen = self.viewed("everything"), self.alone("everything")
        (trouble, _), after = self.viewed.end()
        self.alone.end()
        assert after == self.viewed.before
        assert (trouble, seen[0]) == ("", seen[1])


@pytest.mark.parametrize("machine", MACHINES)
def test_a_script_sees_what_it_would_see_alone_and_the_old_bytes_stay(machine):
    how = settings(
        max_examples=int(os.environ.get("KBISECT_TEST_SEEDS") or 1) * 25,
        stateful_step_count=30,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: SameAsAlone(machine), settings=how)


@pytest.mark.parametrize("machine", MACHINES)
def test_only_an_allowed_path_is_written_to_and_the_rest_is_listed(machine):
    script = Script(machine, is_viewed=True, allowed=["d", "results/today"])
    assert script("shell", "echo x > a; echo x > d/a; rm d/b; mkdir -p results/today; echo x > results/today/a") == 0
    (trouble, written), after = script.end()
    changed = {name for name in {*after, *script.before} if after.get(name) != script.before.get(name)}
    assert {name for name in changed if name.endswith(("/a", "/b"))} == {"work/d/a", "work/d/b", "work/results/today/a"}
    assert (trouble, str(script.top / "work/a") in written) == ("", True)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("line", ["echo x > {}", "rm {}", "touch {}", "chmod 600 {}", "mv {0} {0}.old"])
def test_a_write_by_an_absolute_path_is_private_or_is_refused_by_name(machine, line):
    script = Script(machine, is_viewed=True)
    status = script("shell", line.format(script.top / "outside"))
    (trouble, _), after = script.end()
    assert after == script.before
    if machine.startswith("overlay"):
        assert (status, trouble) == (0, "")
    else:
        assert f"change {script.top}/outside" in trouble and f"--allow-writes {script.top}" in trouble
