"""What the analyses of single calls need of a workload that has swaps."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kbisect.process.jobs import LoadedWorkload

if TYPE_CHECKING:
    from kbisect.oracle.tolerance import Criteria


class SwapWorkload(LoadedWorkload):
    hunt_file: str = ""

    @property
    def script(self) -> list[str] | None:
        """The path and the arguments of a script that Python runs directly, or None for any other workload."""
        return None

    @property
    def launched_script(self) -> list[str] | None:
        """The path and the arguments of the script that a launcher runs as each rank, if there is one."""
        return None

    @property
    def criteria(self) -> "Criteria":
        raise NotImplementedError

    @property
    def picks(self) -> dict[str, Callable[..., Any]]:
        """The hunt's outputs= and loss=, by which a call of the whole model is judged."""
        return {}

    @property
    def judges_gradients(self) -> bool:
        return False

    def apply_settings(self, on: list[str]) -> None:
        """Turns on those of these changes that hold without a model."""
