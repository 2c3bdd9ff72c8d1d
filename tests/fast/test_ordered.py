"""The search over commits, with failures as formulas."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.commits import by_kbisect, line, simulate
from kbisect.bits import members
from kbisect.search.model import PASS


def found(plan):
    return [(each.kind, members(each.changes)) for each in plan.discoveries]


@pytest.mark.parametrize("bad", [0, 1, 333, 499, 500, 875, 998, 999])
def test_one_among_a_thousand_takes_twenty_trials_at_most(bad):
    answer, trials = by_kbisect(bad, 1, random.Random(0))
    assert answer == bad and trials <= 20


def test_a_failure_of_one_in_three_is_traced_or_not_at_all():
    rng, answers = random.Random(1), []
    for bad in range(0, 100, 5):
        plan, _ = simulate(line(100), lambda place, bad=bad: "bug" if place >= bad and rng.random() < 1 / 3 else PASS)
        answers += [each == ("culprit", [bad]) for each in found(plan)]
    assert len(answers) >= 19 and all(answers)


@pytest.mark.parametrize("other", ["invalid", "another bug"])
@pytest.mark.parametrize(
    ("broken", "answer", "most"),
    [
        (range(300, 650), ("culprit", [700]), 32),
        (range(701, 990), ("culprit", [700]), 40),
        (range(698, 703), ("range", list(range(698, 704))), 30),
        (range(600, 800), ("range", list(range(600, 801))), 60),
    ],
)
def test_what_fails_in_another_way_is_stepped_round(other, broken, answer, most):
    plan, trials = simulate(line(1000), lambda place: other if place in broken else "bug" if place >= 700 else PASS)
    assert found(plan) == [answer] and trials <= most


@settings(deadline=None, max_examples=150)
@given(st.randoms(use_true_random=True), st.integers(1, 40), st.sampled_from([0, 0.3]))
def test_any_graph_of_merges(rng, size, share_broken):
    parents = [rng.sample(range(-1, place), min(place + 1, rng.choice([1, 1, 2]))) for place in range(size)]
    parents.append(list(range(size)))
    bad, holds = rng.randrange(size + 1), set()
    broken = {place for place in range(size) if rng.random() < share_broken}
    for place, own in enumerate(parents):
        holds |= {place} if place == bad or holds & set(own) else set()
    plan, _ = simulate(parents, lambda place: "invalid" if place in broken else "bug" if place in holds else PASS)
    ((_, places),) = found(plan)
    assert bad in places and (broken or places == [bad])


def test_the_ends_are_checked():
    assert simulate(line(9), lambda place: "bug")[0].baseline_failure == 1
    plan, trials = simulate(line(9), lambda place: PASS)
    assert (found(plan), plan.doubts, trials) == ([], [], 13)
    assert simulate(line(9), lambda place: "invalid" if place == 8 else PASS)[0].doubts[0].kind == "bad_end_invalid"


def test_a_failure_that_is_older_than_the_range_blames_no_commit():
    plan, _ = simulate([[], [0], [1]], lambda place: "bug" if place >= 0 else PASS, suspects=0b110)
    assert (found(plan), plan.doubts[0].kind) == ([], "older")
    rng = random.Random(0)
    for _ in range(10):
        assert not found(simulate(line(50), lambda place: "bug" if rng.random() < 0.3 else PASS)[0])


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(
    st.integers(1, 6),
    st.data(),
    st.integers(1, 14),
    st.sampled_from(["another bug", "invalid"]),
    st.sampled_from(["bad", "good", "all"]),
)
def test_a_hunt_ends_soon_although_commits_begin_to_fail_in_another_way(size, data, turn, other, which):
    bad, numbers = data.draw(st.integers(0, size - 1)), itertools.count(1)

    def outcome_at(place):
        has_changed = next(numbers) > turn and which in ("all", "bad" if place >= bad else "good")
        return other if has_changed else "bug" if place >= bad else PASS

    plan, trials = simulate(line(size), outcome_at)
    assert trials <= 40
    assert plan.doubts or plan.baseline_failure or all(bad in places for _, places in found(plan)) or which != "bad"
    assert plan.doubts or plan.baseline_failure or found(plan)
