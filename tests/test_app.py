"""The app, by keyboard, over real hunts."""

import pytest
from driver import driving, example, new_session

from kbisect.tui import keys

CULPRIT = ["settings.tile=8", "kernel@2.1"]
HUNT = """
    import settings
    def kernel(module, x):
        print("kernel at", x.shape[-1])
        if x.shape[-1] == 5 and settings.tile == 8:
            return torch.mm(x, x)
        return x.relu()
    hunt = kbisect.Hunt(
        model=lambda: nn.Sequential(*(nn.Sequential(nn.Linear(n, n + 1), nn.ReLU()) for n in range(2, 8))),
        inputs=lambda: torch.randn(3, 2),
        changes=[kbisect.Flag("settings.tile", 8), kbisect.Replace(nn.ReLU, kernel)],
    )
"""


async def test_each_site_shows_its_error_and_the_finding_its_smallest_call(project):
    async with driving(new_session(project, HUNT.replace("torch.mm(x, x)", "x + 1").replace("== 8", "> 0"))) as user:
        await user.press("a")
        await user.see("FOUND", " 0 ┃", "Smallest call: kernel@2.1")
        await user.press("tab", "home", "down", "down")
        await user.see("first bad call, at kernel@2.1", "The error of each site's own call")


@pytest.mark.slow
async def test_from_a_finding_to_its_fix(project, monkeypatch):
    editor = project.write("my editor", '#!/bin/sh\necho "$@" > opened\nsed -i "s/== 5/== 55/" "$2"')
    editor.chmod(0o755)
    monkeypatch.setenv("EDITOR", f"'{editor}'")
    async with driving(new_session(project, HUNT)) as user:
        await user.press("a")
        await user.see("FOUND")
        await user.press("f")
        await user.see("the set itself", "without kernel@2.1")
        await user.press("y", "E")
        assert all(change in user.app.clipboard for change in CULPRIT)
        await user.told("fails, as it should")
        assert "kernel@2.1" in (project.folder / "hunt-1.html").read_text()
        await user.press("o")
        line, path = (project.folder / "opened").read_text().split()
        assert "torch.mm(x, x)" in (project.folder / path).read_text().splitlines()[int(line) - 1]
        await user.press("R")
        await user.see("Rechecked: 1 fixed")
        await user.press("tab", "tab", "enter")
        await user.see("outdated", "Changes: in trial")
        await user.press("z")
        assert "Output of" not in user.text
        await user.press("z", "l")
        await user.see("Sessions and demos")
        assert user.covered(key for key in keys.FINDING + keys.VIEW if key.key not in {*"dLWBCDIm", "ctrl+d"})


async def test_the_start_screen_help_and_palette(project):
    before = {path.name: path.read_bytes() for path in example(project).glob("*.*")}
    async with driving(None, (80, 24)) as user:
        await user.see("example", "found", "kernels", "compile", "fused_mlp@blocks.7.mlp")
        await user.press("r", *"../out", "enter")
        await user.told("cannot name a session")
        await user.press("r", *"kept", "enter", "enter")
        await user.see("FOUND", "kept")
        await user.press("question_mark")
        await user.see("Kill the running trial")
        await user.press("escape", "ctrl+p", *"their proofs")
        await user.see("key: f")
        await user.press("enter")
        await user.see("the set itself")
        await user.press("escape", "l", "d", "n")
        assert {path.name: path.read_bytes() for path in project.folder.glob("sessions/kept/*.*")} == before
        await user.press("d", "y")
        assert not list(project.folder.glob("sessions/*"))
        await user.press("c", "escape", "h", "escape", "g", "escape", "m", "escape", "down", "enter")
        await user.see("demo kernels", "49 suspects")
        await user.press("q")
        assert user.covered(keys.START + keys.EVERYWHERE)
