"""The manual against the command line and the app, without running a hunt."""

import re
import runpy
import shlex

import typer
from support import PAGES, ROOT

from kbisect.cli.main import app
from kbisect.tui import keys


def test_every_command_line_parses():
    commands = typer.main.get_command(app).commands
    for page in PAGES:
        text = page.read_text().replace("\\\n", "")
        lines = re.findall(r"^kbisect (.*)", "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)), re.MULTILINE)
        lines += re.findall(r"`kbisect (\w+ [^`]*\.py)`", text)
        for name, *words in (shlex.split(line, comments=True) for line in lines):
            assert commands[name].make_context(name, words).params
        known = {
            word for command in commands.values() for each in command.params for word in each.opts + each.secondary_opts
        }
        foreign = {"--attn", "--config-name", "--install-completion", "--master-port"}
        assert set(re.findall(r"`(--[a-z-]+)", text)) <= known | foreign, page.name


def test_every_key_is_documented():
    page = (ROOT / "docs/app.md").read_text()
    assert not [key.shown for section in keys.SECTIONS.values() for key in section if f"| `{key.shown}` |" not in page]


def test_links_lead_somewhere():
    for page in PAGES:
        for target, heading in re.findall(r"\]\(([^)#:]+)#?([^):]*)\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
            if heading:
                assert f"# {heading.replace('-', ' ')}\n" in (page.parent / target).read_text().lower().replace(
                    ",", ""
                ), heading


def test_the_reference_is_what_the_code_gives():
    for page, make in runpy.run_path(ROOT / "docs/generate.py")["PAGES"].items():
        assert (ROOT / "docs" / page).read_text() == make(), "run docs/generate.py"


def test_the_readme_shows_the_tutorials_output():
    shown = re.search(r"```console\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1]
    assert set(shown.splitlines()) <= set((ROOT / "docs/tutorial.md").read_text().splitlines())
