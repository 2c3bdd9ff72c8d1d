"""Finding the secrets in files that are about to be handed on, also those that kbisect was never told of."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypedDict

from kingfisher_sdk import Scanner

from kbisect.model import secrets

# Kingfisher hides the matches that only help another rule along. Some are a user's name, and some the secret half.
_SECRET_HALF = re.compile(r"secret|password|token")


class Blanked(TypedDict):
    """A place at which a secret has been taken out."""

    file: str
    line: int | None  # None in a file that is no text
    secret: str  # its name


def learn_from(files: Iterable[Path]) -> None:
    """Remembers each secret in these files, so that it is hidden from now on. Nothing leaves this machine."""
    scanner = Scanner()
    for path in files:
        data = path.read_bytes()
        for found in scanner.scan(data):
            place = found.to_dict()["location"]
            value = os.fsdecode(data[place["start_offset"] : place["end_offset"]])
            is_secret = found.visible or _SECRET_HALF.search(found.rule_id)
            if is_secret and len(value) >= secrets.SHORTEST and "${secret" not in value:
                secrets.remember(found.rule_id.rpartition(".")[2], value)
        for name, value in secrets.settings_in(os.fsdecode(data), is_code=path.suffix == ".py"):
            secrets.remember(name, value)


def blanked_in(path: Path, name: str) -> Iterator[Blanked]:
    """Yields the first place of each secret that is hidden in a file."""
    text, seen = os.fsdecode(path.read_bytes()), set()
    for found in secrets.PLACEHOLDER.finditer(text):
        if found[1] not in seen:
            seen.add(found[1])
            line = None if "\0" in text else text.count("\n", 0, found.start()) + 1
            yield Blanked(file=name, line=line, secret=found[1])
