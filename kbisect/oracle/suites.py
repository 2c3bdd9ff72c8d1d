"""Other inputs than the user's own, on which a wrong kernel is likelier to show itself."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kbisect.instrument import internals
from kbisect.instrument.patches import wrap
from kbisect.oracle.layouts import laid_like
from kbisect.oracle.leaves import flatten, is_inexact, leaves_with_paths, map_tensors

Change = Callable[[torch.Tensor], torch.Tensor]
_MOST_ODD_SHAPES = 3
_DELAY_CYCLES = 100_000_000


@dataclass(frozen=True)
class Suite:
    name: str
    seed: int = 0  # added to the hunt's
    values: Change | None = None  # of each floating-point input
    layout: Change | None = None  # of every input
    randomises_parameters: bool = False
    is_rotated: bool = False  # other values for inputs that no seed changes

    @property
    def is_advisory(self) -> bool:
        """Whether a failure is only a warning, since a kernel may well be written for one shape and layout."""
        return self.layout is not None

    def applied_to(self, inputs: Any) -> Any:
        def change(tensor: torch.Tensor) -> torch.Tensor:
            changed = tensor.detach()
            if self.values and tensor.is_floating_point():
                changed = self.values(changed)
            return (self.layout(changed) if self.layout else changed).requires_grad_(tensor.requires_grad)

        if self.is_rotated:
            first = next((leaf for _, leaf in leaves_with_paths(inputs, tensors_only=True) if leaf.numel()), None)
            return map_tensors(lambda tensor: _rotated(tensor) if tensor is first else tensor, inputs)
        return map_tensors(change, inputs) if self.values or self.layout else inputs


GIVEN = Suite("given")
SECOND_CALL = Suite("second call", seed=20)


def seeds(count: int) -> list[Suite]:
    return [GIVEN, *(Suite(f"seed {number}", seed=10 * number) for number in range(2, count + 1))]


def all_suites(sizes: list[int]) -> list[Suite]:
    """Returns every suite, for inputs whose dimensions have these sizes, from `dimension_sizes`."""
    return [
        *seeds(3),
        Suite("negated", values=torch.neg),
        Suite("shifted", values=_shifted),
        Suite("scaled up", values=lambda x: x * 100),  # past where exp overflows
        Suite("negated and scaled up", values=lambda x: x * -100),
        Suite("scaled down", values=lambda x: x / 100),  # to where an epsilon matters
        Suite("negated and scaled down", values=lambda x: x / -100),
        Suite("random parameters", randomises_parameters=True),
        Suite("other strides", layout=_strided),
        *(Suite(f"size {size} as {_odd(size)}", layout=_trimmer(size)) for size in sizes),
    ]


def dimension_sizes(inputs: Any) -> list[int]:
    shapes = [leaf.shape for leaf in flatten(inputs, "").values() if isinstance(leaf, torch.Tensor)]
    last_first = [size for shape in shapes for size in (*shape[-1:], *shape)]
    return [size for size in dict.fromkeys(last_first) if size > 3][:_MOST_ODD_SHAPES]


def _shifted(x: torch.Tensor) -> torch.Tensor:
    """Shifts values of one sign to have both, and moves centred ones off centre."""
    sample = x.reshape(-1)[: 1 << 20].float()
    sample = sample[sample.isfinite()]
    mean, spread = (float(sample.mean()), float(sample.std(correction=0))) if sample.numel() else (0.0, 0.0)
    return x - mean if abs(mean) > spread / 2 else x + 2 * spread


def _rotated(x: torch.Tensor) -> torch.Tensor:
    """Returns other values that are likely still valid: tokens stay tokens, and a number keeps its sign and shrinks."""
    moved = x.detach().roll(1, -1) if x.dim() else x.detach()
    return laid_like(moved * 0.75 if x.is_floating_point() else moved, x).requires_grad_(x.requires_grad)


def _odd(size: int) -> int:
    return size - 1 - size % 2


def _trimmer(size: int) -> Change:
    return lambda x: x[tuple(slice(_odd(size) if each == size else None) for each in x.shape)].contiguous()


def _strided(x: torch.Tensor) -> torch.Tensor:
    if x.dim() >= 2 and min(x.shape[-2:]) > 1:
        return x.mT.contiguous().mT
    return torch.stack((x, torch.zeros_like(x)), dim=-1)[..., 0]


def randomise_parameters(model: torch.nn.Module) -> None:
    """Adds noise to each weight, since a norm's first ones and zeros hide a weight or bias that is never applied."""
    statistics = [
        (name, buffer) for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))
    ]
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *statistics]:
            if tensor.is_floating_point() and tensor.numel():
                generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
                noise = torch.rand(tensor.shape, generator=generator, device=tensor.device) - 0.5
                tensor.add_(noise * (float(tensor.float().std(correction=0)) or 1.0))


def with_late_inputs(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a call so that a stream which does not wait for the current one reads NaN."""

    def delayed(*args: Any, **kwargs: Any) -> Any:
        tensors = [leaf.detach() for leaf in flatten((args, kwargs), "").values() if is_inexact(leaf) and leaf.is_cuda]
        inputs = [(tensor, tensor.clone()) for tensor in tensors if tensor.is_contiguous()]
        for tensor, _ in inputs:
            tensor.fill_(torch.nan)
        torch.cuda.synchronize()
        internals.delay_device(_DELAY_CYCLES)
        while inputs:
            torch.Tensor.copy_(*inputs.pop())
        return map_tensors(torch.clone, call(*args, **kwargs))

    return delayed


def with_late_side_streams(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a call so that its outputs are read unwritten, unless the current stream waits for the others."""

    def delayed(*args: Any, **kwargs: Any) -> Any:
        current, held_up = torch.cuda.current_stream(), set()

        def set_stream(switch: Callable[..., None], stream: torch.cuda.Stream) -> None:
            switch(stream)
            if stream != current and stream not in held_up and not torch.cuda.is_current_stream_capturing():
                held_up.add(stream)
                internals.delay_device(_DELAY_CYCLES)

        with wrap(torch.cuda, "set_stream", set_stream):
            return map_tensors(torch.clone, call(*args, **kwargs))

    return delayed


# A probe wraps a call, and writes its inputs and reads its outputs in the current stream's order, as a real model does.
PROBES = {"late inputs": with_late_inputs, "late side streams": with_late_side_streams}
