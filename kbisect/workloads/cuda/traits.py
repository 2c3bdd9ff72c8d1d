"""What is learnt of CUDA kernels when they are loaded."""

from dataclasses import dataclass, field

from kbisect.model.traits import Traits


@dataclass(kw_only=True)
class CudaTraits(Traits):
    suites: dict[str, list[str]] = field(default_factory=dict)  # by kernel
    dropped: dict[str, int] = field(default_factory=dict)  # mutants, by the reason
