"""A repro as a structure, and the one place where that becomes text."""

import ast
import re
import sys
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import NamedTuple

from kbisect.model.failures import scrub
from kbisect.model.trial import ILLEGAL_ACCESS, Status, Verdict

Placing = Callable[[str], str | None]  # from an absolute path to the way there from the script, if it is to move along

# A script need not list these: each is imported if its code uses it.
_MODULES = (
    "ast faulthandler functools importlib json math operator os pkgutil re subprocess sys tempfile traceback types zlib"
)
_STANDARD = {rf"{name}\.\w": f"import {name}" for name in _MODULES.split()} | {
    r"Path\(": "from pathlib import Path",
    r"Mock\(": "from unittest.mock import Mock",
}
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


def path_literal(text: str) -> str:
    """Returns a string's literal. An absolute path is marked, so that it can be made to move with the script."""
    return f"\0{text!r}\0" if text.startswith("/") else repr(text)


def comparison(actual: str, tolerance: str) -> list[str]:
    """Returns lines that work out `actual`, and exit with 1 unless that is close to the variable `expected`."""
    check = f"    torch.testing.assert_close(actual, expected, {tolerance}, equal_nan=True)"
    return [f"actual = {actual}", "try:", check, "except AssertionError as error:", '    sys.exit(f"Wrong: {error}")']


class Framing(NamedTuple):
    """The lines that put a script in a finding's conditions."""

    before_torch: list[str]
    after_torch: list[str]
    before_call: list[str]


@dataclass
class Script:
    """A script that might serve as a finding's repro. Its parts are rendered in the order of these fields."""

    needs: str  # in words
    _: KW_ONLY
    before_torch: list[str] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)
    definitions: list[str] = field(default_factory=list)
    following: str = ""  # the lines that make it test an edited kernel, and not its copy
    body: list[str] = field(default_factory=list)
    tensors: str | None = None  # a file, which lasts until the next script is asked for
    failure: Verdict = field(default_factory=lambda: Verdict(Status.PASS))  # how it should fail
    assertion: str = ""  # the part of a traceback that shows a wrong result, where that is raised
    control: "Script | None" = None  # a script like it, which must pass
    test: "Script | None" = None  # the same as a pytest file, where that reads better than a run of the script

    def framed(self, framing: Framing, failure: Verdict) -> "Script":
        return replace(
            self,
            before_torch=framing.before_torch + self.before_torch,
            setup=self.setup + framing.after_torch,
            body=framing.before_call + self.body,
            test=None if any(framing) else self.test,
            failure=failure,
        )

    def render(self, placing: Placing = lambda _: None, has_exit_codes: bool = True) -> str:
        """Returns the text. With exit codes, it ends with 1 only for the bug, and with 2 if it cannot run."""
        hook = _BY_MARKER.format(marker=self._marker) if self._marker else _ALWAYS_2
        standard = {line for line in self.imports if line.split()[1].partition(".")[0] in sys.stdlib_module_names}
        libraries = sorted({*self.imports} - standard, key=_import_order)
        opening = [hook if has_exit_codes else "", *map("\n".join, (self.before_torch, libraries, self.setup))]
        blocks = ["\n\n".join(filter(None, opening)), *self.definitions, self.following, "\n".join(self.body)]
        code = _placed("\n\n\n".join(filter(None, blocks)), placing)
        standard |= {line for use, line in _STANDARD.items() if re.search(rf"(?<![\w.]){use}", code)}
        rest = "\n".join(line for line in code.split("\n") if line not in standard).strip("\n")
        return "\n".join([*sorted(standard, key=_import_order), "", re.sub(r"\n{4,}", "\n\n\n", rest), ""]).lstrip("\n")

    def render_as_test(self, placing: Placing) -> str:
        if self.test:
            return self.test.render(placing, has_exit_codes=False)
        escaped = self.render(placing).replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
        return _AS_A_TEST.format(script=f'"""\n{escaped}"""')

    def fails_as_it_should(self, status: int, output: str) -> bool:
        """Tells whether a run showed the bug. One that fails otherwise, as for a missing import, would never pass."""
        failure = self.failure
        if failure.status.is_wrong:
            return status == 1 and ("AssertionError: " if self.assertion else "\nWrong: ") in f"\n{output}"
        if failure.status == Status.TIMEOUT:
            return status == 1 and "Timeout (" in output
        if failure.status == Status.CRASH:
            return status < 0 or (status > 0 and "Traceback (most" not in output and "Wrong: " not in output)
        if failure.signature.endswith(ILLEGAL_ACCESS):
            return status != 0 and self._marker in output
        if self._failing_line:
            return status == 1 and self._failing_line in "\n".join(output.splitlines()[-4:])
        name, _, message = failure.detail.partition(": ")
        has_message = any(scrub(message)[:60] in scrub(line) for line in output.splitlines())
        return status == 1 and name.partition(" ")[0] in output and has_message

    @property
    def _failing_line(self) -> str:
        """The source line that stands for an exception which has no message."""
        return found[1] if (found := re.match(r"\w+ at `(.*)` in ", self.failure.detail)) else ""

    @property
    def _marker(self) -> str:
        """The part of a traceback that shows the bug. A message counts up to its first number, since sizes vary."""
        if self.failure.signature.endswith(ILLEGAL_ACCESS):
            return "illegal"
        if self.failure.status not in _RAISES:
            return self.assertion
        name, _, message = self.failure.detail.partition(": ")
        return self._failing_line or re.split(r"[\d/]", message)[0][:50].rstrip() or name.partition(" ")[0]


def _import_order(line: str) -> tuple[bool, str]:
    return line.startswith("from"), line


def _placed(code: str, placing: Placing) -> str:
    """Turns each marked path into one from the script's own folder, or else into a plain literal."""

    def place(found: re.Match[str]) -> str:
        if not (way := placing(ast.literal_eval(found[2]))):
            return found[0].replace("\0", "")
        path = "HERE" if way == "." else f"HERE / {way!r}"
        return f"({path})" if found[1] else f"str({path})"

    placed = re.sub(r"(Path\()?\0(.*?)\0(?(1)\))", place, code)
    return placed if placed == code.replace("\0", "") else f"HERE = Path(__file__).resolve().parent\n{placed}"
