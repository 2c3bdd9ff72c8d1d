"""Trials to a culprit, beside torch's ConfigFuzzer reducer and picire's ddmin, on the same formulas.

python -m benchmarks.search [--draws N]
"""

import argparse
import contextlib
import io
import math
import random
import time
from collections import defaultdict
from statistics import mean

import picire
from torch._inductor import fuzzer

from benchmarks.simulation import adding_up, all_of, first_of, observe, seen_first, simulate
from kbisect.bits import mask_of
from kbisect.search.model import PASS, Problem
from kbisect.search.planner import Search

SIZE = 256


class Counted:
    """A formula for a peer, which is charged for distinct sets only and is told that everything on fails."""

    def __init__(self, formula):
        self.formula, self.answers = formula, {}

    def fails(self, indices):
        on = mask_of(indices)
        if on.bit_count() == SIZE:
            return True
        if on not in self.answers:
            self.answers[on] = observe(self.formula, 0, on).outcome != PASS
        return self.answers[on]


def config_fuzzer(counted):
    class Reducer(fuzzer.ConfigFuzzer):
        def __init__(self):
            pass

        def test_config(self, results, config):
            return fuzzer.Status.FAILED_RUN_RETURN if counted.fails(config) else fuzzer.Status.PASSED

    with contextlib.redirect_stdout(io.StringIO()):
        return Reducer()._bisect_failing_config(None, dict.fromkeys(range(SIZE))) or []


def ddmin(counted):
    def test(config, _):
        return picire.Outcome.FAIL if counted.fails(config) else picire.Outcome.PASS

    return picire.DD(test)(list(range(SIZE)))


def compare(title, make_case, draws):
    """`make_case(rng)` gives a formula and the sets that a right answer names."""
    rows = defaultdict(list)
    for seed in range(draws):
        formula, truth = make_case(random.Random(seed))
        hunt = simulate(Problem(SIZE), formula)
        rows["kbisect"].append((hunt.sets(), truth, hunt.purposes["search"], hunt.trials))
        for name, peer in (("ConfigFuzzer", config_fuzzer), ("picire", ddmin)):
            random.seed(seed)
            counted = Counted(make_case(random.Random(seed))[0])
            answer = sorted(peer(counted))
            rows[name].append(([answer] if answer else [], truth, len(counted.answers), len(counted.answers)))
    for name, hunts in rows.items():
        exact = mean(named == sorted(truth) for named, truth, _, _ in hunts)
        wrong = mean(any(found not in truth for found in named) for named, truth, _, _ in hunts)
        searching, total = mean(hunt[2] for hunt in hunts), mean(hunt[3] for hunt in hunts)
        most_extra = max(hunt[3] - hunt[2] for hunt in hunts)
        print(f"{title:<34}{name:<14}{exact:>7.1%}{wrong:>7.1%}{searching:>8.1f}{total:>8.1f}{most_extra:>7}")
        title = ""


def together(count, rate=1.0):
    def make_case(rng):
        cause = sorted(rng.sample(range(SIZE), count))
        return seen_first(all_of(*cause, rate=rate, rng=rng), SIZE), [cause]

    return make_case


def background(rng):
    return seen_first(all_of(rate=0.1, rng=rng), SIZE), []


def small_effects(margins):
    def make_case(rng):
        effect = 1 / rng.uniform(1.5, 190)
        return adding_up(dict.fromkeys(rng.sample(range(SIZE), 200), effect), margins), []

    return make_case


def two_errors(rng):
    single, *pair = rng.sample(range(SIZE), 3)
    formulas = [all_of(single, outcome="one"), all_of(*pair, outcome="other")]
    rng.shuffle(formulas)
    return first_of(*formulas), [[single], sorted(pair)]


def confidence(draws):
    claimed, right = [], []
    for seed in range(draws):
        rng = random.Random(seed)
        formula, truth = together(rng.choice([1, 2, 3]), rng.uniform(0.2, 1))(rng)
        hunt = simulate(Problem(SIZE), formula)
        claimed += [found.confidence for found in hunt.plan.discoveries if found.confidence]
        right += [found in truth for found in hunt.sets()]
    print(
        f"1 to 3 changes, rates 0.2 to 1: {len(right)} findings claim {mean(claimed):.2%}; {mean(right):.2%} are right"
    )


def jobs(draws):
    rounds, same = defaultdict(int), 0
    for seed in range(draws):
        hunts = {count: simulate(Problem(SIZE), together(2)(random.Random(seed))[0], count) for count in (1, 4)}
        same += hunts[1].sets() == hunts[4].sets()
        for count, hunt in hunts.items():
            rounds[count] += hunt.rounds
    print(f"4 jobs, k = 2: {rounds[4] / rounds[1]:.2f} of the rounds of one job; same findings in {same} of {draws}")


def choosing():
    rng = random.Random(0)
    size = 10_000
    problem = Problem(size, prior={index: rng.uniform(1, 2) for index in range(size)})
    for label, rate in (("steady", 1.0), ("flaky", 0.5)):
        formula = seen_first(all_of(*rng.sample(range(size), 3), rate=rate, rng=rng), size)
        search, observations, slowest = Search(problem), [], 0.0
        while True:
            start = time.perf_counter()
            request = search.plan(observations).request
            slowest = max(slowest, time.perf_counter() - start)
            if request is None:
                break
            observations.append(observe(formula, len(observations), request.on, request.in_turn))
        print(f"10,000 changes, k = 3, {label}: the slowest of {len(observations)} choices took {slowest * 1e3:.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=200)
    draws = parser.parse_args().draws
    print(f"{SIZE} changes, {draws} draws. search and total are mean trials; extra is the most for controls and proof.")
    print(f"{'case':<34}{'':<14}{'exact':>7}{'wrong':>7}{'search':>8}{'total':>8}{'extra':>7}")
    for count in (1, 2, 3, 5):
        compare(f"k = {count} (floor {math.log2(math.comb(SIZE, count)):.1f})", together(count), draws)
    for rate in (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95):
        compare(f"a pair, failing at {rate}", together(2, rate), draws)
    compare("no culprit, 10% of trials fail", background, draws)
    compare("200 equal effects", small_effects(margins=True), draws)
    compare("200 equal effects, no margins", small_effects(margins=False), draws)
    compare("one and a pair, two errors", two_errors, draws)
    confidence(5 * draws)
    jobs(draws)
    choosing()


if __name__ == "__main__":
    main()
