"""What makes two failures the same failure: their text, less all that varies from run to run."""

import re

from kbisect.model import secrets

_VARYING = [
    (re.compile(r"(?:~|\.{1,2})?(?:/[\w.+@-]+){2,}/?"), "<path>"),
    (re.compile(r"\b0x[0-9a-fA-F]+\b"), "<address>"),
    (re.compile(r"\b(?=[a-z]*\d)[a-z0-9]{20,}\b"), "<hash>"),
    (re.compile(r"[-+]?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"), "N"),
    (re.compile(r"N(?:, ?N)+"), "N"),
    (re.compile(r"\s+"), " "),
]
_COMPILER_ERROR = re.compile(r"(?:\berror(?: #?\w+)?|\bfatal\s*|undefined reference)[: ].*")
_LONGEST = 200


def scrub(text: str) -> str:
    text = secrets.hidden(text)[: 10 * _LONGEST]
    for pattern, replacement in _VARYING:
        text = pattern.sub(replacement, text)
    return text.strip()[:_LONGEST]


def first_line(text: str) -> str:
    return next((line.strip() for line in text.splitlines() if line.strip()), "")


def gist(message: str) -> str:
    """The line that tells a message from others. A build log opens alike for every fault, so it is its first error."""
    opening, *rest = str(secrets.hidden(message)).strip().splitlines() or [""]
    # A message that opens with a place and quotes its source, as Triton's do, goes on after the caret.
    carets = [place for place, line in enumerate(rest) if set(line.strip()) == {"^"}]
    if opening.rstrip().endswith(":") and carets and not any(map(_COMPILER_ERROR.search, rest[: carets[-1]])):
        return f"{opening.strip()} {first_line(chr(10).join(rest[carets[-1] + 1 :])) or rest[carets[-1] - 1].strip()}"
    if re.search(r"compil|build", opening, re.IGNORECASE):
        for line in rest:
            if found := _COMPILER_ERROR.search(line):
                return found.group().strip()
    return opening.strip()
