"""False alarms and catches of the oracle, beside three fixed rules, on the same right and wrong kernels.

python -m benchmarks.oracle [--device cuda] [--verbose]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.oracle_cases import RIGHT, WRONG
from kbisect import Hunt
from kbisect.execution.instance import ModelInstance
from kbisect.execution.runner import SuiteRunner
from kbisect.model.options import ORACLES, Options


def verdict_on(case, oracle="calibrated", device="cpu", uses_suites=True, **options):
    """The oracle's three steps, as the workers take them, but in this process."""
    hunt = Hunt(*case.problem, dtype=case.dtype, device=device)
    with tempfile.TemporaryDirectory() as folder:
        judge = SuiteRunner.of(
            Path(folder), Options(oracle=oracle, second_call=False, **options), None, None, uses_suites
        )
        judge.record(ModelInstance.build(hunt, ()))
        if judge.criteria.is_calibrated and judge.calibrate(ModelInstance.build(hunt, ()), whole=False).has_ties:
            for sign in (1, -1):
                judge.calibrate(ModelInstance.build(hunt, ()), whole=False, flip=sign)
        instance = ModelInstance.build(hunt, ())
        call = partial(case.kernel, instance.model)
        verdict, _ = judge.judge_given(instance, call)
        if not verdict.status.failed:
            verdict = judge.judge_others(instance, lambda: call, advisory=False) or verdict
    verdict.margin = max(row.get("margin") or 0 for row in judge.rows)
    return verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--verbose", action="store_true")
    given = parser.parse_args()
    print(f"{'rule':<30}{'false alarms':>14}{'caught':>14}")
    for label, oracle, uses_suites in [
        *((name, name, True) for name in ORACLES),
        ("calibrated, given inputs only", ORACLES[0], False),
    ]:
        verdicts = {case.name: verdict_on(case, oracle, given.device, uses_suites) for case in RIGHT + WRONG}
        alarms = [case.name for case in RIGHT if verdicts[case.name].status.failed]
        missed = [case.name for case in WRONG if not verdicts[case.name].status.failed]
        print(f"{label:<30}{f'{len(alarms)} of {len(RIGHT)}':>14}{f'{len(WRONG) - len(missed)} of {len(WRONG)}':>14}")
        if label == "calibrated":
            closest = max(RIGHT, key=lambda case: verdicts[case.name].margin).name
            print(f"    the closest right one: {closest}, at {verdicts[closest].margin:.2f} of the limit")
            for name in verdicts if given.verbose else alarms + missed:
                print(f"    {name:<44}{verdicts[name].margin:>10.2f}  {verdicts[name].detail[:130] or 'passes'}")


if __name__ == "__main__":
    main()
