"""What the untouched model computed, and the judging of a trial's tensors against it."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kbisect.model.trial import OTHER_DRAWS, Cause, Report, Status, Verdict
from kbisect.oracle import limits, tolerance
from kbisect.oracle.compare import Difference, compare
from kbisect.oracle.leaves import (
    GRADIENT,
    Leaves,
    Observed,
    are_finite,
    at_least_float32,
    flat,
    is_inexact,
    narrowest,
    tensors_among,
)
from kbisect.oracle.tolerance import Calibrated, Criteria, Noise, Reach, Rule, Tolerance, reach_in

_KINDS_WORST_FIRST = ("structure", "shape", "dtype", "NaN", "Inf", "values", "overwrite")
_UNPAIRED = 4  # halving a tensor, however often, leaves fewer elements than this over
_BLOCKS = 64  # a sample is this many stretches, spread over the tensor


@dataclass
class ErrorProfile:
    """What calibration has learnt of each of the reference's tensors."""

    noise: dict[str, Noise] = field(default_factory=dict)
    reach: dict[str, Reach] = field(default_factory=dict)  # of near-ties
    failed: list[str] = field(default_factory=list)  # those for which float64 gave another result
    narrowest: torch.dtype = torch.float64  # of the types that the run in float64 saw the model ask for


class Reference:
    """The tensors that the reference had at one event, which a trial's are judged against."""

    def __init__(self, observed: Observed, sampled: dict[str, tuple[int, ...]] | None = None) -> None:
        self.observed, self.sampled = observed, sampled or {}  # the whole shapes of those that are samples
        self.calibration = ErrorProfile()
        self.on_calibrated: Callable[[ErrorProfile], object] = lambda _: None
        self._rules: dict[tuple[str, Criteria], Rule | None] = {}

    @staticmethod
    def portable(observed: Observed, most: int | None) -> tuple[Observed, dict[str, tuple[int, ...]]]:
        """Returns the arguments of a reference to save, in which tensors of over `most` elements are samples.

        Where `observed` asks for it, they are folded instead.
        """
        sizes = {name: leaf.numel() for name, leaf in tensors_among(observed.leaves).items()}
        # A large input that the call left alone is known by its checksum.
        untouched = {name for name in observed.before if sizes.get(name, 0) > limits.LARGE} - set(observed.overwritten)
        large = {name for name, size in sizes.items() if most and size > most} - untouched

        def smaller(name: str, leaf: torch.Tensor) -> torch.Tensor:
            if observed.folds:
                return folded(leaf, max(most or 0, sizes[name] // observed.folds + _UNPAIRED))
            return sample_of(leaf, most or 0)

        def kept(leaves: Leaves) -> Leaves:
            names = (name for name in leaves if name not in untouched)
            return {name: smaller(name, leaves[name]) if name in large else leaves[name] for name in names}

        shapes = {name: tuple(leaf.shape) for name, leaf in observed.leaves.items() if name in large}
        return replace(observed, results=kept(observed.results), gradients=kept(observed.gradients)), shapes

    @property
    def narrowest(self) -> torch.dtype:
        return narrowest(self.observed.narrowest, self.calibration.narrowest)

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self.sampled.get(name) or tuple(self.observed.leaf(name).shape)

    def has_one_like(self, name: str, tensor: torch.Tensor) -> bool:
        is_kept = name in self.observed.results or name in self.observed.gradients
        return is_kept and self.shape_of(name) == tensor.shape

    def calibrate(self, truth: Observed, rounded: Observed | None = None) -> list[str]:
        """Measures the reference against a float64 run, and returns the tensors for which that failed.

        For a large batch, `truth` and `rounded` are runs on its first rows: rounding is alike in all of them.
        """
        observed, failed = self.observed, list[str]()
        self.calibration.narrowest, self.calibration.failed = truth.narrowest, failed
        true_leaves, rounded_leaves = truth.leaves, (rounded or observed).leaves
        is_half = self.narrowest.itemsize < 4
        for name in (name for name, leaf in observed.leaves.items() if is_inexact(leaf)):
            true, leaf = true_leaves.get(name), rounded_leaves.get(name)
            true = true if rounded else self.alike(name, true)
            if not (isinstance(true, torch.Tensor) and isinstance(leaf, torch.Tensor) and true.shape == leaf.shape):
                failed.append(name)
            elif noise := tolerance.measure_noise(leaf, true, may_drown=is_half and name in observed.gradients):
                self.noise[name] = noise
            else:
                failed.append(name)
        self._calibrated()
        return failed

    def calibrate_by_nudge(self, nudged: Observed, narrowest: torch.dtype = torch.float64) -> None:
        """Takes the reference's error to be how far it moved in a run whose values were nudged by a rounding."""
        for name in self.calibrate(replace(nudged, narrowest=narrowest)):
            self.noise[name] = Noise(1.0, limits.PEAK_OVER_RMS)  # rounding alone can make it anything
        sizes = {name: tolerance.typical_size(leaf) for name, leaf in self.observed.gradients.items()}
        # The gradient of a loss, or of a few scales, says nothing of how large the terms of the others are.
        many = [size for name, size in sizes.items() if self.observed.gradients[name].numel() >= limits.FEW]
        largest = max(many or sizes.values(), default=0.0)
        for name in (name for name, size in sizes.items() if size < limits.NEGLIGIBLE * largest):
            room = limits.NEGLIGIBLE_ROOM * largest / tolerance.scale_of(self.observed.gradients[name])
            self.noise[name] = Noise(room, limits.PEAK_OVER_RMS * room)
        self._calibrated()

    @property
    def noise(self) -> dict[str, Noise]:
        return self.calibration.noise

    @property
    def is_calibrated(self) -> bool:
        return bool(self.noise or self.calibration.failed)

    def pool(self, others: list[dict[str, Noise]]) -> None:
        """Raises each tensor's noise to the largest among these like events."""
        for name, own in self.noise.items():
            alike = [own, *(other[name] for other in others if name in other)]
            self.noise[name] = own._replace(rms=max(each.rms for each in alike), peak=max(each.peak for each in alike))
        self._calibrated()

    def allow_for(self, flipped: Observed) -> None:
        """Learns how far near-ties reach, from a run in which they went the other way."""
        others = flipped.leaves
        for name, leaf in self.observed.leaves.items():
            if isinstance(leaf, torch.Tensor) and leaf.numel():
                rule = self.rule(name, leaf, Criteria())
                allowed = rule.tolerance if isinstance(rule, Calibrated) else None
                if reach := reach_in(self.alike(name, others.get(name)), leaf, allowed):
                    self.calibration.reach[name] = reach.joined(self.calibration.reach.get(name, reach))
        self._calibrated()

    def _calibrated(self) -> None:
        self._rules = {}
        self.on_calibrated(self.calibration)

    def noise_of(self, name: str) -> tuple[float, float]:
        """Returns the root mean square of a tensor's own error, and the size that this is relative to."""
        return (self.noise[name].rms, tolerance.scale_of(self.observed.leaf(name))) if name in self.noise else (0, 0)

    @property
    def whole_leaves(self) -> Leaves:
        return {name: leaf for name, leaf in self.observed.leaves.items() if name not in self.sampled}

    @property
    def has_finite_gradients(self) -> bool:
        return are_finite(self.observed.gradients.values())

    def essentials_of(self, observed: Observed) -> tuple["Reference", Observed]:
        """Returns both sides, cut to the results that they share, which must agree."""
        # On its way, a right run may leave a result out, or give it another type or shape.
        results = {
            name: own.to(leaf.dtype) if is_inexact(own) and is_inexact(leaf) else own
            for name, leaf in self.observed.results.items()
            if (own := observed.results.get(name)) is not None and own.shape == self.sampled.get(name, leaf.shape)
        }
        shared = copy.copy(self)
        shared.observed = replace(self.observed, results={name: self.observed.results[name] for name in results})
        return shared, replace(observed, results=results)

    @property
    def noisiest(self) -> float:
        """The reference's own error, in roundings of the narrowest type that it uses."""
        errors = [noise.rms for name, noise in self.noise.items() if name.startswith("output")]
        return max(errors, default=0.0) / tolerance.roundoff(self.narrowest)

    def judge(self, observed: Observed, criteria: Criteria) -> Verdict:
        verdict, reference = self._judge(observed, criteria), self.observed
        if verdict.cause == Cause.VALUES and observed.draws != reference.draws != "":
            reason = (
                "It draws its random numbers otherwise than the reference does, so their results cannot be compared. "
                "Turn the randomness off, as eval() does for dropout."
            )
            return Verdict(Status.INVALID, reason, OTHER_DRAWS)
        # An input or a buffer that the call left alone shows nothing of it.
        untouched, own = reference.before.keys() - reference.overwritten, observed.leaves
        verdict.compared = sum(
            name in own and name not in untouched and (isinstance(leaf, torch.Tensor) or leaf != "None")
            for name, leaf in reference.leaves.items()
        )
        return verdict

    def _judge(self, observed: Observed, criteria: Criteria) -> Verdict:
        reference = self.observed
        results = self._differences(observed.results, reference.results, criteria, observed)
        for name in set(observed.subclassed) - set(reference.subclassed):
            detail = f"{name} is a tensor subclass, which may not have been computed yet"
            results.append(Difference(math.inf, "structure", detail))
        for name in observed.overwritten:
            if self._must_stay(name, observed) and (name not in reference.results or criteria.inputs_may_stay):
                results.append(Difference(math.inf, "overwrite", f"the call overwrote {name}"))
        gradients = self._differences(observed.gradients, reference.gradients, criteria, observed)
        margin = max((difference.margin for difference in results + gradients), default=0.0)
        for status, differences in ((Status.WRONG_RESULT, results), (Status.WRONG_GRADIENT, gradients)):
            if wrong := [difference for difference in differences if difference.kind]:
                worst = min(wrong, key=lambda item: (_KINDS_WORST_FIRST.index(item.kind), -item.margin))
                detail = worst.detail
                if others := len(wrong) - 1:
                    detail += f" (and {others} more {'tensors' if others > 1 else 'tensor'})"
                return Verdict(status, detail, f"{status}: {worst.kind}", margin=margin, mismatch=worst.facts)
        if doubt := next((each.doubt for each in results + gradients if each.doubt), ""):
            return Verdict(Status.INVALID, doubt, "invalid: rounding")
        return Verdict(Status.PASS, margin=margin)

    def _must_stay(self, name: str, observed: Observed) -> bool:
        """Tells whether the trial must not write to this. A new buffer is its own, unless it is a renamed constant."""
        before, written = self.observed.before, self.observed.overwritten
        if name in before or not name.startswith("buffer"):
            return name not in written
        alike = {other for other in before if other.startswith("buffer") and before[other] == observed.before[name]}
        return bool(alike) and alike.isdisjoint(written)

    def absolute_errors(self, observed: Observed) -> Report:
        """Returns the largest and the mean error over all outputs, or None for each if they cannot be compared."""
        largest, total, count, has_nan, has_inf = 0.0, 0.0, 0, False, False
        for name, expected in self.observed.outputs.items():
            actual = self.alike(name, observed.results.get(name))
            if not isinstance(actual, torch.Tensor) or actual.shape != expected.shape:
                return {"max_diff": None, "mean_diff": None, "has_nan": has_nan, "has_inf": has_inf}
            for _, got, wanted in tolerance.chunk_pairs(actual, expected):
                has_nan, has_inf = has_nan or bool(got.isnan().any()), has_inf or bool(got.isinf().any())
                errors = (got - wanted).abs().masked_fill((got == wanted) | (got.isnan() & wanted.isnan()), 0).double()
                worst = float(errors.max())
                largest = worst if math.isnan(worst) else max(largest, worst)
                total, count = total + float(errors.sum()), count + errors.numel()
        return {"max_diff": largest, "mean_diff": total / max(1, count), "has_nan": has_nan, "has_inf": has_inf}

    def _differences(
        self, actual: Leaves, expected: Leaves, criteria: Criteria, observed: Observed
    ) -> list[Difference]:
        if criteria.inputs_may_stay:
            by_both = set(observed.overwritten) & set(self.observed.overwritten)
            written = {name for name in by_both if name.startswith("input")}
            expected = {name: leaf for name, leaf in expected.items() if name.startswith("output") or name in written}
        # A change may well fuse or rename a weight or a buffer, and then it says which it could not follow.
        lacking = [name for name in expected if name not in actual and not name.startswith((GRADIENT, "buffer"))]
        extra = [name for name in actual if name not in expected and name.startswith("output")]
        shared = [name for name in expected if name in actual]
        return [
            *(Difference(math.inf, "structure", f"{name} is missing") for name in lacking),
            *(Difference(math.inf, "structure", f"{name} is not in the reference") for name in extra),
            *(self.difference(name, actual[name], expected[name], criteria, observed.missed_a_tie) for name in shared),
        ]

    def difference(self, name: str, actual: Any, expected: Any, criteria: Criteria, missed_a_tie: bool) -> Difference:
        if name in self.sampled and isinstance(actual, torch.Tensor) and tuple(actual.shape) != self.sampled[name]:
            detail = f"{name} has shape {tuple(actual.shape)}; expected {self.sampled[name]}"
            return Difference(math.inf, "shape", detail)
        actual = self.alike(name, actual)
        may_be_half = criteria.allows_autocast and is_inexact(actual) and is_inexact(expected)
        if may_be_half and actual.dtype == self.observed.autocast:
            actual = actual.to(expected.dtype)
        if _is_same(actual, expected):
            return Difference(0.0)
        rule = self.rule(name, expected, criteria)
        reach = self.calibration.reach.get(name) if missed_a_tie and criteria.is_calibrated else None
        difference = compare(name, actual, expected, rule, criteria.explains and not reach)
        if reach and difference.kind:
            if getattr(actual, "shape", None) == expected.shape and actual.dtype == expected.dtype:
                actual = _mended(actual, expected, reach.unsure)
            rule = Calibrated(reach.widened(rule.tolerance)) if isinstance(rule, Calibrated) else rule
            difference = compare(name, actual, expected, rule, criteria.explains)
            if reach.leaves_nothing and (not difference.kind or (difference.kind == "shape" and reach.unsure.all())):
                doubt = (
                    f"{name} differs, but rounding could explain that: a kernel or a compiled graph chooses between "
                    "nearly equal values, as top-k does. Run in float32, or use outputs= to judge an earlier tensor."
                )
                return Difference(0.0, doubt=doubt)
        if not difference.kind and self._passes_only_as_noise(name, actual, expected, criteria):
            doubt = f"{name} differs, but a change of rounding moves the reference as far, so it cannot be judged."
            return Difference(0.0, doubt=doubt)
        part = "sums over the" if self.observed.folds else "a sample of"
        return replace(difference, detail=f"in {part} {difference.detail}") if name in self.sampled else difference

    def _passes_only_as_noise(self, name: str, actual: Any, expected: Any, criteria: Criteria) -> bool:
        """Tells whether an output differs by more than its type explains, and passes because nudges scramble it."""
        is_scrambled = name.startswith("output") and name in self.noise and self.noise[name].rms > limits.MOST_NOISE
        # A sum whose terms cancel is nothing but rounding, and a fault in it would stand far out of that.
        if not (is_scrambled and criteria.is_calibrated and expected.numel() >= limits.FEW):
            return False
        by_type = tolerance.allowance(expected, None, self.narrowest, criteria.precision, criteria.slack)
        return Calibrated(by_type).margin(actual, expected) > 1

    def rule(self, name: str, leaf: Any, criteria: Criteria) -> Rule | None:
        if (name, criteria) not in self._rules:
            self._rules[name, criteria] = self._new_rule(name, leaf, criteria)
        return self._rules[name, criteria]

    def _new_rule(self, name: str, leaf: Any, criteria: Criteria) -> Rule | None:
        if not is_inexact(leaf):
            return None
        if not criteria.is_calibrated:
            return criteria.fixed_rule(leaf)
        observed, noise = self.observed, self.noise.get(name)

        def allowance(noise: Noise | None) -> Tolerance:
            return tolerance.allowance(leaf, noise, self.narrowest, criteria.precision, criteria.slack)

        if criteria.at_its_least:
            return Calibrated(allowance(Noise(0.0, 0.0)))
        if criteria.is_repeat:
            is_rounding = noise and tolerance.is_rounding(noise, self.narrowest, name in observed.gradients)
            return Calibrated(Tolerance(*map(max, allowance(None), allowance(noise if is_rounding else None))))
        if noise and criteria.allows_autocast and observed.autocast:
            noise = tolerance.as_if_in(observed.autocast, noise)
        return Calibrated(allowance(noise))

    def alike(self, name: str, leaf: Any) -> Any:
        """Returns a leaf, sampled or folded as the reference's own was."""
        if name in self.sampled and tuple(getattr(leaf, "shape", ())) == self.sampled[name]:
            return (folded if self.observed.folds else sample_of)(leaf, self.observed.leaf(name).numel())
        return leaf

    def nearest(self, name: str, start: torch.Tensor) -> torch.Tensor:
        """Returns the tensor nearest to `start` that has the values, or the sums, which are kept under this name."""
        kept: torch.Tensor = self.observed.leaf(name).to(start.device)
        if name not in self.sampled:
            return kept
        sums = at_least_float32(folded(start, len(kept)))
        return start + unfolded(kept.to(sums.dtype) - sums, start)


def _is_same(actual: Any, expected: Any) -> bool:
    """Tells whether two float tensors on the CPU are equal. Most are, and then need no limits worked out."""
    if not (is_inexact(actual) and is_inexact(expected) and actual.dtype == expected.dtype):
        return False
    return bool(actual.is_cpu and expected.is_cpu and actual.element_size() > 1 and torch.equal(actual, expected))


def _mended(actual: torch.Tensor, expected: torch.Tensor, unsure: torch.Tensor) -> torch.Tensor:
    """Returns `actual` with the reference's values wherever a tie has a say. A NaN stays, since no tie makes one."""
    is_taken = unsure.to(actual.device) & ~actual.isnan()
    return torch.where(is_taken, expected.to(actual), actual)


def sample_of(tensor: torch.Tensor, size: int) -> torch.Tensor:
    values, length = flat(tensor), size // _BLOCKS
    starts = [block * (values.numel() - length) // (_BLOCKS - 1) for block in range(_BLOCKS)]
    return torch.cat([values[start : start + length] for start in starts])


def folded(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """Returns at most `size` scaled sums, in which each element of a tensor has a say, by adding up its halves."""
    values = sums = flat(tensor)
    for length, half in _halvings(len(values), size):
        first = sums[:half].to(torch.promote_types(values.dtype, torch.float32), copy=sums is values)
        first[: length - half].add_(sums[half:].to(first.dtype)).mul_(math.sqrt(0.5))
        sums = first
    return sums.to(values.dtype, copy=True)


def unfolded(sums: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Returns the smallest tensor of this shape and type that folds into these sums."""
    values = sums
    for length, half in reversed(_halvings(like.numel(), len(sums))):
        shared = values[: length - half] * math.sqrt(0.5)
        shared, alone = shared.to(like.dtype if length == like.numel() else shared.dtype), values[length - half :]
        values = torch.cat([shared, alone.to(shared.dtype), shared])
    return values.to(like.dtype).view(like.shape)


def _halvings(length: int, size: int) -> list[tuple[int, int]]:
    """Returns the length before and after each halving. A half is odd, so that the columns of a matrix do not meet."""
    halvings = []
    while length > size:
        halvings.append((length, length := length // 2 + 1 | 1))
    return halvings
