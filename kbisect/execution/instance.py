"""A hunt's model, built and placed, with the arguments for one call of it."""

import random
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from kbisect.errors import UsageError
from kbisect.instrument import internals
from kbisect.model.declaration import Hunt, takes_keyword
from kbisect.oracle.layouts import map_aliased
from kbisect.oracle.leaves import Leaves, flatten
from kbisect.oracle.suites import GIVEN, Change, Suite, randomise_parameters

_SEEDS_A_STEP = 1000


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # torch.manual_seed formats a stack for each kind of accelerator, which is a tenth of a small trial.
    has_accelerator = torch.accelerator.current_accelerator() is not None
    (torch if has_accelerator else torch.default_generator).manual_seed(seed)


def as_dtype(value: Any, keyword: str) -> torch.dtype | None:
    names = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64"}
    dtype = getattr(torch, names.get(value, value.removeprefix("torch.")), value) if isinstance(value, str) else value
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise UsageError(f"{keyword} takes a floating-point type such as bfloat16, not {value!r}.")
    return dtype


def device_in_words(device: Any) -> str:
    """Returns a device's name, with a GPU's model. It raises a `UsageError` if the device cannot be used."""
    try:
        kind = torch.empty(0, device=device).device.type
    except Exception as error:
        reason = str(error).strip().splitlines()[0][:200]
        raise UsageError(
            f"The device {device!r} cannot be used: {reason}. `kbisect doctor` lists the devices."
        ) from None
    if kind == "cuda" or (device is None and torch.cuda.is_initialized()):
        return f"{device or 'cuda'} ({torch.cuda.get_device_name(device)})"
    return str(device or "cpu")


def autocast_of(hunt: Hunt, device_type: str) -> AbstractContextManager[Any]:
    if not hunt.autocast:
        return nullcontext()
    return torch.autocast(device_type, None if hunt.autocast is True else as_dtype(hunt.autocast, "autocast="))


def build_model(hunt: Hunt, shared: tuple[Any, ...]) -> Any:
    assert hunt.model is not None
    seed_everything(hunt.seed)
    model = hunt.model(*shared)
    if not callable(model):
        raise UsageError(f"model= must return a module or a function, not a {type(model).__name__}.")
    if isinstance(model, torch.nn.Module):
        model.train(bool(hunt.train))
    return model


@dataclass
class ModelInstance:
    hunt: Hunt
    shared: tuple[Any, ...]
    model: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    inputs_are_new: bool = False
    marks_its_gradients: bool = False  # no input is judged by its gradient unless it asks for one
    may_hold_steps: bool = True  # backward passes and updates of its own
    left_out: frozenset[str] = frozenset()  # outputs that no backward pass starts from
    incoming: Leaves = field(default_factory=dict)  # by output: where its real gradient is not zero, laid out as that
    is_poisoned: bool = True  # fresh memory is filled with NaN for its runs
    _first_buffers: Leaves | None = None
    _first_weights: Leaves = field(default_factory=dict)

    @classmethod
    def build(cls, hunt: Hunt, shared: tuple[Any, ...]) -> "ModelInstance":
        model, dtype = build_model(hunt, shared), as_dtype(hunt.dtype, "dtype=")
        if isinstance(model, torch.nn.Module) and (hunt.device or dtype):
            # Module.to would make complex buffers real.
            internals.mapper_of(model)(
                lambda tensor: tensor.to(hunt.device, dtype if tensor.is_floating_point() else None)
            )
        instance = cls(hunt, shared, model)
        instance.load(GIVEN)
        return instance

    def seed_call(self) -> None:
        seed_everything(self.hunt.seed + 2)

    def prepare_for_suites(self) -> None:
        """Keeps the buffers that each suite starts from, and makes the inputs' memory safe to write to."""
        self.args, self.kwargs = map_aliased(self._owned, (self.args, self.kwargs))
        self._first_buffers = {name: buffer.clone() for name, buffer in self.buffers.items()}

    def load(self, suite: Suite, step: int = 0) -> None:
        hunt, dtype = self.hunt, as_dtype(self.hunt.dtype, "dtype=")
        assert hunt.inputs is not None

        def place(tensor: torch.Tensor) -> torch.Tensor:
            moved = tensor.to(device=hunt.device, dtype=dtype if tensor.is_floating_point() else None)
            return moved if moved is tensor else moved.detach().requires_grad_(tensor.requires_grad)

        old = list({id(tensor): tensor for tensor in self.input_tensors}.values())
        self.args, self.kwargs = (), {}
        seed_everything(hunt.seed + 1 + suite.seed + _SEEDS_A_STEP * step)
        takes_step = hunt.optimizer and takes_keyword(hunt.inputs, "step")
        inputs = hunt.inputs(*self.shared, **({"step": step} if takes_step else {}))
        if hunt.later_inputs:
            calls = [inputs, *(make(*self.shared) for make in hunt.later_inputs)]
            inputs = {f"call {number}": _plain(each) for number, each in enumerate(calls, 1)}
        inputs = map_aliased(place, _plain(inputs))
        inputs = suite.applied_to(inputs)
        if self._first_buffers is not None and not hunt.judges_gradients:
            inputs = map_aliased(lambda tensor: _at_an_old_address(tensor, old, self._owned), inputs)
        self.args, self.kwargs = _as_arguments(inputs)
        if not step:
            self._reset(suite)

    def outputs_of(self, call: Callable[..., Any]) -> list[Any]:
        """Runs each of the hunt's calls and returns their outputs. With several, `kwargs` holds each one's inputs."""
        calls = map(_as_arguments, self.kwargs.values()) if self.hunt.later_inputs else [(self.args, self.kwargs)]
        return [call(*args, **kwargs) for args, kwargs in calls]

    def _owned(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copies a tensor that `inputs` may have kept. Only a contiguous one is ever written to, and needs that."""
        if self.inputs_are_new or not tensor.is_contiguous():
            return tensor
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    def _reset(self, suite: Suite) -> None:
        first = (self._first_buffers or {}) | self._first_weights
        for name, tensor in (self.buffers | self.parameters).items():
            tensor.grad = None
            if name in first and first[name].shape == tensor.shape:
                tensor.detach().copy_(first[name])
        self._first_weights = {}
        if suite.randomises_parameters and isinstance(self.model, torch.nn.Module):
            for name, weight in self.parameters.items():
                self._first_weights[name] = weight.detach().to("cpu", copy=True)
            randomise_parameters(self.model)

    @property
    def inputs(self) -> Leaves:
        return flatten(self.args, "input") | flatten(self.kwargs, "input")

    @property
    def parameters(self) -> Leaves:
        return dict(self.model.named_parameters()) if isinstance(self.model, torch.nn.Module) else {}

    @property
    def buffers(self) -> Leaves:
        named = self.model.named_buffers() if isinstance(self.model, torch.nn.Module) else ()
        return {f"buffer {name}": buffer for name, buffer in named}

    @property
    def input_tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.inputs.values() if isinstance(leaf, torch.Tensor)]

    @property
    def float_types(self) -> list[torch.dtype]:
        tensors = [*self.parameters.values(), *self.input_tensors]
        return [tensor.dtype for tensor in tensors if tensor.is_floating_point()] or [torch.get_default_dtype()]

    @property
    def device_type(self) -> str:
        tensors = [*self.input_tensors, *self.parameters.values()]
        return next((tensor.device.type for tensor in tensors if tensor.device.type != "cpu"), "cpu")


def _plain(inputs: Any) -> Any:
    return dict(inputs) if isinstance(inputs, Mapping) else inputs


def _as_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, dict):
        return (), inputs
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


def _at_an_old_address(tensor: torch.Tensor, old: list[torch.Tensor], otherwise: Change) -> torch.Tensor:
    """Puts new values in the memory of the last suite's input, which exposes a kernel that caches by address."""
    for index, candidate in enumerate(old):
        alike = (candidate.shape, candidate.dtype, candidate.device) == (tensor.shape, tensor.dtype, tensor.device)
        if alike and candidate.is_contiguous() and tensor.is_contiguous():
            return old.pop(index).requires_grad_(False).copy_(tensor.detach()).requires_grad_(tensor.requires_grad)
    return otherwise(tensor)
