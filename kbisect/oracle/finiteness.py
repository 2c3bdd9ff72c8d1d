"""Finding the first loss, gradient or weight of a reference that is not finite, but for steps that a scaler skips."""

import torch

from kbisect.oracle import limits
from kbisect.oracle.leaves import LOSS, Leaves, Observed, are_finite, computable
from kbisect.oracle.tape import BACKWARD, CALL, UPDATE, TapeEvent


def first_not_finite(leaves: Leaves, counts_inf: bool = True) -> str:
    """Returns words for the first of these tensors that holds a NaN or an Inf, or "" if none does."""
    plain = {name: leaf for name, leaf in leaves.items() if type(leaf) is torch.Tensor and not leaf.is_meta}
    for name, leaf in () if are_finite(plain.values()) else plain.items():
        if not are_finite([leaf]) and ((is_nan := bool(computable(leaf).isnan().any())) or counts_inf):
            return f"{name} is {'NaN' if is_nan else 'Inf'}"
    return ""


class FinitenessCheck:
    """Marks the events of a tape at which something is not finite, as they are recorded."""

    def __init__(self) -> None:
        self._waiting: list[tuple[TapeEvent, str]] = []  # backward passes that a scaler may yet skip
        self._first_output: tuple[TapeEvent, str] | None = None
        self._has_backward = self._has_finite_backward = False

    def note(self, event: TapeEvent, observed: Observed) -> None:
        if event.kind == CALL and not (self._has_backward or self._first_output):
            if words := first_not_finite(observed.outputs, counts_inf=False):  # an Inf may be a mask's
                self._first_output = event, words
        elif event.kind == BACKWARD:
            words = first_not_finite(observed.leaves)
            self._waiting = [*self._waiting, (event, words)] if words else []
            self._has_backward, self._has_finite_backward = True, self._has_finite_backward or not words
            if not observed.may_be_skipped:
                self._mark_waiting()
        elif event.kind == UPDATE:
            event.not_finite = first_not_finite(observed.leaves)
            if event.not_finite or not observed.may_be_skipped:
                self._mark_waiting()

    def end(self) -> None:
        has_nan_loss = any(words == f"{LOSS} is NaN" for _, words in self._waiting)
        if has_nan_loss or not self._has_finite_backward or len(self._waiting) > limits.MOST_SKIPS_IN_A_ROW:
            self._mark_waiting()
        # In training, a loss may well mask out a NaN among the outputs.
        if self._first_output and not self._has_backward:
            self._first_output[0].not_finite = self._first_output[1]

    def _mark_waiting(self) -> None:
        for event, words in self._waiting:
            event.not_finite = words
        self._waiting = []
