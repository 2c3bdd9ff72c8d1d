"""Importing a user's Python file, and finding its module-level `hunt`."""

import cProfile  # noqa: F401  (torch imports it late, when a profile.py beside the user's file would shadow its own)
import importlib.util
import os
import re
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from kbisect.errors import UsageError
from kbisect.model.declaration import Hunt


def import_file(path: Path, in_scope: dict[str, Any] | None = None) -> ModuleType:
    """Imports a file by its path. It may use the names of `in_scope` without importing them."""
    sys.path.insert(0, str(path.parent))
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    # Under its own name where that is free, so that pickling works and `import hunt` does not run it twice.
    name = re.sub(r"\W", "_", path.stem)
    taken = name in sys.modules or name in sys.stdlib_module_names or name in ("torch", "triton", "numpy")
    name = f"{name}_hunt" if taken else name
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module).update(in_scope or {})
    sys.argv = [str(path)]
    try:
        loader.exec_module(module)
    except SyntaxError as error:
        place = f"{error.filename or path}, line {error.lineno}" if error.lineno else str(path)
        line = f"\n    {error.text.strip()}" if error.text else ""
        raise UsageError(f"Syntax error in {place}: {error.msg}{line}\nMend it and run again.") from None
    return module


def load_hunt(path: Path) -> Hunt:
    module = import_file(path)
    hunt = getattr(module, "hunt", None)
    if isinstance(hunt, Hunt):
        return hunt
    if others := [name for name, value in vars(module).items() if isinstance(value, Hunt)]:
        raise UsageError(f"{path} has no `hunt`, but `{others[0]}` is a Hunt. Add the line `hunt = {others[0]}`.")
    problem = "has no module-level `hunt`" if hunt is None else f"has a `hunt` that is a {type(hunt).__name__}"
    raise UsageError(f"{path} {problem}. Define `hunt = kbisect.Hunt(...)`; `kbisect init` writes an example.")
