"""What the processes of a monitored job leave in their session's folder, for kbisect and the app to read."""

import os
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from kbisect.model.places import MONITOR
from kbisect.model.sections import Alarm, WatchedKernel

MOST_POINTS = 512
RUNNING_BYTES, STOPPED = 512, b"stopped"
BATCH_HEADER = struct.Struct("qq")  # the step, and the length of what `torch.save` made of its batch


@dataclass
class RankNews:
    """All that one rank has to tell. It does not grow with the job."""

    steps: int = 0
    is_whole: bool = True  # no step has gone unseen
    stride: int = 1  # each point is the highest of so many steps
    losses: list[tuple[int, float]] = field(default_factory=list)
    norms: list[tuple[int, float]] = field(default_factory=list)
    kernels: dict[str, WatchedKernel] = field(default_factory=dict)
    alarms: list[Alarm] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def add_point(self, curve: list[tuple[int, float]], step: int, value: float) -> None:
        curve.append((step, value))
        if len(curve) > MOST_POINTS:
            self.stride *= 2
            self.losses[:], self.norms[:] = (self._thinned(each) for each in (self.losses, self.norms))
        curve[-2:] = self._thinned(curve[-2:])

    def _thinned(self, points: list[tuple[int, float]]) -> list[tuple[int, float]]:
        highest: dict[int, tuple[int, float]] = {}
        for point in points:
            stretch = point[0] // self.stride
            highest[stretch] = max(highest.get(stretch, point), point, key=lambda each: each[1])
        return list(highest.values())


@dataclass(frozen=True)
class RankFiles:
    """The files of one rank."""

    session: Path
    rank: int

    @property
    def news(self) -> Path:
        return self._path("json")

    @property
    def running(self) -> Path:
        """Holds the step in progress, and the kernel that is running. It is emptied when the process ends by itself."""
        return self._path("running")

    @property
    def batch(self) -> Path:
        return self._path("batch")

    @property
    def dump(self) -> Path:
        return self._path("dump")

    def _path(self, suffix: str) -> Path:
        return self.session / MONITOR / f"rank-{self.rank}.{suffix}"

    def write(self, news: RankNews) -> None:
        (draft := self._path(f"{os.getpid()}")).write_bytes(msgspec.json.encode(news))
        draft.replace(self.news)


def read_news(session: Path) -> dict[int, RankNews]:
    """Returns each rank's news, by its number."""
    found = {}
    for path in (session / MONITOR).glob("rank-*.json"):
        with suppress(OSError, ValueError, msgspec.DecodeError):
            found[int(path.stem.partition("-")[2])] = msgspec.json.decode(path.read_bytes(), type=RankNews)
    return dict(sorted(found.items()))


def worst_kernels(news: dict[int, RankNews]) -> list[WatchedKernel]:
    """Returns each kernel that has been checked on any rank, the worst first."""

    def badness(row: WatchedKernel) -> tuple[bool, float]:
        return row["status"] not in ("pass", "invalid"), row["margin"] or 0.0

    rows = sorted((row for each in news.values() for row in each.kernels.values()), key=badness)
    return sorted({row["id"]: row for row in rows}.values(), key=badness, reverse=True)
