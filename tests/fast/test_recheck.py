"""What becomes of findings after an edit."""

import zipfile

import pytest
from driver import driving, new_session

HUNT = """
import random
changes, rng = toggles(6), random.Random(0)
def trial(on):
    settings = load("settings.py")
    if "t4" in on and settings.second:
        raise settings.second("boom")
    return not ("t1" in on and rng.random() < settings.first)
"""


def edit(project, first=1, second="ValueError"):
    project.write("settings.py", f"first, second = {first}, {second}")


def states(result, key="findings"):
    return {each["changes"][0]: each["now"] for each in result[key]}


@pytest.fixture
def hunted(scripted):
    edit(scripted)
    assert states(scripted.json("run", scripted.hunt(HUNT))) == {"t1": None, "t4": None}
    return scripted


def test_a_mend_of_one_of_two(hunted):
    before = len(hunted.trials())
    edit(hunted, first=0)
    result = hunted.json("recheck")
    assert (result["exit"], states(result)) == (1, {"t1": "fixed", "t4": "fails"})
    assert (result["trials"] - before, result["recheck"]["all_on"]["status"]) == (3, "exception")
    assert states(hunted.json("show")) == states(result) and "[fixed] Culprit" in hunted.run("show").stdout

    edit(hunted, first=0, second="KeyError")
    assert states(hunted.json("recheck")) == {"t1": "fixed", "t4": "changed"}
    edit(hunted, first=0, second=None)
    result = hunted.json("recheck")
    assert (result["exit"], result["outcome"], states(result)) == (0, "no_failure", {"t1": "fixed", "t4": "fixed"})


def test_a_resume_keeps_what_was_found_before_in_view(hunted):
    edit(hunted, first=0)
    result = hunted.json("resume")
    assert (states(result), states(result, "earlier_findings")) == ({"t4": None}, {"t1": "fixed"})
    assert "Found before an edit" in hunted.run("show").stdout


def test_a_recheck_that_was_stopped_goes_on(hunted):
    edit(hunted, first=0)
    assert hunted.json("recheck", "--max-trials=1")["exit"] == 3
    result = hunted.json("resume")
    assert states(result) | states(result, "earlier_findings") == {"t4": None, "t1": "fixed"}


def test_a_mend_that_breaks_something_else_is_no_success(hunted):
    hunted.hunt(HUNT.replace('"t1" in on', '"t2" in on'))
    edit(hunted, second=None)
    result = hunted.json("recheck")
    assert (result["exit"], set(states(result).values())) == (1, {"fixed"})


def test_a_flaky_finding_gets_enough_runs(scripted):
    edit(scripted, first=0.3, second=None)
    assert states(scripted.json("run", scripted.hunt(HUNT), "--repeat=20")) == {"t1": None}
    assert states(scripted.json("recheck")) == {"t1": "fails"}
    edit(scripted, first=0, second=None)
    (finding,) = scripted.json("recheck")["findings"]
    assert finding["now"] == "fixed" and 0.7 ** len(finding["rechecked"]["trials"]) < 0.02


def test_a_hunt_that_moved_is_followed(hunted):
    (hunted.folder / "there").mkdir()
    for name in ("hunt.py", "settings.py"):
        (hunted.folder / name).rename(hunted.folder / "there" / name)
    before = len(hunted.trials())
    assert "--hunt" in hunted.json("resume")["error"]
    assert "does not exist" in hunted.json("resume", "--hunt", "nowhere.py")["error"]
    assert hunted.json("resume", "--hunt", "there/hunt.py")["trials"] == before
    assert states(hunted.json("recheck")) == {"t1": "fails", "t4": "fails"}


async def test_the_app_rechecks_on_each_save(scripted):
    session = new_session(scripted, HUNT)
    edit(scripted)
    async with driving(session) as app:
        await app.press("a")
        await app.see("Found 2 culprits")
        await app.press("W")
        await app.see("Rechecked: 2 fail", "watching for saves")
        scripted.write("hunt.py", "def (")
        await app.see("ERROR")
        scripted.hunt(HUNT)
        edit(scripted, first=0)
        await app.see("1 fixed", "1 fails", "[fixed] Culprit")
        await app.press("W")
        edit(scripted, first=0, second=None)
        await app.press("R", "f")
        await app.see("Rechecked: 2 fixed. With everything on: pass")


@pytest.mark.parametrize("name", ["../outside.py", "/tmp/outside.py", "a/../../outside.py", "no-session.py"])
def test_a_zip_that_is_no_bundle_leaves_nothing(scripted, name):
    with zipfile.ZipFile(scripted.folder / "bug.zip", "w") as archive:
        archive.writestr(name, "")
    error = scripted.json("resume", "bug.zip")["error"]
    assert ("outside its folder" if "outside" in name else "no bundle") in error
    assert [each.name for each in scripted.folder.iterdir()] == ["bug.zip"]


def test_no_finding_is_fixed_while_nothing_has_changed(scripted):
    scripted.hunt("changes = toggles(2)\ndef trial(on): return 't1' not in on or (here / 'lucky').exists()")
    scripted.json("run", "hunt.py")
    scripted.write("lucky", "")
    result = scripted.json("recheck")
    assert (result["exit"], states(result)) == (1, {"t1": None})
