"""The first bad commit among 1,000, beside `git bisect run` on a real repository. python -m benchmarks.commits"""

import random
import re
import statistics
import subprocess
import tempfile

from kbisect.search.model import PASS, Observation
from kbisect.search.ordered import OrderedSearch

COMMITS, HUNTS = 1000, 100


def simulate(parents, outcome_at, suspects=None, **options):
    """`outcome_at` takes a place, or -1 for the good end. Returns the last plan and the number of trials."""
    search, seen = OrderedSearch(parents, suspects or (1 << len(parents)) - 1, **options), []
    while request := (plan := search.plan(seen)).request:
        assert len(seen) < 3000, "it never ends"
        outcome = outcome_at(request.on.bit_length() - 1)
        seen.append(Observation(len(seen) + 1, request.on, outcome, judged=outcome != "invalid"))
    return plan, len(seen)


def line(length):
    return [[place - 1] for place in range(length)]


def by_kbisect(bad, rate, rng):
    plan, trials = simulate(line(COMMITS), lambda place: "bug" if place >= bad and rng.random() < rate else PASS)
    return next((each.changes.bit_length() - 1 for each in plan.discoveries), None), trials


def make_repository(folder):
    commit = "commit refs/heads/main\ncommitter nobody <> 0 +0000\ndata <<.\n{0}\n.\nM 644 inline n\ndata <<.\n{0}\n.\n"
    subprocess.run(["git", "init", "-qb", "main", folder], check=True)
    stream = "".join(commit.format(place) for place in range(-1, COMMITS))
    subprocess.run(["git", "fast-import", "--quiet"], cwd=folder, input=stream, text=True, check=True)


def by_git(folder, bad, rate, rng):
    failing = " ".join(str(place) for place in range(bad, COMMITS) if rng.random() < rate)  # git runs each at most once
    test = f'echo RAN; [[ " {failing} " != *" $(cat n) "* ]]'
    start = f"git reset -q --hard; git bisect start main main~{COMMITS}"
    script = f"{start}; git bisect run bash -c '{test}'; git bisect reset"
    output = subprocess.run(script, shell=True, cwd=folder, capture_output=True, text=True).stdout
    found = re.search(r"is the first .?bad.? commit.*?\n    (\d+)", output, re.DOTALL)
    return int(found[1]), len(re.findall(r"^RAN$", output, re.MULTILINE))


if __name__ == "__main__":
    steady = [by_kbisect(bad, 1, random.Random(0)) for bad in range(COMMITS)]
    assert [found for found, _ in steady] == list(range(COMMITS))
    counts = [trials for _, trials in steady]
    print(f"steady, at each of the places: {statistics.mean(counts):.1f} trials, at most {max(counts)}")
    with tempfile.TemporaryDirectory() as folder:
        make_repository(folder)
        for rate in (1, 2 / 3, 1 / 3):
            for name, hunt in (("kbisect", by_kbisect), ("git bisect run", lambda *given: by_git(folder, *given))):
                rng = random.Random(0)
                truths = [rng.randrange(COMMITS) for _ in range(HUNTS)]
                found, trials = zip(*(hunt(bad, rate, rng) for bad in truths), strict=True)
                exact = sum(answer == truth for answer, truth in zip(found, truths, strict=True))
                wrong = HUNTS - exact - found.count(None)
                print(f"fails {rate:.0%}: {name}: {exact} exact, {wrong} wrong, {statistics.mean(trials):.0f} trials")
