"""Quantised layers, which are lossy by design: how much harm each does to the model's output, and which stand out."""

import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from kbisect.execution.calls import Call
from kbisect.instrument.patches import patch
from kbisect.model.trial import Quantised, QuantisedLayer
from kbisect.oracle import limits
from kbisect.oracle.layouts import is_strided
from kbisect.oracle.leaves import named_tensors


class FormerWeights:
    """Keeps, on the CPU, each weight whose place a tensor subclass takes."""

    def __init__(self) -> None:
        self._by_module: Any = WeakIdKeyDictionary()
        register_module_parameter_registration_hook(self._keep)

    def of(self, module: nn.Module) -> dict[str, torch.Tensor]:
        return dict(self._by_module.get(module, {}))

    def _keep(self, module: nn.Module, name: str, new: torch.Tensor | None) -> None:
        old = module._parameters.get(name)
        if old is not None and new is not None and is_strided(old) and not (is_strided(new) or old.is_meta):
            self._by_module.setdefault(module, {})[name] = old.detach().cpu()


@dataclass
class Layer:
    """A quantised module, with its weights as they were or the module that it was made from."""

    module: nn.Module
    weights: dict[str, torch.Tensor]
    predecessor: nn.Module | None

    @contextmanager
    def unquantised(self, device: torch.device) -> Iterator[None]:
        with ExitStack() as stack:
            if self.predecessor is not None:
                stack.enter_context(patch(self.module, "forward", self.predecessor.to(device).forward))
            stack.callback(self.module._parameters.update, dict(self.module._parameters))
            for name, weight in self.weights.items():
                self.weights[name] = weight.to(self.module.get_parameter(name).device)
            self.module._parameters.update(self.weights)  # type: ignore[arg-type]
            yield


def measure_harm(call: Call, layers: dict[str, Layer], progress: Callable[[], object]) -> Quantised:
    """Runs a model's call with each layer alone quantised, and holds its output against that with none."""
    device, errors = next(iter(call.tensors.values())).device, dict.fromkeys(layers, 0.0)

    def output_with(quantised: Iterable[str]) -> torch.Tensor:
        progress()
        with ExitStack() as stack:
            for name in layers.keys() - quantised:
                stack.enter_context(layers[name].unquantised(device))
            return _largest(call.outputs(call.replacement))

    def harm_of(name: str) -> float:
        def note_error(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            with layers[name].unquantised(device):
                exact = module.forward(*args, **kwargs)
            errors[name] = max(errors[name], _error(*(_largest(named_tensors(each, "")) for each in (output, exact))))

        with layers[name].module.register_forward_hook(note_error, with_kwargs=True):
            return _error(output_with([name]), expected)

    expected = output_with([])
    harms = {name: harm_of(name) for name in layers}
    rows = [QuantisedLayer(id=name, error=errors[name], harm=harms[name]) for name in layers]
    rows.sort(key=lambda row: -row["harm"])
    leave = [row["id"] for row in rows if stands_out(row, rows)]
    harm = _error(output_with(layers), expected)
    without = _error(output_with(layers.keys() - leave), expected) if leave else harm
    return Quantised(layers=rows, harm=harm, leave=leave, harm_without=without)


def stands_out(layer: QuantisedLayer, layers: list[QuantisedLayer]) -> bool:
    """Tells whether a layer is plainly wrong, or is both far less exact and far more harmful than the others."""
    others = [each for each in layers if each is not layer]
    if layer["error"] > limits.MOST_QUANTISED_ERROR or not others:
        return layer["error"] > limits.MOST_QUANTISED_ERROR
    role = layer["id"].rpartition(".")[2]
    peers = [each for each in others if each["id"].rpartition(".")[2] == role] or others
    error, harm = (statistics.median(each[key] for each in peers) for key in ("error", "harm"))
    usual = statistics.median(each["harm"] for each in others)
    return bool(layer["error"] > limits.STANDS_OUT * error and layer["harm"] > limits.STANDS_OUT * max(harm, usual))


def _largest(outputs: dict[str, torch.Tensor]) -> torch.Tensor:
    floats = (each for each in outputs.values() if each.is_floating_point())
    return max(floats, key=torch.Tensor.numel, default=torch.zeros(0))


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    is_value = expected.abs() < limits.MASK_SIZE**2
    difference = (actual.float() - expected.float())[is_value].nan_to_num(limits.MASK_SIZE).norm()
    return float(difference / expected[is_value].float().norm().clamp(min=1e-30))
