"""One call of a swapped function, and the oracle's verdict on the replacement for that call alone."""

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from kbisect.execution.instance import ModelInstance, seed_everything
from kbisect.execution.lockstep import Lockstep
from kbisect.execution.observing import Enter, cotangents_for, observe
from kbisect.execution.passes import Passes
from kbisect.instrument.errors import chain_of
from kbisect.model.declaration import Hunt
from kbisect.model.failures import verdict_of
from kbisect.model.trial import SIDE_EFFECT, Status, Verdict
from kbisect.oracle.draws import Draw, judge_draws
from kbisect.oracle.following import Following
from kbisect.oracle.layouts import deep_copy, exact_copy, map_aliased
from kbisect.oracle.leaves import Leaves, flatten
from kbisect.oracle.observed import GRADIENT, Observed, generator_states, is_inexact
from kbisect.oracle.reference import Reference
from kbisect.oracle.rules import Criteria
from kbisect.oracle.tape import Recorded

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
# A call that stays within this share of the least limits is right whatever a calibration would say, and gets none.
PLAIN_MARGIN = 0.5


@dataclass
class _CallInstance(ModelInstance):
    marks_its_gradients: bool = True
    may_hold_steps: bool = False
    generators: list[torch.Tensor] = field(default_factory=list)
    seed: int = 0  # in the place of the generators' states

    def seed_call(self) -> None:
        if self.seed:
            seed_everything(self.seed)
            return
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
    left_out: frozenset[str] = frozenset()  # outputs that only one side gives, such as the logits beside a fused loss

    @classmethod
    def met(
        cls,
        original: Callable[..., Any],
        replacement: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        has_backward: bool,
    ) -> "Call":
        """As a running model makes it. `has_backward`: a backward pass may follow."""
        module = args[0] if args and isinstance(args[0], torch.nn.Module) else None
        call = cls(original, replacement, module, args[module is not None :], kwargs)
        call.backward = has_backward and torch.is_grad_enabled() and any(x.requires_grad for x in call.tensors.values())
        if any(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES)) and torch.is_autocast_enabled(call.device_type):
            call.autocast = torch.get_autocast_dtype(call.device_type)
        return call

    @property
    def tensors(self) -> Leaves:
        instance = self._subject(self.args, self.kwargs)
        leaves = instance.inputs | instance.parameters | instance.buffers
        return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}

    @property
    def names(self) -> dict[str, str]:
        """For each input, what the function calls it."""
        known: list[str] = []
        for function in (self.original, self.replacement):
            with suppress(TypeError, ValueError):
                parameters = inspect.signature(self.bound(function)).parameters.values()
                named = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
                known[: len(named)] = named
        roots = {f"input[{place}]": name for place, name in enumerate(known)} | {
            f"input.{name}": name for name in self.kwargs
        }
        return {
            leaf: name + leaf.removeprefix(root)
            for leaf in self.tensors
            for root, name in roots.items()
            if leaf == root or leaf.startswith((f"{root}.", f"{root}["))
        }

    @property
    def device_type(self) -> str:
        return self._subject(self.args, self.kwargs).device_type

    def bound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function if self.module is None else partial(function, self.module)

    def expected(self, criteria: Criteria = Criteria()) -> Recorded:  # noqa: B008
        with self._passes(self.original, criteria) as passes:
            return passes.record()

    def calibrate(self, recorded: Recorded) -> None:
        for whole in (False, True):
            with suppress(Exception):
                with self._passes(self.original) as passes:
                    passes.calibrate(recorded, whole)
                for sign in (1, -1) if recorded.tape.has_ties else ():
                    with self._passes(self.original) as passes:
                        passes.flip(recorded, sign)
                return

    def judge(
        self, criteria: Criteria, enter: Enter = lambda _: None, must_be_finite: bool = False, earlier: Any = None
    ) -> Verdict:
        """`earlier` is an output that the replacement has already given for this call. It must be right too."""
        criteria = replace(criteria, allows_autocast=True)
        enter("reference")
        try:
            recorded = self.expected(criteria)
        except Exception as error:
            return _unjudged(f"the original fails on a copy of its arguments: {verdict_of(chain_of(error)).detail}")
        if must_be_finite and recorded.observed.finite_share < 1:
            return _unjudged("the original's result is not finite")
        needs_calibration = criteria.is_calibrated
        if needs_calibration and recorded.tape.events:  # which says what is a near-tie
            self.calibrate(recorded)
            needs_calibration = False
        enter("run")
        try:
            observed = self._follow(self.replacement, recorded, criteria)
        except Exception as error:
            return verdict_of(chain_of(error))
        enter("reference")
        wanted, given = _filled(recorded.observed), _filled(observed)
        if self.backward and (unshared := frozenset(wanted ^ given)) - self.left_out and wanted & given:
            return replace(self, left_out=self.left_out | unshared).judge(criteria, enter, must_be_finite)
        if earlier is not None and not recorded.tape.events and "output" in observed.results:
            observed.results["output"] = earlier
        rough = recorded.judge(observed, replace(criteria, explains=False, at_its_least=needs_calibration))
        if rough.margin == 0 or (
            rough.status == Status.PASS and (rough.margin or 0) <= PLAIN_MARGIN and not observed.draws
        ):
            return Verdict(Status.PASS, margin=rough.margin)
        if recorded.observed.draws:
            if drawn := self.judge_draws(enter):
                return drawn
            observed.draws = recorded.observed.draws
        if needs_calibration:
            self.calibrate(recorded)
        verdict = _essentials_first(recorded, observed, criteria)
        del observed
        if (
            verdict.status.failed
            and recorded.judge(self._follow(self.original, recorded, criteria), criteria).status.failed
        ):
            return _unjudged("the original gives another result each time")
        return verdict

    @property
    def draws(self) -> bool:
        """Whether the original does."""
        with suppress(Exception), replace(self, backward=False).copy() as instance:
            return bool(observe(instance, self.bound(self.original)).draws)
        return False

    def judge_draws(self, enter: Enter) -> Verdict | None:
        """None if the replacement draws the same numbers as the original."""

        def draw(function: Callable[..., Any], seed: int) -> Draw:
            roots: Leaves = {}
            enter("run" if function is self.replacement else "reference")
            with self.copy() as instance:
                instance.seed = seed + 1
                given = {
                    GRADIENT + name: leaf.detach().clone() for name, leaf in instance.inputs.items() if is_inexact(leaf)
                }
                observed = observe(instance, partial(_noting_roots, roots, self.bound(function)))
            roots = {name: root for name, root in roots.items() if name not in self.left_out}
            cotangents = dict(zip(roots, cotangents_for(list(roots.values()), 0), strict=True))
            return Draw(observed.outputs, cotangents, observed.gradients, given, observed.narrowest, observed.draws)

        try:
            return judge_draws(partial(draw, self.original), partial(draw, self.replacement))
        except Exception as error:
            return verdict_of(chain_of(error))

    def _follow(self, function: Callable[..., Any], recorded: Recorded, criteria: Criteria) -> Observed:
        following = Following(recorded.tape, criteria)
        with self.copy() as instance:
            return following.marked(observe(instance, self.bound(function), lockstep=Lockstep(following)))

    @contextmanager
    def _passes(self, function: Callable[..., Any], criteria: Criteria = Criteria()) -> Iterator[Passes]:  # noqa: B008
        with self.copy() as instance:
            yield Passes(instance, self.bound(function), criteria)

    @contextmanager
    def copy(self) -> Iterator[_CallInstance]:
        """The arguments anew. Afterwards the module and the random generators are as they were."""
        # These first, since a Parameter would copy itself.
        loose = [each for each in (*self.args, *self.kwargs.values()) if isinstance(each, torch.Tensor)]
        known: dict[int, Any] = dict(zip(map(id, loose), map_aliased(copied_argument, loose), strict=True))
        modules = [
            each for each in (self.module, *self.args, *self.kwargs.values()) if isinstance(each, torch.nn.Module)
        ]
        known |= {id(part): part for module in modules for part in module.modules()}
        instance = self._subject(*deep_copy((self.args, self.kwargs), copied_argument, known))
        with ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            stack.callback(set_generators, generator_states())
            for module in modules:
                stack.enter_context(left_as_it_was(module))
            stack.enter_context(torch.autocast(instance.device_type, enabled=False))
            if self.backward:  # out of the reach of a checkpoint round the caller
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
            yield instance

    def _subject(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _CallInstance:
        rules = Hunt(lambda: self.module, lambda: args, backward=self.backward, autocast=self.autocast, **self.picks)
        return _CallInstance(rules, (), self.module, args, kwargs, generators=self.generators, left_out=self.left_out)


def _noting_roots(roots: Leaves, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The outputs that a backward pass starts from."""
    output = function(*args, **kwargs)
    roots |= {name: leaf for name, leaf in flatten(output, "output").items() if getattr(leaf, "requires_grad", False)}
    return output


def copied_argument(tensor: torch.Tensor) -> torch.Tensor:
    return exact_copy(tensor).requires_grad_(tensor.requires_grad)


@contextmanager
def left_as_it_was(module: torch.nn.Module) -> Iterator[None]:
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


def _is_filled(leaf: Any) -> bool:
    """An empty tensor stands in for one that was not computed, as the logits beside a fused loss are not."""
    return isinstance(leaf, torch.Tensor) and leaf.numel() > 0


def _filled(observed: Observed) -> set[str]:
    return {name for name, leaf in observed.outputs.items() if _is_filled(leaf)}


def _unjudged(reason: str) -> Verdict:
    return Verdict(Status.INVALID, reason, "invalid: no reference")


def _essentials_first(reference: Reference, observed: Observed, criteria: Criteria) -> Verdict:
    """A wrong value is wrong anywhere. Whether the rest matters, only the model can say."""
    expected, results = reference.observed.results, dict(observed.results)
    has_output = not _filled(observed).isdisjoint(reference.observed.outputs)
    for name, leaf in expected.items():
        if name.startswith("input") or (has_output and not _is_filled(results.get(name))):
            results[name] = leaf
        elif is_inexact(leaf) and is_inexact(results.get(name)):
            results[name] = results[name].to(leaf.dtype)
    results = {name: leaf for name, leaf in results.items() if name in expected or not has_output}
    essentials = reference.judge(replace(observed, results=results, overwritten=[], subclassed=[]), criteria)
    if essentials.status != Status.PASS or (whole := reference.judge(observed, criteria)).status == Status.PASS:
        return essentials
    return replace(whole, signature=SIDE_EFFECT, margin=essentials.margin)
