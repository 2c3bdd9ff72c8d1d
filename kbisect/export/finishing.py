"""What every repro script gets, whoever wrote it: a heading, its exit codes, and paths that move with it."""

import ast
import io
import re
import sys
import textwrap
import tokenize
from collections.abc import Callable

from kbisect.export.finding_wording import finding_text
from kbisect.export.text import printable
from kbisect.model.result import Finding
from kbisect.model.scripts import Script
from kbisect.model.trial import Status

Placing = Callable[[str], str | None]  # from an absolute path to the way there from the script, if it is to move along

_HERE = "HERE = Path(__file__).resolve().parent"
_RAISES = (Status.EXCEPTION, Status.COMPILE_ERROR, Status.OUT_OF_MEMORY)
_ALWAYS_2 = "sys.excepthook = lambda *error: sys.__excepthook__(*error) or sys.exit(2)  # it cannot run"
_BY_MARKER = """\
def leave(*error):  # with 1 for the bug, and 2 if it cannot run
    print(text := "".join(traceback.format_exception(*error)), file=sys.stderr)
    sys.exit(1 if {marker!r} in text else 2)
sys.excepthook = leave"""
_AS_A_TEST = """\
import subprocess
import sys
import tempfile

SCRIPT = {script}


def test_it_is_mended():
    # In a process of its own, since it may crash, hang, or set flags.
    with tempfile.NamedTemporaryFile("w", suffix=".py") as copy:
        print(f"__file__ = {{__file__!r}}", SCRIPT, sep="\\n", file=copy, flush=True)
        done = subprocess.run([sys.executable, copy.name], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
"""


def heading(finding: Finding, closing: str) -> str:
    lines = [*printable(finding_text(finding)).splitlines(), "", *textwrap.wrap(closing, 116)]
    # Not in the first two lines, where Python would take a "coding:" in a name for the file's own.
    wrapped = [part for line in lines for part in textwrap.wrap(line, 116, subsequent_indent="    ") or [""]]
    return "#!/usr/bin/env python\n#\n" + "".join(f"# {line}".rstrip() + "\n" for line in wrapped) + "\n"


def with_exit_codes(script: Script) -> str:
    marker = _marker(script) if script.status in _RAISES or "illegal" in script.detail else script.marker
    hook = _BY_MARKER.format(marker=marker) if marker else _ALWAYS_2
    return _after_imports(script.text, ["import sys", *["import traceback"] * bool(marker)], hook)


def with_relative_paths(text: str, placing: Placing) -> str:
    lines, has_any = text.split("\n"), False
    for token in reversed(list(tokenize.generate_tokens(io.StringIO(text).readline))):
        (row, start), (last_row, end) = token.start, token.end
        is_path = token.type == tokenize.STRING and token.string[:2] in ("'/", '"/') and row == last_row
        if is_path and (way := placing(ast.literal_eval(token.string))):
            before, after = lines[row - 1][:start], lines[row - 1][end:]
            path, has_any = "HERE" if way == "." else f"HERE / {way!r}", True
            is_wrapped = before.endswith(" Path(") and after == ")"
            lines[row - 1] = before.removesuffix("Path(") + path if is_wrapped else f"{before}str({path}){after}"
    return _after_imports("\n".join(lines), ["from pathlib import Path"], _HERE) if has_any else text


def as_a_test(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
    return _AS_A_TEST.format(script=f'"""\n{escaped}"""')


def _marker(script: Script) -> str:
    """The start of the message, up to the first number, since sizes and addresses vary."""
    if "illegal" in script.detail:
        return "illegal"
    if bare := re.match(r"\w+ at `(.*)` in ", script.detail):
        return bare[1]
    name, _, message = script.detail.partition(": ")
    return re.split(r"[\d/]", message)[0][:50].rstrip() or name.partition(" ")[0]


def _after_imports(text: str, needed: list[str], addition: str) -> str:
    """After the opening imports of the standard library, and so before any that could fail."""
    lines = text.split("\n")
    count = next(place for place, line in enumerate(lines) if not _imports_standard(line))
    imports = sorted({*lines[:count], *needed}, key=lambda line: (line[0] == "f", line))
    rest = [line for line in lines[count:] if line not in needed]
    return "\n".join([*imports, "", addition, *[""] * bool(rest[0]), *rest])


def _imports_standard(line: str) -> bool:
    return bool((found := re.match(r"(?:import|from) (\w+)", line)) and found[1] in sys.stdlib_module_names)
