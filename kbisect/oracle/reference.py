"""What the untouched model computed. Saved in a scratch folder, it serves every trial to be judged against."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kbisect.model.rows import Report
from kbisect.model.trial import Status, Verdict
from kbisect.oracle import tolerance
from kbisect.oracle.compare import Difference, compare
from kbisect.oracle.leaves import Leaves, flat
from kbisect.oracle.observed import Observed, is_inexact, narrowest
from kbisect.oracle.rules import Calibrated, Criteria, Rule
from kbisect.oracle.tolerance import Noise

_KINDS_WORST_FIRST = ("structure", "shape", "dtype", "NaN", "Inf", "values", "overwrite")
# Past this many elements, an input that the call left alone is kept as its checksum, and on every suite but the
# user's own an output is kept as this many blocks spread over it.
LARGE, _BLOCKS = 1 << 24, 64


class Reference:
    def __init__(self, observed: Observed) -> None:
        self.observed = observed
        self._sampled: dict[str, tuple[int, ...]] = {}
        self._noise: dict[str, tuple[Any, ...]] = {}
        self._calibration_path: Path | None = None
        self._rules: dict[tuple[str, Criteria], Rule | None] = {}

    @classmethod
    def load(cls, folder: Path) -> "Reference":
        saved = torch.load(folder / "reference.pt", mmap=True, weights_only=True)
        sampled = saved.pop("sampled")
        reference = cls(observed := Observed(**saved))
        reference._sampled, reference._calibration_path = sampled, folder / "calibration.pt"
        if reference._calibration_path.exists():
            calibration = torch.load(reference._calibration_path, weights_only=True)
            reference._noise, observed.unsure, observed.narrowest = calibration
        return reference

    @staticmethod
    def save(folder: Path, observed: Observed, whole: bool = True) -> None:
        def is_large(leaf: Any) -> bool:
            return isinstance(leaf, torch.Tensor) and leaf.numel() > LARGE

        def portable(leaves: Leaves) -> Leaves:
            kept = {name: leaf for name, leaf in leaves.items() if not (is_large(leaf) and name in untouched)}
            sampled.update({name: tuple(leaf.shape) for name, leaf in kept.items() if is_large(leaf) and not whole})
            return {name: _own_storage(_sample(leaf) if name in sampled else leaf) for name, leaf in kept.items()}

        sampled: dict[str, tuple[int, ...]] = {}
        untouched = observed.before.keys() - observed.overwritten
        folder.mkdir(parents=True, exist_ok=True)
        leaves = {"results": portable(observed.results), "gradients": portable(observed.gradients)}
        torch.save({**vars(observed), **leaves, "sampled": sampled}, folder / "reference.pt")

    def calibrate(self, truth: Observed, rounded: Observed | None = None) -> list[str]:
        """Measure the reference against a float64 run, and return the tensors for which that failed.

        For a large batch, `truth` and `rounded` are runs on its first rows: rounding is alike in all of them.
        """
        observed, failed, self._rules = self.observed, [], {}
        observed.narrowest = narrowest(observed.narrowest, truth.narrowest)
        true_leaves, rounded_leaves = truth.leaves, (rounded or observed).leaves
        for name in (name for name, leaf in observed.leaves.items() if is_inexact(leaf)):
            true, leaf = true_leaves.get(name), rounded_leaves.get(name)
            true = true if rounded else self._alike(name, true)
            comparable = isinstance(true, torch.Tensor) and isinstance(leaf, torch.Tensor) and true.shape == leaf.shape
            if noise := tolerance.measure_noise(leaf, true) if comparable else None:  # type: ignore[arg-type]
                self._noise[name] = tuple(noise)
            else:
                failed.append(name)
        if not rounded:
            observed.unsure = {name: _own_storage(self._alike(name, mask)) for name, mask in truth.unsure.items()}
        if self._calibration_path:
            draft = self._calibration_path.with_suffix(".new")
            torch.save((self._noise, observed.unsure, observed.narrowest), draft)
            draft.replace(self._calibration_path)
        return failed

    @property
    def noisiest(self) -> float:
        """The reference's own error, in roundings of the narrowest type that it uses."""
        errors = [Noise(*noise).rms for name, noise in self._noise.items() if name.startswith("output")]
        return max(errors, default=0.0) / tolerance.roundoff(self.observed.narrowest)

    def judge(self, observed: Observed, criteria: Criteria) -> Verdict:
        reference = self.observed
        results = self._differences(observed.results, reference.results, criteria, observed)
        for name in set(observed.subclassed) - set(reference.subclassed):
            results.append(
                Difference(math.inf, "structure", f"{name} is a tensor subclass, which may not have been computed yet")
            )
        for name in observed.overwritten:
            if name not in reference.overwritten and (name not in reference.results or criteria.inputs_may_stay):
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
        return Verdict(Status.PASS, margin=margin)

    def absolute_errors(self, observed: Observed) -> Report:
        """Over all outputs. Null where they cannot be compared."""
        largest, total, count, has_nan, has_inf = 0.0, 0.0, 0, False, False
        for name, expected in self.observed.outputs.items():
            actual = self._alike(name, observed.results.get(name))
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
        missing = [Difference(math.inf, "structure", f"{name} is missing") for name in expected if name not in actual]
        extra = [name for name in actual if name not in expected and name.startswith("output")]
        return [
            *missing,
            *(Difference(math.inf, "structure", f"{name} is not in the reference") for name in extra),
            *(self._compare(name, actual[name], leaf, criteria) for name, leaf in expected.items() if name in actual),
        ]

    def _compare(self, name: str, actual: Any, expected: Any, criteria: Criteria) -> Difference:
        if name in self._sampled and isinstance(actual, torch.Tensor) and tuple(actual.shape) != self._sampled[name]:
            return Difference(
                math.inf, "shape", f"{name} has shape {tuple(actual.shape)}; expected {self._sampled[name]}"
            )
        actual = self._alike(name, actual)
        unsure = self.observed.unsure.get(name)
        if (
            unsure is not None
            and criteria.is_calibrated
            and getattr(actual, "shape", None) == unsure.shape == expected.shape
        ):
            actual = torch.where(unsure.to(actual.device), expected.to(actual), actual)
        difference = compare(name, actual, expected, self.rule(name, expected, criteria), criteria.explains)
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
        noise = Noise(*self._noise[name]) if name in self._noise and not criteria.by_dtype else None
        return Calibrated(tolerance.allowance(leaf, noise, self.observed.narrowest, criteria.precision, criteria.slack))

    def _alike(self, name: str, leaf: Any) -> Any:
        """Sampled as the reference's own was."""
        return (
            _sample(leaf)
            if name in self._sampled and tuple(getattr(leaf, "shape", ())) == self._sampled[name]
            else leaf
        )


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    values, length = flat(tensor), LARGE // _BLOCKS
    starts = [block * (values.numel() - length) // (_BLOCKS - 1) for block in range(_BLOCKS)]
    return torch.cat([values[start : start + length] for start in starts])


def _own_storage(leaf: Any) -> Any:
    """On the CPU, and not a small view that would be saved with all that it is a view of."""
    if not isinstance(leaf, torch.Tensor):
        return leaf
    tensor = leaf.as_subclass(torch.Tensor).cpu().contiguous()
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
