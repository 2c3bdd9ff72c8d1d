"""Scheduling, retries, marks and conclusions, over scripted trials."""

import pytest
from support import culprits

from kbisect import Status
from kbisect.engine.fingerprints import Fingerprinter
from kbisect.model.options import Options
from kbisect.process.messages import Imported, Interpreter


def test_a_derived_timeout_is_retried_with_more_time(scripted):
    scripted.hunt("changes = toggles(1)\ndef trial(on): yield 0.1 + 12 * len(on)")
    assert scripted.json("run", "hunt.py", "--repeat", 1)["outcome"] == "no_failure"
    _, hurried, retried = scripted.trials()
    assert (hurried.verdict.status, retried.verdict.status) == (Status.TIMEOUT, Status.PASS)
    assert hurried.set_aside
    assert retried.timeout > hurried.timeout


def test_a_trial_that_starts_anew_among_warm_ones_gets_the_time_of_the_first_run(scripted):
    scripted.hunt("changes, traits = toggles(1), Traits(discovery_seconds=40)\ndef trial(on): yield 0.1 + 40 * len(on)")
    assert scripted.json("run", "hunt.py", "--repeat", 1)["outcome"] == "no_failure"
    assert {trial.verdict.status for trial in scripted.trials()} == {Status.PASS}


def test_a_command_with_another_python_has_the_versions_of_its_own_packages(folder):
    (described := folder / "site-packages/pytest-1.0.dist-info").mkdir(parents=True)
    (described / "METADATA").write_text("Name: pytest\nVersion: 1.0\n")
    fingerprinter = Fingerprinter(folder, Options(), {})
    fingerprinter.saw(Imported(modules=["pytest", "pluggy"]))
    fingerprinter.saw(Imported(interpreter=Interpreter("3.11", [str(described.parent)])))
    assert fingerprinter.loaded["packages"] == {"pytest": "1.0"}
    assert fingerprinter.differences(fingerprinter.loaded) == []


def test_jobs_overlap_and_a_failure_under_load_is_rechecked_alone(scripted):
    scripted.hunt("""
        changes, holders = toggles(16), []
        def trial(on):
            if "t0" in on and any(not holder.ended for holder in holders): raise MemoryError
            holders.extend([task] * ("t0" in on))
            yield from [0.1] * 5
            return not {"t5", "t11"} <= on
    """)
    result = scripted.json("run", "hunt.py", "--jobs", 3)
    assert culprits(result) == [["t11", "t5"]]
    starved = [trial for trial in scripted.trials() if trial.verdict.status == Status.OUT_OF_MEMORY]
    assert starved
    assert all(trial.set_aside for trial in starved)
    assert result["trials"] == len(scripted.trials())


ROOMY = """
    changes = [ChangeInfo(f"t{{number}}", {kind!r}) for number in range(64)]
    traits, room, running = Traits(has_reference={has_reference}), 3, []
    def trial(on):
        others = [each for each in running if not each.ended]
        running.append(task)
        if others:
            (here / f"beside-{{len(running)}}").touch()
            if {has_a_fixed_port}: raise OSError("Address already in use")
        yield from [0.1] * 5
        return not {{"t5", "t41"}} <= on
"""


def test_idle_cores_run_the_search_ahead_and_nothing_else(scripted):
    scripted.hunt(ROOMY.format(kind="flag", has_reference=True, has_a_fixed_port=False))
    assert culprits(scripted.json("run", "hunt.py")) == [["t41", "t5"]]
    crowded = {int(each.name.partition("-")[2]) for each in scripted.folder.glob("beside-*")}
    assert {trial.purpose for trial in scripted.trials() if crowded & {trial.number, trial.number + 1}} == {"search"}


def test_a_failure_that_only_a_neighbour_causes_counts_for_nothing_and_ends_the_running_ahead(scripted):
    scripted.hunt(ROOMY.format(kind="flag", has_reference=True, has_a_fixed_port=True))
    result = scripted.json("run", "hunt.py")
    assert (culprits(result), result["reason"]) == ([["t41", "t5"]], "")
    assert 1 <= len(list(scripted.folder.glob("beside-*"))) <= 2


@pytest.mark.parametrize(
    ("kind", "has_reference", "words"),
    [("flag", False, []), ("toggle", True, []), ("flag", True, ["--jobs=1"]), ("flag", True, ["--max-trials=99"])],
)
def test_the_users_own_code_or_a_budget_keeps_trials_one_at_a_time(scripted, kind, has_reference, words):
    scripted.hunt(ROOMY.format(kind=kind, has_reference=has_reference, has_a_fixed_port=False))
    assert culprits(scripted.json("run", "hunt.py", *words)) == [["t41", "t5"]]
    assert not list(scripted.folder.glob("beside-*"))


def test_each_job_gets_a_gpu_of_its_own(scripted):
    scripted.hunt("""
        changes = toggles(8)
        def trial(on):
            (here / f"gpu-{task.variables['CUDA_VISIBLE_DEVICES']}").touch()
            yield from [0.1] * 5
            return "t3" not in on
    """)
    assert culprits(scripted.json("run", "hunt.py", "--jobs", 2, CUDA_VISIBLE_DEVICES="4,6")) == [["t3"]]
    assert sorted(path.name for path in scripted.folder.glob("gpu-*")) == ["gpu-4", "gpu-6"]


def test_verdicts_by_hand_from_a_script(scripted):
    scripted.hunt("changes, trial = toggles(3), lambda on: print('looks', 'odd' if 't2' in on else 'fine')")
    result = scripted.json("run", "hunt.py", "--manual", "--diagnose", stdin="g\n")
    while result["outcome"] == "stopped":
        seen = scripted.json("show", "--trial", result["trials"])["output"]
        assert scripted.run("mark", "hunt-1", result["trials"], "bad" if "odd" in seen else "good").returncode == 0
        result = scripted.json("resume")
    assert culprits(result) == [["t2"]]
    assert result["trials"] <= 9


@pytest.mark.parametrize(("wrong", "most_trials"), [([5], 13), (range(1, 9), 22)])
def test_a_fused_loss_that_hides_the_logits_makes_no_second_hunt(scripted, wrong, most_trials):
    scripted.hunt(f"""
        changes = [ChangeInfo("loss", "toggle"), *(ChangeInfo(f"n{{i}}", "replace", kernel="n") for i in range(1, 9))]
        def trial(on):
            status = Status.WRONG_GRADIENT if "loss" in on else Status.WRONG_RESULT
            return Verdict(status, "off", f"{{status}}: values") if on & {{f"n{{i}}" for i in {wrong}}} else True
    """)
    result = scripted.json("run", "hunt.py", "--no-shadow", "--shrink=0")
    (finding,) = result["findings"]
    assert (finding["changes"], finding["status"], finding["variants"]) == ([f"n{wrong[0]}"], "wrong_result", [])
    assert (finding["kernel_wide"], result["trials"] <= most_trials) == (["n"] * (len(wrong) > 1), True)


def test_a_set_that_only_changes_how_a_culprit_fails_is_a_remark_on_it(scripted):
    scripted.hunt("""
        changes = toggles(4)
        def trial(on):
            if {"t1", "t3"} <= on: raise KeyError("sooner")
            assert "t1" not in on
    """)
    (finding,) = scripted.json("run", "hunt.py")["findings"]
    assert (finding["changes"], finding["detail"]) == (["t1"], 'AssertionError at `assert "t1" not in on` in trial')
    assert [(each["with"], each["detail"]) for each in finding["variants"]] == [(["t3"], "KeyError: 'sooner'")]


def test_passes_that_were_made_without_a_second_call_do_not_count_once_it_is_asked_for(scripted):
    scripted.hunt("changes = toggles(1)\ndef trial(on): return not (on and (here / 'twice').exists())")
    assert scripted.json("run", "hunt.py", "--no-second-call")["outcome"] == "no_failure"
    scripted.write("twice", "")
    assert scripted.json("resume")["outcome"] == "no_failure"
    assert culprits(scripted.json("resume", "--second-call")) == [["t0"]]


@pytest.mark.parametrize(("number", "found"), [("10**6", [["t0"]]), ("1e6", [])])
def test_a_whole_number_has_no_rounding_to_allow_for(scripted, number, found):
    scripted.hunt(f"changes = toggles(1)\ndef trial(on): return Verdict(Status.PASS, values=[{number} + len(on)])")
    assert culprits(scripted.json("run", "hunt.py")) == found
