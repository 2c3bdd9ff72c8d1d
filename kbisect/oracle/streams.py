"""Exposing a kernel that leaves the current stream, which passes as long as the device is otherwise idle.

Each of these wraps a call. The inputs are written and the outputs read in the order of the current stream, as they
would be in a real model.
"""

from collections.abc import Callable
from typing import Any

import torch

from kbisect.oracle.leaves import flatten, map_tensors
from kbisect.oracle.observed import is_inexact

Call = Callable[..., Any]
_DELAY_CYCLES = 100_000_000


def with_late_inputs(call: Call) -> Call:
    """A stream that does not wait for the current one reads NaN."""

    def delayed(*args: Any, **kwargs: Any) -> Any:
        tensors = [leaf.detach() for leaf in flatten((args, kwargs), "").values() if is_inexact(leaf) and leaf.is_cuda]
        inputs = [(tensor, tensor.clone()) for tensor in tensors if tensor.is_contiguous()]
        for tensor, _ in inputs:
            tensor.fill_(torch.nan)
        torch.cuda.synchronize()
        torch.cuda._sleep(_DELAY_CYCLES)
        while inputs:
            torch.Tensor.copy_(*inputs.pop())
        return map_tensors(torch.clone, call(*args, **kwargs))

    return delayed


def with_late_side_streams(call: Call) -> Call:
    """If the current stream does not wait for another one, the outputs are read before that has written them."""

    def delayed(*args: Any, **kwargs: Any) -> Any:
        current, switch, held_up = torch.cuda.current_stream(), torch.cuda.set_stream, set()

        def set_stream(stream: torch.cuda.Stream) -> None:
            switch(stream)
            if stream != current and stream not in held_up and not torch.cuda.is_current_stream_capturing():
                held_up.add(stream)
                torch.cuda._sleep(_DELAY_CYCLES)

        torch.cuda.set_stream = set_stream
        try:
            return map_tensors(torch.clone, call(*args, **kwargs))
        finally:
            torch.cuda.set_stream = switch

    return delayed


PROBES = {"late inputs": with_late_inputs, "late side streams": with_late_side_streams}
