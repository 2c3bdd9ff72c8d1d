"""CUDA kernels and their mutants in a worker. Each is a change, and a trial runs it on every suite.

Results are sent suite by suite, so a suite that crashes or hangs does not lose the results of the others.
"""

import os
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from kbisect.errors import UsageError
from kbisect.execution.calls import Call
from kbisect.execution.instance import device_in_words, seed_everything
from kbisect.execution.loader import import_file
from kbisect.instrument.errors import chain_of
from kbisect.model.changes import ChangeInfo
from kbisect.model.failures import verdict_of
from kbisect.model.options import Options
from kbisect.model.traits import CudaTraits
from kbisect.model.trial import Cause, Status, SuiteRow, Verdict
from kbisect.oracle.layouts import exact_copy
from kbisect.oracle.leaves import Observed, flatten, map_tensors
from kbisect.oracle.reference import Reference
from kbisect.oracle.tolerance import Criteria
from kbisect.process.jobs import Description, LoadedWorkload, RunTrial, Worker
from kbisect.process.messages import Progress, Reporter
from kbisect.wire import Tagged
from kbisect.workloads.cuda.compiler import CudaCompileError, cuda_core
from kbisect.workloads.cuda.kernel import CudaKernel, as_tuple
from kbisect.workloads.cuda.launch import StrayWriteError
from kbisect.workloads.cuda.mutants import mutants_of
from kbisect.workloads.cuda.shipped import SHIPPED

_SECONDS_FOR_A_SUITE = 30.0
_KERNELBENCH = Criteria("kernelbench")


@dataclass
class _Case:
    inputs: tuple[Any, ...]
    outputs_like: Any
    reference: Reference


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
            changes.append(ChangeInfo(name, "cuda", value=kernel.entries[0], defined_at=(str(kernel.path), 1)))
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
            owners = (each for each in self.kernels if change.startswith(f"{each}@"))  # of a mutant
            name = change if change in self.kernels else next(owners)
            verdict = self._try(change, name, first_suite, worker.reporter)
            if verdict.cause == Cause.DEVICE_FAULT or self._seal(name) != self._seals.get(name, []):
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
            return []  # the kernel's own trial will show the compiler's error
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            codes = list(pool.map(code_of, (mutant.text for mutant in mutants)))
        seen, changes = {original}, []
        for mutant, code in zip(mutants, codes, strict=True):
            if code is None or code in seen:
                dropped["not_compiling" if code is None else "same_code"] += 1
                continue
            seen.add(code)
            place = (str(kernel.path), mutant.line)
            change = ChangeInfo(f"{name}@{mutant.label}", "mutant", kernel=name, defined_at=place)
            changes.append(replace(change, target=mutant.family, default=mutant.before, value=mutant.after))
        return changes

    def _try(self, change: str, name: str, first_suite: int, reporter: Reporter) -> Verdict:
        rows: list[SuiteRow] = []
        reporter.phase("load")  # which does not count towards the timeout
        kernel, verdict = self._prepared(change, name)
        began = time.perf_counter()
        suites = self._cases.get(name, {}) if verdict.status == Status.PASS else {}
        for suite, cases in list(suites.items())[first_suite:]:
            reporter.send(Progress(change, Verdict(Status.PASS, suites=rows), running=suite))
            reporter.phase("run")
            outcome = self._run_suite(kernel, cases, row := SuiteRow(suite=suite, status=""), is_mutant=change != name)
            rows.append(row)
            if outcome.status.failed and not verdict.status.failed:
                verdict = replace(outcome, detail=f"on the suite '{suite}': {outcome.detail}")
            if outcome.cause == Cause.DEVICE_FAULT:
                verdict.signature = outcome.signature
                break
        verdict = replace(verdict, suites=rows, frames=verdict.frames if change == name else [])
        reporter.send(Progress(change, verdict, seconds=time.perf_counter() - began))
        return verdict

    def _prepared(self, change: str, name: str) -> tuple[CudaKernel, Verdict]:
        """Compiles a kernel or its mutant, and makes its cases. The verdict passes if it can be run."""
        kernel = self.kernels[name]
        try:
            if change != name:
                if name not in self._mutants:
                    self._mutants[name] = {f"{name}@{each.label}": each.text for each in mutants_of(kernel.text)}
                kernel = kernel.edited(self._mutants[name][change])
            _ = kernel.binary
            for make in kernel.suites.values() if self.compile_only else ():
                kernel.check_launches(*as_tuple(make()))
        except Exception as error:
            print((verdict := verdict_of(chain_of(error))).traceback)
            return kernel, verdict
        try:
            if not self.compile_only and name not in self._cases:
                self._cases[name] = {suite: self._cases_of(self.kernels[name], suite) for suite in kernel.suites}
                self._seals[name] = self._seal(name)
        except Exception as error:
            failure = verdict_of(chain_of(error))
            detail = f"A suite or the reference fails: {failure.detail}"
            return kernel, replace(failure, status=Status.INVALID, detail=detail, signature="invalid: reference")
        return kernel, Verdict(Status.PASS)

    def _cases_of(self, kernel: CudaKernel, suite: str) -> list[_Case]:
        cases = []
        for number in range(self.seeds):
            seed_everything((self.options.seed or 0) + number)
            inputs = map_tensors(lambda tensor: tensor.to(kernel.device_type), as_tuple(kernel.suites[suite]()))
            call = Call(kernel.reference, kernel, None, inputs, {})
            cases.append(_Case(inputs, kernel.outputs_like(inputs), call.reference(self.criteria)))
        return cases

    def _run_suite(self, kernel: CudaKernel, cases: list[_Case], row: SuiteRow, is_mutant: bool) -> Verdict:
        """Runs a suite's cases, fills in its row and returns the worst verdict."""
        verdicts: list[Verdict] = []
        differences = []
        row["kernelbench"] = False  # whether KernelBench's rule would have failed these same runs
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
        worst = max(verdicts, key=lambda each: (each.status.failed, each.cause == Cause.DEVICE_FAULT, each.margin or 0))
        known = [each for each in differences if each is not None]
        largest = max(known, key=lambda each: (each != each, each), default=None)  # a NaN is the largest
        row |= {"status": worst.status, "trials": len(verdicts), "margin": worst.margin, "max_diff": largest}
        row["detail"] = worst.detail
        return worst

    def _seal(self, name: str) -> list[int]:
        """Returns a checksum of the inputs that the next mutant will get, and of the results that will judge it."""
        cases = [case for cases in self._cases.get(name, {}).values() for case in cases]
        held = (flatten((case.inputs, case.reference.observed.results), "") for case in cases)
        leaves = [leaf for each in held for leaf in each.values()]
        sums = [leaf.reshape(-1).contiguous().view(torch.uint8).sum() for leaf in leaves if torch.is_tensor(leaf)]
        return torch.stack(sums).tolist() if sums else []


def _is_close(observed: Observed, reference: Reference) -> bool:
    for name, expected in reference.observed.outputs.items():
        rule, actual = _KERNELBENCH.fixed_rule(expected), observed.results[name]
        if not torch.allclose(actual, expected, rule.rtol, rule.atol, equal_nan=True):
            return False
    return True


def kernels_of(targets: list[str]) -> dict[str, CudaKernel]:
    """Returns kernels by name. A target is a shipped problem, a Python file, or a CUDA file named after a problem."""
    kernels: dict[str, CudaKernel] = {}
    for target in dict.fromkeys(targets) or SHIPPED:
        for name, kernel in _named_by(target):
            if kernels.setdefault(name, kernel) is not kernel:
                raise UsageError(f"Two kernels are called {name}. Give one of them another name=.")
            if not kernel.suites:
                raise UsageError(f"{name} has no inputs. Give it suites={{'odd': lambda: torch.randn(7, 1000)}}.")
    return kernels


def _named_by(target: str) -> list[tuple[str, CudaKernel]]:
    path = Path(target)
    if not path.is_absolute():
        return [(target, CudaKernel.shipped(target))]
    if path.suffix in (".cu", ".cuh"):
        if path.stem not in SHIPPED:
            raise UsageError(
                f"{path.name} needs a launch, a reference and suites. Declare a CudaKernel in a Python file, or "
                f"name it after a shipped problem: {', '.join(SHIPPED)}."
            )
        return [(path.stem, replace(CudaKernel.shipped(path.stem), source=path))]
    found: dict[CudaKernel, str] = {}
    for variable, value in vars(import_file(path)).items():
        held = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else [value]
        for kernel in (each for each in held if isinstance(each, CudaKernel)):
            found.setdefault(kernel, kernel.name or (variable if kernel is value else kernel.__name__))
    if not found:
        raise UsageError(f"{path} defines no kbisect.CudaKernel at module level.")
    return [(name, kernel) for kernel, name in found.items()]
