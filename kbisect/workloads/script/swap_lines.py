"""A swap that the first run has found, as plain values: with where its code is, and which line put it there."""

import ast
import functools
import inspect
import re
import sys
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from kbisect.changes.swaps import Swap
from kbisect.changes.wrappers import bare, dotted_name, home_of, inside, is_users, name_of
from kbisect.model.places import is_user_file
from kbisect.workloads.script.events import FoundSwap


def listed(swap: Swap) -> FoundSwap:
    kernel = bare(inside(swap.replacement))
    function = getattr(kernel, "forward", kernel)
    written = inspect.unwrap(function, stop=lambda each: not is_users(vars(each).get("__wrapped__")))
    code = getattr(written, "__code__", None)
    original = getattr(bare(swap.original), "__qualname__", "") if swap.original else ""
    return FoundSwap(
        swap.kernel,
        swap.what,
        original,
        name_of(kernel),
        [name for name in swap.watched if name],
        swap.is_single_call and not swap.why_stuck,
        swap.why_stuck,
        (code.co_filename, code.co_firstlineno) if code else None,
        (swap.key, home_of(kernel)[0]),
        is_users(kernel),
        is_reference=swap.is_reference,
        is_stock=swap.is_stock,
        is_site=swap.is_site and original.endswith(".forward") and not original.endswith("<locals>.forward"),
        class_name=dotted_name(swap.replacement) if isinstance(swap.replacement, type) else "",
    )


def with_its_line(swap: FoundSwap, script: str) -> FoundSwap:
    """Adds the line that made the swap. That takes a search of the sources, so it is left to those that ran."""
    key, package = swap.assigned
    return replace(swap, made_at=_made_at(key, swap.kernel, package, script) if key else None)


@functools.cache
def _made_at(key: str, kernel: str, package: str, script: str) -> tuple[str, int] | None:
    """Returns the line that made a swap, from the user's files or else the kernel's library, or None if in doubt."""
    # Python tells nobody of an assignment, so it is looked for in the text.
    name = re.escape(key)
    assigns = re.compile(rf"(?:\.{name}|\[[\"']{name}[\"']\])\s*=(?!=)|[(,]\s*[\"'](?:aten::)?{name}[\"']\s*,")
    uses = re.compile(rf"(?<!def )(?<!class )(?<!import )\b{re.escape(kernel)}\b")
    lines = [
        (path, number, line)
        for path, text in _sources(package, script)
        for number, line in enumerate(text, 1)
        if (key in line or kernel in line) and not line.lstrip().startswith(("#", "from ", "import ", "|"))
    ]
    if certain := [(path, number) for path, number, line in lines if assigns.search(line) and uses.search(line)]:
        return next(((path, number) for path, number in certain if is_user_file(path)), certain[0])
    for pattern in (assigns, uses):
        if found := [(path, number) for path, number, line in lines if is_user_file(path) and pattern.search(line)]:
            return found[0] if len(found) == 1 else None
    return None


@functools.cache
def _sources(package: str, script: str) -> list[tuple[str, list[str]]]:
    files = {name: getattr(module, "__dict__", {}).get("__file__") or "" for name, module in dict(sys.modules).items()}
    files["__main__"] = script  # Python has taken it out of the module by the time that it exits
    paths = {
        file
        for name, file in files.items()
        if file.endswith(".py") and (is_user_file(file) or name.partition(".")[0] == package != "torch")
    }
    return [(path, _code_lines(path)) for path in sorted(paths) if Path(path).is_file()]


def _code_lines(path: str) -> list[str]:
    """Returns a file's lines, with its docstrings blanked, since those may well quote an assignment."""
    lines = Path(path).read_text(errors="replace").split("\n")
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(Path(path).read_bytes())) if is_user_file(path) else ():
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and node.end_lineno:
                lines[node.lineno - 1 : node.end_lineno] = [""] * (node.end_lineno - node.lineno + 1)
    return lines
