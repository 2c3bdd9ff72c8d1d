"""The manual against the product."""

import json
import re
import shlex
import subprocess
import sys
import zipfile

import pytest
from support import PAGES, ROOT, culprits

TRANSCRIPTS = [page for page in PAGES[1:] if "```console" in page.read_text()]
TUTORIAL = ROOT / "docs/tutorial.md"
AUTHOR = {f"GIT_{who}_{what}": "kbisect" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def follow(project, page):
    """Each line that the page shows must be printed. `...` is anything, and a measured number may be any other."""
    for code in blocks(page, "python"):
        project.write(re.match(r"# (\S+)", code)[1], code)
    for step in re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)[1:]:
        command, *shown = step.splitlines()
        if command.startswith("kbisect"):
            printed = project.run(*shlex.split(command)[1:]).stdout
        else:
            how = {"cwd": project.folder, "env": project.environment | AUTHOR, "text": True}
            printed = subprocess.check_output(command, shell=True, **how)
        for line in filter(None, shown):
            pieces = re.split(r"(\.\.\.|[\d,.]+×|\d+\.\d+|\[[\d, ]+\]| +)", line.strip())
            pattern = "".join(
                (" +" if each.isspace() else ".*?") if place % 2 else re.escape(each)
                for place, each in enumerate(pieces)
            )
            assert re.search(pattern, printed), f"{command} printed no {line!r}:\n{printed}"
        assert "has not ended" not in printed


def test_every_python_example_is_run_below():
    others = {page.name: len(blocks(page, "python")) for page in PAGES if page not in TRANSCRIPTS}
    assert {name: count for name, count in others.items() if count} == dict.fromkeys(
        ["cuda.md", "hunts.md", "libraries.md", "sites.md"], 1
    )


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * ("compile=True" in page.read_text()))
        for page in TRANSCRIPTS
        if page != TUTORIAL
    ],
)
def test_a_page_can_be_followed(project, page):
    follow(project, page)


@pytest.mark.slow
def test_the_wheel_runs_the_tutorial_outside_the_checkout(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        assert {"kbisect/tui/app.tcss", "kbisect/export/templates/report.html"} <= set(wheel.namelist())
        wheel.extractall(folder / "site-packages")
    project.environment["PYTHONPATH"] = str(folder / "site-packages")
    follow(project, TUTORIAL)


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
    steps = [shlex.split(line, comments=True)[1:] for line in blocks(ROOT / "README.md", "sh")[2].splitlines()]
    assert [project.run(*step, stdin="").returncode for step in steps] == [0, 1, 0, 0, 1]
    hunt = project.folder / "hunt.py"
    hunt.write_text(hunt.read_text().replace("x.shape[-1] // 32 * 32", "x.shape[-1]"))
    assert project.run_alone("repro.py").returncode == 0
