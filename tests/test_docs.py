"""The manual against the product."""

import json
import re
import shlex

import pytest
from support import ROOT, culprits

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
    assert project.run_alone("repro.py").returncode == 0
