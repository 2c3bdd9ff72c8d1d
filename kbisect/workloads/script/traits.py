"""What is learnt of a command's flags, so that no trial needs torch in order to start the command."""

from dataclasses import dataclass, field

from kbisect.model.traits import Traits


@dataclass
class FlagPlan:
    name: str  # module:key
    entry: str | int | None = None  # the key within a dict
    value: str = ""  # as a literal
    discovered: bool = False  # the script sets it, so that off means dropping that assignment


@dataclass(kw_only=True)
class CommandTraits(Traits):
    plans: dict[str, FlagPlan] = field(default_factory=dict)
