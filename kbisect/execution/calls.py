"""One call of a swapped function, and the oracle's verdict on the replacement for that call alone."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from kbisect.execution.instance import ModelInstance
from kbisect.execution.judging import judged
from kbisect.execution.observing import Enter, generator_states, observe, observe_in_float64
from kbisect.instrument.errors import chain_of
from kbisect.model.declaration import Hunt
from kbisect.model.failures import verdict_of
from kbisect.model.trial import SIDE_EFFECT, Status, Verdict
from kbisect.oracle.layouts import deep_copy, exact_copy
from kbisect.oracle.leaves import Leaves
from kbisect.oracle.observed import Observed, is_inexact
from kbisect.oracle.reference import Reference
from kbisect.oracle.rules import Criteria


@dataclass
class _CallInstance(ModelInstance):
    generators: list[torch.Tensor] = field(default_factory=list)

    def seed_call(self) -> None:
        random.seed(0)
        np.random.seed(0)
        set_generators(self.generators)


def set_generators(states: list[torch.Tensor]) -> None:
    for put, state in zip((torch.set_rng_state, torch.cuda.set_rng_state), states, strict=False):
        put(state)


@dataclass
class Call:
    original: Callable[..., Any]
    replacement: Callable[..., Any]
    module: torch.nn.Module | None  # the first argument, if that is one
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    generators: list[torch.Tensor] = field(default_factory=generator_states)
    backward: bool = False
    autocast: torch.dtype | None = None
    picks: dict[str, Any] = field(default_factory=dict)  # the hunt's outputs= and loss=, if this is the whole model

    @property
    def tensors(self) -> Leaves:
        instance = self._subject(self.args, self.kwargs)
        leaves = instance.inputs | instance.parameters | instance.buffers
        return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}

    @property
    def device_type(self) -> str:
        return self._subject(self.args, self.kwargs).device_type

    def bound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function if self.module is None else partial(function, self.module)

    def expected(self) -> Reference:
        return Reference(self.observe(self.original))

    def calibrate(self, reference: Reference) -> None:
        for whole in (False, True):
            with suppress(Exception), self.copy() as instance:
                reference.calibrate(observe_in_float64(instance, whole, self.bound(self.original)))
                return

    def observe(self, function: Callable[..., Any]) -> Observed:
        with self.copy() as instance:
            return observe(instance, self.bound(function))

    def judge(self, criteria: Criteria, enter: Enter = lambda _: None, must_be_finite: bool = False) -> Verdict:
        enter("reference")
        try:
            reference = self.expected()
        except Exception as error:
            return _unjudged(f"the original fails on a copy of its arguments: {verdict_of(chain_of(error)).detail}")
        if must_be_finite and reference.observed.finite_share < 1:
            return _unjudged("the original's result is not finite")
        enter("run")
        try:
            observed = self.observe(self.replacement)
        except Exception as error:
            return verdict_of(chain_of(error))
        enter("reference")
        if reference.judge(observed, criteria).margin == 0:
            return Verdict(Status.PASS, margin=0.0)
        if criteria.is_calibrated:
            self.calibrate(reference)
        verdict = _essentials_first(reference, observed, criteria)
        del observed
        if verdict.status.failed and reference.judge(self.observe(self.original), criteria).status.failed:
            return _unjudged("the original gives another result each time")
        return verdict

    @contextmanager
    def copy(self) -> Iterator[ModelInstance]:
        """The arguments anew. Afterwards the module and the random generators are as they were."""
        loose = [each for each in (*self.args, *self.kwargs.values()) if isinstance(each, torch.Tensor)]
        known: dict[int, Any] = {id(each): _argument(each) for each in loose}  # a Parameter would copy itself
        modules = [
            each for each in (self.module, *self.args, *self.kwargs.values()) if isinstance(each, torch.nn.Module)
        ]
        known |= {id(part): part for module in modules for part in module.modules()}
        instance = self._subject(*deep_copy((self.args, self.kwargs), _argument, known))
        with ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            stack.callback(set_generators, generator_states())
            for module in modules:
                stack.enter_context(_left_as_it_was(module))
            stack.enter_context(torch.autocast(instance.device_type, enabled=False))
            if self.backward:  # out of the reach of a checkpoint round the caller
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
            yield instance

    def _subject(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelInstance:
        rules = Hunt(lambda: self.module, lambda: args, backward=self.backward, autocast=self.autocast, **self.picks)
        return _CallInstance(rules, (), self.module, args, kwargs, marks_its_gradients=True, generators=self.generators)


def _argument(tensor: torch.Tensor) -> torch.Tensor:
    return exact_copy(tensor).requires_grad_(tensor.requires_grad)


@contextmanager
def _left_as_it_was(module: torch.nn.Module) -> Iterator[None]:
    tables: list[dict[str, Any]] = [
        table for part in module.modules() for table in (vars(part), part._parameters, part._buffers)
    ]
    contents = [dict(table) for table in tables]
    buffers = [(buffer, buffer.data) for buffer in module.buffers()]
    weights = [(weight, weight.data, weight.grad) for weight in module.parameters()]
    for buffer, data in buffers:
        buffer.data = exact_copy(data)
    for weight, _, _ in weights:
        weight.grad = None
    try:
        yield
    finally:
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)
        for buffer, data in buffers:
            buffer.data = data
        for weight, data, gradient in weights:
            weight.grad, weight.data = None, data
            weight.grad = gradient


def _unjudged(reason: str) -> Verdict:
    return Verdict(Status.INVALID, reason, "invalid: no reference")


def _essentials_first(reference: Reference, observed: Observed, criteria: Criteria) -> Verdict:
    """A wrong value is wrong anywhere. Whether the rest matters, only the model can say."""
    expected, results = reference.observed.results, dict(observed.results)
    has_output = any(name in observed.outputs for name in reference.observed.outputs)
    for name, leaf in expected.items():
        if name.startswith("input") or (has_output and not isinstance(results.get(name), torch.Tensor)):
            results[name] = leaf
        elif is_inexact(leaf) and is_inexact(results.get(name)):
            results[name] = results[name].to(leaf.dtype)
    results = {name: leaf for name, leaf in results.items() if name in expected or not has_output}
    essentials = judged(reference, replace(observed, results=results, overwritten=[], subclassed=[]), criteria)
    if essentials.status != Status.PASS or (whole := reference.judge(observed, criteria)).status == Status.PASS:
        return essentials
    return replace(whole, signature=SIDE_EFFECT, margin=essentials.margin)
