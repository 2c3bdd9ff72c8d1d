"""What the ranks of one job show when they are laid side by side: which one hangs, and which weights drift apart."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from kbisect.errors import runs_in_words
from kbisect.instrument.ranks import COLLECTIVE_FILE, STACK_FILE
from kbisect.model.failures import format_frames, frames_from_dump, in_blamed_frame
from kbisect.model.trial import Check, Frame, SiteRow, Status, Verdict

PREFIX = "[rank {}] "  # begins each line of a rank's output in a trial's log
_PREFIX = re.compile(rb"^\[rank (\d{1,6})\] ", re.MULTILINE)
_MOST_GROUPS = 4
_MOVING_DATA = ("alltoall", "send", "recv")  # as expert and pipeline parallelism do, whose weights differ by design


def ranks_in_output(output: bytes) -> list[int]:
    return sorted(set(map(int, _PREFIX.findall(output))))


def output_of(output: bytes, rank: int | None) -> bytes:
    """Returns one rank's lines of a trial's output, or with None all of it."""
    if rank is None:
        return output
    prefix = PREFIX.format(rank).encode()
    return b"".join(each.removeprefix(prefix) for each in output.splitlines(keepends=True) if each.startswith(prefix))


def ranks_in_words(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {runs_in_words(ranks)}"


def stack_files(folder: Path) -> dict[int, Path]:
    """Returns the file into which each rank of a trial dumps its stack."""
    return {
        int(found[0]): path for path in folder.glob(STACK_FILE.format("*")) if (found := re.search(r"\d+", path.name))
    }


@dataclass
class _Group:
    """Ranks that are at the same line, after the same collective."""

    frames: list[Frame]
    count: int
    collective: str
    ranks: list[int] = field(default_factory=list)

    @property
    def is_waiting(self) -> bool:
        return "/torch/distributed/" in self.frames[-1].path or "/torch/autograd/" in self.frames[-1].path

    @property
    def words(self) -> str:
        last = f"collective {self.count} ({self.collective})" if self.count else "no collective"
        return f"{ranks_in_words(self.ranks)}{in_blamed_frame(self.frames, ' in ')}, having begun {last}"


def with_each_rank(hang: Verdict, folder: Path) -> Verdict:
    """Returns a timeout's verdict with each rank's stack and last collective. The odd one out comes first."""
    groups: dict[object, _Group] = {}
    for rank, path in sorted(stack_files(folder).items()):
        record = folder / COLLECTIVE_FILE.format(rank)
        count, _, collective = (record.read_text().strip() if record.exists() else "").partition(" ")
        if frames := frames_from_dump(path.read_text(errors="replace")):
            key = (count, collective, *((each.path, each.line) for each in frames if each.mine))
            groups.setdefault(key, _Group(frames, int(count or 0), collective)).ranks.append(rank)
    if not groups:
        return hang
    ordered = sorted(groups.values(), key=lambda each: (each.is_waiting, len(each.ranks), each.count))
    what = hang.detail.partition(", in ")[0]
    return replace(
        hang,
        detail=f"{what}: {'; '.join(each.words for each in ordered[:_MOST_GROUPS])}",
        traceback="\n\n".join(format_frames(each.frames, each.words) for each in ordered),
        frames=ordered[0].frames,
        ranks=ordered[0].ranks,
    )


@dataclass
class Replica:
    """One rank's copy of a weight, or of a shard of one, from step to step."""

    name: str
    peers: list[int]  # the ranks that are declared to hold the same, this one among them. Empty if none is declared
    is_constant: bool  # all its elements begin alike, so that it shows nothing if other ranks' do too
    is_inferred: bool = False  # its peers are only those of the model's other weights
    sketches: list[list[float]] = field(default_factory=list)  # a few sums of it, before each update


@dataclass
class RankWeights:
    """What one rank reports, for its weights to be held against the other ranks'."""

    replicas: list[Replica] = field(default_factory=list)
    first_loss: float = 0.0
    collectives: list[str] = field(default_factory=list)  # their kinds


def drift(reports: dict[int, RankWeights], share: float) -> SiteRow | None:
    """Returns a row on the weights that begin equal on several ranks and end unequal, or None if there are none.

    Two copies are unequal once they differ by `share` of how far they have moved. The row is a failure where they were
    meant to stay equal, and `invalid` where that cannot be told.
    """
    copies: dict[object, dict[int, Replica]] = defaultdict(dict)
    for rank, report in sorted(reports.items()):
        for each in report.replicas:
            copies[each.name, *each.peers, *each.sketches[0]][rank] = each
    moves_data = any(kind.startswith(_MOVING_DATA) for each in reports.values() for kind in each.collectives)
    is_dealt_out = any(len(each) == 1 and not next(iter(each.values())).peers for each in copies.values())
    kept, declared, others = 0, list[tuple[int, str, list[int]]](), list[tuple[int, str, list[int]]]()
    for held in (each for each in copies.values() if len(each) > 1):
        first = next(iter(held.values()))
        if first.is_constant and is_dealt_out and not first.peers:
            continue
        odd = [_odd_ranks(held, step, share) for step in range(min(len(each.sketches) for each in held.values()))]
        since = next((step for step, ranks in enumerate(odd) if ranks), None)
        if since is not None and all(odd[since:]):
            (declared if first.peers and not (first.is_inferred and moves_data) else others).append(
                (since - 1, first.name, odd[since])
            )
        elif since is None and first.sketches[0] != first.sketches[-1]:
            kept += 1
    if not (drifted := declared or others):
        return None
    step, name, ranks = min(drifted, key=lambda each: each[0])
    detail = f"after the update of step {step}, {name} differs between {ranks_in_words(ranks)}, although it began equal"
    detail += f" (and so do {len(drifted) - 1} more)" if drifted[1:] else ""
    has_own_data = len({each.first_loss for each in reports.values()}) > 1
    is_meant_equal = declared or (kept >= len(others) and has_own_data and not moves_data)
    status = Status.WRONG_RESULT if is_meant_equal else Status.INVALID
    return SiteRow(
        change=f"{Check.REPLICAS}@{name}",
        calls=1,
        status=status.value,
        detail=detail,
        signature=f"{status}: values: {Check.REPLICAS}",
        check=Check.REPLICAS.value,
        ranks=ranks,
    )


def _odd_ranks(held: dict[int, Replica], step: int, share: float) -> list[int]:
    """Returns the first rank and those whose copy differs from its copy, or none if all agree."""
    (first, own), *others = held.items()
    moved = max(math.dist(each.sketches[step], each.sketches[0]) for each in held.values())
    odd = [rank for rank, each in others if math.dist(each.sketches[step], own.sketches[step]) > share * moved]
    return [first, *odd] if odd else []
