"""Killing, editing and going on, with real workers."""

import pytest
from support import culprits, wait_until

HUNT = """
    import fault
    def test():
        with open("runs", "a") as runs: runs.write("x")
        while os.path.getsize("runs") > 3 and os.path.exists("hold"): time.sleep(0.02)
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


def test_sigkill_loses_at_most_the_trial_in_flight(work):
    hold = work.write("hold", "")
    process = work.start("run", "hunt.py")
    wait_until(lambda: len(work.trials()) >= 3)
    second = work.run("resume")
    assert (second.returncode, "in use" in second.stderr) == (2, True)
    process.kill()
    process.communicate()
    hold.unlink()
    before = work.trials()
    result = work.json("resume")
    assert culprits(result) == [["t21"]]
    assert work.trials()[: len(before)] == before
    assert runs(work) - result["trials"] <= 1


def test_a_module_first_imported_inside_a_trial_is_fingerprinted(project):
    project.write("late.py", "BAD = 1")
    project.hunt("hunt = kbisect.Hunt(test=lambda: __import__('late').BAD not in ON, changes=toggles(3))")
    project.run("run", "hunt.py")
    project.write("late.py", "BAD = 2")
    assert culprits(project.json("resume")) == [["t2"]]
