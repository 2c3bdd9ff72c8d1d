"""Hunts that do not load, text that stays text, and the package as it is installed."""

from html.parser import HTMLParser

import pytest
from support import ROOT

MODEL = "model=lambda: nn.Sequential(nn.ReLU()), inputs=lambda: torch.ones(2)"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x = 1", "no module-level `hunt`"),
        ("def broken(:", "Syntax error in"),
        ("import nonesuch", "No module named 'nonesuch'"),
        ("ctypes.string_at(0)", "SIGSEGV"),
        (f"hunt = kbisect.Hunt({MODEL}, changes=[kbisect.Replace(nn.GELU, print)])", "The model has: ReLU, Sequential"),
        (f"hunt = kbisect.Hunt({MODEL}, changes=[kbisect.Replace('blocks.*', print)])", "matches no module"),
        (f"hunt = kbisect.Hunt({MODEL}, changes=[kbisect.Flag('inductor.frezing', True)])", "Did you mean freezing"),
        (f"hunt = kbisect.Hunt({MODEL}, changes=[kbisect.Patch('torch.sofmax', print)])", "softmax"),
        (f"hunt = kbisect.Hunt({MODEL}, changes=toggles(1) * 2)", "Two changes have the id 't0'"),
        (f"hunt = kbisect.Hunt({MODEL}, changes=toggles(1), device='cuda:99')", "cannot be used"),
    ],
)
def test_a_bad_hunt_gets_a_short_message_and_leaves_no_session(project, text, words):
    project.hunt(text)
    done = project.run("run", "hunt.py", "--name", "mine")
    assert done.returncode == 2
    assert words in done.stderr
    assert len(done.stderr.splitlines()) < 7
    assert not list((project.folder / "sessions").iterdir())


@pytest.mark.parametrize("arguments", [["--help"], ["sessions"], ["show", "example"]])
def test_looking_imports_neither_torch_nor_textual(project, arguments):
    done = project.run(*arguments, PYTHONPROFILEIMPORTTIME="1", KBISECT_SESSIONS=str(ROOT / "sessions"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "kbisect" in imported
    assert not {"torch", "textual", "numpy"} & imported


def test_doctor_reports_torch(project):
    import torch

    checks = {check["name"]: check for check in project.json("doctor")["checks"]}
    assert checks["torch"] == {"name": "torch", "ok": True, "detail": torch.__version__}


def test_text_stays_text_in_the_shell_the_report_and_the_repro(project):
    nasty = "<script>[/a/b.py]\x1b[2J'''\"\"\"\nraise SystemExit(9)"
    project.hunt(f"""
        def fail(): raise ValueError({nasty!r})
        hunt = kbisect.Hunt(test=lambda: None, changes=[kbisect.Toggle({nasty!r}, fail)])
    """)
    done = project.run("run", "hunt.py")
    assert "<script>[/a/b.py]\\x1b[2J" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr
    assert project.json("repro")["reproduces"]
    project.run("report", "-o", "report.html")
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((project.folder / "report.html").read_text())
    assert "script" not in tags
    assert any("<script>[/a/b.py]" in text for text in texts)


def test_a_reader_that_leaves_early_changes_no_exit_code(project):
    for words in (["show", ROOT / "sessions/example", "--trials"], ["run", "--help"], ["sessions", "--json"]):
        process = project.start(*words)
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (0, "")
