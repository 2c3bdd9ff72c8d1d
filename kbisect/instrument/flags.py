"""Torch's flags inside an unmodified script: seeing which ones it sets, and overruling it.

Only the script is overruled. torch changes its own flags as it compiles, and must be left to.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import internals
from .compiler import around_each_compile
from .patches import after_import, wrap
from .steering.caches import NO_GRAPH_CACHES

CONFIGS = ("torch._inductor.config", "torch._dynamo.config", "torch._functorch.config", "torch.compiler.config")
_NOT_THE_SCRIPTS = {*NO_GRAPH_CACHES, "TORCHINDUCTOR_CACHE_DIR"}
_NOTHING = object()


def config_entries(owner: Any) -> dict[str, Any]:
    """Returns torch's record of each flag if `owner` is one of its config modules, and else nothing."""
    return owner._config if isinstance(owner, ModuleType) and hasattr(type(owner), "get_config_copy") else {}


def set_flag(owner: Any, key: str, value: Any) -> None:
    """Sets a flag so that it wins over a variable that forces it, and holds in every thread."""
    setattr(owner, key, value)
    while (entry := config_entries(owner).get(key)) and entry.alias:
        module, _, key = entry.alias.rpartition(".")
        owner = importlib.import_module(module)
    if entry:
        # torch keeps an assignment to the thread that made it. The others read this.
        entry.env_value_force, entry.env_value_default = internals.UNSET, value


class FlagOverrides:
    """A trial's rulings on the flags that a script sets, and the hooks that enforce them."""

    def __init__(self, plan: dict[str, Any], report: Callable[..., None]) -> None:
        self.held: dict[str, Any] = plan["held"]  # these have the given value whatever the script says
        self.dropped: list[str] = plan["dropped"]  # these keep torch's default
        # For single keys of a dict-valued flag: a list with the value to hold, or None to drop the key.
        self.entries: dict[str, dict[Any, list[Any] | None]] = plan["entries"]
        self.discovering: bool = plan["discover"]
        self._report = report
        self._defaults: dict[str, Any] = {}
        self._dicts_seen = False

    def install(self) -> None:
        after_import("torch.utils._config_module", self._intercept)
        internals.intercept("options_are_applied", self._apply_options)
        around_each_compile(self._catch_up_with_dicts, lambda: None)
        for module in {*CONFIGS, *(module for module, _ in self._places())}:
            after_import(module, self._take_over)

    def _places(self) -> list[tuple[str, str]]:
        return [(name.partition(":")[0], name.partition(":")[2]) for name in (*self.held, *self.dropped, *self.entries)]

    def _take_over(self, module: Any) -> None:
        if module.__name__ in CONFIGS and (self.discovering or self.dropped):
            self._read_environment(module)
        for owner, key in self._places():
            if owner != module.__name__:
                continue
            name = f"{owner}:{key}"
            self._report("arrived", name=name)
            if key in config_entries(module) and (real := _real_name(module, key)) != name:
                self._rename(name, real)
            elif config_entries(module):
                self._enforce(module, key)
            elif name in self.held:
                _hold_attribute(module, key, self.held[name])

    def _enforce(self, config: Any, key: str) -> None:
        name = f"{config.__name__}:{key}"
        usual = self._defaults.get(name, getattr(config, key))
        if (value := self._overruled(name, usual)) is not _NOTHING or name in self._defaults:
            set_flag(config, key, usual if value is _NOTHING else value)

    def _rename(self, alias: str, real: str) -> None:
        """Makes an alias's ruling hold under the flag's real name too, without importing that name's module early."""
        if alias in self.dropped:
            self.dropped.append(real)
        for rulings in (self.held, self.entries):
            if alias in rulings:
                rulings[real] = rulings[alias]
        owner, _, key = real.partition(":")
        after_import(owner, lambda config: self._enforce(config, key))

    def _read_environment(self, config: Any) -> None:
        """Finds the flags that variables have set, by loading the config module again without the variables."""
        variables = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(("TORCH", "AOT_", "INDUCTOR", "PYTORCH_")) and name not in _NOT_THE_SCRIPTS
        }
        if not variables:
            return
        spec = importlib.util.spec_from_file_location(f"{config.__name__}_without_variables", config.__file__)
        assert spec and spec.loader
        stock = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        try:
            for variable in variables:
                del os.environ[variable]
            spec.loader.exec_module(stock)
        finally:
            os.environ.update(variables)
            del sys.modules[spec.name]
        for key, entry in config._config.items():
            if entry.alias is None and not getattr(entry, "deprecated", False):
                value, default = getattr(config, key), getattr(stock, key)
                if isinstance(value, (bool, int, float, str, type(None))) and value != default:
                    self._defaults[f"{config.__name__}:{key}"] = default
                    self._saw(config, key, value)

    def _overruled(self, name: str, value: Any) -> Any:
        if name in self.entries and isinstance(value, (dict, type(None))):
            rulings = self.entries[name]
            kept = {key: item for key, item in (value or {}).items() if key not in rulings}
            return {**kept, **{key: ruling[0] for key, ruling in rulings.items() if ruling}}
        return self.held.get(name, _NOTHING if name in self.dropped else value)

    def _filtered(self, config: Any, changes: dict[str, Any]) -> dict[str, Any]:
        """Returns the changes that the script asked for, as the trial's rulings leave them."""
        allowed = {}
        for key, value in changes.items():
            if key in config._config:
                self._saw(config, key, value)
            if (ruled := self._overruled(_real_name(config, key), value)) is not _NOTHING:
                allowed[key] = ruled
        return allowed

    def _saw(self, config: Any, key: str, value: Any) -> None:
        if not self.discovering or config.__name__ not in CONFIGS:
            return
        entry = config._config[key]
        default = self._defaults.get(f"{config.__name__}:{key}", getattr(config, key) if entry.alias else entry.default)
        if value is default or (type(value) is type(default) and value == default):
            return
        report = functools.partial(self._report, "flag", module=config.__name__, key=key)
        changed = {}
        if isinstance(value, dict) and isinstance(default or {}, dict):
            changed = {each: item for each, item in value.items() if (default or {}).get(each, _NOTHING) != item}
        if changed and all(isinstance(each, (str, int)) for each in changed):
            for each, item in changed.items():
                report(entry=each, value=_text(item), default="unset")
        else:
            report(entry=None, value=_text(value), default=_text(default))

    def _intercept(self, module: Any) -> None:
        def assigned(assign: Callable[..., None], config: Any, key: str, value: Any) -> None:
            mine = key in config._bypass_keys or not _is_called_by_the_script()
            for allowed in [value] if mine else self._filtered(config, {key: value}).values():
                assign(config, key, allowed)

        def patched(usual: Callable[..., Any], config: Any, arg1: Any = None, arg2: Any = None, **changes: Any) -> Any:
            if not _is_called_by_the_script():
                return usual(config, arg1, arg2, **changes)
            asked = {arg1: arg2} if isinstance(arg1, str) else {**(arg1 or {}), **changes}
            return usual(config, self._filtered(config, asked))

        wrap(module.ConfigModule, "__setattr__", assigned)
        wrap(module.ConfigModule, "patch", patched)

    def _apply_options(self, apply: Callable[..., None], backend: Any, options: dict[str, Any] | None) -> None:
        """Filters the flags that `torch.compile(mode=..., options=...)` sets."""
        asked = {key.replace("-", "_"): value for key, value in (options or {}).items()}
        apply(backend, self._filtered(importlib.import_module(CONFIGS[0]), asked))

    def _catch_up_with_dicts(self) -> None:
        """Reports and overrules dict-valued flags as a compile starts, since `flag["key"] = value` meets no hook."""
        if self.discovering and not self._dicts_seen and (config := sys.modules.get(CONFIGS[0])):
            self._dicts_seen = True  # later on, torch adds keys of its own
            for key, entry in config._config.items():
                if isinstance(entry.default, dict):
                    self._saw(config, key, getattr(config, key))
        for name in self.entries:
            owner, _, key = name.partition(":")
            if config := sys.modules.get(owner):
                set_flag(config, key, self._overruled(name, getattr(config, key)))


def _real_name(config: Any, key: str) -> str:
    alias = getattr(config._config.get(key), "alias", None)
    return ":".join(alias.rsplit(".", 1)) if alias else f"{config.__name__}:{key}"


def _is_called_by_the_script() -> bool:
    frame = sys._getframe(3)  # past the hook and its wrapper
    if frame.f_globals.get("__name__") == "torch.utils._config_module":
        # A patch was filtered when it was made. A dotted key or a loaded config has only passed through.
        if frame.f_code.co_name not in ("__setattr__", "load_config") or frame.f_back is None:
            return False
        frame = frame.f_back
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in ("torch", "functorch", "kbisect", __package__)


def _hold_attribute(module: Any, path: str, value: Any) -> None:
    """Sets an attribute of what is no torch config, and gives its owner a class that ignores later assignments."""
    *steps, attribute = path.split(".")
    owner: Any = functools.reduce(getattr, steps, module)
    if isinstance(owner, type) or not hasattr(owner, "__dict__"):
        setattr(owner, attribute, value)
        return
    assign: Any = type(owner).__setattr__
    assign(owner, attribute, value)

    def __setattr__(self: Any, name: str, new: Any) -> None:
        assign(self, name, value if name == attribute else new)

    holding = type(type(owner).__name__, (type(owner),), {"__setattr__": __setattr__})
    object.__setattr__(owner, "__class__", holding)


def _text(value: Any) -> str:
    """Returns a value as text that is the same in every process, as part of an id must be."""
    if isinstance(value, (set, frozenset)):
        return "{" + ", ".join(sorted(map(_text, value))) + "}"
    text = repr(value)
    return text if " at 0x" not in text else getattr(value, "__qualname__", type(value).__name__)
