"""Repro scripts and bundles, for someone else to run."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from driver import driving

import kbisect
from kbisect import hunts
from kbisect.export.bundle import unpack

BUG, MEND = "x[..., : x.shape[-1] // 32 * 32]", "x"
KERNELS = """
import torch

class Scale(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * GAIN)
    backward = staticmethod(lambda context, gradient: gradient * 3)

GAIN = 1

def unused():
    pass

def relu(x, inplace=False):
    return Scale.apply(x).clamp(min=0)

def norm(module, x):
    return torch.layer_norm(x.view(-1, 7), (7,))
"""
TWO = """
import kernels
changes = [kbisect.Patch("torch.nn.functional.relu", kernels.relu), kbisect.Replace("1", kernels.norm)]
hunt = kbisect.Hunt(lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.ReLU()), lambda: torch.randn(4, 8),
                    changes, backward=True)
"""


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def run(project, *words):
    return subprocess.run(
        [sys.executable, *map(str, words)], cwd="/", env=project.environment, capture_output=True, text=True
    )


@pytest.mark.variant
def test_the_starters_repro_reads_as_a_person_would_write_it(project):
    project.run("init")
    project.run("run", "hunt.py")
    made = project.json("repro", "-o", "repro.py")
    text = (project.folder / "repro.py").read_text()
    assert made["files"] == ["repro.py"] and "def fast_layernorm(" in text and "module = torch.nn.LayerNorm(" in text
    assert not [word for word in ("Mock", "__new__", "torch.load", str(project.folder)) if word in text]
    assert project.json("repro", "--pytest")["path"] == "test_hunt_1.py"
    pytest_words = ("-m", "pytest", "-p", "no:cacheprovider", project.folder / "test_hunt_1.py")
    assert "1 failed" in run(project, *pytest_words).stdout
    for name, source, code in (
        ("away/same.py", text, 1),
        ("mended.py", text.replace(BUG, MEND), 0),
        ("lacking.py", text.replace("import torch", "import no_torch"), 2),
    ):
        assert run(project, project.write(name, source)).returncode == code
    replace_in(project.folder / "hunt.py", BUG, MEND)
    assert project.run_alone("repro.py").returncode == 0
    assert "1 passed" in run(project, *pytest_words).stdout


@pytest.mark.slow
async def test_a_bundle_works_after_the_folder_is_deleted(project):
    project.environment["MY_TOKEN"] = secret = "hf_0123456789abcdef"
    project.write("work/kernels.py", f"{KERNELS}\nTOKEN = {secret!r}")
    project.write("work/private.py", "")
    project.hunt(TWO, "work/hunt.py")
    work = project.folder / "work"
    assert len(project.json("run", "hunt.py", "--shrink=0", cwd=work)["findings"]) == 2
    assert "--max-size" in project.json("bundle", "--max-size=0.0001", cwd=work)["error"]
    made = project.json("bundle", "-o", "../bug.zip", cwd=work)
    assert made["reproduces"] and {"report.html", "versions.txt", "repro.py"} <= set(made["files"])
    assert [name for name in made["files"] if name.startswith("project")] == ["project/hunt.py", "project/kernels.py"]
    shutil.rmtree(work)
    with zipfile.ZipFile(project.folder / "bug.zip") as archive:
        assert not [name for name in made["files"] if secret.encode() in archive.read(name)]
        assert b"class Scale" in (script := archive.read("finding-2.py") + archive.read("finding-1.py"))
        assert b"unused" not in script

    session = unpack(project.folder / "bug.zip")
    repro, kernels = project.folder / "bug/repro.py", project.folder / "bug/project/kernels.py"
    replace_in(kernels, "import torch", f"import torch\nopen({str(project.folder / 'ran')!r}, 'w')")
    async with driving(hunts.reopen(session, {}, True)) as app:
        await app.see("Found 2 culprits")
        assert not (project.folder / "ran").exists()
    replace_in(kernels, "* 3", "* 1")
    assert (done := run(project, repro)).returncode == 1 and "fixed: torch.nn.functional.relu" in done.stdout
    replace_in(
        kernels, "torch.layer_norm(x.view(-1, 7), (7,))", "torch.layer_norm(x, (8,), module.weight, module.bias)"
    )
    assert run(project, repro).returncode == project.run_alone(repro).returncode == 0
    replace_in(kernels, "import torch", "import torch, no_such_library")
    assert run(project, repro).returncode == 2


@pytest.mark.parametrize("how", ["bundle", "moved"])
def test_a_command_goes_along(project, monkeypatch, how):
    project.write("work/run.py", "import os, lib\nassert not (os.environ.get('FAST') and lib.is_broken)")
    project.write("work/lib.py", "is_broken = True")
    monkeypatch.chdir(project.folder / "work")
    kbisect.run([sys.executable, project.folder / "work/run.py"], env=["FAST=1"], sessions=project.folder / "sessions")
    monkeypatch.chdir(project.folder)
    if how == "moved":
        (project.folder / "work").rename(project.folder / "there")
        assert kbisect.recheck(hunt="there").findings[0].now == "fails"
        return
    unpack(kbisect.bundle(output="bug.zip"))
    shutil.rmtree(project.folder / "work")
    assert run(project, project.folder / "bug/repro.py").returncode == 1
    project.write("bug/project/lib.py", "is_broken = False")
    assert run(project, project.folder / "bug/repro.py").returncode == 0
    project.write("bug/project/lib.py", "import no_such_library")
    assert run(project, project.folder / "bug/repro.py").returncode == 2


def test_no_secret_is_saved_and_a_resume_or_a_bundle_gets_it_back(project, monkeypatch):
    given = {
        "HUB_TOKEN": "given-as-an-option",
        "DATA_SECRET": "given-as-a-word",
        "MY_API_KEY_WHEN_ON": "given-as-a-change",
    }
    in_the_source = "hf_" + "QWmZpLkTnVbRxYcDsEaFgHuJiOoKtNwMvB"
    script = f"""
        import os, sys
        login = print
        login({in_the_source!r}[:3], sys.argv, os.environ["DATA_SECRET"])
        assert sys.argv[2].endswith("an-option") and "MY_API_KEY" not in os.environ
    """
    project.write("run.py", script)
    words = ["env", f"DATA_SECRET={given['DATA_SECRET']}", "python", "run.py", "--hub_token", given["HUB_TOKEN"]]
    stopped = project.json("run", "--max-trials=2", "--env=MY_API_KEY=given-as-a-change", "--", *words)
    assert stopped["outcome"] == "stopped"
    refused = project.json("resume")
    assert refused["exit"] == 2 and all(name in refused["error"] for name in given)
    result = project.json("resume", **given)
    assert result["findings"][0]["changes"] == ["MY_API_KEY=${secret:MY_API_KEY_WHEN_ON}"]
    assert project.json("repro", **given)["reproduces"]
    project.run("report")
    made = project.json("bundle", "-o", "bug.zip", **given)
    assert {"file": "project/run.py", "line": 4}.items() <= next(
        each.items() for each in made["blanked"] if each["file"] == "project/run.py"
    )
    with zipfile.ZipFile(project.folder / "bug.zip") as archive:
        bundled = b"".join(map(archive.read, archive.namelist()))
        with zipfile.ZipFile(project.folder / "again.ZIP", "w") as again:
            for name in archive.namelist():
                again.writestr(f"bug/{name}".replace("/", "\\"), archive.read(name))
    saved = b"".join(each.read_bytes() for each in project.folder.rglob("*") if each.is_file())
    assert in_the_source.encode() not in bundled
    assert not [each for each in given.values() if each.encode() in bundled + saved]
    assert project.json("recheck", "again.ZIP", **given)["findings"][0]["now"] == "fails"
