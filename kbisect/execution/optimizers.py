"""Optimizers that stand beside a script's own: one that steps in its place, and torch's own to hold it against."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from kbisect.execution.trouble import may_fail
from kbisect.model import quirks
from kbisect.oracle import limits
from kbisect.oracle.layouts import is_strided
from kbisect.oracle.leaves import checksum, local
from kbisect.oracle.tolerance import roundoff
from kbisect.oracle.weights import loss_scale_of, weights_of

Group = dict[str, Any]
_KINDS = ("AdamW", "Adam", "SGD", "RMSprop", "Adagrad", "Adamax", "NAdam", "RAdam", "Adadelta", "Adafactor", "Muon")
# Taken now, before a script can rebind any of them.
_TORCHS_OWN = [getattr(torch.optim, name) for name in _KINDS if hasattr(torch.optim, name)]
_NO_HYPERPARAMETERS = ("params", "fused", "foreach", "capturable", "differentiable")


def unhooked_step(kind: type[Optimizer]) -> Callable[..., Any]:
    """Returns an optimizer's own `step`, without the wrapper in which torch calls its hooks."""
    return inspect.unwrap(kind.step, stop=lambda each: not getattr(each, "hooked", False))  # type: ignore[no-any-return]


class Twin:
    """An optimizer of another class, which follows an optimizer's hyperparameters from step to step."""

    def __init__(self, kind: type[Optimizer], groups: list[Group], weights: list[list[torch.Tensor]]) -> None:
        parameters = inspect.signature(kind).parameters
        self._names = set(parameters).difference(_NO_HYPERPARAMETERS)
        own = [{"params": each, **self._settings(group)} for group, each in zip(groups, weights, strict=True)]
        self.optimizer = kind(own, **self._settings(groups[0]))

    def step(self, groups: list[Group], *args: Any, **kwargs: Any) -> Any:
        for own, group in zip(self.optimizer.param_groups, groups, strict=False):
            own.update(self._settings(group))
        return unhooked_step(type(self.optimizer))(self.optimizer, *args, **kwargs)

    def take_over(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Steps in an optimizer's place, from any state that has been loaded into it, and as a loss scaler tells it."""
        for weight, state in optimizer.state.items():
            if not self.optimizer.state[weight]:
                own = {name: _copied(each) for name, each in state.items()}
                self.optimizer.state[weight] = own | (
                    {"step": torch.tensor(float(own["step"]))} if "step" in own else {}
                )
        if _has_overflowed(optimizer):
            return None
        if (scale := loss_scale_of(optimizer)) is not None:
            for gradient in (each.grad for each in weights_of(optimizer) if each.grad is not None):
                gradient.div_(scale)
        return self.step(optimizer.param_groups, *args, **kwargs)

    def _settings(self, group: Group) -> Group:
        return {name: value for name, value in group.items() if name in self._names}


class Delegation:
    """One step of an optimizer, which may do no more than to call the steps of others."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._weights, self.has_delegated, self._has_worked = weights_of(optimizer), False, False
        self.take_back()

    def hand_on(self) -> None:
        """Takes note that another optimizer's step begins."""
        self.has_delegated, self._has_worked = True, self._has_worked or self._checksums() != self._left

    def take_back(self) -> None:
        self._left = self._checksums()

    @property
    def is_whole(self) -> bool:
        """Whether only those other steps have touched the weights and the gradients so far."""
        return self.has_delegated and not self._has_worked and self._checksums() == self._left

    def _checksums(self) -> list[str]:
        return [checksum(each) for weight in self._weights for each in (weight, weight.grad)]


class UpdateComparison:
    """Holds an optimizer's updates of a sample of its weights against those of torch's own, from step to step."""

    def __init__(self, optimizer: Optimizer, is_fused: bool) -> None:
        """`is_fused` says that this is the fused form of an optimizer of torch's, whose plain form is its twin."""
        self._is_fused, self._weights = is_fused, list(_sample_of(optimizer))
        self._groups = [place for place, each in enumerate(self._weights) if each]
        self._weights = [each for each in self._weights if each]
        self._twins: dict[type[Optimizer], Twin] = {}
        self.errors: dict[type[Optimizer], float] = {}  # the largest so far, as a share of the update, beyond rounding
        self.is_telling = False  # some update has been much larger than its rounding
        for kind in (each for each in _TORCHS_OWN if self._weights and (isinstance(optimizer, each) or not is_fused)):
            with may_fail():
                copies = [list(map(_own_copy, each)) for each in self._weights]
                self._twins[kind] = Twin(kind, [optimizer.param_groups[place] for place in self._groups], copies)
            if is_fused:
                break

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        weights = [weight for each in self._weights for weight in each]
        self._before = list(map(_own_copy, weights))
        self._settings = [dict(optimizer.param_groups[place]) for place in self._groups]
        self._gradients = None if has_closure else self._gradients_of(optimizer)
        for twin in self._twins.values() if self._is_fused else ():
            for weight, own in zip(weights, weights_of(twin.optimizer), strict=True):
                twin.optimizer.state[own] = {name: _own_copy(each) for name, each in optimizer.state[weight].items()}

    @torch.no_grad()
    def after_step(self, optimizer: Optimizer) -> None:
        if _has_overflowed(optimizer):
            return
        actual = [local(weight) for each in self._weights for weight in each]
        gradients = self._gradients or self._gradients_of(optimizer)
        if not _are_finite([*self._before, *gradients]):
            return
        for kind, twin in list(self._twins.items()):
            expected, error = weights_of(twin.optimizer), None
            for own, before, gradient in zip(expected, self._before, gradients, strict=True):
                own.copy_(before).grad = _copied(gradient)
            with may_fail():
                twin.step(self._settings)
                error = max(map(self._error, actual, expected, self._before)) if _are_finite(expected) else None
            if error is None:  # the twin itself has failed, which says nothing of the optimizer
                del self._twins[kind]
                self.errors.pop(kind, None)
                continue
            self.errors[kind] = max(error, self.errors.get(kind, 0.0))
            if error > limits.UPDATE_ERROR and not self._is_fused:
                del self._twins[kind]

    def _gradients_of(self, optimizer: Optimizer) -> list[torch.Tensor | None]:
        scale = loss_scale_of(optimizer)
        gradients = (weight.grad for each in self._weights for weight in each)
        return [None if each is None else local(each).detach() / (1 if scale is None else scale) for each in gradients]

    def _error(self, actual: torch.Tensor, expected: torch.Tensor, before: torch.Tensor) -> float:
        difference, update = (float((each.double() - expected.double()).norm()) for each in (actual, before))
        rounding = 2 * roundoff(actual.dtype) * float(expected.double().norm())
        self.is_telling |= update * limits.GROSS_ERROR > rounding
        if not difference <= rounding:  # a NaN is no match
            return (difference - rounding) / update if update and difference < float("inf") else float("inf")
        return 0.0


def _sample_of(optimizer: Optimizer) -> Iterator[list[torch.Tensor]]:
    """Yields, for each group, one weight of each shape and type, for as long as there is room."""
    room = limits.HELD_BYTES // (4 * len(_TORCHS_OWN))
    for group in optimizer.param_groups:
        kinds = {(each.shape, each.dtype): each for each in group["params"] if _is_updated_by_this_rank(each)}
        sample = []
        for weight in sorted(kinds.values(), key=torch.Tensor.numel):
            if weight.nbytes <= room and weight.is_floating_point():
                room -= weight.nbytes
                sample.append(weight)
        yield sample


def _is_updated_by_this_rank(weight: torch.Tensor) -> bool:
    """Tells whether this rank has all that goes into the update of a weight, or of its own shard of one."""
    is_dealt_alike = getattr(weight, "placements", None) == getattr(weight.grad, "placements", None)
    return is_strided(local(weight)) and weight.requires_grad and is_dealt_alike


def _are_finite(tensors: Sequence[torch.Tensor | None]) -> bool:
    return all(each is None or not is_strided(each) or bool(each.isfinite().all()) for each in tensors)


def _has_overflowed(optimizer: Optimizer) -> bool:
    """Tells whether a loss scaler has told an optimizer to skip this step."""
    return bool(getattr(optimizer, quirks.SCALER_MARK, None))


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _own_copy(value: Any) -> Any:
    """Returns a copy of this rank's shard of a tensor. Any other value is returned as it is."""
    return _copied(local(value) if isinstance(value, torch.Tensor) else value)
