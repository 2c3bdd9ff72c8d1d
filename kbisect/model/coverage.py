"""What a result covers: the passes that were compared, and each kernel that ran."""

from typing import NotRequired, TypedDict

ORIGINAL, REFERENCE = "original", "reference"


class CoveredKernel(TypedDict):
    """Code that computed in the place of stock PyTorch, and what it was held against."""

    id: str
    calls: int | None  # in one run, where they were counted
    against: str | None  # null if it was not judged
    why: NotRequired[str]  # it was not judged
    trusted: NotRequired[bool]  # --trust lets it go unjudged


class Coverage(TypedDict):
    """The counts are of the passes that were compared, the fewest in any trial that passed."""

    compared: bool  # with a reference's tensors
    judged_by: str  # the rule that the user chose, where they were not
    forward: int
    backward: int
    update: int
    kernels: list[CoveredKernel]
    never_ran: list[str]  # patches that a script made, and that nothing called
    not_finite: str | None  # the reference's first loss, gradient or weight that is not finite


def unjudged(coverage: Coverage) -> list[CoveredKernel]:
    """Returns the kernels that keep a result from being a pass."""
    kernels = coverage["kernels"] if coverage["compared"] else []
    return [each for each in kernels if each["against"] is None and not each.get("trusted")]
