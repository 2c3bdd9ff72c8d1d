"""Watching imports, to learn which sources and packages a result depends on."""

import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType

from kbisect.model.places import is_local_file

# A .pyc knows its source by size and whole seconds, so it cannot be trusted across an edit this close to it.
_PYC_BLIND_SECONDS = 2.0


_get_code, _create_extension = SourceFileLoader.get_code, ExtensionFileLoader.create_module


def watch_local_sources(report: Callable[[str], object]) -> None:
    """Call `report(path)` just before each of the user's own files is imported."""

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if not is_local_file(loader.path):
            return _get_code(loader, name)
        report(loader.path)
        with suppress(OSError):
            cached = importlib.util.cache_from_source(loader.path)
            if os.path.getmtime(cached) - os.path.getmtime(loader.path) > _PYC_BLIND_SECONDS:
                return _get_code(loader, name)
        return compile(loader.get_data(loader.path), loader.path, "exec", dont_inherit=True)

    def create_extension(loader: ExtensionFileLoader, spec: ModuleSpec) -> ModuleType:
        if is_local_file(loader.path) and "torch_extensions" not in loader.path:
            report(loader.path)
        return _create_extension(loader, spec)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]
    ExtensionFileLoader.create_module = create_extension  # type: ignore[method-assign,assignment]


def import_ahead(names: list[str]) -> None:
    """One that fails is left to the trial that needs it."""
    with warnings.catch_warnings(action="ignore"):
        for name in names:
            with suppress(Exception):
                importlib.import_module(name)


def installed_modules() -> list[str]:
    """What has been imported from libraries, in the order of import."""
    files = ((name, getattr(module, "__dict__", {}).get("__file__")) for name, module in list(sys.modules.items()))
    return [
        name
        for name, file in files
        if isinstance(file, str) and (name.partition(".")[0] == "torch" or not is_local_file(file))
        if name.partition(".")[0] != "kbisect" and not name.startswith("__")
    ]
