"""The part of a Python file that some of its names need."""

import ast
import builtins
import importlib.util
import sys
from pathlib import Path
from typing import NamedTuple

from kbisect.execution.python_source import InexpressibleError
from kbisect.model.places import is_user_file


class Excerpt(NamedTuple):
    imports: list[str]
    definitions: list[str]
    names: set[str]


def excerpt(file: str, wanted: set[str]) -> Excerpt:
    """Raises where that would lean on another file of the user's, or on what the file does as it runs."""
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
                taken.add(place)
                waiting |= _read_by(statement) - names
            else:
                raise InexpressibleError
    bound = {name for statement in statements for name in _bound_by(statement)}
    if wanted - bound or any(name in bound and hasattr(builtins, name) for name in wanted):
        raise InexpressibleError
    spans = (
        (min(each.lineno for each in _opening(statements[place])), statements[place].end_lineno)
        for place in sorted(taken)
    )
    return Excerpt(imports, ["\n".join(lines[first - 1 : last]) for first, last in spans], names & bound)


def _opening(statement: ast.stmt) -> list[ast.stmt | ast.expr]:
    return [statement, *getattr(statement, "decorator_list", [])]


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
