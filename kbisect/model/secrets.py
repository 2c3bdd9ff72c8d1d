"""Keeping secrets out of sessions and exports: those of the environment, and those in the words of a hunt.

A secret is written as `${secret:NAME}`. Reading a session puts the value back, where that variable is set.
"""

import functools
import itertools
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from kbisect.wire import map_strings

PLACEHOLDER = re.compile(r"\$\{secret:([^{}\s]+)\}")
# A shorter value is too likely to turn up by chance, so it is hidden only where its name stands before it.
SHORTEST = 8

_SECRET_VARIABLE = re.compile(
    r"(?:TOKEN|SECRET|PASSW(?:OR)?D|PASSPHRASE|CREDENTIAL|COOKIE|(?:\b|_|API)(?:KEY|AUTH|PASS|PAT))S?(?:\b|_)"
)
# Models have tokens and keys too, so the name of an option must end in the telling word.
_PASSWORD_NAME = re.compile(r"(?:PASSW(?:OR)?D|PASSPHRASE|SECRET|(?:API|ACCESS|SECRET|PRIVATE)_?KEY|CREDENTIALS?)$")
_TOKEN_NAME = re.compile(r"(?:TOKEN|COOKIE)$")
_MODELS_TOKEN = re.compile(r"(?:^|_)(?:PAD|EOS|BOS|UNK|SEP|CLS|MASK|STOP|START|END|IMAGE|PLACEHOLDER|INITIALIZER)_")
_KEY_NAME = re.compile(r"(?:^|_)(?:KEY|AUTH|PASS|PAT)$")
_RANDOM_LOOKING = re.compile(r"(?=.*\d.*\d.*\d)(?=.*[A-Za-z])[\w+/=.~-]{16,}")
_NO_SECRET = re.compile(r"[-+]?[\d._]+(?:e[-+]?\d+)?|true|false|none|null|\$[{(]?\w.*|\{\w*\}|<.*>|-.*", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
_QUOTED_SETTING = re.compile(r"""(?<![\w-])([A-Za-z_][\w-]{0,63})["']?\]? ?[:=] {0,3}(["'])([^\s"']+)\2""")
_BARE_SETTING = re.compile(r"""^[ \t]*(?:export )?([A-Za-z_][\w-]{0,63}) ?[:=] {0,3}([^\s"']+)\r?$""", re.MULTILINE)

_given: dict[str, str] = {}  # by name: the secrets that are not found in the environment
_leads: dict[str, str] = {}  # by name: for a short secret, the option or variable that it follows


def known() -> dict[str, str]:
    """Returns the value of each secret by its name, the longest first."""
    return _find_secrets(tuple(os.environ._data.items()), tuple(_given.items()))  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=1)
def _find_secrets(*_cache_key: object) -> dict[str, str]:
    found = {}
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name.upper()) and not (os.path.isabs(value) and os.path.exists(value)):
            found[name] = value
        elif password := _PASSWORD_IN_URL.search(value):
            found[f"{name}.password"] = password[1]
    found = {name: value for name, value in found.items() if len(value) >= SHORTEST} | _given
    return dict(sorted(found.items(), key=lambda each: -len(each[1])))


def given() -> dict[str, str]:
    """Returns the variables with which another kbisect would know the secrets that this one has been told."""
    return dict(_given)


def give(name: str, value: str) -> None:
    """Makes `value` the secret of this name, for the rest of the process."""
    _given[name] = value


def remember(lead: str, value: str, suffix: str = "") -> None:
    """Hides `value` from now on, under a name that is made from the option or variable that it was given to."""
    name = next((name for name, secret in known().items() if secret == value), None)
    if name is None:
        stem = _as_variable(lead) + suffix
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        name = next(each for each in names if each not in _given and os.environ.get(each, value) == value)
        give(name, value)
    if len(value) < SHORTEST:
        _leads[name] = lead


def learn(words: Any) -> None:
    """Remembers each secret in a command, in its options, or in any plain structure of those."""
    if isinstance(words, dict):
        for each in words.values():
            learn(each)
    elif isinstance(words, str):
        learn([words])
    elif isinstance(words, list | tuple):
        texts = [each for each in words if isinstance(each, str)]
        for lead, value in (*_in_words(texts), *(found for each in texts for found in settings_in(each))):
            remember(lead, value)
        for each in words:
            if not isinstance(each, str):
                learn(each)


def learn_changes(assignments: list[str]) -> None:
    """Remembers the secrets among `--env` changes. Under its variable's own name, one would be on in every trial."""
    for name, value in _in_words(assignments):
        remember(name, value, "_WHEN_ON")


def settings_in(text: str, is_code: bool = True) -> Iterator[tuple[str, str]]:
    """Yields the name and the value of each secret that source code or a file of settings spells out."""
    settings = [(found[1], found[3]) for found in _QUOTED_SETTING.finditer(text)]
    settings += [] if is_code else _BARE_SETTING.findall(text)
    for name, value in settings:
        is_a_name = re.fullmatch(r"[A-Z_]+", value) or _as_variable(value) == _as_variable(name)
        if len(value) >= SHORTEST and not is_a_name and _is_secret(name.lower(), value):
            yield name, value


def _in_words(words: list[str]) -> Iterator[tuple[str, str]]:
    for before, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        if before.startswith("-") and "=" not in before and _is_secret(before, word):
            yield before, word
        elif equals and re.fullmatch(r"[\w.+-]+", name) and _is_secret(name, value):
            yield name, value
        elif (password := _PASSWORD_IN_URL.search(word)) and len(password[1]) >= SHORTEST and "$" not in password[1]:
            yield "URL_PASSWORD", password[1]
        if len(word.split()) > 1:  # such as the argument of `sh -c`
            with suppress(ValueError):
                inner = shlex.split(word)
                yield from _in_words([each.rstrip(";") for each in inner if each != word])


def _is_secret(name: str, value: str) -> bool:
    variable = _as_variable(name)
    if not value or PLACEHOLDER.search(value) or os.path.exists(value):
        return False
    if _PASSWORD_NAME.search(variable):
        return value.isdigit() or not _NO_SECRET.fullmatch(value)
    if len(value) < SHORTEST or _NO_SECRET.fullmatch(value) or _MODELS_TOKEN.search(variable) or " " in value:
        return False
    if name.isupper():
        return bool(_SECRET_VARIABLE.search(variable))
    return bool(_TOKEN_NAME.search(variable) or (_KEY_NAME.search(variable) and _RANDOM_LOOKING.fullmatch(value)))


def _as_variable(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_").upper()


def may_be_in(data: bytes) -> bool:
    return any(os.fsencode(secret) in data for secret in known().values())


def hidden(value: Any) -> Any:
    """Returns text, bytes, or any plain structure of them, with a placeholder for each secret."""
    secrets = known()
    if not secrets:
        return value
    if isinstance(value, bytes):
        return os.fsencode(_hide(os.fsdecode(value), secrets)) if may_be_in(value) else value
    return map_strings(_without_short_words(value) if _leads else value, lambda text: _hide(text, secrets))


def _hide(text: str, secrets: dict[str, str]) -> str:
    for name, secret in secrets.items():
        if len(secret) >= SHORTEST:
            text = text.replace(secret, _placeholder(name))
        elif name in _leads and secret in text:
            pattern = rf"""({re.escape(_leads[name])}[=\s,'"]+){re.escape(secret)}(?![^\s,;'"])"""
            text = re.sub(pattern, rf"\g<1>{_placeholder(name)}", text)
    return text


def _without_short_words(value: Any) -> Any:
    """Hides each short secret that is a word of its own, after its option."""
    if isinstance(value, dict):
        return {key: _without_short_words(item) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    words = [_without_short_words(item) for item in value]
    for name, lead in _leads.items():
        for place in range(1, len(words)):
            if (words[place - 1], words[place]) == (lead, _given[name]):
                words[place] = _placeholder(name)
    return words


def _placeholder(name: str) -> str:
    return f"${{secret:{name}}}"


def as_shell_line(words: list[str]) -> str:
    """Returns a command in which the shell takes each secret from the variable of its name."""

    def quoted(word: str) -> str:
        parts = enumerate(PLACEHOLDER.split(word))  # the odd ones are names
        return (
            "".join(f'"${_as_variable(part)}"' if at % 2 else shlex.quote(part) for at, part in parts if part) or "''"
        )

    return " ".join(map(quoted, hidden(words)))


def restored(value: Any) -> Any:
    def value_of(found: re.Match[str]) -> str:
        if found[1] not in known() and os.environ.get(found[1]):
            give(found[1], os.environ[found[1]])
        return known().get(found[1], found[0])

    return map_strings(value, lambda text: PLACEHOLDER.sub(value_of, text) if "${" in text else text)


def lacking(value: Any) -> list[str]:
    """Returns the name of each secret that could not be put back into a value."""
    return list(dict.fromkeys(PLACEHOLDER.findall(repr(value))))
