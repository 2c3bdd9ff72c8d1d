"""--commits and --along, with real git."""

import hashlib
import os
import signal
import subprocess

import pytest
from driver import driving
from support import culprits, wait_until

CHECK = "import lib\nassert lib.x == 1, 'x is off'"
MODEL = """
import torch
{padding}
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = torch.nn.Linear(8, 8), torch.nn.LayerNorm(8, eps={eps})
    def forward(self, x):
        return self.norm(self.first(x))

def norm(module, x):
    return torch.nn.functional.layer_norm(x, (8,), module.weight, module.bias, module.eps) * {scale}
"""
TRAIN = """
import torch, lib
{padding}
model = lib.Net()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    (model(torch.randn(16, 8)) * torch.randn(8)).sum().backward()
    optimizer.step()
"""


class Repository:
    def __init__(self, project):
        self.project = project
        self.git("init", "-qb", "main")

    def git(self, *words):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *words]
        return subprocess.run(
            command, cwd=self.project.folder, check=True, capture_output=True, text=True
        ).stdout.strip()

    def commit(self, **files):
        for name, text in files.items():
            self.git("add", self.project.write(f"{name}.py", text))
        self.git("commit", "--allow-empty", "-qm", "a [/change]")
        return self.git("rev-parse", "HEAD")

    def state(self):
        files = (each for each in self.project.folder.rglob("*") if each.is_file() and "sessions" not in each.parts)
        return {each: (each.stat().st_mtime_ns, hashlib.sha1(each.read_bytes()).digest()) for each in files}


@pytest.fixture
def repository(project):
    return Repository(project)


def hunt(project, good, *words, **variables):
    return project.json("run", f"--commits={good}..HEAD", *words, **variables)


async def test_a_commit_on_a_merged_branch(project, repository):
    repository.commit(lib="x = 1")
    repository.git("branch", "side")
    good = repository.commit(other="")
    for text in ("def (", "def (", "y = 1"):
        repository.commit(other=text)
    repository.git("checkout", "-q", "side")
    bad = [repository.commit(lib=f"x = {x}  # {n}") for n, x in enumerate([1, 2, 2])][1]
    repository.git("checkout", "-q", "main")
    repository.git("merge", "-q", "side", "-m", "merge")
    project.write("check.py", CHECK + "\nopen('left-over', 'x')")
    project.write("other.py", "# not committed")
    before = repository.state()
    build = "echo {value} >> $LOG && python -m py_compile lib.py && { ! test -e other.py || python other.py; }"
    log = project.folder / "sessions/builds"
    result = hunt(project, good, "--build", build, "--", "python", "check.py", LOG=str(log))
    (finding,) = result["findings"]
    assert (result["exit"], finding["changes"], finding["commits"][0]["subject"]) == (1, [bad], "a [/change]")
    assert len(log.read_text().split()) == len(set(log.read_text().split())) and repository.state() == before
    (listing,) = project.json("show", "--source")["sources"]
    assert "+x = 2" in listing["text"] and listing["file"] == str(project.folder / "lib.py")
    shown = project.json("show", "--trial", finding["witness"])
    assert f"--only={shown['changes'][-1]} " in shown["command"]
    assert culprits(hunt(project, good, "-j3", "--", "python", "check.py")) == [[bad]]

    assert project.json("recheck")["findings"][0]["now"] == "fails"
    assert project.json("repro", "-o", "repro.py")["reproduces"]
    project.write("lib.py", "x = 1")
    assert project.json("recheck")["exit"] == 0
    async with driving(None) as app:
        await app.press("h", *f"{good[:8]}..", "enter", *"python", "space", *"check.py", "enter")
        await app.see("Found the first bad commit", f"✗ {bad[:7]} a [/change]")


def test_broken_commits_hide_the_answer(project, repository):
    good, *hashes = (repository.commit(lib=text, check=CHECK) for text in ["x = 1", "x=1", "(", "((", "x = 2", "x=2"])
    assert hunt(project, good, "--max-trials=3", "--", "python", "check.py")["outcome"] == "stopped"
    (finding,) = project.json("resume")["findings"]
    assert (finding["kind"], finding["changes"]) == ("range", hashes[1:4]) and "SyntaxError" in finding[
        "stepped_round"
    ][0]
    assert "At the good end" in hunt(project, hashes[3], "--", "python", "check.py")["reason"]
    assert "no commit 'nowhere'" in hunt(project, "nowhere", "--", "true")["error"]
    assert "older one first" in project.json("run", "--commits", f"HEAD..{good}", "--", "true")["error"]


def test_a_kill_leaves_nothing(project, repository, tmp_path_factory):
    good, _ = repository.commit(lib=""), repository.commit()
    project.environment["TMPDIR"] = str(temporary := tmp_path_factory.mktemp("temporary"))
    before, process = (
        repository.state(),
        project.start("run", f"--commits={good}..", "--", "sh", "-c", "touch up; sleep 99"),
    )
    wait_until(lambda: list(temporary.rglob("up")))
    process.send_signal(signal.SIGKILL)
    wait_until(lambda: not os.listdir(temporary))
    assert repository.state() == before


def test_an_installed_copy_is_warned_of(project, repository):
    good = repository.commit(**{"src/lib": "x = 1", "check": CHECK})
    bad = repository.commit(**{"src/lib": "x = 2"})
    source = str(project.folder / "src")
    assert culprits(
        hunt(project, good, "--", "python", "check.py", PYTHONPATH=f"{source}:{project.environment['PYTHONPATH']}")
    ) == [[bad]]
    editable = f"import sys; sys.path.append({source!r}); import check"
    result = hunt(project, good, "--", "python", "-c", editable)
    assert not result["findings"] and "own copy of src/lib.py" in result["reason"]


@pytest.fixture
def history(repository):
    """Edits that move lines, then another epsilon in the model, then a fault in the kernel."""
    versions = [(0, 1e-5, 1), (1, 1e-5, 1), (2, 1e-2, 1), (3, 1e-2, 1.1)]
    return [
        repository.commit(
            lib=MODEL.format(padding="\n" * n, eps=eps, scale=scale), train=TRAIN.format(padding="\n" * n)
        )
        for n, eps, scale in versions
    ]


@pytest.mark.slow
def test_a_silent_change_in_a_script_is_found_and_shown(project, history):
    assert culprits(hunt(project, history[0], "--compare", "--", "python", "train.py")) == [[history[2]]]
    first = project.json("diff")["first_divergence"]
    assert (first["step"], first["pass"], first["site"]) == (0, "forward", "norm")


@pytest.mark.parametrize(("options", "bad"), [([], 3), (["--compare"], 2)])
def test_a_hunt_file_judges_itself_unless_it_is_compared(project, history, options, bad):
    project.hunt(
        "import lib\nhunt = kbisect.Hunt(lib.Net, lambda: torch.randn(16, 8), [kbisect.Replace('norm', lib.norm)])"
    )
    assert culprits(hunt(project, history[0], "hunt.py", *options)) == [[history[bad]]]


def test_values(project):
    build, command = "echo {value} > {build_dir}/n", ["sh", "-c", "test $(cat {build_dir}/n) -lt 100"]
    result = project.json("run", "--along", "8,16,64,128,512", "--build", build, "--", *command)
    assert (culprits(result), result["findings"][0]["first_bad"]) == ([["128"]], "value")
    odd = project.json("run", "--along", "a,b; c,$d", "--build", "test -n {value}", "--", "test", "{value}", "=", "a")
    assert culprits(odd) == [["b; c"]]
    assert "{value}" in project.json("run", "--along", "1,2", "--", "true")["error"]
    assert "two or more" in project.json("run", "--along", "1,1", "--", "test", "{value}")["error"]


@pytest.mark.parametrize("how", ["--filter=blob:none", "--depth=3"])
def test_a_partial_or_shallow_clone(project, repository, tmp_path_factory, how):
    repository.git("config", "uploadpack.allowFilter", "true")
    repository.commit(lib="x = 1  # older", check=CHECK)
    commits = [repository.commit(lib=f"x = {x}  # {number}") for number, x in enumerate([1, 2, 2])]
    repository.git("clone", "-q", how, f"file://{project.folder}", clone := tmp_path_factory.mktemp("clone"))
    repository.git("-C", clone, "reset", "-q", "--hard", "HEAD~2")
    result = project.json("run", "--commits=HEAD..origin/main", "--", "python", "check.py", cwd=clone)
    assert culprits(result) == [[commits[1]]]


def test_a_commit_whose_files_cannot_be_fetched_is_not_judged(project, repository, tmp_path_factory):
    repository.git("config", "uploadpack.allowFilter", "true")
    good, _ = repository.commit(lib="x = 1", check=CHECK), repository.commit(lib="x = 2")
    repository.git(
        "clone", "-q", "--filter=blob:none", f"file://{project.folder}", clone := tmp_path_factory.mktemp("c")
    )
    repository.git("-C", clone, "remote", "set-url", "origin", str(clone / "gone"))
    result = project.json("run", f"--commits={good}..", "--", "python", "check.py", cwd=clone)
    assert not result.get("findings") and result["exit"] in (2, 3)
    assert "fetch" in str(result) or "partial clone" in str(result)


def test_a_pass_says_that_uncommitted_edits_were_not_tried(project, repository):
    good, _ = repository.commit(lib="x = 1", check=CHECK), repository.commit()
    project.write("lib.py", "x = 2")
    result = hunt(project, good, "--repeat=1", "--", "python", "check.py")
    assert (result["outcome"], "uncommitted edits to lib.py were not tried" in result["reason"]) == ("no_failure", True)
