"""Saving whole tensors at a divergence, in the session's folder."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from kbisect.analyses.divergence.focus import FOLDER
from kbisect.model.divergence import BEYOND_MEASURE, KeptTensor
from kbisect.oracle.rules import Calibrated, Rule

_MOST_TO_VIEW = 1 << 23  # elements


@dataclass
class Keeper:
    session: Path
    stem: str

    def keep(
        self,
        role: str,
        name: str,
        actual: torch.Tensor,
        expected: torch.Tensor,
        rule: Rule | None,
        inputs: dict[str, torch.Tensor],
    ) -> list[KeptTensor]:
        """Nothing where the session's folder is out of reach, as on a cluster's node, or the shapes differ."""
        if actual.shape != expected.shape or not self.session.is_dir():
            return []
        actual, expected = actual.detach().to("cpu", copy=True), expected.to("cpu", copy=True)
        file, view = (f"{FOLDER}/{self.stem}-{role}.{suffix}" for suffix in ("pt", "npy"))
        planes, origin = _view_of(actual, expected, rule)
        with suppress(OSError, RuntimeError):  # a full disk loses the picture, and not the answer
            (self.session / FOLDER).mkdir(exist_ok=True)
            copies = {key: each.clone() for key, each in inputs.items()}
            torch.save({"name": name, "expected": expected, "actual": actual, "inputs": copies}, self.session / file)
            np.save(self.session / view, planes.numpy())
            dtype = str(actual.dtype).removeprefix("torch.")
            return [KeptTensor(name=name, file=file, view=view, shape=list(actual.shape), dtype=dtype, origin=origin)]
        return []


def _view_of(actual: torch.Tensor, expected: torch.Tensor, rule: Rule | None) -> tuple[torch.Tensor, list[int]]:
    got, wanted = (torch.view_as_real(each) if each.is_complex() else each for each in (actual, expected))
    got, wanted = (each.to(torch.float64 if expected.element_size() == 8 else torch.float32) for each in (got, wanted))
    margins = rule.excess(got, wanted) if rule else (got != wanted) * 2.0
    if isinstance(rule, Calibrated) and margins.max() < 2:  # a small error everywhere, which only the norm shows
        margins *= rule.tolerance.peak / rule.tolerance.rms
    is_unlike = (got != wanted) & ~(got.isnan() & wanted.isnan()) & ~(got.isfinite() & wanted.isfinite())
    margins = margins.to(got.dtype).clamp(max=BEYOND_MEASURE).masked_fill(is_unlike, BEYOND_MEASURE)
    sizes = list(margins.shape)
    while math.prod(sizes) > _MOST_TO_VIEW:
        longest = sizes.index(max(sizes))
        sizes[longest] = (sizes[longest] + 1) // 2
    worst = np.unravel_index(int(margins.argmax()), margins.shape)
    origin = [
        min(max(0, int(place) - size // 2), length - size)
        for place, size, length in zip(worst, sizes, margins.shape, strict=True)
    ]
    window = tuple(slice(start, start + size) for start, size in zip(origin, sizes, strict=True))
    return torch.stack([each[window] for each in (wanted, got, margins)]), origin
