"""Text that is safe to show, and counts and times in words."""

import re
import time

from kbisect.model import secrets

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Outside text with each control code spelled out, so that it cannot steer a terminal, and no secret."""
    return _UNPRINTABLE.sub(lambda found: found.group().encode("unicode_escape").decode(), secrets.hidden(text))


def one_line(text: str, longest: int = 300) -> str:
    text = printable(secrets.hidden(text)[: longest + 1]).replace("\n", "\\n").replace("\t", " ")
    return text if len(text) <= longest else text[: longest - 1] + "…"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ss') else 's'}"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.2f}s" if seconds < 1 else f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest:02d}s" if minutes else f"{rest}s"
    return f"{minutes // 60}h{minutes % 60:02d}m"


def age(moment: float) -> str:
    seconds = time.time() - moment
    for size, unit in ((86400, "day"), (3600, "hour"), (60, "minute")):
        if seconds >= size:
            return f"{count(int(seconds // size), unit)} ago"
    return "just now"
