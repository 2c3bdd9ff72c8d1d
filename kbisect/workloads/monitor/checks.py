"""Checking a real job's kernels on some of their calls, within a budget of time, and without touching the job."""

import functools
import inspect
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from kbisect.changes.module_registry import ModuleRegistry
from kbisect.changes.swaps import Function
from kbisect.changes.wrappers import OWN_PACKAGES, home_of
from kbisect.errors import OwnTrouble
from kbisect.execution.calls import Call, not_judged
from kbisect.execution.checks import KernelChecks
from kbisect.execution.kernels import AutogradFunction, CustomOp, Kernel
from kbisect.execution.pending import PendingCalls, copy_of
from kbisect.execution.references import TableReference, reference_table
from kbisect.execution.trouble import release_frames
from kbisect.execution.unsharded import Lease, on_own_shards
from kbisect.instrument import internals
from kbisect.instrument.errors import chain_of
from kbisect.instrument.internals import untraced
from kbisect.instrument.patches import Scope, patch, wrap
from kbisect.model.changes import kernel_name
from kbisect.model.failures import lacks_memory
from kbisect.model.trial import SIDE_EFFECT, Check, Status, Verdict
from kbisect.oracle import limits
from kbisect.oracle.guards import CollectiveError
from kbisect.oracle.layouts import is_strided
from kbisect.oracle.tolerance import Criteria

_MOST_LIKENESSES = 1 << 16
_STOCK = ("torch", *OWN_PACKAGES)


class Budget:
    """Decides which calls are checked: each new kind of call, and of the others the site that has waited longest."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.has_run_out = False  # a new kind of call has had to go unchecked
        self._clock, self._began = clock, clock()
        self._spent = {True: 0.0, False: 0.0}  # on new calls, and on the others
        self._seen: set[int] = set()
        self._checks = Counter[str]()  # by site
        self._fewest, self._passed_over = 0, 0

    def may_claim(self, likeness: object) -> bool:
        """Tells quickly whether a call has any chance of being checked. Most have none."""
        has_time = self._spent[False] <= limits.SAMPLED_CALLS_SHARE * (self._clock() - self._began)
        return has_time or self.is_new(likeness)

    def is_new(self, likeness: object) -> bool:
        return hash(likeness) not in self._seen

    def claim(self, site: str, likeness: object) -> bool | None:
        """Returns None if this call is not to be checked, and otherwise whether it is of a new kind."""
        elapsed = self._clock() - self._began
        if self.is_new(likeness) and len(self._seen) < _MOST_LIKENESSES:
            if self._spent[True] <= limits.FIRST_CHECKS_SECONDS + limits.NEW_CALLS_SHARE * elapsed:
                self._seen.add(hash(likeness))
                return True
            self.has_run_out = True
        self._checks[site] += 0
        if self._spent[False] > limits.SAMPLED_CALLS_SHARE * elapsed:
            return None
        # The site that has waited longest may never be called again, so it is not waited for indefinitely.
        self._passed_over += 1
        if self._checks[site] > self._fewest and self._passed_over <= 2 * len(self._checks):
            return None
        self._checks[site] += 1
        self._fewest, self._passed_over = min(self._checks.values()), 0
        return False

    @contextmanager
    def spending(self, is_new: bool) -> Iterator[None]:
        began = self._clock()
        try:
            yield
        finally:
            self._spent[is_new] += self._clock() - began


class Coverage:
    """Tells whether a site has passed a call as demanding as any that it had, however right its evaluation is.

    A call demands 0 with gradients disabled, 1 with them enabled, and 2 once it is known to have some. A kernel with no
    original goes by its name alone until a call of it is checked, since finding its site takes time.
    """

    def __init__(self) -> None:
        self._met, self._passed = Counter[str](), Counter[str]()

    def meet(self, name: str, demand: int) -> None:
        self._met[name] = max(self._met[name], demand)

    def note_pass(self, site: str, demand: int) -> None:
        self._passed |= Counter({site: demand, kernel_name(site): demand})

    def is_whole(self, site: str) -> bool:
        return all(self._passed[name] >= self._met[name] for name in (site, kernel_name(site)))


def is_capturing() -> bool:
    """Tells whether a CUDA graph is being captured, during which nothing may be read from the device."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class _Generators:
    """The states of all the generators that a call might draw from."""

    def __init__(self, call: Call) -> None:
        devices = {each.device for each in call.tensors.values() if each.is_cuda}
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._cards = {each: torch.cuda.get_rng_state(each) for each in devices}

    @property
    def states(self) -> object:
        _, keys, *others = cast(tuple[Any, ...], self._numpy)
        return (
            self._python,
            keys.tobytes(),
            others,
            [each.numpy().tobytes() for each in (self._cpu, *self._cards.values())],
        )

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        for device, state in self._cards.items():
            torch.cuda.set_rng_state(state, device)


class LiveChecks:
    """Stands at each swap, autograd function and custom op. The job always gets the kernel's own result."""

    def __init__(
        self,
        criteria: Criteria,
        registry: ModuleRegistry,
        guarded: Scope,
        aside: Scope,
        mark: Callable[[str], str],
        tell: Callable[[str, Verdict], None],
        is_exempt: Callable[[str], bool],
    ) -> None:
        """`mark` is given the kernel that is running, and returns the one that was.

        `tell` is given a site, and a verdict on one of its calls.
        """
        self.budget, self.coverage, self._guarded = Budget(), Coverage(), guarded
        self.thread: int | None = None  # the one whose calls are checked
        self._criteria = replace(criteria, slack=limits.SITE_SLACK)
        self._registry, self._aside, self._mark, self._tell, self._is_exempt = registry, aside, mark, tell, is_exempt
        self._is_judging, self._depth = False, 0
        self._pending: PendingCalls | None = None  # there only during the job's backward pass

    def install(self) -> None:
        apply = vars(torch.autograd.Function)["apply"].__func__

        @functools.wraps(apply)  # Dynamo knows it by its name
        def on_apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._depth or not self._is_watched(kind.__module__):
                return apply(kind, *args, **kwargs)
            return self._run(kind.__name__, partial(apply, kind), partial(self._function, kind), args, kwargs)

        def on_op(usual: Function, op: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._is_watched(home_of(op)[0]):
                return usual(op, *args, **kwargs)
            overload = internals.overload_in(op)
            return self._run(overload.name(), partial(usual, op), partial(self._op, overload), args, kwargs)

        wrap(internals.CustomOp, "__call__", untraced(on_op, with_callees=False))
        patch(torch.autograd.Function, "apply", classmethod(untraced(on_apply, with_callees=False)))

    def interpose(self, change_id: str, original: Function, replacement: Function) -> Function:
        def site(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._is_in_workload():
                return replacement(*args, **kwargs)
            if self._is_judging:
                return original(*args, **kwargs)
            return self._run(change_id, replacement, lambda: original, args, kwargs)

        return untraced(site, with_callees=False)

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        """Checks, once the job's backward pass has ended, the calls that checkpoints repeated in it.

        Under a reentrant checkpoint, no other call has gradients. A check in the midst of the pass could lose a
        gradient that another thread accumulates.
        """
        with patch(self, "_pending", pending := PendingCalls()):
            yield
        with self._guarded():
            pending.flush()

    @untraced
    def _is_watched(self, home: str) -> bool:
        """Tells whether a kernel with no original is to be checked. One inside another is covered by that."""
        return self._is_in_workload() and not (self._is_judging or self._depth or home.partition(".")[0] in _STOCK)

    @untraced
    def _is_in_workload(self) -> bool:
        """Tells whether the running code is the job's step. A GPU's backward pass has a thread of its own."""
        if self.thread is None or self._pending is None:
            return self.thread == threading.get_ident()
        return bool(internals.backward_task() >= 0)

    @partial(untraced, with_callees=False)
    def _run(self, name: str, kernel: Function, against: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        outer = self._mark(name)
        check = self._prepared(name, kernel, against, args, kwargs)
        self._depth += 1
        try:
            output = kernel(*args, **kwargs)
        except internals.EnoughRecomputed:  # this is how a checkpoint ends its second forward pass, and no failure
            self._mark(outer)
            raise
        finally:
            self._depth -= 1
        if check:
            check()
        self._mark(outer)  # after an exception the mark stays, and says where that arose
        return output

    @untraced
    def _prepared(self, name: str, kernel: Function, against: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """Copies a call that is due to be checked, and returns what checks it once the job's own call has returned."""
        given, is_grad_enabled, is_new = (*args, *kwargs.values()), torch.is_grad_enabled(), None
        try:
            is_new = self._claim(name, given, is_grad_enabled)
        except Exception:
            with self._guarded():  # which is too slow to enter at every call of every kernel
                raise
        if is_new is None:
            return None
        with self._guarded(), self.budget.spending(is_new):
            original = against()
            site = name if "@" in name else f"{name}@{self._registry.site_of(sys._getframe())}"
            self.coverage.meet(site, is_grad_enabled)
            if any(inspect.isroutine(each) or isinstance(each, partial) for each in given):
                why = "it is given a function, which may reach the job's real weights"
                self._tell(site, not_judged(why))
                return None
            try:
                own = original if isinstance(original, Kernel) else kernel
                call = copy_of(
                    Call.met(original, own, *on_own_shards(args, kwargs, lease := Lease()), has_backward=True)
                )
            except Exception as error:
                if not (isinstance(error, CollectiveError) or lacks_memory(chain_of(error))):
                    raise
                self._tell(site, not_judged(str(error)))
                return None
            self.coverage.meet(site, is_grad_enabled + call.backward)
            return partial(self._after_call, site, replace(call, generators=[], lease=lease), is_new, _Generators(call))
        return None

    def _claim(self, name: str, given: tuple[Any, ...], is_grad_enabled: bool) -> bool | None:
        """Returns None if this call is not to be checked, and otherwise whether it is of a new kind."""
        self.coverage.meet(name, is_grad_enabled)
        likeness: tuple[Any, ...] = kernel_name(name), is_grad_enabled
        for each in given:
            if type(each) is torch.Tensor and is_strided(each):
                likeness += each.shape, each.stride(), each.dtype
        if not self.budget.may_claim(likeness) or self._is_exempt(name):
            return None
        # A CUDA graph's capture must run the same ops as it would alone.
        if internals.is_transforming() or is_capturing():
            return None
        if internals.backward_task() >= 0 and not self._can_wait(likeness):
            return None
        return self.budget.claim(name, likeness)

    def _can_wait(self, likeness: object) -> bool:
        """Tells whether a call within a backward pass is one to copy, and to check after that pass."""
        if self._pending is None or not torch.is_grad_enabled():
            return False
        # The budget learns what a check costs only once it has run, so just one call is sampled at a time.
        return self._pending.is_empty or (self.budget.is_new(likeness) and not self._pending.is_full)

    @untraced
    def _after_call(self, site: str, call: Call, is_new: bool, before: _Generators) -> None:
        with self._guarded(), self.budget.spending(is_new):
            # Setting a generator would also rewind whatever another thread, such as a data loader's, draws meanwhile.
            if (now := _Generators(call)).states != before.states:
                self._tell(site, not_judged("random numbers were drawn while it ran"))
            elif self._pending is None:
                self._check(site, call, now)
            else:
                self._pending.add(call, None, partial(self._after_backward_pass, site, is_new))

    def _after_backward_pass(self, site: str, is_new: bool, call: Call) -> None:
        if not self._is_exempt(site):  # an earlier call of that pass may have been wrong
            with self.budget.spending(is_new):
                self._check(site, call, _Generators(call))

    def _check(self, site: str, call: Call, generators: _Generators) -> None:
        with patch(self, "_is_judging", True), self._aside(), torch.autograd.set_multithreading_enabled(False):
            try:
                verdict = self._judge(call)
            except (Exception, OwnTrouble) as error:
                if not lacks_memory(chain_of(error)):
                    raise
                release_frames(error)
                verdict = not_judged("there was no memory to check it")
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # NCCL, cuBLAS and Triton cannot take memory from torch's cache
        if threading.active_count() == 1:
            generators.restore()
        if verdict.status == Status.PASS:
            self.coverage.note_pass(site, 2 if call.backward else torch.is_grad_enabled())
        self._tell(site, verdict)

    def _function(self, kind: type) -> Kernel:
        kernel = AutogradFunction(kind)
        plain = reference_table().get(f"{home_of(kind)[0]}.{kind.__name__}")
        kernel.reference = plain and TableReference(plain, inspect.signature(kernel))
        return kernel

    def _op(self, overload: Any) -> Kernel:
        kernel = CustomOp.of(overload)
        kernel.is_opaque = True  # nothing has watched what it runs
        return kernel

    def _judge(self, call: Call) -> Verdict:
        if isinstance(call.replacement, Kernel):
            verdict = (checks := KernelChecks(call, self._criteria, sweeps=False)).run_all()
            if verdict.status == Status.PASS and checks.undecided == Check.GRADIENT:
                return not_judged(checks.why)
        else:
            verdict = call.judge(self._criteria)
        if verdict.signature == SIDE_EFFECT:
            return Verdict(Status.PASS, margin=verdict.margin)
        # The job's own call has shown that the kernel does not raise. A check may do so for lack of memory.
        return verdict if verdict.status.is_wrong or verdict.status == Status.PASS else not_judged(verdict.detail)
