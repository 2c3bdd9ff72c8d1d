"""Stopping, killing, editing and going on."""

import shutil

import pytest
from support import culprits, wait_until

HUNT = """
    import fault
    def test():
        open("runs", "a").write("x")
        time.sleep(float(os.environ.get("PAUSE", 0)))
        return fault.BAD not in ON
    hunt = kbisect.Hunt(test=test, changes=toggles(32), watch=["data.txt"])
"""


@pytest.fixture
def work(project):
    project.hunt(HUNT)
    project.write("fault.py", "BAD = 21")
    project.write("data.txt", "1")
    return project


def runs(project):
    return len((project.folder / "runs").read_text())


def test_resume_from_another_folder_repeats_nothing(work, tmp_path_factory):
    stopped = work.json("run", "hunt.py", "--max-trials", 4)
    assert (stopped["outcome"], stopped["trials"], stopped["exit"]) == ("stopped", 4, 3)
    result = work.json("resume", work.folder / "sessions/hunt-1", cwd=tmp_path_factory.mktemp("elsewhere"))
    assert culprits(result) == [["t21"]]
    assert result["trials"] == runs(work) == work.json("resume")["trials"]


def test_sigkill_loses_at_most_the_trial_in_flight(work):
    work.environment["PAUSE"] = "0.2"
    process = work.start("run", "hunt.py")
    wait_until(lambda: len(work.trials()) >= 3)
    second = work.run("resume")
    assert (second.returncode, "in use" in second.stderr) == (2, True)
    process.kill()
    process.communicate()
    before = work.trials()
    result = work.json("resume")
    assert culprits(result) == [["t21"]]
    assert work.trials()[: len(before)] == before
    assert runs(work) - result["trials"] <= 1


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


def test_an_edit_in_mid_run_is_noticed(work):
    work.environment["PAUSE"] = "0.3"
    process = work.start("run", "hunt.py")
    wait_until(lambda: len(work.trials()) >= 3)
    work.write("fault.py", "BAD = 3")
    output, progress = process.communicate()
    assert "fault.py" in progress
    assert "    t3\n" in output
    assert "t21" not in output


def test_a_module_first_imported_inside_a_trial_is_fingerprinted(project):
    project.write("late.py", "BAD = 1")
    project.hunt("hunt = kbisect.Hunt(test=lambda: __import__('late').BAD not in ON, changes=toggles(3))")
    project.run("run", "hunt.py")
    project.write("late.py", "BAD = 2")
    assert culprits(project.json("resume")) == [["t2"]]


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
