"""A script's run as steps. It begins at the first call of a model, and can be ended after any step."""

import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from kbisect.changes.module_registry import has_weights, is_wrapper
from kbisect.execution.caught import StepLog, StepReplay
from kbisect.execution.lockstep import Lockstep
from kbisect.execution.vitals import Vitals
from kbisect.instrument import internals
from kbisect.instrument.internals import patch_traced, uncompiled, untraced
from kbisect.instrument.patches import patch, wrap
from kbisect.model.places import torch_folder
from kbisect.model.trial import UNSTABLE_REFERENCE, Status, Verdict
from kbisect.oracle.finiteness import first_not_finite
from kbisect.oracle.heads import Judge, Player, Recorder
from kbisect.oracle.leaves import Leaves, Observed, checksum, dense, generator_hash
from kbisect.oracle.parts import parameters_of
from kbisect.oracle.reference import Reference
from kbisect.oracle.tape import BACKWARD, CALL, EventKind

_DATA_LOADING = os.path.join(torch_folder(), "utils", "data")
_MOST_BACKWARDS_A_STEP, _MOST_CALLS_A_STEP = 256, 1024


@dataclass(kw_only=True)
class ScriptSteps(Lockstep):
    begin: Callable[[], None]  # at the first call
    before_call: Callable[[], None]
    models: Callable[[], list[torch.nn.Module]]
    after_step: Callable[[int], None]
    guarded: Callable[[], Any]  # a context round all that can end the run
    on_nan: Callable[[], None] | None = None  # is told of the first loss, or output where there is none, that is NaN
    must_repeat: bool = False  # this is the reference again, so its batches must be the same
    replay: StepReplay | None = None  # takes the place of the script's first step
    log: StepLog | None = None  # from which a step can be caught
    vitals: Vitals | None = None
    before_update: Callable[[], None] = lambda: None
    has_begun: bool = False
    has_drawn: bool = False
    model_calls: int = 0

    def install(self) -> None:
        """Hooks the script's steps and `torch.compile`, for the rest of the process."""
        self.held = ExitStack()
        self.held.enter_context(self.steps(None, meets_calls=True))
        compile_ = torch.compile

        @functools.wraps(compile_)
        def compile_as_a_step(model: Any = None, **options: Any) -> Any:
            if model is None:
                return functools.partial(compile_as_a_step, **options)
            compiled = compile_(model, **options)
            is_torchs_own = str(sys._getframe(1).f_globals.get("__name__")).startswith("torch.")
            return compiled if isinstance(model, torch.nn.Module | type) or is_torchs_own else self._as_a_step(compiled)

        patch_traced(torch, "compile", compile_as_a_step)
        if self.replay or self.log:
            wrap(torch.amp.GradScaler, "scale", untraced(self._scale))

    def _scale(self, usual: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        if self.replay:
            self.replay.load_scale(scaler)
        scaled = usual(scaler, outputs)
        if self.log and scaler.is_enabled():
            with self.guarded():
                self.log.scale = internals.scale_of(scaler).clone()
        return scaled

    def _as_a_step(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a compiled function whose calls count as a model's, since no module's can be seen inside it."""

        @functools.wraps(compiled)
        def step(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self.is_event(compiled):
                return compiled(*args, **kwargs)
            return self.outermost(compiled, args, kwargs)

        return untraced(step, with_callees=False)

    @untraced
    def is_event(self, called: Any) -> bool:
        if self._is_in_call or self._is_paused:
            return False
        if self.replay:  # now, since FSDP1's wrapper is about to gather the weights
            with self.guarded():
                self.replay.load_optimized_weights(self.optimizers)
        if isinstance(called, torch.nn.Module):
            # DDP's own work round the model stays as it is. A transform of the data is no part of the model.
            if is_wrapper(called) and uncompiled(called) is called:
                return False
            if not has_weights(called) and is_loading_data():
                return False
        if not self.has_begun:
            self.has_begun, self._owner = True, (os.getpid(), threading.get_ident())
            self.begin()
            self.held.enter_context(self.whole_run())
        return super().is_event(called)

    @untraced
    def outermost(self, called: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.guarded():
            is_module = isinstance(called, torch.nn.Module)
            if counts := not is_module or has_weights(called):
                self.after_step(self.steps_done)
            with self.aside(), self.paused():
                self.before_call()
                for model in [] if is_module else self.models():
                    self._know(model)
                if counts and self.replay:
                    weights = (each.device for each in (parameters_of(called) if is_module else ()))
                    args, kwargs = self.replay.call(called, args, kwargs, next(weights, "cpu"))
                if counts and self.log:
                    self.log.note_call(called, args, kwargs)
            self.model_calls += counts
            if self.head.is_wide and not is_module and not self.head.is_at(CALL):
                # It holds a backward pass, so only the calls inside it can be wide. It is met as it ends.
                with patch(self, "_call_in_float64", self._with_inner_calls(torch.nn.Module.__call__)):
                    return super().outermost(called, args, kwargs)
            before, output = generator_hash(), super().outermost(called, args, kwargs)
            self.has_drawn |= generator_hash() != before
            return output

    def _with_inner_calls(self, on_call: Any) -> Callable[..., Any]:
        def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            with (
                patch(torch.nn.Module, "__call__", on_call),
                patch(self, "_is_in_call", False),
                patch(self, "_call_in_float64", super(ScriptSteps, self)._call_in_float64),
            ):
                return function(*args, **kwargs)

        return call

    @property
    def steps_done(self) -> int:
        if not self.trains:
            return self.model_calls
        backwards = self.counts["backwards"] // (_MOST_BACKWARDS_A_STEP if self._optimizers else 1)
        return max(self.counts["updates"], backwards, self.model_calls // _MOST_CALLS_A_STEP)

    def _backward(self, *args: Any) -> None:
        with self.guarded():
            if self.vitals:
                self.vitals.note_backward(args[1])
            super()._backward(*args)

    def _grad(self, *args: Any) -> Any:
        with self.guarded():
            return super()._grad(*args)

    def _meet(self, kind: EventKind, site: int, observed: Observed) -> Any:
        is_telling = kind == (BACKWARD if self.trains else CALL)
        if self.on_nan and is_telling and first_not_finite(observed.results, counts_inf=False):
            self.on_nan()
        return super()._meet(kind, site, observed)

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.replay and optimizer in self.optimizers and not self._is_paused:
            self.replay.load_state(optimizer, self.optimizers.index(optimizer))
        return super()._before_step(optimizer, args, kwargs)

    def _meet_optimizers(self) -> None:
        with self.guarded():
            self.before_update()
            super()._meet_optimizers()

    @untraced
    def _update(self) -> None:
        if self.has_begun:
            with self.guarded():
                super()._update()
                self.replay = None
                if self.log:
                    self.log.clear()
                self.after_step(self.counts["updates"])

    def _batch(self, inputs: Leaves) -> dict[str, str]:
        """Returns each input's shape and checksum. One that needs a gradient is no data, and has only its shape."""
        if not isinstance(self.head, Recorder | Player):
            return {}
        data = {name: dense(leaf).contiguous() for name, leaf in inputs.items() if not leaf.requires_grad}
        shapes = {name: f"{tuple(leaf.shape)}:" for name, leaf in inputs.items()}
        return {name: shape + (checksum(data[name]) if name in data else "") for name, shape in shapes.items()}

    def _check_batch(self, batch: dict[str, str], reference: Reference | None) -> None:
        if not (self.must_repeat and reference and isinstance(self.head, Judge)):
            return
        # A later call's inputs may be an earlier one's results, which need not repeat bit for bit.
        if reference.observed.is_new_batch and reference.observed.batch != batch:
            reason = (
                f"The script's batches differ from run to run in spite of seeding, first at step {self.head.step}. "
                "Seed whatever orders or makes its data, or judge it by --metric or --no-compare."
            )
            self.head.part(Verdict(Status.INVALID, reason, UNSTABLE_REFERENCE))


def is_loading_data() -> bool:
    return any(each.f_code.co_filename.startswith(_DATA_LOADING) for each, _ in traceback.walk_stack(sys._getframe()))
