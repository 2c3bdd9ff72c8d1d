import pytest
from support import Project


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working folder, which is also the current one."""
    monkeypatch.delenv("KBISECT_SESSIONS", raising=False)
    monkeypatch.chdir(tmp_path)
    project = Project(tmp_path)
    yield project
    project.kill_strays()


def pytest_collection_modifyitems(items):
    from kbisect.process.gpus import visible_gpus

    if not visible_gpus():
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
