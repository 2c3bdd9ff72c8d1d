"""Proving that a wrong float32 result comes from a kernel that rounds its inputs to a coarser type.

The size of an error proves nothing of the kind. That the result ignores the inputs' last bits does.
"""

from contextlib import suppress
from functools import partial

import torch

from kbisect.execution.passes import Passes
from kbisect.model.trial import Verdict
from kbisect.oracle.leaves import map_tensors
from kbisect.oracle.observed import Observed

# How many of a float32's last bits each ignores. No kernel ignores as many as the control.
_TF32, _BF16, _CONTROL = 12, 15, 21
_MOST_MARGIN = 1e4  # further off than bf16 rounding goes


def rounding_in_words(passes: Passes, verdict: Verdict, observed: Observed) -> str:
    instance, name = passes.instance, verdict.mismatch.get("tensor", "")
    is_widespread = verdict.mismatch.get("wrong", 0) > verdict.mismatch.get("total", 0) / 4
    could_be = verdict.mismatch.get("dtype") == "float32" and is_widespread and (verdict.margin or 0) < _MOST_MARGIN
    if not (
        could_be and name in observed.outputs and instance.hunt.is_one_call and torch.float32 in instance.input_types
    ):
        return ""
    given, usual = (instance.args, instance.kwargs), observed.outputs[name].clone()

    def ignores(bits: int) -> bool:
        instance.args, instance.kwargs = map_tensors(partial(_without_last_bits, bits), given)
        return torch.equal(passes.observe().outputs[name], usual)

    words = ""
    with suppress(Exception):
        if ignores(_TF32) and not ignores(_CONTROL):
            words = "bf16 rounding" if ignores(_BF16) else "TF32 or fp16 rounding"
    instance.args, instance.kwargs = given
    return words and f". It ignores the last bits of its inputs, which is {words}; see --precision"


def _without_last_bits(bits: int, tensor: torch.Tensor) -> torch.Tensor:
    """Whether any of them was set is kept, since that decides which way a tie rounds."""
    if tensor.dtype != torch.float32 or tensor.layout != torch.strided:
        return tensor
    whole, last = tensor.detach().view(torch.int32), (1 << bits) - 1
    return (whole & ~last | (whole & last != 0)).view(torch.float32).requires_grad_(tensor.requires_grad)
