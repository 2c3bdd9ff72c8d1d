"""The manual against the product."""

import json
import re
import shlex
import subprocess
import sys

import pytest
import typer
from support import ROOT, culprits

from kbisect.cli.main import app
from kbisect.tui import keys

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_every_python_example_is_run_below():
    assert {page.name: len(blocks(page, "python")) for page in PAGES if blocks(page, "python")} == dict.fromkeys(
        ["cuda.md", "hunts.md", "libraries.md", "sites.md"], 1
    )


def test_the_example_hunt_gives_the_documented_result(project):
    page = ROOT / "docs/hunts.md"
    project.write("hunt.py", blocks(page, "python")[0])
    documented = json.loads(blocks(page, "json")[0])
    result = project.json("run", "hunt.py")
    assert (culprits(result), result["trials"]) == (culprits(documented), documented["trials"])
    assert documented.keys() <= result.keys()
    assert documented["findings"][0].keys() <= result["findings"][0].keys()


@pytest.mark.parametrize("name", ["sites.md", "libraries.md"])
def test_an_example_prints_what_its_page_shows(project, name):
    project.write("hunt.py", blocks(ROOT / "docs" / name, "python")[0])
    printed = project.run("run", "hunt.py").stdout
    assert [line for line in blocks(ROOT / "docs" / name, "text")[0].splitlines() if line not in printed] == []


@pytest.mark.parametrize("options", [["--compile-only"], pytest.param([], marks=pytest.mark.gpu)])
def test_the_cuda_example_passes_the_gate(project, options):
    project.write("kernels.py", blocks(ROOT / "docs/cuda.md", "python")[0])
    assert [row["passed"] for row in project.json("validate", "kernels.py", *options)["validation"]] == [True]


def test_the_readme_gets_to_a_finding_and_a_repro_that_passes_once_it_is_mended(project):
    steps = [shlex.split(line, comments=True)[1:] for line in blocks(ROOT / "README.md", "sh")[1].splitlines()]
    assert [project.run(*step).returncode for step in steps] == [0, 1, 0]
    hunt = project.folder / "hunt.py"
    hunt.write_text(hunt.read_text().replace("x.shape[-1] // 32 * 32", "x.shape[-1]"))
    assert subprocess.run([sys.executable, "repro.py"], env=project.environment).returncode == 0


def test_every_command_line_parses():
    commands = typer.main.get_command(app).commands
    for page in PAGES:
        text = page.read_text().replace("\\\n", "")
        lines = re.findall(r"^kbisect (.*)", "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)), re.MULTILINE)
        for name, *words in (shlex.split(line, comments=True) for line in lines):
            assert commands[name].make_context(name, words).params
        known = {
            word for command in commands.values() for each in command.params for word in each.opts + each.secondary_opts
        }
        foreign = {"--install-completion", "--master-port"}
        assert set(re.findall(r"`(--[a-z-]+)", text)) <= known | foreign, page.name


def test_every_key_is_documented():
    page = (ROOT / "docs/app.md").read_text()
    assert not [key.shown for section in keys.SECTIONS.values() for key in section if f"| `{key.shown}` |" not in page]


def test_links_lead_somewhere():
    for page in PAGES:
        for target, heading in re.findall(r"\]\(([^)#:]+)#?([^):]*)\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
            if heading:
                assert f"# {heading.replace('-', ' ')}\n" in (page.parent / target).read_text().lower(), heading
