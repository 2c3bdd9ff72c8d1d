"""What a shadow run says: which sites to try first, and which are wrong although no trial shows it."""

import math
from typing import Any

from kbisect.model.trial import SIDE_EFFECT, Status, Verdict

Row = dict[str, Any]
_SUSPICIOUS_MARGIN = 0.5


def rows_of(progress: dict[str, Row], verdict: Verdict) -> list[Row]:
    """The worst first. If the run died, it did so in the replacement that was running."""
    died = {"status": verdict.status.value, "detail": verdict.detail, "signature": verdict.signature, "margin": None}
    rows = [row | died if row.get("is_running") and verdict.status.failed else row for row in progress.values()]
    rows = [{key: value for key, value in row.items() if key != "is_running"} for row in rows]
    return sorted(rows, key=lambda row: (-_rank(row), -(row.get("margin") or _margin_if_unknown(row))))


def is_bad(row: Row) -> bool:
    return _rank(row) == 2


def weights(rows: list[Row]) -> dict[str, float]:
    """For each suspect, its share of the suspicion."""
    suspects = [row for row in rows if _rank(row) or (row.get("margin") or 0) > _SUSPICIOUS_MARGIN]
    shares = {row["change"]: (1 if is_bad(row) else 0.1) / math.sqrt(place) for place, row in enumerate(suspects, 1)}
    total = max(sum(shares.values()), 0.4)
    return {change: share / total for change, share in shares.items()}


def first_bad_call(rows: list[Row]) -> Row | None:
    return min(filter(is_bad, rows), key=lambda row: row["call"], default=None)


def plainly_wrong(rows: list[Row]) -> list[str]:
    return [
        row["change"] for row in rows if is_bad(row) and row["status"] in (Status.WRONG_RESULT, Status.WRONG_GRADIENT)
    ]


def _rank(row: Row) -> int:
    return 0 if not Status(row["status"]).failed else 1 if row["signature"] == SIDE_EFFECT else 2


def _margin_if_unknown(row: Row) -> float:
    return math.inf if is_bad(row) else 0.0
