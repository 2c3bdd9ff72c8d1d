"""Keeping the environment's secrets out of sessions and exports.

A secret is written as `${secret:NAME}`. Reading a session puts the value back, where that variable is set.
"""

import functools
import os
import re
from typing import Any

from kbisect.wire import map_strings

_SECRET_NAME = re.compile(
    r"(?:TOKEN|SECRET|PASSW(?:OR)?D|PASSPHRASE|CREDENTIAL|COOKIE|(?:\b|_|API)(?:KEY|AUTH|PASS|PAT))S?(?:\b|_)"
)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
PLACEHOLDER = re.compile(r"\$\{secret:([^{}\s]+)\}")
# A shorter value is too likely to turn up by chance.
_SHORTEST = 8


def known() -> dict[str, str]:
    """From name to value, the longest first."""
    return _among(tuple(os.environ._data.items()))  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=1)
def _among(_: object) -> dict[str, str]:
    found = {}
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name.upper()) and not (os.path.isabs(value) and os.path.exists(value)):
            found[name] = value
        elif password := _PASSWORD_IN_URL.search(value):
            found[f"{name}.password"] = password[1]
    longest_first = sorted(found.items(), key=lambda each: -len(each[1]))
    return {name: value for name, value in longest_first if len(value) >= _SHORTEST}


def hidden(value: Any) -> Any:
    """Text, bytes, or any plain structure of them."""
    secrets = known()

    def hide(text: Any) -> Any:
        for name, secret in secrets.items():
            pair = (secret, f"${{secret:{name}}}")
            text = text.replace(*(map(os.fsencode, pair) if isinstance(text, bytes) else pair))
        return text

    return value if not secrets else hide(value) if isinstance(value, bytes) else map_strings(value, hide)


def restored(value: Any) -> Any:
    secrets = known()

    def restore(text: str) -> str:
        return PLACEHOLDER.sub(lambda found: secrets.get(found[1], found[0]), text) if "${" in text else text

    return map_strings(value, restore) if secrets else value
