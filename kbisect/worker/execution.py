"""Building a hunt's model and running it once."""

import random
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kbisect.errors import UsageError
from kbisect.hunt.declaration import Hunt
from kbisect.oracle.float64 import Float64Mode, widen
from kbisect.oracle.leaves import Leaves, checksum, dense, flatten, map_tensors
from kbisect.oracle.reference import Observed


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def wait_for_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def as_dtype(value: Any, keyword: str) -> torch.dtype | None:
    names = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64"}
    dtype = getattr(torch, names.get(value, value.removeprefix("torch.")), value) if isinstance(value, str) else value
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise UsageError(f"{keyword}= takes a floating-point type such as torch.bfloat16, not {value!r}.")
    return dtype


def check_device(device: Any) -> None:
    try:
        torch.empty(0, device=device)
    except Exception as error:
        reason = str(error).strip().splitlines()[0][:200]
        raise UsageError(
            f"The device {device!r} cannot be used: {reason}. `kbisect doctor` lists the devices."
        ) from None


def build_model(hunt: Hunt, shared: tuple[Any, ...]) -> Any:
    assert hunt.model is not None
    seed_everything(hunt.seed)
    model = hunt.model(*shared)
    if not callable(model):
        raise UsageError(f"model= must return a module or a function, not a {type(model).__name__}.")
    if isinstance(model, torch.nn.Module):
        model.train(hunt.train)
    return model


@dataclass
class Subject:
    """A built model and the arguments for one call of it."""

    hunt: Hunt
    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def build(cls, hunt: Hunt, shared: tuple[Any, ...]) -> "Subject":
        assert hunt.inputs is not None
        model, dtype = build_model(hunt, shared), as_dtype(hunt.dtype, "dtype")
        if isinstance(model, torch.nn.Module) and (hunt.device or dtype):
            torch.nn.Module.to(model, device=hunt.device, dtype=dtype)

        def place(tensor: torch.Tensor) -> torch.Tensor:
            moved = tensor.to(device=hunt.device, dtype=dtype if tensor.is_floating_point() else None)
            return moved if moved is tensor else moved.detach().requires_grad_(tensor.requires_grad)

        seed_everything(hunt.seed + 1)
        inputs = hunt.inputs(*shared)
        inputs = map_tensors(place, dict(inputs) if isinstance(inputs, Mapping) else inputs)
        if isinstance(inputs, dict):
            return cls(hunt, model, (), inputs)
        return cls(hunt, model, tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})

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
    def float_types(self) -> list[torch.dtype]:
        tensors = [leaf for leaf in (self.parameters | self.inputs).values() if isinstance(leaf, torch.Tensor)]
        return [tensor.dtype for tensor in tensors if tensor.is_floating_point()] or [torch.get_default_dtype()]

    @property
    def device_type(self) -> str:
        tensors = [leaf for leaf in (self.inputs | self.parameters).values() if isinstance(leaf, torch.Tensor)]
        return next((tensor.device.type for tensor in tensors if tensor.device.type != "cpu"), "cpu")

    @property
    def autocast_type(self) -> torch.dtype | None:
        if self.hunt.autocast is True:
            return torch.get_autocast_dtype(self.device_type)
        return as_dtype(self.hunt.autocast or None, "autocast")

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device_type, self.autocast_type) if self.hunt.autocast else nullcontext()

    def observe(
        self, call: Callable[..., Any], enter: Callable[[str], None], then: Callable[[], None] = lambda: None
    ) -> Observed:
        """Call it as the hunt says. `enter` is told each phase; `then` runs when the user's code is done."""
        weights = {name: checksum(weight) for name, weight in self.parameters.items()}
        before = weights | {name: checksum(leaf) for name, leaf in (self.inputs | self.buffers).items()}
        narrowest = max(*self.float_types, self.autocast_type or torch.float64, key=lambda kind: torch.finfo(kind).eps)
        observed = self._run(call, self.autocast(), None, enter, then)
        observed.before, observed.narrowest = before, narrowest
        if not self.hunt.outputs:
            after = self.parameters
            observed.overwritten = [
                name for name in weights if name in after and checksum(after[name]) != weights[name]
            ]
        return observed

    def observe_in_float64(self, whole: bool) -> Observed:
        """`whole` widens the weights first, for layers that check types in Python."""
        mode = Float64Mode(drawn_in=self.float_types[0])

        def wide(tensor: torch.Tensor) -> torch.Tensor:
            return widen(tensor.detach()).requires_grad_(tensor.requires_grad)

        self.args, self.kwargs = map_tensors(wide, (self.args, self.kwargs))
        for tensor in (self.buffers | (self.parameters if whole else {})).values():
            tensor.data = widen(tensor.data)
        with mode:
            observed = self._run(self.model, nullcontext(), mode, lambda _: None, lambda: None)
        observed.narrowest = mode.narrowest
        return observed

    def _run(
        self,
        call: Callable[..., Any],
        autocast: AbstractContextManager[Any],
        mode: Float64Mode | None,
        enter: Callable[[str], None],
        then: Callable[[], None],
    ) -> Observed:
        hunt = self.hunt
        sources = self._track_input_gradients() if hunt.judges_gradients else {}
        seed_everything(hunt.seed + 2)
        generators = _generator_states()
        enter("run")
        with torch.set_grad_enabled(hunt.judges_gradients), autocast:
            output = call(*self.args, **self.kwargs)
            wait_for_device()
            results = flatten(hunt.outputs(output) if hunt.outputs else output, "output")
            loss = hunt.loss(output) if hunt.loss else None
        drew = any(not torch.equal(old, new) for old, new in zip(generators, _generator_states(), strict=False))
        gradients = {}
        if hunt.judges_gradients:
            enter("backward")
            roots = (
                [loss]
                if loss is not None
                else [leaf for leaf in results.values() if getattr(leaf, "requires_grad", False)]
            )
            if not roots:
                raise RuntimeError("No output needs a gradient, so backward=True has nothing to judge.")
            cotangents = None if loss is not None else _cotangents(roots, hunt.seed)
            if mode:
                mode.in_backward = True
            torch.autograd.backward(roots, cotangents)
            wait_for_device()
            gradients = {
                f"gradient of {name}": torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
                for name, tensor in (self.parameters | sources).items()
                if tensor.requires_grad
            }
        then()
        if not hunt.outputs:
            results |= self.inputs | self.buffers
        return Observed(_settled(results), _settled(gradients), random=drew)

    def _track_input_gradients(self) -> Leaves:
        """Those that the user marked, or else every floating-point input."""
        floats = {
            name: leaf
            for name, leaf in self.inputs.items()
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
        }
        if marked := {name: leaf for name, leaf in floats.items() if leaf.requires_grad}:
            for leaf in marked.values():
                leaf.retain_grad()
            return marked
        wanted = {id(leaf.requires_grad_()) for leaf in floats.values()}

        def stand_in(tensor: torch.Tensor) -> torch.Tensor:
            # Autograd forbids a write to a leaf, and the model may write to its input. A clone would lose odd strides.
            return tensor.clone() if id(tensor) in wanted and tensor.is_contiguous() else tensor

        with torch.enable_grad():
            self.args, self.kwargs = map_tensors(stand_in, (self.args, self.kwargs))
        return floats


def _settled(leaves: Leaves) -> Leaves:
    return {name: dense(leaf) if isinstance(leaf, torch.Tensor) else leaf for name, leaf in leaves.items()}


def _generator_states() -> list[torch.Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


def _cotangents(roots: list[torch.Tensor], seed: int) -> list[torch.Tensor]:
    """Random, since a plain sum hides faults, and exact in every floating-point type."""
    cotangents = []
    for index, root in enumerate(roots):
        generator = torch.Generator(root.device).manual_seed(seed + 3 + index)
        steps = torch.randint(-127, 128, root.shape, generator=generator, device=root.device, dtype=torch.int16)
        cotangents.append(steps.to(root.dtype) / 64)
    return cotangents
