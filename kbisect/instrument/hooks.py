"""Acting on a module as soon as it has been imported."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_LONGEST_SOCKET_PATH = 107


class _AfterImport:
    def __init__(self, name: str, act: Callable[[Any], object]) -> None:
        self.name, self.act, self.searching = name, act, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self.act(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def after_import(name: str, act: Callable[[Any], object]) -> None:
    if name in sys.modules:
        act(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, act))


def shorten_socket_paths() -> None:
    """Lets multiprocessing work in a trial's own temporary folder, whose path may be too long for a socket's."""

    def replace(connection: Any) -> None:
        usual = connection.arbitrary_address

        def arbitrary_address(family: str) -> Any:
            address = usual(family)
            is_too_long = family == "AF_UNIX" and len(os.fsencode(address)) > _LONGEST_SOCKET_PATH
            return f"\0listener-{os.urandom(16).hex()}" if is_too_long else address

        connection.arbitrary_address = arbitrary_address

    after_import("multiprocessing.connection", replace)
