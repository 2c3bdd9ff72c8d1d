"""KernelBench's files: a problem defines `Model`, `get_inputs` and `get_init_inputs`, and a solution `ModelNew`."""

from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from kbisect.errors import UsageError
from kbisect.execution.importing import import_file
from kbisect.model.declaration import Hunt

_ASSUMED = {"torch": torch, "nn": nn, "F": nn.functional}


class Problem:
    def __init__(self, path: Path, device: str, dtype: torch.dtype | None, seed: int) -> None:
        self.module: ModuleType = import_file(path, _ASSUMED)
        self.device, self.seed = device, seed
        for name in ("Model", "get_inputs"):
            if not hasattr(self.module, name):
                raise UsageError(f"{path} defines no {name}. A problem needs Model, get_inputs and get_init_inputs.")
        self.dtype = dtype

    def hunt(self) -> Hunt:
        return Hunt(
            lambda: self.build(self.module.Model), self._inputs, device=self.device, dtype=self.dtype, seed=self.seed
        )

    def build(self, kind: Any) -> nn.Module:
        torch.manual_seed(self.seed)
        arguments = self.module.get_init_inputs() if hasattr(self.module, "get_init_inputs") else []
        torch.manual_seed(self.seed)
        model: nn.Module = kind(*arguments)
        return model

    def load_solution(self, path: Path) -> Any:
        """KernelBench runs both files in one namespace, so a solution may use the problem's names."""
        names = {
            name: value for name, value in vars(self.module).items() if not name.startswith("__") and name != "ModelNew"
        }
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
    """KernelBench leaves models in training mode, where batch norms use the batch. But dropout has to be off."""

    def drops(module: nn.Module) -> bool:
        rate = module.p if isinstance(module, nn.modules.dropout._DropoutNd) else getattr(module, "dropout", 0)
        return isinstance(rate, float) and rate > 0

    uses_batch = any(getattr(module, "track_running_stats", False) for module in like.modules())
    model.train(uses_batch or not any(map(drops, like.modules())))
    for module in filter(drops, model.modules()):
        module.training = False


@dataclass
class WeightMap:
    """Which of the solution's weights stands for which of the reference's."""

    pairs: dict[str, str] = field(default_factory=dict)
    guessed: list[str] = field(default_factory=list)
    left_over: list[str] = field(default_factory=list)  # the reference's parameters that have no counterpart

    @property
    def notes(self) -> list[str]:
        guesses = ", ".join(f"{name} from {self.pairs[name]}" for name in self.guessed)
        return [
            *([f"Weights were matched by shape and order, which is a guess: {guesses}."] if guesses else []),
            *(
                [f"ModelNew has nothing of the shape of {', '.join(self.left_over)}, which were not carried over."]
                if self.left_over
                else []
            ),
        ]


def match_weights(reference: nn.Module, solution: nn.Module) -> WeightMap:
    weights = WeightMap()
    for kind in ("named_parameters", "named_buffers"):
        theirs, ours = dict(getattr(reference, kind)()), dict(getattr(solution, kind)())
        for name in [name for name in ours if name in theirs and ours[name].shape == theirs[name].shape]:
            weights.pairs[name] = name
            del theirs[name], ours[name]
        # The same seed often gave the same values, or the same constant. That beats the order.
        for must_equal in (True, False) if kind == "named_parameters" else (True,):
            for name, weight in list(ours.items()):
                alike = (
                    other
                    for other, tensor in theirs.items()
                    if tensor.shape == weight.shape and tensor.dtype == weight.dtype
                )
                if source := next(
                    (other for other in alike if not must_equal or torch.equal(theirs[other], weight)), None
                ):
                    weights.pairs[name] = source
                    weights.guessed.append(name)
                    del theirs[source], ours[name]
        weights.left_over += list(theirs) if kind == "named_parameters" else []
    return weights


def copy_weights(reference: nn.Module, solution: nn.Module, weights: WeightMap) -> None:
    theirs, ours = (dict(model.named_parameters()) | dict(model.named_buffers()) for model in (reference, solution))
    for name, source in weights.pairs.items():
        ours[name].detach().copy_(theirs[source])
