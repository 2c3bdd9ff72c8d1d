"""A quick look at a small call. It can only say that all is plainly right, and leaves the rest to `Call.judge`."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from kbisect.execution.calls import PLAIN_MARGIN, Call, copied_argument, left_as_it_was, set_generators
from kbisect.execution.observing import wait_for_device
from kbisect.oracle.leaves import checksum
from kbisect.oracle.observed import Observed, generator_states
from kbisect.oracle.poison import poisoned_allocations
from kbisect.oracle.reference import Reference
from kbisect.oracle.rules import Criteria

_MOST_ELEMENTS = 1 << 20  # past this, the arithmetic costs more than the oracle's bookkeeping
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)


class Screened(NamedTuple):
    margin: float | None = None  # None unless it is plainly right
    output: torch.Tensor | None = None  # the replacement's, if nothing but its values are in doubt


def screen(call: Call, criteria: Criteria, before_the_replacement: Callable[[], object]) -> Screened:
    """Raises what the replacement raises."""
    tensors = [each for each in (*call.args, *call.kwargs.values()) if not isinstance(each, _CONSTANTS)]
    if call.backward or call.picks or not all(map(_is_plain, tensors)):
        return Screened()
    if len({each.untyped_storage().data_ptr() for each in tensors}) < len(tensors):
        return Screened()
    weights = list(call.module.parameters()) if call.module is not None else []
    sums = list(map(checksum, weights))
    try:
        expected, state = _run(call, call.original)
    except Exception:
        return Screened()
    if not _is_plain(expected) or _has_drawn(call):
        return Screened()
    before_the_replacement()
    with poisoned_allocations(sum(each.nbytes for each in tensors)):
        actual, own_state = _run(call, call.replacement)
    is_alike = len(state) == len(own_state) and all(map(_is_equal, state, own_state))
    if _has_drawn(call) or not (is_alike and _is_plain(actual) and sums == list(map(checksum, weights))):
        return Screened()
    least = replace(criteria, at_its_least=True, explains=False)
    difference = Reference(Observed({})).difference("output", actual, expected, least, missed_a_tie=False)
    return Screened(difference.margin) if difference.margin <= PLAIN_MARGIN else Screened(output=actual)


def _run(call: Call, function: Callable[..., Any]) -> tuple[Any, list[torch.Tensor]]:
    """The output, and the inputs and buffers as the call left them."""
    args, kwargs = list(map(_copied, call.args)), {name: _copied(each) for name, each in call.kwargs.items()}
    with torch.no_grad(), nullcontext() if call.module is None else left_as_it_was(call.module):
        output = call.bound(function)(*args, **kwargs)
        wait_for_device()
        buffers = [] if call.module is None else [each.data for each in call.module.buffers()]
    return output, [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)] + buffers


def _copied(argument: Any) -> Any:
    return copied_argument(argument) if isinstance(argument, torch.Tensor) else argument


def _is_plain(value: Any) -> bool:
    is_tensor = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return is_tensor and not (value.is_nested or value.is_quantized) and 0 < value.numel() <= _MOST_ELEMENTS


def _is_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first, second)


def _has_drawn(call: Call) -> bool:
    """And then the generators are put back."""
    if has_drawn := not all(map(torch.equal, call.generators, generator_states())):
        set_generators(call.generators)
    return has_drawn
