"""The judge to which a census hands the calls of kernels with no original. It picks calls, and reports on each site."""

import math
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kbisect.analyses.kernels.quantised import FormerWeights, Layer, measure_harm
from kbisect.analyses.shadow.child import shapes_of, with_outcome
from kbisect.changes.swaps import Swap
from kbisect.execution.calls import Call, not_judged
from kbisect.execution.checks import KernelChecks
from kbisect.execution.kernels import AutogradFunction, CustomOp, Kernel
from kbisect.execution.ops import TorchOp
from kbisect.execution.optimizers import UpdateComparison
from kbisect.execution.pending import PendingCalls, copy_of
from kbisect.execution.trouble import users_failure
from kbisect.execution.workload import SwapWorkload
from kbisect.instrument.patches import Scope
from kbisect.model.changes import kernel_name
from kbisect.model.sections import ORIGINAL, PROPERTIES, REFERENCE
from kbisect.model.trial import Cause, Check, SiteRow, Status, Verdict
from kbisect.oracle import limits
from kbisect.oracle.guards import CollectiveError
from kbisect.oracle.heads import StopRun
from kbisect.oracle.layouts import is_strided
from kbisect.oracle.leaves import ABOUT_THE_SHAPE, checksum, local, named_tensors
from kbisect.oracle.parts import modules_of
from kbisect.process.jobs import Worker
from kbisect.process.messages import Progress
from kbisect.workloads.script.census import Leave
from kbisect.workloads.script.discovery import CommandTraits

_SECONDS_BETWEEN_SIGNS_OF_LIFE = 0.5


class KernelJudge:
    def __init__(self, worker: Worker, step: Callable[[], int], only: list[str]) -> None:
        """`step` gives the number of the step in progress. With `only`, no other kernel is judged."""
        self.criteria = replace(worker.workload_as(SwapWorkload).criteria, slack=limits.SITE_SLACK)
        self.reporter, self._traits = worker.reporter, worker.traits_as(CommandTraits)
        self._step, self._only = step, only
        self.aside: Scope = nullcontext
        self._rows: dict[str, SiteRow] = {}
        self._ranks: dict[str, tuple[bool, ...]] = {}  # of the call that each row shows
        self._seen: dict[object, Counter[object]] = defaultdict(Counter)
        self._swept: set[object] = set()
        self._wrong: set[str] = set()  # sites, and the names of ops
        self._pending, self._last_sign = PendingCalls(), 0.0
        self._overwritten: dict[int, tuple[torch.Tensor, Call, str]] = {}  # inputs of pending calls, by their ids
        self._updates = weakref.WeakKeyDictionary[Any, UpdateComparison]()
        self._former, self._layers, self._has_new_layers = FormerWeights(), dict[str, Layer](), False

    def meet(self, site: Callable[[], str], name: str, kernel: Kernel, args: Any, kwargs: Any) -> Leave | None:
        if self._pending.is_due:
            self.finish()
        owner = name if isinstance(kernel, TorchOp) else f"{name}@{site()}"
        likeness = _likeness(args, kwargs)
        if owner in self._wrong or not self._is_due(owner, kernel, likeness) or not (place := site()):
            return None
        if self._only and f"{name}@{place}" not in self._only:
            return None
        with self.aside():
            call = Call.met(kernel, kernel, args, kwargs, self._traits.trains)
            try:
                alone = call.alone()
            except CollectiveError:
                return None
            if not all(map(is_strided, alone.inputs.values())) or not call.tensors:
                return None
            return partial(self._leave, f"{name}@{place}", call, copy_of(alone), likeness)

    def meet_step(self, kernel: str, optimizer: Any, has_closure: bool, is_fused: bool) -> Leave | None:
        if kernel in self._wrong or (self._only and kernel not in self._only):
            return None
        with self.aside():
            if optimizer not in self._updates:
                self._updates[optimizer] = UpdateComparison(optimizer, is_fused)
            self._updates[optimizer].before_step(optimizer, has_closure)
        return partial(self._after_step, kernel, optimizer, is_fused)

    def meet_layer(self, kernel: str, module: torch.nn.Module, swap: Swap | None) -> None:
        if kernel not in self._layers and (swap or self._former.of(module)):
            self._layers[kernel] = Layer(module, self._former.of(module), swap.unquantised if swap else None)
            self._has_new_layers = True

    def meet_model(self, model: torch.nn.Module, args: Any, kwargs: Any) -> Leave | None:
        return partial(self._after_model, model, args, kwargs)

    def note_reads(self, function: Any, args: Any) -> None:
        if self._overwritten and getattr(function, "__name__", "") not in ABOUT_THE_SHAPE:
            for _, call, name in (self._overwritten[id(each)] for each in args if id(each) in self._overwritten):
                call.read_again |= {name}

    def finish(self) -> None:
        """Judges the calls that were waiting for a backward pass."""
        self._overwritten.clear()
        with self.aside():
            self._pending.flush()

    def _is_due(self, owner: str, kernel: Kernel, likeness: tuple[Any, ...]) -> bool:
        # Calls with a backward pass are counted apart, or an evaluation before the training would use all up.
        seen = self._seen[owner, torch.is_grad_enabled()]
        seen[likeness] += 1
        if (first_nan := self._traits.first_nan) is not None and 0 <= first_nan - self._step() <= 1:
            return True  # a gradient that is not finite shows in the next step's loss
        is_early = seen[likeness] in limits.CHECKED_CALLS[: 1 if kernel.is_stock else None]
        return is_early and list(seen).index(likeness) < limits.MOST_SHAPES

    def _leave(self, kernel: str, real: Call, held: Call, likeness: object, output: Any) -> None:
        outputs = named_tensors(output, "output").values()
        with self.aside():
            if not (outputs or type(held.replacement) is Kernel or isinstance(held.replacement, CustomOp)):
                return  # it has raised
            own = local(output) if isinstance(output, torch.Tensor) else output
            if (call := held.replacement.made_fit(held, own)) is None:  # type: ignore[attr-defined]
                return
            call.backward &= any(each.requires_grad for each in outputs)
            if isinstance(call.replacement, AutogradFunction | CustomOp):
                self._watch_overwritten(real, call, list(outputs))
            if call.backward and self._pending.has_room_for(call):
                self._pending.add(call, output, partial(self._judge, kernel, likeness))
            else:
                self._judge(kernel, likeness, call)

    def _watch_overwritten(self, real: Call, held: Call, outputs: list[torch.Tensor]) -> None:
        """Notes the activations and weights to which a call has written without returning them."""
        before = held.inputs
        for name, tensor in real.inputs.items():
            is_returned = any(is_strided(each) and each.data_ptr() == tensor.data_ptr() for each in outputs)
            if tensor.requires_grad and not is_returned and checksum(tensor) != checksum(before[name]):
                held.read_again |= {name} if isinstance(tensor, torch.nn.Parameter) else set()
                self._overwritten[id(tensor)] = tensor, held, name

    def _judge(self, kernel: str, likeness: object, call: Call) -> None:
        name = kernel_name(kernel)
        if {kernel, name} & self._wrong:
            return
        checks = KernelChecks(call, self.criteria, self._enter, sweeps=(name, likeness) not in self._swept)
        self._swept.add((name, likeness))
        verdict = checks.run_all()
        row = SiteRow(change=kernel, status="", inputs=shapes_of(call), against=checks.against)
        if verdict.status.is_wrong:
            row |= {"check": checks.judged.check or "", "configs": checks.configs}
            row["defined_at"] = checks.kernel.place(verdict.status == Status.WRONG_GRADIENT)
            if isinstance(checks.kernel, TorchOp):
                row |= {"backend": checks.kernel.backend, "cures": [each.context for each in checks.cures]}
                self._wrong.add(name)
            self.found(row, verdict, checks)
        is_fatal = verdict.cause == Cause.DEVICE_FAULT
        verdict = not_judged(f"it fails when it is run again: {verdict.detail}") if is_fatal else verdict
        # A pass of a call with no backward pass says less than any verdict on one with it.
        self._report(row, verdict, (call.backward, verdict.status == Status.PASS, checks.against != PROPERTIES))
        if is_fatal:
            raise StopRun  # every later call would fail too

    def found(self, row: SiteRow, verdict: Verdict, checks: KernelChecks) -> None:
        """Is told of each call that fails a check."""

    def _after_step(self, kernel: str, optimizer: Any, is_fused: bool, _: Any) -> None:
        with self.aside():
            (updates := self._updates[optimizer]).after_step(optimizer)
        if is_fused and not updates.errors:
            return
        kind, error = min(updates.errors.items(), key=lambda each: each[1], default=(type(optimizer), math.inf))
        row, plain = SiteRow(change=kernel, status="", against=REFERENCE), f"torch.optim.{kind.__name__}"
        if error <= limits.UPDATE_ERROR and updates.is_telling:
            verdict = Verdict(Status.PASS, f"its updates are those of {plain}")
        elif error > limits.GROSS_ERROR and is_fused:
            detail = f"with fused=True, its update is {error:.0%} off that of {plain} without"
            verdict, row["check"] = Verdict(Status.WRONG_RESULT, detail, "wrong_result: values: reference"), "reference"
        else:
            verdict = not_judged("none of torch's optimizers makes the same updates with these hyperparameters")
        self._report(row, verdict, ())

    def _after_model(self, model: torch.nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not self._has_new_layers or output is None:
            return
        self._has_new_layers, parts = False, set(modules_of(model))
        layers = {name: each for name, each in self._layers.items() if each.module in parts}
        with self.aside():
            call = Call.met(torch.nn.Module.__call__, torch.nn.Module.__call__, (model, *args), kwargs, False)
            try:
                harm = measure_harm(call, layers, partial(self._enter, "run"))
            except Exception as error:
                why = f"the model fails with its unquantised weights: {users_failure(error).detail}"
                for name in layers:
                    self._report(SiteRow(change=name, status=""), not_judged(why), ())
                return
        self.reporter.send(Progress("quantised", Verdict(Status.PASS, quantised=harm)))
        for layer in harm["layers"]:
            row = SiteRow(change=layer["id"], status="", against=ORIGINAL)
            detail = (
                f"quantising it alone moves its output by {layer['error']:.1%}, and the model's by {layer['harm']:.1%}"
            )
            verdict = Verdict(Status.PASS, detail)
            if layer["error"] > limits.USUAL_QUANTISED_ERROR:
                verdict = not_judged(f"{detail}, which is more than rounding to four bits would cause")
            if layer["id"] in harm["leave"]:
                row["check"], signature = Check.REFERENCE, "wrong_result: values: quantised"
                verdict = Verdict(Status.WRONG_RESULT, f"it stands out from the other layers: {detail}", signature)
            self._report(row, verdict, ())

    def _report(self, row: SiteRow, verdict: Verdict, rank: tuple[bool, ...]) -> None:
        """Reports a site's row, which shows its failure or else the call that says the most of it."""
        kernel, rank = row["change"], (verdict.status.failed, *rank)
        calls = self._rows.get(kernel, row).get("calls", 0) + 1
        if rank >= self._ranks.get(kernel, rank):
            self._rows[kernel], self._ranks[kernel] = with_outcome(row, verdict), rank
        self._rows[kernel]["calls"] = calls
        self._wrong |= {kernel} if verdict.status.failed else set()
        self.reporter.send(Progress(kernel, Verdict(Status.PASS, sites=[self._rows[kernel]])))

    def _enter(self, phase: str) -> None:
        """Starts the clock anew now and then, since the limit is for the workload and not for all its checks."""
        if (now := time.monotonic()) - self._last_sign > _SECONDS_BETWEEN_SIGNS_OF_LIFE:
            self._last_sign = now
            self.reporter.restart_clock()


def _likeness(args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Returns what two calls must share to count as one: their tensors' shapes, layouts and types, and switches."""

    def of(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return is_strided(local(value)) and (value.shape, value.stride(), value.dtype, value.requires_grad)
        return value if isinstance(value, bool | int | str | torch.dtype) else None

    return (*map(of, args), *map(of, kwargs.values()))
