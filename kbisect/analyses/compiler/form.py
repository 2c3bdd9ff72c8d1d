"""What a step of shrinking makes of a captured graph."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class GraphForm:
    """A smaller or simpler form of the graph."""

    ops: list[int]
    sizes: list[tuple[int, int]] = field(default_factory=list)  # each in the place of another
    real: list[str] | None = None  # the inputs that keep their values; None for all
    calls: str = "all"  # or only the "last", or the last with "dynamic" shapes
    is_dynamic: bool = False
    flags: list[str] = field(default_factory=list)
    has_backward: bool = False
    has_layouts: bool = True  # strides and aliasing
    is_strict: bool = False  # a tighter tolerance
    workaround: list[str] = field(default_factory=list)
