"""What the first runs of a good and a bad command have shown."""

from dataclasses import dataclass, field

from kbisect.workloads.script.discovery import CommandTraits


@dataclass(kw_only=True)
class PairTraits(CommandTraits):
    """The good command's traits, and what its trials need to know of the bad one."""

    bad_failure: str = ""  # its signature, if it fails as it stands
    bad_trouble: str = ""  # in words: that failure, or a loss that turns NaN where the good one's does not
    bad_ranks: int = 0  # how many it has, if that is another number than the good one's
    packages: list[str] = field(default_factory=list)  # the changes that are of the environment
    companions: dict[str, list[str]] = field(default_factory=dict)  # for each, the packages that must come with it
