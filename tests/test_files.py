"""A hunt never costs a file: whole hunts in every mode, with namespaces and without."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from driver import driving
from support import ROOT, Project, culprits, snapshot, variants, wait_until

from kbisect import hunts
from kbisect.session.session import Session
from kbisect.session.store import Store
from kbisect.workloads.script.parent import Command

SILU = [["fast_silu@torch.nn.functional.silu"]]
either_view = pytest.mark.parametrize("view", ["overlay", "stand-in"])


class Run(Project):
    """A project in which an earlier run has left its files. Sessions and exports go to a folder beside those."""

    def __init__(self, folder, view):
        (work := folder / "top/work").mkdir(parents=True)
        (folder / "temporary").mkdir()
        super().__init__(work)
        self.exports, self.temporary = folder, folder / "temporary"
        self.environment |= {"KBISECT_SESSIONS": str(folder / "sessions"), "TMPDIR": str(self.temporary)}
        self._usual = dict(self.environment)
        if view == "stand-in":
            self.forbid("namespaces")

    def lay(self, case, *words):
        shutil.copy(ROOT / f"tests/cases/{case}.py", self.folder / "train.py")
        subprocess.run([sys.executable, "train.py", *words], cwd=self.folder, check=True, capture_output=True)
        self.remember()

    def session(self, name):
        return Session(self.exports / "sessions" / name)

    def trials(self, name):
        return list(self.session(name).history.trials.values())

    def remember(self):
        self.before = snapshot(self.folder.parent)

    def json(self, *arguments, **keywords):
        result = super().json(*arguments, **keywords)
        assert snapshot(self.folder.parent) == self.before, arguments
        return result


@pytest.fixture
def run(folder, view):
    run = Run(folder, view)
    yield run
    run.kill_strays()


@pytest.mark.slow
@either_view
def test_a_finding_and_all_that_follows_it_leave_the_files_as_they_were(run):
    run.lay("saves_everywhere", "lay")
    command = ["--", "python", "train.py", "wrong"]
    assert [[each["id"]] for each in run.json("init", *command)["changes"]] == SILU
    assert culprits(run.json("run", *command)) == SILU
    assert run.json("diff")["first_divergence"]["site"] == "1"
    assert list(run.exports.glob("sessions/train-1/divergence/*.pt"))
    assert run.json("recheck")["findings"][0]["now"] == "fails"
    assert run.json("repro", "-o", run.exports / "repro.py")["reproduces"]
    assert "project/train.py" in run.json("bundle", "-o", run.exports / "bug.zip")["files"]
    again = subprocess.run([*run.launcher, sys.executable, run.exports / "repro.py"], cwd=run.folder)
    assert (again.returncode, snapshot(run.folder.parent)) == (1, run.before)
    assert os.listdir(run.temporary) == []


@pytest.mark.slow
@pytest.mark.parametrize("view", variants(["overlay", "stand-in"], in_ci=["overlay"]))
def test_every_way_to_judge_leaves_the_files_as_they_were(run):
    run.lay("saves_everywhere", "lay")
    assert culprits(run.json("run", "--shrink=0", "--", "python", "train.py", "raises")) == SILU
    assert run.json("repro", "-o", run.exports / "repro.py")["reproduces"]
    for options in (["--env=A=1"], ["--flag=dynamo.verbose=true", r"--metric=loss (\S+)"], ["--no-compare"]):
        result = run.json("run", "--repeat=1", "--max-trials=2", *options, "--", "python", "train.py", "right")
        assert {trial.verdict.status for trial in run.trials(result["session"])} == {"pass"}


@either_view
def test_a_hunt_along_values_or_commits_leaves_the_files_as_they_were(run):
    line = "test $(cat ../saved) = old && echo new | tee ../saved saved && test $(cat size) -lt 3"
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run([*git, "init", "-q"], cwd=run.folder, check=True)
    for size in range(5):
        run.write("size", str(size))
        for words in (["add", "size"], ["commit", "-qm", f"size {size}"]):
            subprocess.run([*git, *words], cwd=run.folder, check=True)
    saved = [run.write(name, "old") for name in ("saved", "../saved")][1]
    run.remember()
    result = run.json("run", "--commits=HEAD~4..", "--", "sh", "-c", line.replace("../saved", str(saved)))
    assert culprits(result) == [[subprocess.check_output([*git, "rev-parse", "HEAD~"], cwd=run.folder, text=True)[:-1]]]
    along = run.json("run", "--along=1,2,3,4", "--", "sh", "-c", line.replace("$(cat size)", "{value}"))
    assert culprits(along) == [["3"]]


@pytest.mark.slow
@pytest.mark.parametrize("view", variants(["overlay", "stand-in"], in_ci=["stand-in"]))
@pytest.mark.parametrize("framework", variants(["lightning", "trainer"], in_ci=["lightning"]))
def test_a_framework_that_rotates_checkpoints_gets_its_culprit_and_keeps_them_even_if_killed(run, framework):
    run.lay("rotates_checkpoints", framework, "4")
    assert len(os.listdir(run.folder / "out")) >= 2
    command = ["--", "python", "train.py", framework, "40", "wrong"]
    assert culprits(run.json("run", "--shrink=0", "--repeat=1", *command)) == SILU
    process = run.anew().start("run", *command, "stall")
    logs = run.exports / "sessions/train-2/logs"
    wait_until(lambda: any("stalled" in each.read_text() for each in logs.glob("*.log")))
    for each in (process, *run._tagged()):
        each.send_signal(signal.SIGKILL)
    process.communicate()
    assert snapshot(run.folder.parent) == run.before


def test_each_trial_starts_from_the_same_files_after_the_reset(project):
    project.write("stale", "")
    command = ["--", "sh", "-c", "test ! -e stale && test ! -e checkpoint && touch checkpoint"]
    assert project.json("run", "--env=A=1", *command)["outcome"] == "baseline_fails"
    assert project.json("run", "--env=A=1", "--reset=rm stale", *command)["outcome"] == "no_failure"
    assert sorted(os.listdir(project.folder)) == ["sessions", "stale"]


@either_view
def test_caches_are_shared_and_allowed_writes_go_through(run):
    line = "echo x >> $XDG_CACHE_HOME/model; echo x >> results/table; echo x >> other"
    run.write("results/table", "")
    cache = run.exports / "cache"
    done = run.run("run", "--env=A=1", "--allow-writes=results", "--", "sh", "-c", line, XDG_CACHE_HOME=str(cache))
    trials = len(run.trials("sh-1"))
    assert (done.returncode, os.listdir(run.folder)) == (0, ["results"])
    assert (cache / "model").read_text() == (run.folder / "results/table").read_text() == "x\n" * trials


async def test_a_refused_write_is_no_failure_and_the_hunt_goes_on_once_it_is_allowed(project):
    kept = project.write("store/weights", "old")
    project.write("work/save.sh", f'echo new > {kept} && test -z "$A"')
    project.forbid("namespaces")
    refused = project.json("run", "--env=A=1", "--", "sh", "save.sh", cwd=project.folder / "work")
    assert (refused["exit"], kept.read_text()) == (2, "old")
    assert f"change {kept}" in refused["error"] and f"--allow-writes {kept.parent}" in refused["error"]
    resumed = project.json("resume", f"--allow-writes={kept.parent}", cwd=project.folder / "work")
    assert (culprits(resumed), kept.read_text()) == ([["A=1"]], "new\n")


def test_with_no_view_nothing_runs_until_writes_are_allowed(project):
    project.forbid("namespaces,landlock")
    command = ["--env=A=1", "--", "touch", "ran"]
    refused = project.json("run", *command)
    assert (refused["exit"], "--allow-writes /" in refused["error"]) == (2, True)
    assert not (project.folder / "ran").exists()
    assert project.json("run", "--allow-writes=/", *command)["outcome"] == "no_failure"
    assert (project.folder / "ran").exists()


@pytest.mark.parametrize(
    ("forbidden", "words"), [("", "overlay"), ("namespaces", "stand-in"), ("namespaces,landlock", "--allow-writes /")]
)
def test_doctor_says_which_view_is_in_force(project, forbidden, words):
    if forbidden:
        project.forbid(forbidden)
    assert words in next(line for line in project.run("doctor").stdout.split("private files")[1:])


@either_view
def test_what_a_trial_wrote_can_be_looked_at_within_a_size(run):
    line = 'mkdir out; echo "picture $A" > out/sample.png; head -c 5000000 /dev/zero > out/large.pt'
    run.remember()
    run.json("run", "--env=A=1", "--only=A=1", "--", "sh", "-c", line)
    shown = run.json("show", "--trial=1", XDG_CACHE_HOME=str(run.exports / "cache"))
    assert [(each["path"], each["kept"]) for each in shown["wrote"]] == [
        ("out/sample.png", True),
        ("out/large.pt", False),
    ]
    assert (Path(shown["files"]) / "out/sample.png").read_text() == "picture 1\n"


async def test_a_person_judges_by_the_files_and_allows_writes_by_keyboard(project, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.folder / "cache"))
    source = Command(argv=["sh", "-c", "echo ran > sample.txt"], cwd=str(project.folder))
    async with driving(hunts.start_session(source, {"env": ["A=1"]}, Store())) as user:
        await user.see("A=1")
        await user.press("A", "r")
        await user.settle(2)  # the baseline comes first
        await user.press("F")
        await user.told("trial-2")
        assert [each.read_text() for each in project.folder.rglob("sample.txt")] == ["ran\n"]
        assert not (project.folder / "sample.txt").exists()
        await user.press("w", *".", "enter")
        await user.until(lambda: user.app.live.session.state.options.allow_writes == [str(project.folder)])
        await user.press("r")
        await user.until(lambda: len(user.trials) > 2 and not user.app.live.running)
        assert (project.folder / "sample.txt").exists()


def test_an_interrupt_in_the_first_run_keeps_the_session_and_leaves_no_temporary_file(project, tmp_path_factory):
    project.environment["TMPDIR"] = str(temporary := tmp_path_factory.mktemp("temporary"))
    project.write(
        "train.py", "import os, tempfile, time\nprint(tempfile.mkdtemp())\ntime.sleep(int(os.environ['NAP']))"
    )
    project.environment["NAP"] = "1000"
    process = project.start("run", "--", "python", "train.py")
    wait_until(lambda: any(str(temporary) in each.read_text() for each in project.folder.glob("sessions/*/logs/*")))
    process.send_signal(signal.SIGINT)
    assert "kbisect resume" in "".join(process.communicate())
    assert project.json("resume", NAP="0")["trials"] > 0
    assert os.listdir(temporary) == []
