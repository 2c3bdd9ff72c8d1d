"""Source text for a repro: live values as code that builds them again, and the parts of a file that some names need."""

import ast
import builtins
import functools
import importlib.util
import inspect
import keyword
import math
import os
import sys
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kbisect.model import quirks
from kbisect.model.places import is_kbisect_file, is_user_file
from kbisect.repro.script import path_literal

_DEEPEST = 12
_LITERAL_TYPES = (type(None), type(...), bool, int, float, complex, str, bytes, torch.dtype, torch.Size)
_MODULE_INNARDS = set(vars(torch.nn.Module())) - {"training"} | quirks.LOADING_MARKS
REBUILD = """\
def rebuild(kind, /, **attributes):
    made = object.__new__(kind)
    if isinstance(made, torch.nn.Module):
        torch.nn.Module.__init__(made)
    for name, value in attributes.items():
        setattr(made, name, value)
    return made"""


class InexpressibleError(Exception):
    """A value or a kernel that cannot be written as source text."""


def module_of(file: str) -> Any:
    modules = list(sys.modules.values())
    return next((each for each in modules if getattr(each, "__dict__", {}).get("__file__") == file), None)


class SourceWriter:
    """Writes live values as code. With `stands_in`, plain objects replace the model's own, so it is not imported."""

    def __init__(self, names: dict[int, str], kernel_file: str, stands_in: bool) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.imports = {"import torch"}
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
        if type(value) in _LITERAL_TYPES:
            return repr(value)
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        if type(value) in (tuple, list):
            items = ", ".join(map(inner, value))
            return f"[{items}]" if type(value) is list else f"({items}{',' if len(value) == 1 else ''})"
        if type(value) is dict:
            return "{" + ", ".join(f"{inner(key)}: {inner(item)}" for key, item in value.items()) + "}"
        if isinstance(value, functools.partial):
            return f"functools.partial({self.arguments((value.func, *value.args), value.keywords)})"
        if isinstance(value, type) or inspect.isroutine(value):
            return self.name_of(value)
        return self._rebuilt(value, depth)

    @property
    def loading(self) -> list[str]:
        """The lines that import the user's files which have been named so far."""
        return [*(f"sys.path.insert(0, {path_literal(each)})" for each in reversed(self.folders)), *self.local_imports]

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        return ", ".join([*map(self.of, args), *(_keyword(name, self.of(value)) for name, value in kwargs.items())])

    def saved(self, name: str, tensor: torch.Tensor) -> str:
        self.tensors[name] = tensor
        return f"saved[{name!r}]"

    def name_of(self, thing: Any) -> str:
        """Returns the name by which a function or a class can be imported."""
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
        if name not in ("torch", "torch.nn", "torch.nn.functional"):
            self.imports.add(f"import {name}")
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
            opening = "types.SimpleNamespace("
        self.rebuilds |= opening.startswith("rebuild")
        parts = []
        for name, item in attributes.items():
            with suppress(InexpressibleError):  # if the kernel needs it, the script fails otherwise and is not used
                if not inspect.ismethod(item):
                    parts.append(_keyword(name, self.of(item, depth + 1)))
        if len(flat := f"{opening} {', '.join(parts)})") < 100 and "\n" not in flat:
            return flat.replace("Namespace( ", "Namespace(", 1)
        return opening + "".join(f"\n{part}," for part in parts).replace("\n", "\n    ") + "\n)"


def _keyword(name: str, text: str) -> str:
    return f"{name}={text}" if name.isidentifier() and not keyword.iskeyword(name) else f"**{{{name!r}: {text}}}"


class Excerpt(NamedTuple):
    imports: list[str]
    definitions: list[str]
    names: set[str]


def excerpt(file: str, wanted: set[str], may_call: bool = True) -> Excerpt:
    """Returns the imports and definitions of a file that these names need.

    It raises where they lean on another file of the user's, or on what the file does as it runs. Without `may_call`,
    that includes any value that a call gives.
    """
    text = importlib.util.decode_source(Path(file).read_bytes())
    statements, lines = ast.parse(text).body, text.split("\n")
    names, waiting, taken, imports = set[str](), set(wanted), set[int](), []
    while waiting:
        names.add(name := waiting.pop())
        for place, statement in enumerate(statements):
            if name not in _bound_by(statement):
                continue
            if isinstance(statement, ast.Import | ast.ImportFrom):
                imports.append(_import_of(name, statement))
            elif isinstance(statement, ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign):
                if not may_call and _makes_a_call(statement):
                    raise InexpressibleError
                taken.add(place)
                waiting |= _read_by(statement) - names
            else:
                raise InexpressibleError
    bound = {name for statement in statements for name in _bound_by(statement)}
    if wanted - bound or any(name in bound and hasattr(builtins, name) for name in wanted):
        raise InexpressibleError
    return Excerpt(imports, [_text_of(statements[place], lines) for place in sorted(taken)], names & bound)


def _makes_a_call(node: ast.AST) -> bool:
    """Tells whether running a definition calls anything other than its decorators."""
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        return _makes_a_call(node.args)
    return isinstance(node, ast.Call) or any(map(_makes_a_call, ast.iter_child_nodes(node)))


def _text_of(statement: ast.stmt, lines: list[str]) -> str:
    first = min(each.lineno for each in [statement, *getattr(statement, "decorator_list", [])])
    return "\n".join(lines[first - 1 : statement.end_lineno])


def _bound_by(node: ast.AST) -> set[str]:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
            return {name}
        case ast.alias(name=name, asname=alias):
            return {alias or name.partition(".")[0]}
        case ast.Lambda() | ast.comprehension():
            return set()
    return {name for child in ast.iter_child_nodes(node) for name in _bound_by(child)}


def _read_by(statement: ast.stmt) -> set[str]:
    nodes = list(ast.walk(statement))
    own = {each.arg for each in nodes if isinstance(each, ast.arg)}
    own |= {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    own -= {name for each in nodes if isinstance(each, ast.Global) for name in each.names}
    return {each.id for each in nodes if isinstance(each, ast.Name)} - own


def _import_of(name: str, statement: ast.Import | ast.ImportFrom) -> str:
    aliases = [alias for alias in statement.names if name in _bound_by(alias)]
    if isinstance(statement, ast.Import):
        module, line = aliases[0].name, ast.unparse(ast.Import(aliases))
    else:
        module, line = statement.module or "", ast.unparse(ast.ImportFrom(statement.module, aliases, statement.level))
    file = getattr(sys.modules.get(module.partition(".")[0]), "__file__", None)
    if line.startswith("from .") or module.partition(".")[0] == "kbisect" or (file and is_user_file(file)):
        raise InexpressibleError
    return line
