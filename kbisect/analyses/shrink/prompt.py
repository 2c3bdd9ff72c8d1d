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
from kbisect.model.trial import SIDE_EFFECT, Status, Verdict
from kbisect.oracle.layouts import exact_copy
from kbisect.oracle.leaves import GRADIENT, Observed, map_tensors, named_tensors
from kbisect.oracle.tolerance import Criteria

_NAMES = """\
  kernel, original    call either as kernel(*args, **kwargs)
  expected, actual    what the original and the kernel give{gradients}
  check(function)     judge a function of yours on this call, or with no argument the kernel
  step()              step into the kernel with pdb. There, n runs a line, p prints, and q comes back
Ctrl+D leaves. What you type here runs with your own rights, on your real files."""


class Prompt:
    """With `is_fatal` the kernel may crash or hang, so it is not run until the user asks."""

    def __init__(self, change: str, call: Call, criteria: Criteria, is_fatal: bool) -> None:
        self._change, self._call, self._criteria, self._is_fatal = change, call, criteria, is_fatal

    def run(self, has_to_step: bool) -> None:
        call = self._call
        inputs = {call.names.get(name, name): each for name, each in call.inputs.items()}
        lines = [f"At a call of {self._change}."]
        lines += [
            f"  {name:<19} {str(each.dtype).removeprefix('torch.')} {list(each.shape)}" for name, each in inputs.items()
        ]
        verdict = None if self._is_fatal else judge_call(call, self._criteria)
        self._is_in_backward = bool(verdict and verdict.status == Status.WRONG_GRADIENT)
        gradients = ". Also expected_gradients and actual_gradients" if call.backward else ""
        print(
            *lines,
            _NAMES.format(gradients=gradients),
            _in_words(verdict) if verdict else "The kernel has not been run, since it crashes or hangs.",
            sep="\n",
        )
        if verdict and verdict.status == Status.PASS:
            print("So it fails only inside the script. Something that ran before it, or its stream, must matter.")
        names = self._namespace() | {"check": self.check, "step": self.step}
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
        call, kernel = self._call, self._call.replacement
        owner = getattr(function, "__self__", function)
        is_class = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
        if function is None or not isinstance(kernel, Kernel):
            mend = owner.apply if is_class else function  # type: ignore[union-attr]
            verdict = judge_call(replace(call, replacement=mend or kernel), self._criteria)
        elif is_class or self._original is None:
            mend = AutogradFunction(owner) if is_class else Kernel(function)
            mend.is_opaque, mend.reference = kernel.is_opaque, kernel.reference
            verdict = KernelChecks(replace(call, replacement=mend), self._criteria).run_all()
        else:
            verdict = replace(self._judged, replacement=function).judge(self._criteria)
        print(_in_words(verdict))

    def step(self) -> None:
        """Runs the call under pdb, which stops at the kernel's first line, or at that of its backward pass."""
        function = self._suspect
        if not isinstance(function, FunctionType):
            print("The kernel is not written in Python, so pdb cannot step into it.")
            return

        def await_it(frame: FrameType, event: str, argument: Any) -> Any:
            if frame.f_code is function.__code__:
                (debugger := pdb.Pdb()).set_trace(frame)
                return debugger.trace_dispatch
            return None

        try:
            with torch.autograd.set_multithreading_enabled(False), self._call.copy() as instance:
                sys.settrace(await_it)
                observe(instance, self._call.bound(self._call.replacement))
        except (bdb.BdbQuit, KeyboardInterrupt):
            pass
        except Exception as error:
            sys.settrace(None)
            print(f"The kernel raised {error!r}. pdb is at the line that raised it.")
            with suppress(bdb.BdbQuit):
                pdb.post_mortem(error.__traceback__)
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
        if self._call.check is None or self._is_fatal:
            return self._call
        (checks := KernelChecks(self._call, self._criteria)).run(self._call.check)
        return checks.judged

    @property
    def _original(self) -> Callable[..., Any] | None:
        """What the kernel is held against, or None if its check holds it against itself."""
        original = self._judged.original
        return None if original is self._call.replacement else original

    def _namespace(self) -> dict[str, Any]:
        call = self._judged
        # What the kernel's own code can see, so that a mend can be typed as it would stand in the file.
        homes = (getattr(inside(bare(each)), "__globals__", {}) for each in (self._suspect, self._call.replacement))
        names = {name: each for home in homes for name, each in home.items() if not name.startswith("__")}
        # Copies, so that a kernel that writes to its inputs cannot change what `check` judges.
        args, kwargs = map_tensors(
            lambda each: exact_copy(each).requires_grad_(each.requires_grad), (call.args, call.kwargs)
        )
        inputs = named_tensors(args, "input") | named_tensors(kwargs, "input")
        names |= {call.names.get(name, name): each for name, each in inputs.items()}
        names |= {"torch": torch, "kernel": self._call.replacement, "original": self._original, "module": call.module}
        names |= {"args": args if call.module is None else (call.module, *args), "kwargs": kwargs}
        for label, function in {
            "expected": self._original,
            "actual": None if self._is_fatal else call.replacement,
        }.items():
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
    if verdict.signature == SIDE_EFFECT:
        return f"Its result is right, but it has a side effect that the original lacks: {verdict.detail}"
    if verdict.status == Status.PASS:
        return f"Right on this call. {verdict.detail}".strip()
    return verdict.traceback or f"{verdict.status.words.capitalize()}: {verdict.detail}"
