"""Calls that are judged after the run's own backward pass, which shows how their incoming gradients lie in memory."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kbisect.execution.calls import Call, copied_argument
from kbisect.instrument import internals
from kbisect.oracle import limits
from kbisect.oracle.layouts import changed_in_memory, is_strided, map_aliased
from kbisect.oracle.leaves import named_tensors


class PendingCalls:
    def __init__(self) -> None:
        self._waiting: list[Callable[[], object]] = []
        self._room, self._has_gradient = limits.HELD_BYTES, False

    @property
    def is_due(self) -> bool:
        """Whether a backward pass has come and gone since the first of them was made."""
        return self._has_gradient and internals.backward_task() < 0

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    @property
    def is_full(self) -> bool:
        return self._room <= 0

    def has_room_for(self, call: Call) -> bool:
        return _size(call) <= self._room

    def add(self, call: Call, output: Any, judge: Callable[[Call], object]) -> None:
        """Has `call`, a copy, judged at the next flush, with the gradients that have reached `output` by then."""
        self._room -= _size(call)
        self._waiting.append(partial(judge, call))
        for name, tensor in named_tensors(output, "output").items():
            if tensor.grad_fn is not None:
                tensor.register_hook(partial(self._note, call.incoming, name))

    def flush(self) -> None:
        waiting, self._waiting = self._waiting[::-1], []
        self._room, self._has_gradient = limits.HELD_BYTES, False
        with torch.inference_mode(False):
            while waiting:
                waiting.pop()()

    def _note(self, incoming: dict[str, Any], name: str, gradient: torch.Tensor | None) -> None:
        self._has_gradient = True
        if gradient is not None and is_strided(gradient) and name not in incoming:
            # A gradient that is zero all over, as behind a weight that starts at zero, would test nothing.
            with internals.without_function_modes():
                incoming[name] = changed_in_memory(gradient, lambda values: (values != 0) | ~values.any())


def copy_of(call: Call) -> Call:
    """Returns a call with its own copy of each tensor among its arguments, to which the run may yet write."""
    args, kwargs = map_aliased(copied_argument, (call.args, call.kwargs))
    return replace(call, args=args, kwargs=kwargs, incoming={})


def _size(call: Call) -> int:
    return sum(each.numel() * each.element_size() for each in call.inputs.values())
