"""The workloads that are more than one call of a model: a training run, a generation and a test."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from kbisect.errors import UsageError
from kbisect.execution.instance import ModelInstance
from kbisect.oracle.suites import GIVEN

_STEPS_BY_DEFAULT = 10


def run_program(
    instance: ModelInstance, call: Callable[..., Any], autocast: Callable[[], AbstractContextManager[Any]]
) -> Any:
    """`call` is the model, or its compiled form."""
    hunt, model = instance.hunt, instance.model
    if hunt.test:
        return call()
    if hunt.generate is not None:
        if not hasattr(model, "generate"):
            raise UsageError(f"generate= calls the model's generate method, and a {type(model).__name__} has none.")
        with torch.no_grad(), autocast():
            return model.generate(*instance.args, **{**instance.kwargs, **hunt.generate})
    assert hunt.optimizer is not None
    optimizer = hunt.optimizer(model)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"optimizer= must return a torch optimizer, not a {type(optimizer).__name__}.")
    for step in range(hunt.steps or _STEPS_BY_DEFAULT):
        if step:
            instance.load(GIVEN, step)
        with torch.enable_grad(), autocast():
            output = call(*instance.args, **instance.kwargs)
            loss = (hunt.loss or _own_loss)(output)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return None


def _own_loss(output: Any) -> torch.Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
        raise UsageError("optimizer= needs a loss, and the model returns none. Give one: loss=lambda output: ...")
    return loss
