"""The search on failures written as formulas."""

import itertools
import json
import math
import random
import re
from itertools import combinations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.simulation import INVALID, adding_up, all_of, first_of, observe, seen_first, simulate
from kbisect.bits import mask_of, members, singles, within
from kbisect.search import fuzz
from kbisect.search.model import PASS, Observation, Problem
from kbisect.search.planner import Search
from kbisect.search.shrink import FAILS, OTHER, PASSES, shrink

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@st.composite
def formulas(draw):
    """Up to four clauses, each with changes that it needs and changes that hide it. An earlier clause wins."""
    size = draw(st.integers(1, 24))
    subsets = st.sets(st.integers(0, size - 1), max_size=3).map(mask_of)
    clause = st.tuples(subsets.filter(bool), subsets, st.sampled_from(["a", "a", "b", INVALID]))
    clauses = draw(st.lists(clause, max_size=4))
    kernels = draw(st.lists(st.sampled_from(["", "", "x", "y"]), min_size=size, max_size=size))
    prior = draw(st.dictionaries(st.integers(0, size - 1), st.floats(0.1, 100), max_size=3))

    def formula(on):
        return next((outcome for needs, hides, outcome in clauses if within(needs, on) and not hides & on), PASS)

    return Problem(size, kernels, prior), formula


@seeded
@given(formulas())
def test_ends_and_every_culprit_is_minimal_and_proved(case):
    problem, formula = case
    hunt = simulate(problem, formula, limit=1000)
    trials = {seen.trial: seen for seen in hunt.observations}
    for found in hunt.plan.discoveries:
        assert formula(found.changes) == found.outcome
        if found.kind != "culprit":
            continue
        proof = [trials[number] for number in found.proof]
        assert sum(seen.on == found.changes for seen in proof) >= 2
        for member in singles(found.changes):
            without = formula(found.changes ^ member)
            assert without != found.outcome
            assert (without == PASS) == (not member & found.unproven)
            assert any(seen.on == found.changes ^ member for seen in proof)
        assert (found.confidence is None) == bool(found.unproven)
    if formula((1 << problem.size) - 1) != PASS:
        assert hunt.plan.discoveries


@seeded
@given(formulas(), st.data())
def test_stopping_and_rebuilding_at_any_step_changes_nothing(case, data):
    whole = simulate(*case)
    stop = data.draw(st.integers(0, len(whole.observations)))
    resumed = simulate(*case, known=whole.observations[:stop])
    assert resumed.plan == whole.plan
    assert resumed.observations == whole.observations


@settings(seeded, max_examples=50)
@given(formulas(), st.integers(2, 5))
def test_several_jobs_see_what_one_job_sees(case, jobs):
    def story(hunt):
        return [(seen.on, seen.outcome) for seen in hunt.observations], hunt.sets()

    assert story(simulate(*case, jobs=jobs)) == story(simulate(*case))


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_steady_sets_are_exact_within_the_budget(count):
    searching = []
    for seed in range(40):
        cause = sorted(random.Random(seed).sample(range(256), count))
        hunt = simulate(Problem(256), all_of(*cause))
        assert hunt.sets() == [cause]
        assert hunt.trials - hunt.purposes["search"] <= 14 + count
        searching.append(hunt.purposes["search"])
    assert sum(searching) / len(searching) <= 1.3 * math.log2(math.comb(256, count))


def test_tries_none_then_all_and_repeats_a_pass():
    hunt = simulate(Problem(8, repeat=5), lambda on: PASS)
    assert [seen.on for seen in hunt.observations] == [0] + [255] * 5
    assert not hunt.plan.discoveries


def test_a_flaky_pair_is_noticed_and_rated():
    for seed in range(15):
        hunt = simulate(Problem(64), seen_first(all_of(9, 40, rate=0.5, rng=random.Random(seed)), 64))
        assert hunt.sets() == [[9, 40]]
        assert 0.25 < hunt.plan.discoveries[0].rate < 0.8


def test_a_background_failure_blames_no_change():
    for seed in range(20):
        hunt = simulate(Problem(64), seen_first(all_of(rate=0.1, rng=random.Random(seed)), 64))
        assert not hunt.plan.discoveries
        assert hunt.plan.doubts[0].kind in ("background", "too_rare")


def test_a_background_failure_does_not_hide_a_real_culprit():
    for seed in range(20):
        formula = first_of(all_of(outcome="noise", rate=0.1, rng=random.Random(seed)), all_of(20))
        assert simulate(Problem(64), formula).sets() == [[20]]


def test_a_failure_that_never_returns_is_not_pinned_on_anything():
    hunt = simulate(Problem(64), seen_first(lambda on: PASS, 64))
    assert not hunt.plan.discoveries
    assert hunt.plan.doubts[0].kind == "too_rare"


@pytest.mark.parametrize("causes", [[[3], [50]], [[3, 9], [3, 50]], [[9, 50], [3, 50]], [[1, 2, 60], [30, 31]]])
def test_separate_causes_of_one_signature_are_all_found(causes):
    assert simulate(Problem(64), first_of(*(all_of(*cause) for cause in causes))).sets() == sorted(causes)


def test_a_trial_cut_short_by_another_failure_is_no_pass():
    def formula(on):  # 2 crashes early unless 30 is on; 10 is wrong at the end
        return "crash" if on & 1 << 2 and not on & 1 << 30 else "wrong" if on & 1 << 10 else PASS

    found = {each.outcome: each for each in simulate(Problem(32), formula).plan.discoveries}
    assert members(found["wrong"].changes) == [10]
    assert members(found["crash"].changes) == [2]


def test_names_the_change_that_hides_a_failure():
    def formula(on):
        return "bug" if on & 1 << 4 and not on & 1 << 20 else PASS

    (found,) = simulate(Problem(32), formula, known=[observe(formula, 1, 0xFF)]).plan.discoveries
    assert (members(found.changes), members(found.hidden_by), found.rate) == ([4], [20], 1.0)


def test_a_kernel_wrong_everywhere_is_one_finding():
    problem = Problem(256, ["good"] * 56 + ["bad"] * 200)
    hunt = simulate(problem, lambda on: "bug" if on >> 56 else PASS)
    (found,) = hunt.plan.discoveries
    assert found.wide == {found.changes: mask_of(range(56, 256))}
    assert hunt.trials < 30


def test_a_kernel_wrong_at_two_sites_is_not_kernel_wide():
    hunt = simulate(Problem(200, ["k"] * 200), first_of(all_of(0), all_of(199)))
    assert hunt.sets() == [[0], [199]]
    assert not any(found.wide for found in hunt.plan.discoveries)


@pytest.mark.parametrize("margins", [True, False])
@pytest.mark.parametrize("needed", [2, 3, 20, 150])
def test_equal_small_effects_are_cumulative(needed, margins):
    hunt = simulate(Problem(256), adding_up(dict.fromkeys(range(20, 220), 1 / (needed - 0.5)), margins))
    assert [found.kind for found in hunt.plan.discoveries] == ["cumulative"]


def test_cumulative_names_the_largest_contributors():
    (found,) = simulate(Problem(64), adding_up(dict.fromkeys(range(64), 0.03) | {50: 0.4, 13: 0.3})).plan.discoveries
    assert [members(change)[0] for change, _ in found.contributors[:2]] == [50, 13]


def test_a_real_culprit_is_found_among_small_effects():
    hunt = simulate(Problem(64), adding_up(dict.fromkeys(range(64), 0.1) | {60: 500}))
    assert hunt.sets() == [[60]]
    assert hunt.sets("cumulative")


def test_searches_the_other_way_for_a_cure():
    hunt = simulate(Problem(64), lambda on: PASS if within(mask_of([5, 40]), on) else "bug")
    assert hunt.sets("cure") == [[5, 40]]


def test_a_cure_is_found_although_another_change_spoils_all_on():
    def formula(on):
        return INVALID if on & 1 << 30 else "other" if on & 1 << 3 else PASS if on & 1 << 12 else "bug"

    assert not simulate(Problem(32), formula).plan.discoveries
    assert simulate(Problem(32, cure=True), formula).sets("cure") == [[12]]


def test_a_flaky_baseline_gets_no_cure():
    for seed in range(30):
        assert not simulate(Problem(32), all_of(rate=0.7, rng=random.Random(seed))).plan.discoveries


def test_an_invalid_change_is_set_apart_and_the_rest_searched():
    hunt = simulate(Problem(32), first_of(all_of(7, outcome=INVALID), all_of(20)))
    assert (hunt.sets("unjudged"), hunt.sets()) == ([[7]], [[20]])


def test_a_prior_shortens_the_search():
    assert simulate(Problem(256, prior={200: 5000}), all_of(200)).purposes["search"] <= 2


def test_pins_and_exclusions_hold_in_every_trial():
    hunt = simulate(Problem(16, pinned=1 << 3, excluded=1 << 5), first_of(all_of(5), all_of(3, 9)))
    assert all(seen.on & 1 << 3 and not seen.on & 1 << 5 for seen in hunt.observations)
    assert hunt.sets() == [[9]]


def test_a_message_that_varies_with_the_changes_is_one_failure():
    search, observations = Search(Problem(64)), []
    while request := search.plan(observations).request:
        fails = bool(request.on & 1 << 9)
        outcome, family = (f"bug with {request.on}", "bug") if fails else (PASS, "")
        observations.append(Observation(len(observations), request.on, outcome, family=family))
        assert len(observations) < 100
    assert [members(found.changes) for found in search.plan(observations).discoveries] == [[9]]


def test_a_failure_that_a_warm_worker_hides_is_hunted_in_clean_ones():
    search, observations = Search(Problem(16)), []
    while request := search.plan(observations).request:
        outcome = "bug" if request.clean and request.on & 1 << 6 else PASS
        observations.append(Observation(len(observations), request.on, outcome, clean=request.clean))
    (found,) = search.plan(observations).discoveries
    assert (members(found.changes), found.rate) == ([6], 1.0)


def test_planning_ahead_in_a_long_fuzz_asks_for_what_planning_anew_would():
    rng, formula = random.Random(0), all_of(*members(0b1111_0000_1111))
    problem = Problem(14, sets=[rng.getrandbits(14) for _ in range(700)])
    remembering, seen, looked_ahead = Search(problem), [], False
    while (plan := remembering.plan(seen)).request:
        looked_ahead |= bool(plan.onward)
        if len(seen) % 7 == 0:
            assert Search(problem).plan(seen).request == plan.request
        seen.append(observe(formula, len(seen) + 1, plan.request.on, plan.request.in_turn))
    assert looked_ahead
    assert [found.changes for found in plan.discoveries] == [0b1111_0000_1111]


@pytest.mark.parametrize(
    ("fails", "smallest", "rule"),
    [
        (lambda n: n % 32, 1, "is no multiple of 32"),
        (lambda n: n > 128 and n % 128, 129, "is over 128 and no multiple of 128"),
        (lambda n: n.bit_count() > 1, 3, "is no power of two"),
        (lambda n: n > 700, 701, "is 701 or more"),
        (lambda n: n == 1000, 1000, "It depends on"),
        (lambda n: n in (5, 1000), 5, "It depends on"),
        (lambda n: True, 1, None),
    ],
)
def test_a_rule_agrees_with_every_size_that_was_tried(fails, smallest, rule):
    def outcome(variation):
        _, columns, heads = variation.sizes
        return OTHER if heads % 2 else FAILS if fails(columns) else PASSES

    state = shrink([("rows", 4096), ("n", 1000), ("heads", 12)], [], outcome, has_windows=True)
    assert (state.best.sizes, state.need) == ((1, smallest, 2), None)
    assert [rule in fact for fact in state.facts] == [True] * bool(rule)
    for fact in state.facts:
        failed, passed = (
            json.loads(f"[{part}]") for part in fact[:-1].partition("failed at")[2].split("and passed at")
        )
        assert all(map(fails, failed))
        assert not any(map(fails, passed))


def test_one_bad_value_is_cut_out_from_both_ends():
    def outcome(variation):
        return FAILS if variation.starts[0] <= 2999 < variation.starts[0] + variation.sizes[0] else PASSES

    state = shrink([("rows", 4096)], [], outcome, has_windows=True)
    assert (state.best.starts, state.best.sizes, state.facts) == ((2999,), (1,), [])


def test_a_covering_array_meets_every_pair_of_values_in_tens_of_sets():
    factors = [1 << place for place in range(150)] + [0b111 << place for place in range(150, 180, 3)]
    rows = fuzz.covering_array(factors, seed=0)
    assert len(rows) < 50
    for first, second in combinations(factors, 2):
        wanted = {a | b for a, b in product([0, *singles(first)], [0, *singles(second)])}
        assert {row & (first | second) for row in rows} == wanted


def test_tuples_and_random_sets():
    factors = [0b1, 0b110, 0b1000]
    assert sorted(fuzz.tuples(factors, 2, 100, 0)) == [0b11, 0b101, 0b1001, 0b1010, 0b1100]
    assert len(set(fuzz.tuples([1 << place for place in range(300)], 3, 50, 0))) == 50
    assert fuzz.random_sets(factors, 20, 0.5, 1) == fuzz.random_sets(factors, 20, 0.5, 1)
    assert all((on & 0b110) != 0b110 for on in fuzz.random_sets(factors, 50, 1.0, 0))


@pytest.mark.parametrize("jobs", [1, 3])
def test_a_common_failure_does_not_hide_the_rare_ones(jobs):
    causes = [[3], [10], [20, 70], [20, 41], [55, 90]]
    formula = first_of(*(all_of(*cause, outcome=f"bug {index}") for index, cause in enumerate(causes)))
    sets = fuzz.covering_array([1 << place for place in range(100)], seed=0)
    assert simulate(Problem(100, sets=sets), formula, jobs).sets() == sorted(causes)


@pytest.mark.parametrize("jobs", [1, 4])
@pytest.mark.parametrize("size", [1, 4, 30])
def test_an_outage_is_never_blamed_on_a_change(size, jobs):
    for first in range(1, 8):
        for last in range(first, first + 16):
            runs = itertools.count(1)
            plan = simulate(Problem(size), lambda _: "down" if first <= next(runs) <= last else PASS, jobs).plan  # noqa: B023
            assert not plan.discoveries, (first, last)


def test_a_proof_alternates_and_one_from_format_1_still_stands():
    def formula(on):
        return "bug" if on & 4 else PASS

    seen = simulate(Problem(16), formula).observations
    order = "".join(str(int(each.on == 4)) for each in seen if each.on == 4 or not each.on & 4)
    assert re.search("1+0+1+0+1", order)
    in_a_row = [each._replace(trial=n) for n, each in enumerate(sorted(seen, key=lambda each: each.on == 4), 1)]
    assert Search(Problem(16)).plan(in_a_row).request.in_turn
    assert Search(Problem(16)).plan([each._replace(in_turn=None) for each in in_a_row]).request is None


@pytest.mark.parametrize("padding", [range(1), range(3), range(11, 16), range(15, 16)])
def test_a_mask_fault_gets_no_rule_about_shapes(padding):
    def outcome(variation):
        window = range(variation.starts[0], variation.starts[0] + variation.sizes[0])
        return FAILS if len({place % 16 in padding for place in window}) == 2 else PASSES

    assert shrink([("keys", 16)], [], outcome, has_windows=True).facts == []


@seeded
@given(
    st.integers(2, 8),
    st.integers(1, 2),
    st.integers(1, 16),
    st.sampled_from(["another bug", INVALID]),
    st.sampled_from(["failing", "passing", "all"]),
)
def test_a_search_ends_although_trials_begin_to_end_in_another_way(size, needed, turn, other, which):
    formula, numbers = all_of(*range(size - needed, size)), itertools.count(1)

    def changing(on):
        usual = formula(on)
        return other if next(numbers) > turn and which in ("all", "passing" if usual == PASS else "failing") else usual

    plan = simulate(Problem(size), changing, limit=200).plan
    assert plan.doubts or plan.discoveries or plan.baseline_failure
