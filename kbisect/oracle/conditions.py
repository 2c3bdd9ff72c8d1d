"""What a trial was given, as opposed to what it computed: its batches, its precision and its optimizer's settings.

An option may alter these by design. A trial that then differs from the reference shows no fault, and cannot be judged.
"""

import math
from typing import Any

import torch

from kbisect.oracle.leaves import Observed, is_inexact, narrowest
from kbisect.oracle.tape import CALL, UPDATE, EventKind

Settings = dict[str, float | str]
# These choose among an optimizer's implementations, which is what is on trial.
_IMPLEMENTATIONS = ("foreach", "fused", "capturable", "differentiable", "params", "param_names")
_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def precision_settings() -> Settings:
    """Returns how coarsely torch may compute in float32."""
    backends: Any = torch.backends
    owners = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)
    return {"float32": " ".join(owner.fp32_precision for owner in owners).replace("none", "ieee")}


def optimizer_settings(optimizer: torch.optim.Optimizer) -> Settings:
    """Returns an optimizer's hyperparameters before a step, and the gradients' norm, which shows any clipping."""
    settings: Settings = {}
    if type(optimizer).__module__.startswith("torch."):
        settings["class"] = type(optimizer).__name__
    for key in {key for group in optimizer.param_groups for key in group}.difference(_IMPLEMENTATIONS):
        # By the number of weights that have each value, since a change may group them otherwise.
        sizes: dict[str, int] = {}
        for group in optimizer.param_groups:
            value = group.get(key)
            words = " ".join(map(_as_words, value if isinstance(value, tuple | list) else [value]))
            sizes[words] = sizes.get(words, 0) + sum(each.numel() for each in group["params"])
        settings[key] = repr(sorted(sizes.items()))
    gradients = [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
    plain = [each for each in gradients if type(each) is torch.Tensor and each.layout == torch.strided]
    return settings | {"clipping": float(torch.nn.utils.get_total_norm(plain))}


def _as_words(value: Any) -> str:
    is_number = isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1)
    return f"{float(value):.5g}" if is_number else value if isinstance(value, str) else ""


class Conditions:
    """The ways in which a trial has so far been given something else than the reference was."""

    def __init__(self, allows_precision: bool) -> None:
        self._allows_precision = allows_precision
        self._of_all = self._of_updates = ""

    def note(self, kind: EventKind, expected: Observed, observed: Observed) -> None:
        if kind == CALL and not self._of_all:
            self._of_all = self._other_precision(expected, observed) or _other_batch(expected, observed)
        elif kind == UPDATE and (names := _differing(expected.settings, observed.settings)):
            self._of_updates = f"it changes the optimizer's settings ({names[0].partition(' ')[2]})"

    def excuse_for(self, kind: EventKind) -> str:
        """Returns why an event of this kind may differ by design, or "" if it may not."""
        return self._of_all or (self._of_updates if kind == UPDATE else "")

    def _other_precision(self, expected: Observed, observed: Observed) -> str:
        if self._allows_precision:
            return ""
        outputs = (leaf.dtype for leaf in observed.outputs.values() if is_inexact(leaf))
        own, usual = narrowest(observed.narrowest, *outputs), expected.narrowest
        if own != usual and own in _PRECISIONS:
            name = _PRECISIONS[own]
        elif _differing(expected.settings, observed.settings) or narrowest(own, usual) != usual:
            name = "tf32"
        else:
            return ""
        return f"it changes the precision (--precision {name} allows for that)"


def _other_batch(expected: Observed, observed: Observed) -> str:
    for name in expected.batch.keys() & observed.batch.keys():
        (shape, _, values), (usual_shape, _, usual) = (each.batch[name].partition(":") for each in (observed, expected))
        # The values of a later call's inputs come from what has been computed before it.
        if shape != usual_shape or (observed.is_new_batch and values != usual):
            return "it changes the batches"
    return ""


def _differing(expected: Settings, observed: Settings) -> list[str]:
    def is_same(first: float | str, second: float | str) -> bool:
        if isinstance(first, float) and isinstance(second, float):
            return math.isclose(first, second, rel_tol=1e-3) or not math.isfinite(first)
        return first == second

    return sorted(name for name in expected.keys() & observed.keys() if not is_same(expected[name], observed[name]))
