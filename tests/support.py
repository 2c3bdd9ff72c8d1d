"""Running the real command, in real processes, in a folder of its own."""

import json
import os
import subprocess
import sys
import textwrap
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from kbisect.session.session import Session

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "kbisect"]
PREAMBLE = "import ctypes, os, signal, subprocess, sys, time\nimport torch, kbisect\nfrom torch import nn\n"
TOGGLES = """
ON = set()
def toggles(count):
    return [kbisect.Toggle(f"t{index}", lambda index=index: ON.add(index)) for index in range(count)]
"""
PATIENCE = 240


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.tag = uuid.uuid4().hex
        self.environment = os.environ | {
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
            "OMP_WAIT_POLICY": "PASSIVE",  # tests share the cores, and a spinning thread starves the others
            "KBISECT_TEST_TAG": self.tag,
            "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep),
        }

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def hunt(self, text, name="hunt.py"):
        """A hunt file with the usual imports, and `toggles(n)`, which add their numbers to `ON`."""
        return self.write(name, PREAMBLE + TOGGLES + textwrap.dedent(text))

    def run(self, *arguments, cwd=None, stdin="", **variables):
        done = subprocess.run(
            [*COMMAND, *map(str, arguments)],
            cwd=cwd or self.folder,
            env=self.environment | variables,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE,
        )
        assert done.returncode != 70, done.stderr
        return done

    def json(self, command, *arguments, **keywords):
        done = self.run(command, "--json", *arguments, **keywords)
        document = json.loads(done.stdout, parse_constant=lambda word: 1 / 0)
        return document | {"exit": done.returncode, "stderr": done.stderr}

    def start(self, *arguments):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [*COMMAND, *map(str, arguments)], cwd=self.folder, env=self.environment, text=True, **pipes
        )

    def session(self, name="hunt-1"):
        return Session(self.folder / "sessions" / name)

    def trials(self, name="hunt-1"):
        if not (self.folder / "sessions" / name).exists():
            return []
        return list(self.session(name).history.trials.values())

    def processes(self):
        """Everything that descends from a command of this project, wherever it has been reparented to."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("KBISECT_TEST_TAG") == self.tag and process.status() != "zombie":
                    found.append(process)
        return found

    def kill_strays(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()


def namespace_or_skip(kind):
    """The words that put a command into a new `net` or `mount` namespace."""
    for words in (["unshare", f"--{kind}"], ["unshare", "--user", "--map-root-user", f"--{kind}"]):
        with suppress(OSError):
            if subprocess.run([*words, "true"], capture_output=True).returncode == 0:
                return words
    pytest.skip(f"no {kind} namespace can be made here")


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
