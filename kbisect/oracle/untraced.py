"""Keeping the oracle's own code out of the user's compiled graphs, without importing Dynamo, which takes seconds."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def untraced(function: F, with_callees: bool = True) -> F:
    """Dynamo does not start tracing in this function, nor in those that it calls."""
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if with_callees else default))
    return function
