"""What the untouched model computed. Saved in a scratch folder, it serves every trial to be judged against."""

import copy
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch.utils.serialization import config as serialization

from kbisect.model.rows import Report
from kbisect.model.trial import OTHER_DRAWS, Status, Verdict
from kbisect.oracle import tolerance
from kbisect.oracle.compare import Difference, compare
from kbisect.oracle.leaves import Leaves, flat
from kbisect.oracle.observed import Observed, is_inexact, narrowest
from kbisect.oracle.rules import Calibrated, Criteria, Rule
from kbisect.oracle.ties import Reach, reach_in
from kbisect.oracle.tolerance import Noise, Tolerance

_KINDS_WORST_FIRST = ("structure", "shape", "dtype", "NaN", "Inf", "values", "overwrite")
# Past this many elements, an input that the call left alone is kept as its checksum, and on every suite but the
# user's own an output is kept as this many blocks spread over it.
LARGE, _BLOCKS = 1 << 24, 64


class Reference:
    def __init__(self, observed: Observed) -> None:
        self.observed = observed
        self._sampled: dict[str, tuple[int, ...]] = {}
        self._noise: dict[str, tuple[Any, ...]] = {}
        self._reach: dict[str, tuple[Any, ...]] = {}
        self._calibration_path: Path | None = None
        self._rules: dict[tuple[str, Criteria], Rule | None] = {}

    @classmethod
    def load(cls, folder: Path) -> Self:
        saved = torch.load(folder / "reference.pt", mmap=True, weights_only=True)
        sampled = saved.pop("sampled")
        reference = cls(Observed(**saved))
        reference._sampled, reference._calibration_path = sampled, folder / "calibration.pt"
        reference.borrow_calibration(folder)
        return reference

    def borrow_calibration(self, folder: Path) -> None:
        if (folder / "calibration.pt").exists():
            self._noise, self._reach, self.observed.narrowest = torch.load(folder / "calibration.pt", weights_only=True)

    @staticmethod
    def save(folder: Path, observed: Observed, most: int | None = None) -> None:
        """Of a tensor with more than `most` elements, a sample is kept."""

        def is_over(size: int | None, leaf: Any) -> bool:
            return size is not None and isinstance(leaf, torch.Tensor) and leaf.numel() > size

        def portable(leaves: Leaves) -> Leaves:
            kept = {name: leaf for name, leaf in leaves.items() if not (is_over(LARGE, leaf) and name in untouched)}
            sampled.update({name: tuple(leaf.shape) for name, leaf in kept.items() if is_over(most, leaf)})
            return {
                name: _own_storage(sample_of(leaf, most or 0) if name in sampled else leaf)
                for name, leaf in kept.items()
            }

        sampled: dict[str, tuple[int, ...]] = {}
        untouched = observed.before.keys() - observed.overwritten
        folder.mkdir(parents=True, exist_ok=True)
        leaves = {"results": portable(observed.results), "gradients": portable(observed.gradients)}
        with serialization.patch("save.compute_crc32", False):  # type: ignore[attr-defined]
            torch.save({**vars(observed), **leaves, "sampled": sampled}, folder / "reference.pt")

    def calibrate(self, truth: Observed, rounded: Observed | None = None) -> list[str]:
        """Measure the reference against a float64 run, and return the tensors for which that failed.

        For a large batch, `truth` and `rounded` are runs on its first rows: rounding is alike in all of them.
        """
        observed, failed, self._rules = self.observed, [], {}
        observed.narrowest = narrowest(observed.narrowest, truth.narrowest)
        true_leaves, rounded_leaves = truth.leaves, (rounded or observed).leaves
        is_half = observed.narrowest.itemsize < 4
        for name in (name for name, leaf in observed.leaves.items() if is_inexact(leaf)):
            true, leaf = true_leaves.get(name), rounded_leaves.get(name)
            true = true if rounded else self.alike(name, true)
            if not (isinstance(true, torch.Tensor) and isinstance(leaf, torch.Tensor) and true.shape == leaf.shape):
                failed.append(name)
            elif noise := tolerance.measure_noise(leaf, true, may_drown=is_half and name in observed.gradients):
                self._noise[name] = tuple(noise)
            else:
                failed.append(name)
        self._save_calibration()
        return failed

    @property
    def noise(self) -> dict[str, Noise]:
        return {name: Noise(*noise) for name, noise in self._noise.items()}

    def pool(self, others: list[dict[str, Noise]]) -> None:
        """Let the noise of like events count for this one too."""
        for name, own in self.noise.items():
            alike = [own, *(other[name] for other in others if name in other)]
            self._noise[name] = (max(each.rms for each in alike), max(each.peak for each in alike), own.is_all_rounding)
        self._rules = {}
        self._save_calibration()

    def allow_for(self, flipped: Observed) -> None:
        """Take in a run in which near-ties went the other way."""
        for name, leaf in self.observed.leaves.items():
            if isinstance(leaf, torch.Tensor) and leaf.numel():
                rule = self.rule(name, leaf, Criteria())
                limits = rule.tolerance if isinstance(rule, Calibrated) else None
                if reach := reach_in(self.alike(name, flipped.leaves.get(name)), leaf, limits):
                    self._reach[name] = tuple(reach.joined(Reach(*self._reach.get(name, reach))))
        self._save_calibration()

    def _save_calibration(self) -> None:
        if self._calibration_path:
            draft = self._calibration_path.with_suffix(".new")
            torch.save((self._noise, self._reach, self.observed.narrowest), draft)
            draft.replace(self._calibration_path)

    def noise_of(self, name: str) -> tuple[float, float]:
        """The root mean square of a tensor's own error, and the size that this is relative to."""
        return (self._noise[name][0], tolerance.scale_of(self.observed.leaves[name])) if name in self._noise else (0, 0)

    @property
    def whole_leaves(self) -> Leaves:
        return {name: leaf for name, leaf in self.observed.leaves.items() if name not in self._sampled}

    @property
    def has_finite_gradients(self) -> bool:
        return all(gradient.isfinite().all() for gradient in self.observed.gradients.values())

    def essentials_of(self, observed: Observed) -> tuple["Reference", Observed]:
        """On its way, a right run may leave a result out, or give it another type or shape. The rest must agree."""
        results = {
            name: own.to(leaf.dtype) if is_inexact(own) and is_inexact(leaf) else own
            for name, leaf in self.observed.results.items()
            if (own := observed.results.get(name)) is not None and own.shape == self._sampled.get(name, leaf.shape)
        }
        shared = copy.copy(self)
        shared.observed = replace(self.observed, results={name: self.observed.results[name] for name in results})
        return shared, replace(observed, results=results)

    @property
    def noisiest(self) -> float:
        """The reference's own error, in roundings of the narrowest type that it uses."""
        errors = [Noise(*noise).rms for name, noise in self._noise.items() if name.startswith("output")]
        return max(errors, default=0.0) / tolerance.roundoff(self.observed.narrowest)

    def judge(self, observed: Observed, criteria: Criteria) -> Verdict:
        verdict, reference = self._judge(observed, criteria), self.observed
        if verdict.status.failed and "values" in verdict.signature and observed.draws != reference.draws != "":
            reason = (
                "It draws its random numbers otherwise than the reference does, so their results cannot be compared. "
                "Turn the randomness off, as eval() does for dropout."
            )
            return Verdict(Status.INVALID, reason, OTHER_DRAWS)
        # An input or a buffer that the call left alone shows nothing of it.
        untouched = reference.before.keys() - reference.overwritten
        verdict.compared = sum(
            name in observed.leaves and name not in untouched and (isinstance(leaf, torch.Tensor) or leaf != "None")
            for name, leaf in reference.leaves.items()
        )
        return verdict

    def _judge(self, observed: Observed, criteria: Criteria) -> Verdict:
        reference = self.observed
        results = self._differences(observed.results, reference.results, criteria, observed)
        for name in set(observed.subclassed) - set(reference.subclassed):
            results.append(
                Difference(math.inf, "structure", f"{name} is a tensor subclass, which may not have been computed yet")
            )
        for name in observed.overwritten:
            if self._must_stay(name, observed) and (name not in reference.results or criteria.inputs_may_stay):
                results.append(Difference(math.inf, "overwrite", f"the call overwrote {name}"))
        gradients = self._differences(observed.gradients, reference.gradients, criteria, observed)
        margin = max((difference.margin for difference in results + gradients), default=0.0)
        for status, differences in ((Status.WRONG_RESULT, results), (Status.WRONG_GRADIENT, gradients)):
            if wrong := [difference for difference in differences if difference.kind]:
                worst = min(wrong, key=lambda item: (_KINDS_WORST_FIRST.index(item.kind), -item.margin))
                others = (
                    f" (and {len(wrong) - 1} more {'tensors' if len(wrong) > 2 else 'tensor'})" if wrong[1:] else ""
                )
                return Verdict(
                    status, worst.detail + others, f"{status}: {worst.kind}", margin=margin, mismatch=worst.facts
                )
        if doubt := next((each.doubt for each in results + gradients if each.doubt), ""):
            return Verdict(Status.INVALID, doubt, "invalid: near-ties")
        return Verdict(Status.PASS, margin=margin)

    def _must_stay(self, name: str, observed: Observed) -> bool:
        """A buffer that the reference lacks is the trial's own, unless it is a constant one under another name."""
        before, written = self.observed.before, self.observed.overwritten
        if name in before or not name.startswith("buffer"):
            return name not in written
        alike = {other for other in before if other.startswith("buffer") and before[other] == observed.before[name]}
        return bool(alike) and alike.isdisjoint(written)

    def absolute_errors(self, observed: Observed) -> Report:
        """Over all outputs. Null where they cannot be compared."""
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
            expected = {
                name: leaf
                for name, leaf in expected.items()
                if name.startswith("output")
                or (name in set(observed.overwritten) & set(self.observed.overwritten) and name.startswith("input"))
            }
        # A change may well fuse or rename a weight or a buffer, and then it says which it could not follow.
        lacking = [name for name in expected if name not in actual and not name.startswith(("gradient of", "buffer"))]
        missing = [Difference(math.inf, "structure", f"{name} is missing") for name in lacking]
        extra = [name for name in actual if name not in expected and name.startswith("output")]
        return [
            *missing,
            *(Difference(math.inf, "structure", f"{name} is not in the reference") for name in extra),
            *(
                self.difference(name, actual[name], leaf, criteria, observed.missed_a_tie)
                for name, leaf in expected.items()
                if name in actual
            ),
        ]

    def difference(self, name: str, actual: Any, expected: Any, criteria: Criteria, missed_a_tie: bool) -> Difference:
        if name in self._sampled and isinstance(actual, torch.Tensor) and tuple(actual.shape) != self._sampled[name]:
            return Difference(
                math.inf, "shape", f"{name} has shape {tuple(actual.shape)}; expected {self._sampled[name]}"
            )
        actual = self.alike(name, actual)
        may_be_half = criteria.allows_autocast and is_inexact(actual) and is_inexact(expected)
        if may_be_half and actual.dtype == self.observed.autocast:
            actual = actual.to(expected.dtype)
        if _is_same(actual, expected):
            return Difference(0.0)
        rule = self.rule(name, expected, criteria)
        reach = Reach(*self._reach[name]) if missed_a_tie and criteria.is_calibrated and name in self._reach else None
        difference = compare(name, actual, expected, rule, criteria.explains and not reach)
        if reach and difference.kind:
            if getattr(actual, "shape", None) == expected.shape and actual.dtype == expected.dtype:
                actual = _mended(actual, expected, reach.unsure)
            rule = Calibrated(reach.widened(rule.tolerance)) if isinstance(rule, Calibrated) else rule
            difference = compare(name, actual, expected, rule, criteria.explains)
            if reach.leaves_nothing and (not difference.kind or (difference.kind == "shape" and reach.unsure.all())):
                doubt = (
                    f"{name} differs, but near-ties that are decided inside a kernel or a compiled graph could change "
                    "most of it. Judge what comes before them with outputs=, or run in float32."
                )
                return Difference(0.0, doubt=doubt)
        return (
            replace(difference, detail=f"in a sample of {difference.detail}") if name in self._sampled else difference
        )

    def rule(self, name: str, leaf: Any, criteria: Criteria) -> Rule | None:
        if (name, criteria) not in self._rules:
            self._rules[name, criteria] = self._new_rule(name, leaf, criteria)
        return self._rules[name, criteria]

    def _new_rule(self, name: str, leaf: Any, criteria: Criteria) -> Rule | None:
        if not is_inexact(leaf):
            return None
        if not criteria.is_calibrated:
            return criteria.fixed_rule(leaf)
        observed, noise = self.observed, Noise(*self._noise[name]) if name in self._noise else None

        def allowance(noise: Noise | None) -> Tolerance:
            return tolerance.allowance(leaf, noise, observed.narrowest, criteria.precision, criteria.slack)

        if criteria.at_its_least:
            return Calibrated(allowance(Noise(0.0, 0.0)))
        if criteria.is_repeat:
            is_rounding = noise and tolerance.is_rounding(noise, observed.narrowest, name in observed.gradients)
            return Calibrated(Tolerance(*map(max, allowance(None), allowance(noise if is_rounding else None))))
        if noise and criteria.allows_autocast and observed.autocast:
            noise = tolerance.as_if_in(observed.autocast, noise)
        return Calibrated(allowance(noise))

    def alike(self, name: str, leaf: Any) -> Any:
        """Sampled as the reference's own was."""
        return (
            sample_of(leaf, self.observed.leaves[name].numel())
            if name in self._sampled and tuple(getattr(leaf, "shape", ())) == self._sampled[name]
            else leaf
        )


def _is_same(actual: Any, expected: Any) -> bool:
    """Most tensors are, and then their limits need not be worked out."""
    is_alike = is_inexact(actual) and is_inexact(expected) and actual.dtype == expected.dtype
    return (
        is_alike and actual.is_cpu and expected.is_cpu and actual.element_size() > 1 and torch.equal(actual, expected)
    )


def _mended(actual: torch.Tensor, expected: torch.Tensor, unsure: torch.Tensor) -> torch.Tensor:
    """With the reference's values wherever a tie has a say. No tie makes a NaN."""
    is_taken = unsure.to(actual.device) & ~actual.isnan()
    return torch.where(is_taken, expected.to(actual), actual)


def sample_of(tensor: torch.Tensor, size: int) -> torch.Tensor:
    values, length = flat(tensor), size // _BLOCKS
    starts = [block * (values.numel() - length) // (_BLOCKS - 1) for block in range(_BLOCKS)]
    return torch.cat([values[start : start + length] for start in starts])


def _own_storage(leaf: Any) -> Any:
    """On the CPU, and not a small view that would be saved with all that it is a view of."""
    if not isinstance(leaf, torch.Tensor):
        return leaf
    tensor = leaf.as_subclass(torch.Tensor).cpu().contiguous()
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
