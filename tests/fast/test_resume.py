"""Stopping, editing and going on."""

import shutil

import pytest
from support import culprits

HUNT = """
    fault, changes, watch = load("fault.py"), toggles(32), ["data.txt"]
    def trial(on):
        with open(here / "runs", "a") as runs: runs.write("x")
        if (here / "runs").stat().st_size == int(os.environ.get("EDIT_AT", 0)):
            (here / "fault.py").write_text("BAD = 3")
        return f"t{fault.BAD}" not in on
"""


@pytest.fixture
def work(scripted):
    scripted.hunt(HUNT)
    scripted.write("fault.py", "BAD = 21")
    scripted.write("data.txt", "1")
    return scripted


def runs(scripted):
    return len((scripted.folder / "runs").read_text())


def test_resume_from_another_folder_repeats_nothing(work, tmp_path_factory):
    stopped = work.json("run", "hunt.py", "--max-trials", 4)
    assert (stopped["outcome"], stopped["trials"], stopped["exit"]) == ("stopped", 4, 3)
    result = work.json("resume", work.folder / "sessions/hunt-1", cwd=tmp_path_factory.mktemp("elsewhere"))
    assert culprits(result) == [["t21"]]
    assert result["trials"] == runs(work) == work.json("resume")["trials"]


def test_after_an_edit_old_results_are_hints_only(work):
    first = work.json("run", "hunt.py")
    work.write("data.txt", "2")
    again = work.json("resume")
    assert "data.txt" in again["stderr"]
    assert culprits(again) == [["t21"]]
    assert 0 < again["trials"] - first["trials"] < first["trials"]
    work.write("fault.py", "BAD = 12")  # the same size
    moved = work.json("resume")
    assert "fault.py" in moved["stderr"]
    assert culprits(moved) == [["t12"]]
    assert len(work.trials()) == runs(work)


def test_keep_results_vouches_for_one_edit_only(work):
    first = work.json("run", "hunt.py")
    work.write("fault.py", "BAD = 21  # a comment")
    kept = work.json("resume", "--keep-results")
    assert "fault.py" in kept["stderr"]
    assert kept["trials"] == first["trials"] == work.json("resume")["trials"]
    work.write("fault.py", "BAD = 99")
    assert work.json("resume")["outcome"] == "no_failure"


def test_changes_may_come_and_go_and_the_project_may_move(work, tmp_path_factory):
    work.run("run", "hunt.py", "--max-trials", 5)
    moved = tmp_path_factory.mktemp("moved") / "ünï code"
    shutil.copytree(work.folder, moved)
    (moved / "hunt.py").write_text((moved / "hunt.py").read_text().replace("toggles(32)", "toggles(40)[::-1][:15]"))
    (moved / "fault.py").write_text("BAD = 38")
    assert culprits(work.json("resume", cwd=moved)) == [["t38"]]
    assert runs(work) == 5


def test_a_broken_edit_is_bad_input_and_harms_nothing(work):
    work.run("run", "hunt.py", "--max-trials", 4)
    work.write("fault.py", "BAD = (")
    assert work.run("resume").returncode == 2
    work.write("fault.py", "BAD = 21")
    assert work.json("resume")["trials"] == runs(work)
    assert not work.session().history.outdated


def test_an_edit_in_mid_run_is_noticed(work):
    done = work.run("run", "hunt.py", EDIT_AT="4")
    output, progress = done.stdout, done.stderr
    assert "fault.py" in progress
    assert "    t3\n" in output
    assert "t21" not in output


def test_a_longer_timeout_on_resume_gives_the_verdicts_of_a_new_session(scripted):
    scripted.hunt("""
        changes = toggles(4)
        def trial(on): yield 30 if "t2" in on else 1
    """)
    assert culprits(scripted.json("run", "hunt.py", "--timeout=5")) == [["t2"]]
    assert scripted.json("resume", "--timeout=60")["outcome"] == "no_failure"
    assert culprits(scripted.json("resume", "--timeout=20")) == [["t2"]]


def test_allowing_fallback_on_resume_judges_old_trials_anew(scripted):
    scripted.hunt("""
        changes = toggles(2)
        def trial(on): return Verdict(Status.PASS, compile={"graphs": 1, "fallbacks": ["a limit"] * ("t1" in on)})
    """)
    first = scripted.json("run", "hunt.py")
    assert (first["outcome"], "ran eagerly" in first["reason"]) == ("inconclusive", True)
    assert scripted.json("resume", "--allow-fallback")["outcome"] == "no_failure"
    assert {trial.verdict.status for trial in scripted.trials()} == {"pass"}
