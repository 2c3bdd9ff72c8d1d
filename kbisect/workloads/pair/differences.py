"""All that differs between a good command and a bad one, as changes, and the command that has some of them."""

import os
import shlex
import shutil
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from kbisect.errors import UsageError
from kbisect.model import secrets
from kbisect.model.changes import ChangeInfo
from kbisect.workloads.pair.configs import ABSENT, ConfigPair, Key, is_config, value_in_words
from kbisect.workloads.pair.environments import Environment, EnvironmentPair, python_of
from kbisect.workloads.pair.words import Words, in_order, values_of

LAUNCHER, ENVIRONMENT = "launcher", "environment"  # the second is all that differs besides the packages that are listed
_MOST_KEYS = 1000  # a file that differs in more holds data, and is one change
_UNSET = "unset"


class Differences:
    def __init__(self, good: list[str], bad: list[str]) -> None:
        self.good, self.bad = Words.of(good, bad), Words.of(bad, good)
        self._variables: dict[str, str] = {}  # names, by the change's id
        self._settings: dict[str, str] = {}  # keys, likewise
        # By a setting's key and the place of one of its values: the two files, and their keys by the change's id.
        self._files: dict[tuple[str, int], tuple[ConfigPair, dict[str, Key]]] = {}
        self._changes: list[ChangeInfo] = []
        self.remarks: list[str] = []
        self._compare_variables()
        for key in in_order(self.good.settings, self.bad.settings):
            self._compare_setting(key, self.good.settings.get(key), self.bad.settings.get(key))

    @property
    def files(self) -> list[str]:
        """The files of settings that it has read."""
        return [os.path.abspath(each) for pair, _ in self._files.values() for each in (pair.good, pair.bad)]

    @cached_property
    def environments(self) -> EnvironmentPair | None:
        """The two commands' environments, unless they have the same."""
        good, bad = (python_of(each.launcher[0]) for each in (self.good, self.bad))
        if not (good and bad) or (os.path.dirname(good) == os.path.dirname(bad) and os.path.samefile(good, bad)):
            return None
        return EnvironmentPair(Environment(good), Environment(bad))

    def changes(self, imported: set[str]) -> list[ChangeInfo]:
        """Returns every difference. `imported` are the top modules that either command imports."""
        changes = list(self._changes)
        if self._launchers_differ:
            good, bad = (shlex.join(each.launcher) for each in (self.good, self.bad))
            changes.append(ChangeInfo(LAUNCHER, "option", target=LAUNCHER, default=good, value=bad))
        if (pair := self.environments) is None:
            return changes
        for name in (leaders := pair.leaders(imported)):
            old, new = pair.good.version(name) or "not installed", str(pair.bad.version(name))
            changes.append(ChangeInfo(f"{name}=={new}", "package", target=name, default=old, value=new))
        if not leaders or set(pair.differing) - pair.with_needs(set(leaders)):
            good, bad = self.good.launcher[0], self.bad.launcher[0]
            changes.append(ChangeInfo(ENVIRONMENT, "package", target="all else", default=good, value=bad))
        return changes

    def mixed(self, on: Collection[str], packages: list[str], folder: Path) -> tuple[list[str], dict[str, str]]:
        """Returns the command and its variables, with the bad one's side of these changes and else the good one's.

        `packages` are the ids of all the changes that are packages. What it has to write goes into `folder`.
        """
        taken = {name for change, name in self._variables.items() if change in on}
        variables = {name: value for name, value in self.good.variables.items() if name not in taken}
        variables |= {name: value for name, value in self.bad.variables.items() if name in taken}
        words = list((self.bad if LAUNCHER in on else self.good).launcher)
        if pair := self.environments:
            names = pair.with_needs({each.partition("==")[0] for each in packages if each in on} - {ENVIRONMENT})
            is_bad = ENVIRONMENT in on or set(packages) <= set(on)
            listed = pair.with_needs({each.partition("==")[0] for each in packages} - {ENVIRONMENT})
            words[0] = self._program_in(self.bad if is_bad else self.good, words[0])
            if linked := listed - names if is_bad else names:
                pair.link(pair.good if is_bad else pair.bad, linked, site := folder / "mixed" / "site-packages")
                usual = variables.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
                variables["PYTHONPATH"] = os.pathsep.join(filter(None, [usual, str(site)]))
        taken = {key for change, key in self._settings.items() if change in on}
        for key in in_order(self.good.settings, self.bad.settings):
            own = (self.bad if key in taken else self.good).settings.get(key, [])
            for number, ((owner, _), (files, keys)) in enumerate(self._files.items()):
                if owner == key:
                    path = files.mixed(
                        {each for change, each in keys.items() if change in on}, folder / f"config-{number}"
                    )
                    own = [word.removesuffix(files.good) + path if word.endswith(files.good) else word for word in own]
            words += own
        return words, variables

    @property
    def _launchers_differ(self) -> bool:
        good, bad = self.good.launcher, self.bad.launcher
        if good[1:] != bad[1:]:
            return True
        names = [os.path.basename(each[0]) for each in (good, bad)]
        if all(name.startswith("python") for name in names):
            return False
        return names[0] != names[1] or (not self.environments and shutil.which(good[0]) != shutil.which(bad[0]))

    def _program_in(self, side: Words, program: str) -> str:
        """Returns a program as one side's environment has it."""
        own = side.launcher[0]
        return (
            own
            if own == program or not self._launchers_differ
            else os.path.join(os.path.dirname(shutil.which(own) or own), os.path.basename(program))
        )

    def _compare_variables(self) -> None:
        for name in self.bad.variables | self.good.variables:
            old, new = self.good.variables.get(name), self.bad.variables.get(name)
            if old != new:
                change = f"without {name}={old}" if new is None else f"{name}={new}"
                self._variables[change] = name
                values = {"default": _UNSET if old is None else old, "value": _UNSET if new is None else new}
                self._changes.append(ChangeInfo(change, "variable", target=name, **values))  # type: ignore[arg-type]

    def _compare_setting(self, key: str, good: list[str] | None, bad: list[str] | None) -> None:
        old, new = (None if each is None else values_of(each) for each in (good, bad))
        if old == new or (old and new and len(old) == len(new) and self._compare_files(key, old, new)):
            return
        change = " ".join(bad) if bad else f"without {' '.join(good or [])}"
        self._settings[change] = key
        default, value = (_UNSET if each is None else " ".join(each) or "given" for each in (old, new))
        self._changes.append(ChangeInfo(change, "option", target=key.removesuffix("="), default=default, value=value))

    def _compare_files(self, key: str, old: list[str], new: list[str]) -> bool:
        """Lists the keys of the files that a setting names. Returns False unless those are all that it differs in."""
        pairs = {place: each for place, each in enumerate(zip(old, new, strict=True)) if each[0] != each[1]}
        if not all(is_config(word) for pair in pairs.values() for word in pair):
            return False
        try:
            files = {place: ConfigPair(*pair) for place, pair in pairs.items()}
        except UsageError as error:  # the script may well read what we cannot
            self.remarks.append(f"{error} So the whole file is one change.")
            return False
        if large := [each.bad for each in files.values() if len(each.values) > _MOST_KEYS]:
            self.remarks.append(f"{large[0]} differs in over {_MOST_KEYS:,} keys, so the whole file is one change.")
            return False
        for place, pair in files.items():
            self._files[key, place] = pair, (keys := {})
            for path, values in pair.values.items():
                name = ".".join(map(str, path))
                default, value = (_UNSET if each is ABSENT else _shown(name, each) for each in values)
                change = f"without {pair.good}:{name}" if values[1] is ABSENT else f"{pair.bad}:{name}={value}"
                keys[change] = path
                self._changes.append(
                    ChangeInfo(change, "key", target=f"{pair.bad}:{name}", default=default, value=value)
                )
        return True


def _shown(name: str, value: object) -> str:
    """Returns a value in words, unless it is a secret, which no session may hold."""
    words = value_in_words(value)
    is_secret = any(secrets.settings_in(f'{name.rpartition(".")[2]}="{words}"')) or any(secrets.settings_in(words))
    return "(a secret)" if is_secret else words
