"""Listing the ops of one module's call, each with a sketch of its result."""

import os
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from kbisect.model.divergence import OpRow
from kbisect.model.places import is_kbisect_file, real_path, torch_folder
from kbisect.oracle import limits
from kbisect.oracle.layouts import is_strided
from kbisect.oracle.leaves import named_tensors
from kbisect.oracle.tolerance import roundoff

_MOST_OPS = 2000
_TORCH = torch_folder()


class OpList(TorchFunctionMode):
    def __init__(self, rows: list[OpRow], is_watched: Callable[[], bool]) -> None:
        super().__init__()
        self._rows, self._is_watched = rows, is_watched
        self._makers: Any = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(self._rows) >= _MOST_OPS or not self._is_watched():
            return func(*args, **(kwargs or {}))
        inputs = named_tensors((args, kwargs), "").values()
        reads, output = [self._makers[each] for each in inputs if each in self._makers], func(*args, **(kwargs or {}))
        results = (args[0],) if func is torch.Tensor.__setitem__ else output
        for result in named_tensors(results, "").values():
            if is_strided(result) and result.is_floating_point() and result.numel() and not result.is_meta:
                self._makers[result] = len(self._rows)
                self._rows.append(_row(func, result.detach(), reads))
        return output


def _row(function: Any, result: torch.Tensor, reads: list[int]) -> OpRow:
    frames = traceback.extract_stack()[::-1]
    frame = next(each for each in frames if not (each.filename.startswith(_TORCH) or is_kbisect_file(each.filename)))
    values = result.double().where(result.abs() < limits.MASK_SIZE, 0)
    sizes = [values.clamp(min=0).sum(), values.clamp(max=0).sum(), values.square().sum(), values.pow(4).sum()]
    return OpRow(
        name=getattr(function, "__name__", str(function)).strip("_"),
        source=f"{os.path.realpath(real_path(frame.filename))}:{frame.lineno}",
        text=frame.line or "",
        sketch=[result.numel(), *map(float, sizes)],
        rounding=roundoff(result.dtype),
        reads=reads,
    )
