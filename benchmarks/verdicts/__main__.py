"""False alarms and catches on real architectures, as a call, a training run and a generation.

python -m benchmarks.verdicts [--half first|held_out] [--only GLOB] [--verbose]

Each hunt is one kernel at all its sites, cut down to the trials that decide its outcome: the baseline, the kernel on,
and the shadow run. They run in real workers, and the hunts of one workload share its reference.
"""

import argparse
import fnmatch
import importlib
import os
import tempfile
from collections import Counter
from pathlib import Path

from kbisect import hunts
from kbisect.analyses.shadow.parent import JudgeSites, is_bad
from kbisect.engine import timeouts
from kbisect.engine.workers import Workers, prepare_reference
from kbisect.process.jobs import RunTrial
from kbisect.session.store import Store
from kbisect.workloads.hunt_file.parent import HuntFile

HALVES = ("first", "held_out")
ROOT = Path(__file__).parent.parent.parent


def outcomes(half, case, folder):
    """For each kernel: its name, its hunt's outcome, the larger of the two margins, and what was said."""
    file = folder / "hunt.py"
    file.write_text(f"from benchmarks.verdicts import {half}, hunting\nhunt = hunting.hunt_of({half}, *{case})\n")
    store = Store(folder)
    with hunts.start_session(HuntFile.at(file, store), {}, store, None) as session:
        workers, limit = Workers(hunts.planner_of(session), lambda _: None, lambda: None), timeouts.trial_limit(None)
        try:
            workers.load()
            failed = workers.finish(prepare_reference(workers, RunTrial(), []))
            baseline = (failed or workers.run(RunTrial(), limit)).verdict
            kernels = {}
            for change in session.state.changes:
                kernels.setdefault(change.kernel or change.id, []).append(change.id)
            for kernel, on in kernels.items():
                verdict = workers.run(RunTrial(on=on), limit).verdict if baseline.status == "pass" else baseline
                if verdict.status != "pass":
                    is_found = verdict.status.failed and verdict is not baseline
                    yield kernel, "found" if is_found else "inconclusive", verdict.margin or 0, verdict.detail
                elif len(verdict.idle) < len(on):
                    job = JudgeSites(on=on)
                    rows = job.trials(workers.run(job, limit))[0][1].verdict.sites
                    margin = max(verdict.margin or 0, *(row["margin"] or 0 for row in rows), 0)
                    wrong = [f"at {row['change']}: {row['detail']}" for row in rows if is_bad(row)]
                    yield kernel, "found" if wrong else "no_failure", margin, wrong[0] if wrong else ""
            for note in session.history.notes:
                print(f"    {' '.join(case)}: {note}")
        finally:
            workers.unload()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=HALVES)
    parser.add_argument("--only", default="*", help='such as "gpt2 bfloat16 *"')
    parser.add_argument("--verbose", action="store_true")
    given = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    for half in [given.half] if given.half else HALVES:
        cases, counts, closest = importlib.import_module(f"benchmarks.verdicts.{half}"), Counter(), 0.0
        for name, architecture in cases.ARCHITECTURES.items():
            for case in ((name, dtype, work) for dtype in ("float32", "bfloat16") for work in architecture.workloads):
                if not fnmatch.fnmatch(" ".join(case), given.only):
                    continue
                with tempfile.TemporaryDirectory() as folder:
                    for kernel, outcome, margin, detail in outcomes(half, case, Path(folder)):
                        is_right = kernel in cases.RIGHT
                        counts[is_right, outcome] += 1
                        closest = max(closest, margin * (is_right and outcome == "no_failure"))
                        is_true = outcome == ("no_failure" if is_right else "found")
                        if given.verbose or not is_true:
                            words = f"{' '.join(case)}, {kernel}: {outcome} at {margin:.2f} {detail[:170]}"
                            print("   " if is_true else "  !", words, flush=True)
        right, wrong = (sum(count for (kind, _), count in counts.items() if kind == each) for each in (True, False))
        print(
            f"{half}: {counts[True, 'found']} false alarms in {right} right hunts, {counts[False, 'found']} of {wrong} "
            f"faults found, {counts[True, 'inconclusive'] + counts[False, 'inconclusive']} inconclusive. "
            f"The closest right one is at {closest:.2f} of its limit."
        )


if __name__ == "__main__":
    main()
