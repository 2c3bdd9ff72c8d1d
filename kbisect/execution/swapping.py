"""What the analyses of single calls need of a workload that has swaps."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kbisect.process.jobs import LoadedWorkload

if TYPE_CHECKING:
    from kbisect.oracle.rules import Criteria


class Swapping(LoadedWorkload):
    hunt_file: str = ""

    @property
    def script(self) -> list[str] | None:
        """For one that Python runs directly: its path and its arguments."""
        return None

    @property
    def criteria(self) -> "Criteria":
        raise NotImplementedError

    @property
    def picks(self) -> dict[str, Callable[..., Any]]:
        """How a call of the whole model is judged."""
        return {}

    @property
    def judges_gradients(self) -> bool:
        return False

    def apply_settings(self, on: list[str]) -> None:
        """Turn on those of these changes that hold without a model."""
