"""The repro writer, in this process: values come back as they were, and a script fails only for the bug."""

import importlib.util
import math
import sys
import uuid

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kbisect.execution.calls import Call
from kbisect.model.trial import Status, Verdict
from kbisect.oracle.tolerance import Criteria
from kbisect.repro.plain import plain_scripts
from kbisect.repro.script import Framing, Script, path_literal
from kbisect.repro.source import SourceWriter, excerpt

seeded = settings(derandomize=True, deadline=None, database=None)
PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.just(torch.bfloat16)
VALUES = st.recursive(
    PLAIN,
    lambda inner: st.lists(inner) | st.tuples(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
)
KERNEL = """\
import os
import torch

SLOPE = {slope}
UNUSED = os.getcwd()

def sigmoid(x):
    return (SLOPE * x).sigmoid()

def fast(x):
    return x * sigmoid(x)
"""


@seeded
@given(VALUES)
def test_a_value_is_built_again_as_it_was(value):
    text = SourceWriter({}, "", stands_in=True).of(value)
    assert repr(eval(text, {"torch": torch, "math": math})) == repr(value)


@seeded
@given(st.text(), st.booleans())
def test_a_users_text_stays_text_and_a_path_moves_with_the_script(name, moves):
    script = Script("", body=[f"found = {path_literal('/data/' + name)}"])
    names = {"__file__": "/moved/repro.py"}
    exec(script.render(lambda path: "data" if moves else None, has_exit_codes=False), names)
    assert names["found"] == ("/moved/data" if moves else f"/data/{name}")


def test_the_parts_come_in_their_order_and_the_standard_modules_are_imported_once():
    script = Script("", imports=["import torch", "import math"], definitions=["def f(): return math.pi"], body=["f()"])
    framing = Framing(["os.environ['A'] = '1'"], ["torch.manual_seed(0)"], ["print(sys.argv)"])
    lines = [line for line in script.framed(framing, script.failure).render(has_exit_codes=False).splitlines() if line]
    assert lines == [
        *(f"import {name}" for name in ("math", "os", "sys")),
        *("os.environ['A'] = '1'", "import torch", "torch.manual_seed(0)"),
        *("def f(): return math.pi", "print(sys.argv)", "f()"),
    ]


def test_only_the_failure_that_was_found_counts():
    script = Script("", failure=Verdict(Status.EXCEPTION, "ValueError: no head of size 48"))
    assert script.fails_as_it_should(1, "Traceback\nValueError: no head of size 48")
    assert not script.fails_as_it_should(1, "Traceback\nModuleNotFoundError: No module named 'triton'")
    assert not script.fails_as_it_should(0, "")


def test_an_excerpt_holds_what_a_kernel_needs_and_no_more(tmp_path):
    (path := tmp_path / "kernel.py").write_text(KERNEL.format(slope=1))
    text = repr(excerpt(str(path), {"fast"}))
    assert [each in text for each in ("def fast", "def sigmoid", "SLOPE = 1", "UNUSED", "import os")] == [
        *[True] * 3,
        *[False] * 2,
    ]


@pytest.mark.parametrize(
    "opening",
    ["LOG = open('log.txt', 'w')", "class LOG: file = open('log.txt', 'w')", "def LOG(to=open('log.txt', 'w')): ..."],
)
def test_no_call_is_copied_out_of_a_script(folder, opening):
    (path := folder / "train.py").write_text(f"{opening}\n\ndef fast(x):\n    return LOG and x * 2\n")
    exec(compile(path.read_text(), path, "exec"), script := {})
    (log := folder / "log.txt").write_text("kept")
    call = Call(torch.nn.functional.silu, script["fast"], None, (torch.ones(4),), {})
    signature = call.judge(Criteria()).signature
    assert (list(plain_scripts(call, Criteria(), signature, is_script=True)), log.read_text()) == ([], "kept")
    path.write_text(path.read_text().replace("open('log.txt', 'w')", "1"))
    assert list(plain_scripts(call, Criteria(), signature, is_script=True))


def exit_code_of(text, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    try:
        exec(compile(text, "repro.py", "exec"), {"__name__": "__main__", "__file__": "repro.py"})
    except (SystemExit, AssertionError):
        return 1
    return 0


@pytest.mark.parametrize("backward", [False, True])
def test_a_plain_repro_fails_until_the_kernels_file_is_mended(folder, monkeypatch, backward):
    (path := folder / f"{(name := f'k{uuid.uuid4().hex}')}.py").write_text(KERNEL.format(slope=1.25))
    spec = importlib.util.spec_from_file_location(name, path)
    monkeypatch.setitem(sys.modules, name, kernel := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(kernel)
    x = torch.linspace(-2, 2, 8).requires_grad_(backward)
    call = Call(torch.nn.functional.silu, kernel.fast, None, (x,), {}, backward=backward)
    verdict = call.judge(Criteria())
    assert verdict.status == "wrong_result"
    texts = [each.render() for each in plain_scripts(call, Criteria(), verdict.signature, is_script=False)]
    assert [("kbisect" in text.replace("|kbisect|", ""), exit_code_of(text, monkeypatch)) for text in texts] == [
        (False, 1)
    ] * 2
    path.write_text(KERNEL.format(slope=1))
    assert [exit_code_of(text, monkeypatch) for text in texts] == [0, 0]
