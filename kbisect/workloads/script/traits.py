"""What is learnt of a command's flags, so that no trial needs torch in order to start the command."""

from dataclasses import dataclass, field

from kbisect.model.traits import Traits
from kbisect.process.jobs import Order

DISCOVERY = "discovery"  # the file of the first run's events
OWN_HASH_SEED = "KBISECT_SET_HASH_SEED"


@dataclass
class FlagPlan:
    name: str  # module:key
    entry: str | int | None = None  # the key within a dict
    value: str = ""  # as a literal
    discovered: bool = False  # the script sets it, so that off means dropping that assignment


@dataclass(kw_only=True)
class CommandTraits(Traits):
    plans: dict[str, FlagPlan] = field(default_factory=dict)
    steps: int | None = None  # after which a trial is ended
    was_cut: bool = False  # so the script would have gone on
    watched: list[str] = field(default_factory=list)  # the libraries' modules in which it makes swaps
    swaps: list[str] = field(default_factory=list)
    stuck: dict[str, str] = field(default_factory=dict)  # swaps that cannot be turned off, and why
    kept: list[str] = field(default_factory=list)  # swaps that are on in every run, and are no changes
    idle: list[str] = field(default_factory=list)  # patches that never ran
    given: list[str] = field(default_factory=list)  # the changes that options gave
    first_failure: tuple[str, str] | None = None  # the signature and the detail, if the first run failed
    must_be_compared: bool = False  # it uses torch, and the user has chosen no other rule
    trains: bool = False
    is_sharded: bool = False
    libraries: list[str] = field(default_factory=list)  # for a template to import
    why_not_compared: str = ""  # although it should have been
    is_probed: bool = False
    draws: bool = False


@dataclass
class ProbeOrder:
    """What the probe in each of a command's processes is told."""

    order: Order
    steps: int | None
    are_steps_given: bool
    is_first: bool  # its swaps are listed
    keeps_swaps: bool  # they are all on, and no changes of this hunt
    seeds: bool
    grace_until: float  # the time after which the first run does not go on past its last step, or 0 if it never does
    runs_on: bool  # once its steps have been compared, it goes on to its end
