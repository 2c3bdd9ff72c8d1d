"""KernelBench's files: a problem defines `Model`, `get_inputs` and `get_init_inputs`, and a solution `ModelNew`."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from kbisect.errors import UsageError
from kbisect.execution.instance import ModelInstance
from kbisect.execution.loader import import_file
from kbisect.model.declaration import Hunt
from kbisect.oracle.parts import modules_of

_ASSUMED = {"torch": torch, "nn": nn, "F": nn.functional}


class BenchProblem:
    def __init__(self, path: Path, device: str, dtype: torch.dtype | None, seed: int) -> None:
        self.module = import_file(path, _ASSUMED)
        self.device, self.dtype, self.seed = device, dtype, seed
        for name in ("Model", "get_inputs"):
            if not hasattr(self.module, name):
                raise UsageError(f"{path} defines no {name}. A problem needs Model, get_inputs and get_init_inputs.")

    def instance(self) -> ModelInstance:
        """Builds the reference, with each module in the mode that it was built in, not in a hunt's eval mode."""
        modes: dict[nn.Module, bool] = {}

        def model() -> nn.Module:
            built = self.build(self.module.Model)
            choose_mode(built, like=built)
            modes.update((module, module.training) for module in modules_of(built))
            return built

        hunt = Hunt(model, self._inputs, device=self.device, dtype=self.dtype, seed=self.seed)
        instance = ModelInstance.build(hunt, ())
        for module, is_training in modes.items():
            module.training = is_training
        return instance

    def build(self, kind: Any) -> nn.Module:
        torch.manual_seed(self.seed)
        arguments = self.module.get_init_inputs() if hasattr(self.module, "get_init_inputs") else []
        arguments = [each.to(self.dtype) if _is_floating(each) and self.dtype else each for each in arguments]
        torch.manual_seed(self.seed)
        model: nn.Module = kind(*arguments)
        return model

    def load_solution(self, path: Path) -> Any:
        """Returns a solution's `ModelNew`. It may use the problem's names: KernelBench runs both in one namespace."""
        defined = vars(self.module).items()
        names = {name: value for name, value in defined if not name.startswith("__") and name != "ModelNew"}
        if (kind := getattr(import_file(path, names), "ModelNew", None)) is None:
            raise UsageError(f"{path} defines no ModelNew.")
        return kind

    def _inputs(self) -> Any:
        # Made on the device: drawing gigabytes on the host takes longer than everything else together.
        try:
            with torch.device(self.device):
                return tuple(self.module.get_inputs())
        except (RuntimeError, TypeError):
            return tuple(self.module.get_inputs())


def choose_mode(model: nn.Module, like: nn.Module) -> None:
    """Turns dropout off, but leaves batch norms in training mode as KernelBench does, so that they use the batch."""

    def drops(module: nn.Module) -> bool:
        rate = module.p if isinstance(module, nn.modules.dropout._DropoutNd) else getattr(module, "dropout", 0)
        return isinstance(rate, float) and rate > 0

    uses_batch = any(getattr(module, "track_running_stats", False) for module in modules_of(like))
    if not uses_batch and any(map(drops, modules_of(like))):
        model.eval()
    for module in filter(drops, modules_of(model)):
        module.training = False


def _is_floating(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
