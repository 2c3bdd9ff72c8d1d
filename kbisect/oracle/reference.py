"""What the untouched model computed, kept in a scratch folder for every trial to be judged against."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import torch

from kbisect.hunt.trial import Status, Verdict
from kbisect.oracle.compare import Difference, compare
from kbisect.oracle.leaves import Leaves
from kbisect.oracle.rules import Calibrated, Rule
from kbisect.oracle.tolerance import Tolerance, calibrated, uncalibrated

_KINDS_WORST_FIRST = ("structure", "shape", "dtype", "NaN", "Inf", "values", "overwrite")


@dataclass
class Observed:
    """One run of a model."""

    results: Leaves  # outputs, then inputs and buffers after the call
    gradients: Leaves = field(default_factory=dict)
    before: dict[str, str] = field(default_factory=dict)  # checksums of the weights and inputs
    overwritten: list[str] = field(default_factory=list)  # weights that the call changed
    narrowest: torch.dtype = torch.float64
    random: bool = False  # the call drew random numbers

    @property
    def leaves(self) -> Leaves:
        return self.results | self.gradients


class Reference:
    def __init__(self, folder: Path) -> None:
        self._tolerances_path = folder / "tolerances.pt"
        self.observed = Observed(**torch.load(folder / "reference.pt", mmap=True, weights_only=True))
        self._tolerances = (
            torch.load(self._tolerances_path, weights_only=True) if self._tolerances_path.exists() else {}
        )

    @staticmethod
    def save(folder: Path, observed: Observed) -> None:
        def portable(leaves: Leaves) -> Leaves:
            return {
                name: _own_storage(leaf) if isinstance(leaf, torch.Tensor) else leaf for name, leaf in leaves.items()
            }

        folder.mkdir(parents=True, exist_ok=True)
        saved = {**vars(observed), "results": portable(observed.results), "gradients": portable(observed.gradients)}
        torch.save(saved, folder / "reference.pt")

    def calibrate(self, truth: Observed) -> list[str]:
        """Measure the reference against a float64 run. Returns the tensors for which that failed."""
        narrowest = max(self.observed.narrowest, truth.narrowest, key=lambda dtype: torch.finfo(dtype).eps)
        failed, true_leaves = [], truth.leaves
        for name, leaf in self.observed.leaves.items():
            if _is_inexact(leaf):
                true = true_leaves.get(name)
                comparable = _is_inexact(true) and true.shape == leaf.shape  # type: ignore[union-attr]
                tolerance = calibrated(leaf, true, narrowest) if comparable else None  # type: ignore[arg-type]
                failed += [] if tolerance else [name]
                self._tolerances[name] = tuple(tolerance or uncalibrated(leaf, narrowest))
        draft = self._tolerances_path.with_suffix(".new")
        torch.save(self._tolerances, draft)
        draft.replace(self._tolerances_path)
        return failed

    def judge(self, observed: Observed, fixed: Rule | None, calibrated: bool = True) -> Verdict:
        self._tolerances = self._tolerances if calibrated else {}
        overwritten = [name for name in observed.overwritten if name not in self.observed.overwritten]
        results = self._differences(observed.results, self.observed.results, fixed)
        results += [Difference(math.inf, "overwrite", f"the call overwrote the weight {name}") for name in overwritten]
        gradients = self._differences(observed.gradients, self.observed.gradients, fixed)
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

    def _differences(self, actual: Leaves, expected: Leaves, fixed: Rule | None) -> list[Difference]:
        missing = [Difference(math.inf, "structure", f"{name} is missing") for name in expected if name not in actual]
        # A replacement may keep buffers of its own.
        extra = [name for name in actual if name not in expected and not name.startswith(("buffer ", "gradient "))]
        return [
            *missing,
            *(Difference(math.inf, "structure", f"{name} is not in the reference") for name in extra),
            *(
                compare(name, actual[name], leaf, self._rule(name, leaf, fixed))
                for name, leaf in expected.items()
                if name in actual
            ),
        ]

    def _rule(self, name: str, leaf: object, fixed: Rule | None) -> Rule | None:
        if not (isinstance(leaf, torch.Tensor) and _is_inexact(leaf)):
            return None
        known = self._tolerances.get(name)
        return fixed or Calibrated(Tolerance(*known) if known else uncalibrated(leaf, self.observed.narrowest))


def _is_inexact(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def _own_storage(tensor: torch.Tensor) -> torch.Tensor:
    """On the CPU, and not a small view that would be saved with all that it is a view of."""
    tensor = tensor.as_subclass(torch.Tensor).cpu().contiguous()
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
