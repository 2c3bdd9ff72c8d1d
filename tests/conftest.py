import os
import sys

import pytest
from scripted import ScriptedRunner
from support import Project, ScriptedProject

from kbisect.engine import workers
from kbisect.process.gpus import visible_gpus


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder, which is also the current one."""
    monkeypatch.delenv("KBISECT_SESSIONS", raising=False)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)  # as if its environment were active
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def project(folder):
    """Real processes and real torch."""
    project = Project(folder)
    yield project
    project.kill_strays()


@pytest.fixture
def scripted(folder, monkeypatch):
    """No process and no torch."""
    monkeypatch.setattr(workers, "LocalRunner", ScriptedRunner)
    return ScriptedProject(folder)


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not visible_gpus():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
