"""The descent into the compiler, over a scripted one."""

import pytest
from driver import driving, new_session

from kbisect.search.shrink import reduce

COMPILER = """
    import random
    from kbisect.instrument.steering.decisions import Decision, Place, Step
    changes, traits = toggles(1), Traits(compiles=True)
    made = [Decision(Step.DYNAMO), *(Decision(step, graph="0/0") for step in (Step.BACKEND, Step.AOT, Step.INDUCTOR))]
    made += [Decision(Step.GRAPH, graph="0/0", direction="forward")]
    made += [
        Decision(Step.LOWERING, "lowering", f"op{{n}}", "0/0", "forward", [Place(str(here / "hunt.py"), n + 1, "")])
        for n in range(40)
    ]
    luck = random.Random(0)
    def trial(on):
        steering = task.job.steering
        stand = [each for each in made if steering.only is None or each.key in steering.only]
        ops = {{each.name for each in stand if f"op = torch.ops.{{each.name}}" not in steering.lines}}
        status = Status.WRONG_RESULT if {fails} else Status.PASS
        return Verdict(status, compile={{"compiles": 1, "graphs": 1, "breaks": 0}}, decisions=made * steering.lists)
"""


def located(scripted, fails):
    scripted.hunt(COMPILER.format(fails=fails))
    return scripted.json("run", "hunt.py", "--locate", "--shrink", 0)


@pytest.mark.parametrize("fails", ["'op17' in ops", "'op17' in ops and luck.random() < 0.6"])
def test_one_decision_is_named_steady_or_flaky(scripted, fails):
    location = located(scripted, fails)["location"]
    assert (location["name"], location["graph"], location["source"]["line"]) == ("op17", "0/0 forward", 18)


def test_of_a_pair_the_later_is_named(scripted):
    location = located(scripted, "{'op3', 'op30'} <= ops")["location"]
    assert (location["name"], [each["name"] for each in location["with"]]) == ("op30", ["op3"])


def test_no_name_is_given_where_another_decision_fails_as_well(scripted):
    result = located(scripted, "{'op3', 'op30'} & ops")
    assert (result["outcome"], result["location"]["stage"], result["location"]["name"]) == (
        "baseline_fails",
        "inductor",
        None,
    )


def test_a_failure_in_eager_is_not_the_compilers(scripted):
    location = located(scripted, "True")["location"]
    assert (location["stage"], location["name"]) == (None, None)
    assert "not at fault" in location["remarks"][0]


def test_a_descent_resumes_where_it_stopped(scripted):
    whole = located(scripted, "'op17' in ops")
    assert scripted.json("run", "hunt.py", "--locate", "--shrink", 0, "--max-trials", 8)["outcome"] == "stopped"
    resumed = scripted.json("resume")
    assert (resumed["location"], resumed["trials"]) == (whole["location"], whole["trials"])


async def test_the_app_offers_it_and_shows_the_descent(scripted):
    async with driving(new_session(scripted, COMPILER.format(fails="'op17' in ops"), shrink=0), (80, 24)) as user:
        await user.press("a")
        await user.see("Press L to locate it")
        await user.press("L")
        await user.see("Inside the compiler", "op17 (lowering)", "hunt.py:18", "fallback_handler")
        await user.press("escape")
        await user.see("FOUND", "op17")
    assert scripted.json("show")["location"]["name"] == "op17"
    assert scripted.json("report")["path"] == "hunt-1.html"
    assert "op17 (lowering)" in (scripted.folder / "hunt-1.html").read_text()


@pytest.mark.parametrize("needed", [{0}, {99}, {3, 4, 70}])
def test_a_list_is_cut_down_to_what_it_needs(needed):
    assert set(reduce(range(100), lambda kept: needed <= set(kept))) == needed
