"""What a trial was given, as opposed to what it computed: its batches, initial weights, precision and hyperparameters.

An option may alter these by design. A trial that then differs from the reference shows no fault, and cannot be judged.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kbisect.instrument.internals import uncompiled_name
from kbisect.model.quirks import is_sharded
from kbisect.model.trial import Effect
from kbisect.oracle import limits
from kbisect.oracle.layouts import is_strided
from kbisect.oracle.leaves import Leaves, Observed, is_inexact, local, narrowest
from kbisect.oracle.tape import CALL, UPDATE, EventKind
from kbisect.oracle.weights import weights_of

Settings = dict[str, float | str]
Samples = dict[str, dict[Any, float]]  # by the input's name
NORM = "clipping"  # the setting that holds the norm of an optimizer's gradients
SPREAD = ", by weight"  # ends the name of a setting that holds how many weights have each value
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
        settings[key], settings[key + SPREAD] = repr(sorted(sizes)), repr(sorted(sizes.items()))
    gradients = [local(each.grad) for each in weights_of(optimizer) if each.grad is not None]
    plain = [each for each in gradients if type(each) is torch.Tensor and each.layout == torch.strided]
    return settings | {NORM: float(torch.nn.utils.get_total_norm(plain))}


def _as_words(value: Any) -> str:
    is_number = isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1)
    return f"{float(value):.5g}" if is_number else value if isinstance(value, str) else ""


def weight_sums(model: torch.nn.Module) -> dict[str, tuple[int, float, float]]:
    """Returns each weight's count of elements, sum and sum of squares, which add up where weights are fused."""
    sums = {}
    for name, weight in model.named_parameters():
        own = local(weight).detach()
        # Two shards of one size are the same part of a weight only if it is dealt out alike.
        dealt = f" {weight.device_mesh.shape} {weight.placements}" if is_sharded(weight) else ""  # type: ignore[attr-defined]
        if is_strided(own) and own.is_floating_point() and not own.is_meta and own.untyped_storage().nbytes():
            sums[uncompiled_name(name) + dealt] = count_and_sums(own)
    return sums


def are_same_weights(first: tuple[int, float, float], second: tuple[int, float, float]) -> bool:
    return first[0] == second[0] and _are_same_sums(first[1:], second[1:])


def samples_in(inputs: Leaves) -> Samples:
    """Returns what a call's data adds to a step's: how often each whole number comes, or the sums of floats."""
    samples: Samples = {}
    for name, tensor in inputs.items():
        if is_strided(tensor) and tensor.dim() and not (tensor.requires_grad or tensor.is_complex()):
            if tensor.is_floating_point():
                samples[name] = dict(zip(("sum", "squares"), sums_of(tensor.nan_to_num(0, 0, 0)), strict=True))
            else:
                samples[name] = dict(
                    zip(*(each.tolist() for each in tensor.long().unique(return_counts=True)), strict=True)
                )
    return samples


def are_same_samples(first: list[Samples], second: list[Samples]) -> bool:
    """Tells whether two lists of calls have had the same data, in whichever order, parts and padding."""

    def totals(calls: list[Samples]) -> dict[str, Counter[Any]]:
        found: dict[str, Counter[Any]] = defaultdict(Counter)
        for name, counts in (each for call in calls for each in call.items()):
            found[name].update(counts)
        return found

    def is_same(one: Counter[Any], other: Counter[Any]) -> bool:
        if "squares" in one:
            return _are_same_sums(*((each["sum"], each["squares"]) for each in (one, other)))
        return sum(one[value] != other[value] for value in one.keys() | other.keys()) <= 1  # that one is the padding

    own, others = totals(first), totals(second)
    return bool(shared := own.keys() & others.keys()) and all(is_same(own[name], others[name]) for name in shared)


def sums_of(tensor: torch.Tensor) -> tuple[float, float]:
    return float(tensor.sum(dtype=torch.float64)), float(torch.linalg.vector_norm(tensor.float())) ** 2


def count_and_sums(weight: torch.Tensor) -> tuple[int, float, float]:
    """Returns what `are_same_weights` knows a weight by."""
    return weight.numel(), *sums_of(weight)


def _are_same_sums(first: Sequence[float], second: Sequence[float]) -> bool:
    is_near = abs(first[0] - second[0]) <= limits.SAME_SUMS * math.sqrt(max(first[1], second[1]))
    return is_near and math.isclose(first[1], second[1], rel_tol=limits.SAME_SUMS)


class Excuse(NamedTuple):
    effect: Effect
    words: str


OTHER_CLIPPING = Excuse(Effect.SETTINGS, f"it changes the optimizer's settings ({NORM})")
OTHER_BATCHES = Excuse(Effect.DATA, "it changes the batches")
OTHER_WEIGHTS = Excuse(Effect.WEIGHTS, "it changes the initial weights")


class Conditions:
    """The ways in which a trial has so far been given something else than the reference was."""

    def __init__(self, allows_precision: bool) -> None:
        self._allows_precision = allows_precision
        self._of_all: Excuse | None = None
        self._of_updates: Excuse | None = None
        self._of_draws: Excuse | None = None
        self._is_wider = False  # it computes in a finer type, which excuses nothing

    @property
    def effect(self) -> Effect | None:
        """What it has been given otherwise, although it may still agree with the reference."""
        excuse = self._of_all or self._of_updates
        return excuse.effect if excuse else Effect.SETTINGS if self._is_wider else None

    def note(self, kind: EventKind, expected: Observed, observed: Observed, is_split: bool = False) -> None:
        """Takes in an event. With `is_split`, the batches and the gradients' norm are compared elsewhere."""
        if kind == CALL and not self._of_all:
            batch = None if is_split else _other_batch(expected, observed)
            self._of_all = self._other_precision(expected, observed) or _other_weights(expected, observed) or batch
            if expected.draws != observed.draws and not is_split:
                self._of_draws = Excuse(Effect.SETTINGS, "it changes the random numbers that are drawn")
        elif kind == UPDATE:
            names = _differing(expected.settings, observed.settings)
            if names := [each for each in names if not (is_split and each.endswith(NORM))]:
                self._of_updates = Excuse(
                    Effect.SETTINGS, f"it changes the optimizer's settings ({names[0].partition(' ')[2]})"
                )

    def give(self, excuse: Excuse) -> None:
        self._of_all = self._of_all or excuse

    def excuse_for(self, kind: EventKind) -> Excuse | None:
        """Returns why an event of this kind may differ by design, or None if it may not."""
        return self._of_all or (self._of_updates if kind == UPDATE else self._of_draws)

    def _other_precision(self, expected: Observed, observed: Observed) -> Excuse | None:
        if self._allows_precision:
            return None
        outputs = (leaf.dtype for leaf in observed.outputs.values() if is_inexact(leaf))
        own, usual = narrowest(observed.narrowest, *outputs), expected.narrowest
        if own != usual and own in _PRECISIONS:
            name = _PRECISIONS[own]
        elif _differing(expected.settings, observed.settings) or narrowest(own, usual) != usual:
            name = "tf32"
        else:
            self._is_wider |= own != usual
            return None
        return Excuse(Effect.SETTINGS, f"it changes the precision (--precision {name} allows for that)")


def _other_weights(expected: Observed, observed: Observed) -> Excuse | None:
    usual, own = expected.weights, observed.weights
    pairs = [(usual[name], own[name]) for name in usual.keys() & own.keys()]
    # Weights under other names are the same if they add up alike. Further ones may be the old ones of a fused layer.
    if own and usual.keys() - own.keys():
        rests = [[one[name] for name in one.keys() - other.keys()] for one, other in ((usual, own), (own, usual))]
        if set(rests[0]) != set(rests[1]):  # one side may keep two copies of a weight, as an adapter's head does
            first, second = (tuple(sum(each[place] for each in rest) for place in range(3)) for rest in rests)
            pairs.append((first, second))  # type: ignore[arg-type]
    return None if all(are_same_weights(*each) for each in pairs) else OTHER_WEIGHTS


def _other_batch(expected: Observed, observed: Observed) -> Excuse | None:
    for name in expected.batch.keys() & observed.batch.keys():
        (shape, _, values), (usual_shape, _, usual) = (each.batch[name].partition(":") for each in (observed, expected))
        # The values of a later call's inputs come from what has been computed before it.
        if shape != usual_shape or (observed.is_new_batch and values != usual):
            return OTHER_BATCHES
    return None


def _differing(expected: Settings, observed: Settings) -> list[str]:
    def is_same(first: float | str, second: float | str) -> bool:
        if isinstance(first, float) and isinstance(second, float):
            return math.isclose(first, second, rel_tol=1e-3) or not math.isfinite(first)
        return first == second

    return sorted(name for name in expected.keys() & observed.keys() if not is_same(expected[name], observed[name]))
