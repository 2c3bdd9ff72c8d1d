"""Running the real command, in real processes, in a folder of its own."""

import contextlib
import hashlib
import io
import json
import multiprocessing.forkserver
import os
import signal
import stat
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from contextlib import suppress
from pathlib import Path

import jsonschema
import psutil
import pytest

from kbisect.cli import main as cli
from kbisect.process.gpus import visible_gpus
from kbisect.process.local import HUGE_PAGES
from kbisect.session.session import Session

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "kbisect"]
PREAMBLE = "import ctypes, os, signal, subprocess, sys, time\nimport torch, kbisect\nfrom torch import nn\n"
TOGGLES = """
ON = set()
def toggles(count):
    return [kbisect.Toggle(f"t{index}", lambda index=index: ON.add(index)) for index in range(count)]
"""
ALONE = "import runpy, sys; sys.modules['kbisect'] = None; runpy.run_path(sys.argv.pop(), run_name='__main__')"
PATIENCE = 240
LONGEST_COMMAND = 1200  # only against a hang: locating a fault in the compiler takes minutes on a busy machine
RESULT = jsonschema.Draft202012Validator(json.loads((ROOT / "docs/result.schema.json").read_text()))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("skills/*/SKILL.md")]
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # tests share the cores, and a spinning thread starves the others
os.environ.update(HUGE_PAGES)  # for the forks too
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.preloaded"])


def variants(cases, in_ci):
    """Parameters for one whole hunt. Those not `in_ci` repeat a capability, and are left to `make variants`."""
    return [pytest.param(case, marks=[] if case in in_ci else [pytest.mark.variant]) for case in cases]


def start_fork_server():
    with contextlib.chdir(ROOT):
        multiprocessing.forkserver.ensure_running()


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.tag = uuid.uuid4().hex
        self.environment = os.environ | {
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
            "KBISECT_TEST_TAG": self.tag,
            "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep),
        }
        self._usual, self._has_forked = dict(self.environment), False
        self.launcher = []  # the words before each command

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def hunt(self, text, name="hunt.py"):
        """A hunt file with the usual imports, and `toggles(n)`, which add their numbers to `ON`."""
        return self.write(name, PREAMBLE + TOGGLES + textwrap.dedent(text))

    def run(self, *arguments, cwd=None, stdin="", **variables):
        how = self._anew if variables or self.starts_anew else self._forked
        done = how(list(map(str, arguments)), cwd or self.folder, self.environment | variables, stdin)
        assert done.returncode != 70, done.stderr
        return done

    @property
    def starts_anew(self):
        """Whether there is something that an interpreter or torch must see as it starts. CUDA survives no fork."""
        return self.environment != self._usual or bool(self.launcher or visible_gpus())

    def run_alone(self, script):
        """From another folder, and with no kbisect to import."""
        if not self.starts_anew:
            return self._forked([str(self.folder / script)], "/", self.environment, "", "script_without_kbisect")
        return self._anew([str(self.folder / script)], "/", self.environment, "", [sys.executable, "-c", ALONE])

    def anew(self):
        """From now on, each command is a new interpreter, exactly as a user has it."""
        self.environment["KBISECT_TEST_ANEW"] = "1"
        return self

    def forbid(self, what):
        """From now on, the machine has no `namespaces`, or no `namespaces,landlock`."""
        self.launcher = [sys.executable, ROOT / "tests/forbidding.py", what]

    def _anew(self, arguments, cwd, environment, stdin, command=COMMAND):
        return subprocess.run(
            [*self.launcher, *command, *arguments],
            cwd=cwd,
            env=environment,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=LONGEST_COMMAND,
        )

    def _forked(self, arguments, cwd, environment, stdin, function="command"):
        self._has_forked = True
        with tempfile.TemporaryDirectory() as folder:
            streams = [Path(folder, name) for name in ("in", "out", "err")]
            for path, text in zip(streams, (stdin, "", ""), strict=True):
                path.write_text(text)
            given = {"given": (function, arguments, cwd, environment, streams)}
            process = FORKS.Process(target=exec, args=("import tests.preloaded; tests.preloaded.run(*given)", given))
            start_fork_server()
            process.start()
            process.join(LONGEST_COMMAND)
            assert process.exitcode is not None, "it never ended"
            return subprocess.CompletedProcess(arguments, process.exitcode, *map(Path.read_text, streams[1:]))

    def json(self, command, *arguments, **keywords):
        done = self.run(command, "--json", *arguments, **keywords)
        document = json.loads(done.stdout, parse_constant=lambda word: 1 / 0)
        if "findings" in document:
            RESULT.validate(document)
        return document | {"exit": done.returncode, "stderr": done.stderr}

    def start(self, *arguments):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [*self.launcher, *COMMAND, *map(str, arguments)], cwd=self.folder, env=self.environment, text=True, **pipes
        )

    def session(self, name="hunt-1"):
        return Session(self.folder / "sessions" / name)

    def trials(self, name="hunt-1"):
        if not (self.folder / "sessions" / name).exists():
            return []
        return list(self.session(name).history.trials.values())

    def processes(self):
        """Everything that descends from a command of this project, wherever it has been reparented to."""
        assert not self._has_forked, "a fork does not show its environment: call anew() first"
        return self._tagged()

    def _tagged(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("KBISECT_TEST_TAG") == self.tag and process.status() != "zombie":
                    found.append(process)
        return found

    def kill_strays(self):
        for process in self._tagged():
            with suppress(psutil.Error):
                process.kill()


class ScriptedProject(Project):
    """Its commands run in this process, and its hunts are the scripts that `scripted.py` describes."""

    def hunt(self, text, name="hunt.py"):
        return self.write(name, text)

    def run(self, *arguments, cwd=None, stdin="", **variables):
        output, errors, code = io.StringIO(), io.StringIO(), 0
        with pytest.MonkeyPatch.context() as patch:
            streams = {"stdin": io.StringIO(stdin), "stdout": output, "stderr": errors}
            for name, value in (streams | {"argv": ["kbisect", *map(str, arguments)]}).items():
                patch.setattr(sys, name, value)
            for name, value in variables.items():
                patch.setenv(name, value)
            patch.setattr(cli.app, "registered_commands", cli.app.registered_commands)
            patch.setattr(signal, "signal", lambda *_: None)
            patch.chdir(cwd or self.folder)
            try:
                cli.main()
            except SystemExit as end:
                code = end.code
        assert code != 70, errors.getvalue()
        return subprocess.CompletedProcess(arguments, code, output.getvalue(), errors.getvalue())


def namespace_or_skip(kind):
    """The words that put a command into a new `net` or `mount` namespace."""
    for words in (["unshare", f"--{kind}"], ["unshare", "--user", "--map-root-user", f"--{kind}"]):
        with suppress(OSError):
            if subprocess.run([*words, "true"], capture_output=True).returncode == 0:
                return words
    pytest.skip(f"no {kind} namespace can be made here")


def snapshot(folder, but=("sessions",)):
    """All that can be known of each entry below a folder: its mode, and its target, or its time and bytes."""
    found = {}
    for path in Path(folder).rglob("*"):
        if (name := path.relative_to(folder)).parts[0] not in but:
            status = path.lstat()
            is_file = stat.S_ISREG(status.st_mode)
            contents = (status.st_mtime_ns, hashlib.sha1(path.read_bytes()).digest()) if is_file else None
            found[str(name)] = (status.st_mode, os.readlink(path) if path.is_symlink() else contents)
    return found


def wait_until(condition):
    give_up = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.05)
    return value


def culprits(result):
    return sorted(sorted(finding["changes"]) for finding in result["findings"])


def by_change(result):
    return {finding["changes"][0]: finding for finding in result["findings"]}
