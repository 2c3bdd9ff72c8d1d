"""Live Python values as source text that builds them again, with their tensors kept apart."""

import functools
import inspect
import keyword
import math
import os
import sys
from enum import Enum
from pathlib import Path
from typing import Any

import torch

from kbisect.model.places import is_kbisect_file, is_user_file

_DEEPEST = 12
_MODULE_INNARDS = set(vars(torch.nn.Module())) - {"training"} | {"_is_hf_initialized"}
REBUILD = """
def rebuild(kind, /, **attributes):
    made = object.__new__(kind)
    if isinstance(made, torch.nn.Module):
        torch.nn.Module.__init__(made)
    for name, value in attributes.items():
        setattr(made, name, value)
    return made
"""


class InexpressibleError(Exception):
    pass


def module_of(file: str) -> Any:
    return next(
        (each for each in list(sys.modules.values()) if getattr(each, "__dict__", {}).get("__file__") == file), None
    )


class Source:
    """With `stands_in`, plain objects stand for those of the model's own classes, so that no model is imported."""

    def __init__(self, names: dict[int, str], kernel_file: str, stands_in: bool) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.imports: set[str] = set()
        self.folders: list[str] = []
        self.local_imports: dict[str, str] = {}  # a line, and its file
        self.rebuilds = False
        self._names, self._kernel_file, self._stands_in = names, kernel_file, stands_in

    def of(self, value: Any, depth: int = 0) -> str:
        if depth > _DEEPEST:
            raise InexpressibleError
        inner = functools.partial(self.of, depth=depth + 1)
        if isinstance(value, torch.Tensor):
            return self.saved(self._names.setdefault(id(value), f"tensor {len(self._names)}"), value)
        if isinstance(value, Enum):
            return f"{self.name_of(type(value))}.{value.name}"
        if type(value) is float and not math.isfinite(value):
            return f"float({str(value)!r})"
        if (
            value is None
            or value is ...
            or type(value) in (bool, int, float, complex, str, bytes, torch.dtype, torch.Size)
        ):
            return repr(value)
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        if type(value) in (tuple, list):
            items = ", ".join(map(inner, value))
            return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
        if type(value) is dict:
            return "{" + ", ".join(f"{inner(key)}: {inner(item)}" for key, item in value.items()) + "}"
        if isinstance(value, functools.partial):
            self.imports.add("import functools")
            return f"functools.partial({self.arguments((value.func, *value.args), value.keywords)})"
        if isinstance(value, type) or inspect.isroutine(value):
            return self.name_of(value)
        return self._rebuilt(value, depth)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        return ", ".join([*map(self.of, args), *(_keyword(name, self.of(value)) for name, value in kwargs.items())])

    def saved(self, name: str, tensor: torch.Tensor) -> str:
        self.tensors[name] = tensor
        return f"saved[{name!r}]"

    def name_of(self, thing: Any) -> str:
        """A function or class, under the name by which it can be imported."""
        owner = getattr(thing, "__module__", None) or ""
        homes = [owner, getattr(module_of(self._kernel_file), "__name__", "")]
        if owner.startswith("torch"):
            homes = ["torch.nn", "torch.nn.functional", "torch", *homes]
        for module in filter(None, map(sys.modules.get, homes)):
            if name := next((name for name, value in list(vars(module).items()) if value is thing), None):
                return f"{self.module_name(module)}.{name}"
        path, _, name = getattr(thing, "__qualname__", "").rpartition(".")
        if (kind := getattr(sys.modules.get(owner), path, None)) and getattr(kind, name, None) == thing:
            return f"{self.name_of(kind)}.{name}"
        raise InexpressibleError

    def module_name(self, module: Any) -> str:
        name, file = module.__name__, getattr(module, "__file__", None) or ""
        if is_kbisect_file(file) and self._stands_in:
            raise InexpressibleError
        if os.path.isabs(file) and is_user_file(file):
            return self.file_name(file, name)
        self.imports |= set() if name in ("torch", "torch.nn", "torch.nn.functional") else {f"import {name}"}
        return str(name)

    def file_name(self, file: str, name: str) -> str:
        path = Path(file).parent if Path(file).stem == "__init__" else Path(file).with_suffix("")
        dotted = name if "." in name else path.name
        if (folder := str(path.parents[dotted.count(".")])) not in self.folders:
            self.folders.append(folder)
        if all(part.isidentifier() and not keyword.iskeyword(part) for part in dotted.split(".")):
            alias = "kernel_file" if file == self._kernel_file else dotted.replace(".", "_") + "_file"
            self.local_imports[f"import {dotted} as {alias}"] = file
        else:
            alias = "kernel_file" if file == self._kernel_file else "hunt_file"
            self.imports.add("import importlib")
            self.local_imports[f"{alias} = importlib.import_module({dotted!r})"] = file
        return alias

    def _rebuilt(self, value: Any, depth: int) -> str:
        kind, is_module = type(value), isinstance(value, torch.nn.Module)
        if not hasattr(value, "__dict__") or inspect.ismodule(value) or isinstance(value, dict | list | tuple | set):
            raise InexpressibleError
        attributes = {name: item for name, item in vars(value).items() if not (is_module and name in _MODULE_INNARDS)}
        if is_module:
            attributes |= {**value._parameters, **value._buffers, **value._modules}
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        if not self._stands_in or kind.__module__.startswith("torch.") or file == self._kernel_file:
            opening = f"rebuild({self.name_of(kind)},"
        elif is_module:
            opening = "rebuild(torch.nn.Module,"
        else:
            self.imports.add("import types")
            opening = "types.SimpleNamespace("
        self.rebuilds |= opening.startswith("rebuild")
        parts = []
        for name, item in attributes.items():
            try:
                parts += [] if inspect.ismethod(item) else [_keyword(name, self.of(item, depth + 1))]
            except InexpressibleError:
                continue  # if the kernel needs it, the script fails in another way and is not used
        if len(flat := f"{opening} {', '.join(parts)})") < 100 and "\n" not in flat:
            return flat.replace("Namespace( ", "Namespace(", 1)
        return opening + "".join(f"\n{part}," for part in parts).replace("\n", "\n    ") + "\n)"


def _keyword(name: str, text: str) -> str:
    return f"{name}={text}" if name.isidentifier() and not keyword.iskeyword(name) else f"**{{{name!r}: {text}}}"
