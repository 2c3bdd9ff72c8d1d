"""CUDA kernels and their mutants as a workload. Each is a change, and a trial runs it on every suite.

Results go out suite by suite, so one that crashes or hangs takes no other with it.
"""

import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch

from kbisect.errors import UsageError
from kbisect.execution.calls import Call
from kbisect.execution.instance import device_in_words, seed_everything
from kbisect.instrument.errors import chain_of
from kbisect.model.changes import ChangeInfo
from kbisect.model.failures import verdict_of
from kbisect.model.options import Options
from kbisect.model.rows import SuiteRow
from kbisect.model.trial import Status, Verdict
from kbisect.oracle.layouts import exact_copy
from kbisect.oracle.leaves import flatten, map_tensors
from kbisect.oracle.observed import Observed
from kbisect.oracle.reference import Reference
from kbisect.oracle.rules import Criteria
from kbisect.oracle.tape import Recorded
from kbisect.process.jobs import Description, LoadedWorkload, RunTrial, Worker
from kbisect.process.messages import Progress
from kbisect.process.reporter import Reporter
from kbisect.wire import Tagged
from kbisect.workloads.cuda.compiler import CudaCompileError, cuda_core
from kbisect.workloads.cuda.guards import StrayWriteError
from kbisect.workloads.cuda.kernel import CudaKernel
from kbisect.workloads.cuda.mutants import mutants_of
from kbisect.workloads.cuda.targets import kernels_of
from kbisect.workloads.cuda.traits import CudaTraits

_SECONDS_FOR_A_SUITE = 30.0
_KERNELBENCH = Criteria("kernelbench")


@dataclass
class _Case:
    inputs: tuple[Any, ...]
    outputs_like: Any
    reference: Recorded


class LoadedKernels(LoadedWorkload):
    def __init__(self, targets: list[str], options: Options, seeds: int, compile_only: bool, mutates: bool) -> None:
        cuda_core()
        self.options, self.seeds, self.compile_only, self.mutates = options, seeds, compile_only, mutates
        self.device, self.kernels = options.device or "cuda", kernels_of(targets)
        if options.only and not mutates:
            self.kernels = {name: kernel for name, kernel in self.kernels.items() if name in options.only[0]}
        self.criteria = Criteria(options.oracle, precision=options.precision)
        self._cases: dict[str, dict[str, list[_Case]]] = {}
        self._mutants: dict[str, dict[str, str]] = {}
        self._seals: dict[str, list[int]] = {}

    def describe(self, worker: Worker) -> Description:
        needs_gpu = not self.compile_only and any(each.device_type == "cuda" for each in self.kernels.values())
        if needs_gpu and not torch.cuda.is_available():
            raise UsageError(
                "This needs an NVIDIA GPU, and torch sees none. `kbisect validate --compile-only` needs none."
            )
        if self.device.partition(":")[0] != "cuda":
            raise UsageError("CUDA kernels run on a GPU. Leave --device out, or name one such as cuda:1.")
        worker.reporter.phase("build")
        changes, dropped = [], Counter[str]()
        for name, kernel in self.kernels.items():
            changes.append(ChangeInfo(name, "cuda", value=kernel.entries[0], defined_at=_place(kernel, 1)))
            changes += self._distinct_mutants(name, kernel, dropped) if self.mutates else []
        traits = CudaTraits(
            device=device_in_words(self.device) if needs_gpu else "",
            timeout=_SECONDS_FOR_A_SUITE,
            suites={name: [] if self.compile_only else list(each.suites) for name, each in self.kernels.items()},
            dropped=dict(dropped),
        )
        watched = {str(path) for kernel in self.kernels.values() for path in kernel.files}
        return Description(changes, Tagged(traits), sorted(watched))

    def trial(self, job: RunTrial, worker: Worker, first_suite: int = 0) -> Verdict:
        if ":" in self.device:
            torch.cuda.set_device(self.device)
        for change in job.on:
            name = (
                change
                if change in self.kernels
                else next(each for each in self.kernels if change.startswith(f"{each}@"))
            )
            verdict = self._try(change, name, first_suite, worker.reporter)
            if "device fault" in verdict.signature or self._seal(name) != self._seals.get(name, []):
                break  # the context is dead, or a wild write has reached the inputs or the expected results
        return Verdict(Status.PASS)

    def _distinct_mutants(self, name: str, kernel: CudaKernel, dropped: Counter[str]) -> list[ChangeInfo]:
        def code_of(text: str) -> bytes | None:
            try:
                return kernel.edited(text).binary.cubin
            except CudaCompileError:
                return None

        wanted = {typed for exact in self.options.only for typed in exact}
        mutants = [each for each in mutants_of(kernel.text) if not wanted or f"{name}@{each.label}" in wanted]
        if (original := code_of(kernel.text)) is None:
            return []  # the gate will say why
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            codes = list(pool.map(code_of, (mutant.text for mutant in mutants)))
        seen, changes = {original}, []
        for mutant, code in zip(mutants, codes, strict=True):
            if code is None or code in seen:
                dropped["not_compiling" if code is None else "same_code"] += 1
                continue
            seen.add(code)
            about: dict[str, Any] = {
                "kernel": name,
                "target": mutant.family,
                "default": mutant.before,
                "value": mutant.after,
            }
            changes.append(
                ChangeInfo(f"{name}@{mutant.label}", "mutant", defined_at=_place(kernel, mutant.line), **about)
            )
        return changes

    def _try(self, change: str, name: str, first_suite: int, reporter: Reporter) -> Verdict:
        rows: list[SuiteRow] = []
        reporter.phase("load")  # the clock stands still
        kernel, verdict = self._prepared(change, name)
        began = time.perf_counter()
        for suite, cases in list(self._cases.get(name, {}).items())[first_suite:] if kernel else ():
            reporter.send(Progress(change, Verdict(Status.PASS, suites=rows), running=suite))
            reporter.phase("run")
            assert kernel is not None
            outcome = self._run_suite(kernel, cases, row := SuiteRow(suite=suite, status=""), is_mutant=change != name)
            rows.append(row)
            if outcome.status.failed and not verdict.status.failed:
                verdict = replace(outcome, detail=f"on the suite '{suite}': {outcome.detail}")
            if "device fault" in outcome.signature:
                verdict.signature = outcome.signature
                break
        verdict = replace(verdict, suites=rows, frames=verdict.frames if change == name else [])
        reporter.send(Progress(change, verdict, seconds=time.perf_counter() - began))
        return verdict

    def _prepared(self, change: str, name: str) -> tuple[CudaKernel | None, Verdict]:
        kernel = self.kernels[name]
        try:
            if change != name:
                if name not in self._mutants:
                    self._mutants[name] = {f"{name}@{each.label}": each.text for each in mutants_of(kernel.text)}
                kernel = kernel.edited(self._mutants[name][change])
            _ = kernel.binary
            for make in kernel.suites.values() if self.compile_only else ():
                kernel.check_launches(*_as_tuple(make()))
        except Exception as error:
            print((verdict := verdict_of(chain_of(error))).traceback)
            return None, verdict
        try:
            if not self.compile_only and name not in self._cases:
                self._cases[name] = {suite: self._cases_of(self.kernels[name], suite) for suite in kernel.suites}
                self._seals[name] = self._seal(name)
        except Exception as error:
            failure = verdict_of(chain_of(error))
            detail = f"A suite or the reference fails: {failure.detail}"
            return None, replace(failure, status=Status.INVALID, detail=detail, signature="invalid: reference")
        return kernel, Verdict(Status.PASS)

    def _cases_of(self, kernel: CudaKernel, suite: str) -> list[_Case]:
        cases = []
        for number in range(self.seeds):
            seed_everything((self.options.seed or 0) + number)
            inputs = map_tensors(lambda tensor: tensor.to(kernel.device_type), _as_tuple(kernel.suites[suite]()))
            call = Call(kernel.reference, kernel, None, inputs, {})
            cases.append(_Case(inputs, kernel.outputs_like(inputs), call.expected()))
            if self.criteria.is_calibrated:
                call.calibrate(cases[-1].reference)
        return cases

    def _run_suite(self, kernel: CudaKernel, cases: list[_Case], row: SuiteRow, is_mutant: bool) -> Verdict:
        """Fills in the row. Its `kernelbench` says whether that tool's rule would have failed these same runs."""
        verdicts: list[Verdict] = []
        differences = []
        row["kernelbench"] = False
        for case in cases:
            if is_mutant and row["kernelbench"] and verdicts[-1].status.failed:
                break
            try:
                inputs = map_tensors(exact_copy, case.inputs)
                observed = Observed(flatten(kernel.run(inputs, case.outputs_like), "output") | flatten(inputs, "input"))
                verdicts.append(case.reference.judge(observed, replace(self.criteria, explains=not is_mutant)))
                differences += [] if is_mutant else [case.reference.absolute_errors(observed)["max_diff"]]
                row["kernelbench"] |= not _is_close(observed, case.reference)
            except Exception as error:
                verdicts.append(verdict_of(chain_of(error)))
                if isinstance(error, StrayWriteError):
                    row["kernelbench"] |= not _is_close(Observed(flatten(error.outputs, "output")), case.reference)
                    continue
                row["kernelbench"] = True
                break
        worst = max(verdicts, key=lambda each: (each.status.failed, "device fault" in each.signature, each.margin or 0))
        known = [each for each in differences if each is not None]
        largest = max(known, key=lambda each: (each != each, each), default=None)  # a NaN is the largest
        row |= {"status": worst.status, "trials": len(verdicts), "margin": worst.margin, "max_diff": largest}
        row["detail"] = worst.detail
        return worst

    def _seal(self, name: str) -> list[int]:
        """A checksum of all that the next mutant will be given and judged by."""
        cases = [case for cases in self._cases.get(name, {}).values() for case in cases]
        leaves = [
            leaf for case in cases for leaf in flatten((case.inputs, case.reference.observed.results), "").values()
        ]
        sums = [leaf.reshape(-1).contiguous().view(torch.uint8).sum() for leaf in leaves if torch.is_tensor(leaf)]
        return torch.stack(sums).tolist() if sums else []


def _is_close(observed: Observed, reference: Reference) -> bool:
    for name, expected in reference.observed.outputs.items():
        rule, actual = _KERNELBENCH.fixed_rule(expected), observed.results[name]
        if not torch.allclose(actual, expected, rule.rtol, rule.atol, equal_nan=True):
            return False
    return True


def _as_tuple(inputs: Any) -> tuple[Any, ...]:
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)


def _place(kernel: CudaKernel, line: int) -> tuple[str, int]:
    return str(kernel.path), line
