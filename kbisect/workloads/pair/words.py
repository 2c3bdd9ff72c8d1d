"""A command's words as settings that can be taken from either of two commands: variables, options and overrides."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

_VARIABLE = re.compile(r"[A-Za-z_]\w*=")
_OVERRIDE = re.compile(r"(?:\+{0,2}([\w.@/-]+)=|~([\w.@/-]+))")  # Hydra's and OmegaConf's
_OPTION = re.compile(r"--?[A-Za-z_]")
Settings = dict[str, list[str]]  # the words of each, by a key that is the same whatever its value


@dataclass
class Words:
    variables: dict[str, str]
    launcher: list[str]  # all that comes before the script, beginning with the program
    settings: Settings  # the script and its arguments, in their order

    @property
    def argv(self) -> list[str]:
        """The command without its variables."""
        return [*self.launcher, *(word for each in self.settings.values() for word in each)]

    @classmethod
    def of(cls, argv: list[str], other: Sequence[str] = ()) -> "Words":
        """Splits a command. An option that it or the `other` one gives again and again takes one override each time."""
        repeated = {word for each in (argv, other) for word, times in Counter(each).items() if times > 1}
        has_variables = argv[0] == "env" and not argv[1:2][0].startswith("-") if argv[1:] else False
        assigned = list(itertools.takewhile(_VARIABLE.match, argv[has_variables:]))
        words = argv[has_variables + len(assigned) :] or argv
        variables = {name: value for name, _, value in (each.partition("=") for each in assigned)}
        scripts = [
            place
            for place, word in enumerate(words)
            if place and (word.endswith((".py", ".sh")) or words[place - 1] == "-m")
        ]
        if not scripts:
            return cls(variables, words[:1], _settings_in(words[1:], repeated))
        # `python -m torch.distributed.run train.py` has a launcher, and `python -m trainer config.py` has none.
        is_launcher = len(scripts) > 1 and re.search(r"\b(?:run|launch)$", words[scripts[0]])
        script = scripts[bool(is_launcher)]
        return cls(
            variables, words[:script], {"the script": [words[script]]} | _settings_in(words[script + 1 :], repeated)
        )


def _settings_in(words: list[str], repeated: set[str]) -> Settings:
    groups: list[list[str]] = []
    for word in words:
        last = groups[-1] if groups else [""]
        is_open = _OPTION.match(last[0]) and "=" not in last[0] and not _OVERRIDE.match(last[-1] if last[1:] else "")
        is_value = not _OVERRIDE.match(word) or (len(last) == 1 and last[0] in repeated)
        if is_open and is_value and not _OPTION.match(word):
            last.append(word)
        else:
            groups.append([word])
    settings: Settings = {}
    places = Counter[str]()
    for group in groups:
        override = _OVERRIDE.match(group[-1]) if not _OPTION.match(group[-1]) else None
        if override:
            key = " ".join([*group[:-1], f"{override[1] or override[2]}="])
        elif _OPTION.match(group[0]):
            key = group[0].partition("=")[0]
        else:
            places["word"] += 1
            key = f"word {places['word']}"
        settings.setdefault(key, []).extend(group)
    return settings


def values_of(words: list[str]) -> list[str]:
    """Returns a setting's values without its name, so that `--lr=1` and `--lr 1` come out the same."""
    if _OPTION.match(words[0]):
        name = words[0].partition("=")[0]
        return [word.removeprefix(f"{name}=") for word in words if word != name]
    return [words[-1].partition("=")[2] if "=" in words[-1] and _OVERRIDE.match(words[-1]) else words[-1]]


def in_order(good: Settings, bad: Settings) -> list[str]:
    """Returns the keys of both in the bad one's order, with each that it lacks after its neighbour in the good one."""
    keys = list(bad)
    for before, key in itertools.pairwise(["", *good]):
        if key not in keys:
            keys.insert(keys.index(before) + 1 if before else 0, key)
    return keys
