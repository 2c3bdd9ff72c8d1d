"""What a hunt's `test` returned, as a verdict."""

from typing import Any

import numpy as np
import torch

from kbisect.model.spread import MAX_VALUES, as_value
from kbisect.model.trial import Status, Verdict


def as_output(answer: Any) -> torch.Tensor | str:
    """For the oracle. A Python number nearly always came out of a single-precision tensor."""
    if not (verdict := verdict_of_answer(answer)).values:
        return verdict.detail or "no number"
    return torch.tensor(
        verdict.values, dtype=torch.float32 if _array(answer).dtype.kind == "f" else torch.int64, device="cpu"
    )


def _numbers(answer: Any) -> list[Any]:
    """Returns each number with its own type, although a count stands beside a loss."""
    items = answer if isinstance(answer, list | tuple) else [answer]
    return [int(each) if isinstance(each, bool) else each for item in items for each in _array(item).ravel().tolist()]


def _array(answer: Any) -> np.ndarray[Any, Any]:
    def plain(item: Any) -> Any:
        return item.detach().tolist() if isinstance(item, torch.Tensor) else item

    try:
        return np.asarray([plain(item) for item in answer] if isinstance(answer, list | tuple) else plain(answer))
    except ValueError:
        return np.asarray(None)


def verdict_of_answer(answer: Any) -> Verdict:
    if answer is None:
        return Verdict(Status.PASS)
    array = _array(answer)
    if array.size and array.dtype.kind == "b":
        return (
            Verdict(Status.PASS)
            if array.all()
            else Verdict(Status.WRONG_RESULT, "the test returned False", "wrong_result: false")
        )
    if array.size > MAX_VALUES:
        reason = (
            f"The test returned {array.size:,} numbers, and the limit is {MAX_VALUES:,}. Judge tensors with model=."
        )
        return Verdict(Status.INVALID, reason, "invalid: too large")
    if array.size and array.dtype.kind in "fiu":
        return Verdict(Status.PASS, values=[as_value(each) for each in _numbers(answer)])
    reason = f"The test returned {answer!r:.60}. It must return None, a boolean, a float or a list of floats."
    return Verdict(Status.INVALID, reason, "invalid: unknown answer")
