"""A kernel's file, imported only when a trial needs it, so that one which fails to load spoils no other."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kbisect.execution.importing import import_file

_loaded: dict[Path, Callable[..., Any]] = {}


class KernelFile:
    def __init__(self, path: Path, root: Path) -> None:
        self.__name__ = "kernel_fn"
        self.defined_in, self._root = path, root

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.load()(*args, **kwargs)

    @property
    def search_path(self) -> list[str]:
        """CUDA kernels import the project's own `kernels` package."""
        return (
            [str(self._root)]
            if (self._root / "kernels").is_dir() and b"kernels" in self.defined_in.read_bytes()
            else []
        )

    def takes(self, *args: object) -> bool:
        try:
            inspect.signature(self.load()).bind(*args)
        except TypeError:
            return False
        except ValueError:  # it has no signature to go by
            pass
        return True

    def load(self) -> Callable[..., Any]:
        if self.defined_in not in _loaded:
            # Hugging Face has a `kernels` too. Each side keeps its own.
            theirs = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "kernels"}
            usual = list(sys.path)
            sys.path[:0] = self.search_path
            try:
                module = import_file(self.defined_in)
            finally:
                sys.path[:] = [*usual, str(self.defined_in.parent), *self.search_path]
                sys.modules.update(theirs)
            if not callable(getattr(module, "kernel_fn", None)):
                raise ImportError(f"{self.defined_in.name} defines no kernel_fn")
            _loaded[self.defined_in] = module.kernel_fn
        return _loaded[self.defined_in]
