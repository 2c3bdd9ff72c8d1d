"""The manual against the product."""

import json
import re

from support import ROOT, culprits

from kbisect.tui import keys


def test_the_example_hunt_gives_the_documented_result(project):
    page = (ROOT / "docs/hunts.md").read_text()
    project.write("hunt.py", re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    documented = json.loads(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])
    result = project.json("run", "hunt.py")
    assert culprits(result) == culprits(documented)
    assert documented.keys() <= result.keys()
    assert documented["findings"][0].keys() <= result["findings"][0].keys()


def test_every_key_is_documented():
    page = (ROOT / "docs/app.md").read_text()
    assert not [key.shown for section in keys.SECTIONS.values() for key in section if f"| `{key.shown}` |" not in page]


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
