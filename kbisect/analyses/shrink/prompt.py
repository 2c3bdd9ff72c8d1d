"""A Python prompt at the call that fails, with its inputs, both results, and both functions ready to call."""

import bdb
import code
import pdb
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from types import FrameType, FunctionType
from typing import Any

import torch

from kbisect.changes.wrappers import bare, inside
from kbisect.execution.calls import Call
from kbisect.execution.checks import KernelChecks, judge_call
from kbisect.execution.kernels import AutogradFunction, Kernel
from kbisect.execution.observation import observe
from kbisect.model.places import real_path
from kbisect.model.trial import SIDE_EFFECT, Status, Verdict
from kbisect.oracle.leaves import GRADIENT, Observed
from kbisect.oracle.tolerance import Criteria

_NAMES = """\
  kernel, original    call either as kernel(*args, **kwargs)
  expected, actual    what the original and the kernel give{gradients}
  check(function)     judge a function of yours on this call, or with no argument the kernel
  step()              step into the kernel with pdb. There, n runs a line, p prints, and q comes back
Ctrl+D leaves. What you type here runs with your own rights, on your real files."""


class Prompt:
    def __init__(self, change: str, call: Call, criteria: Criteria) -> None:
        self._change, self._call, self._criteria = change, call, criteria

    def run(self, has_to_step: bool, is_fatal: bool) -> None:
        """Opens the prompt. With `is_fatal` the kernel may crash or hang, so it is not run until the user asks."""
        call = self._call
        inputs = {call.names.get(name, name): each for name, each in call.inputs.items()}
        lines = [f"At a call of {self._change}."]
        lines += [
            f"  {name:<19} {str(each.dtype).removeprefix('torch.')} {list(each.shape)}" for name, each in inputs.items()
        ]
        verdict = None if is_fatal else judge_call(call, self._criteria, lambda _: None)
        self._is_in_backward = bool(verdict and verdict.status == Status.WRONG_GRADIENT)
        gradients = ". Also expected_gradients and actual_gradients" if call.backward else ""
        print(
            *lines,
            _NAMES.format(gradients=gradients),
            _in_words(verdict) if verdict else "The kernel has not been run, since it crashes or hangs.",
            sep="\n",
        )
        names = self._namespace(is_fatal) | {name: each for name, each in inputs.items() if name.isidentifier()}
        names |= {"check": self.check, "step": self.step}
        with suppress(ImportError):
            import readline
            import rlcompleter

            readline.set_completer(rlcompleter.Completer(names).complete)
            readline.parse_and_bind("tab: complete")
        if has_to_step:
            self.step()
        code.interact(banner="", local=names, exitmsg="")

    def check(self, function: Callable[..., Any] | None = None) -> None:
        """Judges a function on this call as kbisect judges the kernel, and prints the verdict."""
        call = self._call
        if function is not None and isinstance(call.replacement, Kernel):
            owner = getattr(function, "__self__", function)
            is_class = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
            kernel = AutogradFunction(owner, call.replacement.is_opaque) if is_class else Kernel(function)
            call = (
                replace(call, replacement=kernel, original=kernel)
                if is_class
                else replace(self._judged, replacement=function)
            )
            verdict = judge_call(call, self._criteria, lambda _: None) if is_class else call.judge(self._criteria)
        else:
            verdict = judge_call(
                replace(call, replacement=function or call.replacement), self._criteria, lambda _: None
            )
        print(_in_words(verdict))

    def step(self) -> None:
        """Runs the call under pdb, which stops at the kernel's first line, or at that of its backward pass."""
        function = self._suspect
        if not isinstance(function, FunctionType):
            print("The kernel is not written in Python, so pdb cannot step into it.")
            return
        function.__code__ = target = function.__code__.replace(co_filename=real_path(function.__code__.co_filename))

        def await_it(frame: FrameType, event: str, argument: Any) -> Any:
            if frame.f_code is target:
                (debugger := pdb.Pdb()).set_trace(frame)
                return debugger.trace_dispatch
            return None

        try:
            with suppress(bdb.BdbQuit), torch.autograd.set_multithreading_enabled(False), self._call.copy() as instance:
                sys.settrace(await_it)
                observe(instance, self._call.bound(self._call.replacement))
        finally:
            sys.settrace(None)

    @property
    def _suspect(self) -> Any:
        kernel = self._call.replacement
        backward = self._call.backward_function() if self._is_in_backward else None
        function = inside(bare(backward or (kernel.code if isinstance(kernel, Kernel) else kernel)))
        return getattr(function, "forward", function)

    @cached_property
    def _judged(self) -> Call:
        """The call with something to be held against. For a kernel with no original, its check makes that up."""
        if self._call.check is None:
            return self._call
        (checks := KernelChecks(self._call, self._criteria)).run(self._call.check)
        return checks.judged

    def _namespace(self, is_fatal: bool) -> dict[str, Any]:
        call = self._judged
        # What the kernel's own code can see, so that a mend can be typed as it would stand in the file.
        homes = (getattr(inside(bare(each)), "__globals__", {}) for each in (self._suspect, self._call.replacement))
        names = {name: each for home in homes for name, each in home.items() if not name.startswith("__")}
        names |= {"torch": torch, "kernel": self._call.replacement, "original": call.original, "module": call.module}
        names |= {"args": call.args if call.module is None else (call.module, *call.args), "kwargs": call.kwargs}
        for label, function in {"expected": call.original, "actual": None if is_fatal else call.replacement}.items():
            observed = self._observed(function) if function else Observed({})
            names[label] = observed.outputs.get("output", observed.outputs or None)
            gradients = ((name.removeprefix(GRADIENT), each) for name, each in observed.gradients.items())
            names[f"{label}_gradients"] = {call.names.get(name, name): each for name, each in gradients}
        return names

    def _observed(self, function: Callable[..., Any]) -> Observed:
        with suppress(Exception), self._judged.copy() as instance:  # the verdict shows the exception
            return observe(instance, self._judged.bound(function))
        return Observed({})


def _in_words(verdict: Verdict) -> str:
    if verdict.status == Status.PASS or verdict.signature == SIDE_EFFECT:
        return f"Right on this call. {verdict.detail}".strip()
    return verdict.traceback or f"{verdict.status.words.capitalize()}: {verdict.detail}"
