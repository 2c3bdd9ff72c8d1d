"""The app, by keyboard, over real hunts."""

import asyncio
import shutil
import time
from contextlib import asynccontextmanager

from support import PATIENCE, ROOT

from kbisect import hunts
from kbisect.session.session import Session
from kbisect.session.store import Store
from kbisect.tui import keys
from kbisect.tui.app import KbisectApp
from kbisect.workloads.hunt_file.parent import HuntFile

HUNT = """
    import settings
    def kernel(module, x):
        print("kernel at", x.shape[-1])
        if x.shape[-1] == 5 and settings.tile == 8:
            return torch.mm(x, x)
        while os.path.exists("hang"): time.sleep(0.02)
        return x.relu()
    hunt = kbisect.Hunt(
        model=lambda: nn.Sequential(*(nn.Sequential(nn.Linear(n, n + 1), nn.ReLU()) for n in range(2, 8))),
        inputs=lambda: torch.randn(3, 2),
        changes=[kbisect.Flag("settings.tile", 8), kbisect.Replace(nn.ReLU, kernel)],
    )
"""
CULPRIT = ["settings.tile=8", "kernel@2.1"]


class Driver:
    def __init__(self, app, pilot):
        self.app, self.pilot, self.pressed = app, pilot, set()

    @property
    def text(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    @property
    def trials(self):
        return list(self.app.live.session.history.trials.values())

    @property
    def selection(self):
        return self.app.live.session.ids(self.app.screen.selection)

    async def press(self, *pressed):
        self.pressed.update(pressed)
        await self.pilot.press(*pressed)

    async def until(self, condition):
        give_up = time.monotonic() + PATIENCE / 4
        while not condition():
            assert time.monotonic() < give_up, self.text
            await asyncio.sleep(0.03)
        await self.pilot.pause()

    async def see(self, *words):
        await self.until(lambda: all(each in self.text for each in words))

    async def told(self, words):
        await self.until(lambda: any(words in note.message for note in self.app._notifications))

    async def settle(self, trials):
        await self.until(lambda: len(self.trials) == trials and not self.app.live.running)
        await self.see(f" {trials} ")
        await self.pilot.pause(0.25)

    def covered(self, section):
        return {key.key for key in section} <= self.pressed


@asynccontextmanager
async def driving(session, size=(140, 44)):
    app = KbisectApp(Store(), session, {})
    try:
        async with app.run_test(size=size) as pilot:
            yield Driver(app, pilot)
    finally:
        app.close_hunt()
    assert app.failure is None


def new_session(project, text=HUNT, **options):
    project.write("settings.py", "tile = 4")
    return hunts.start_session(HuntFile.at(project.hunt(text), Store()), options, Store())


def example(project):
    shutil.copytree(ROOT / "sessions/example", project.folder / "sessions/example")
    return project.folder / "sessions/example"


async def test_running_the_search(project):
    async with driving(new_session(project), (80, 24)) as user:
        await user.see("PAUSED", "settings.tile 4→8", "7 suspects", "q Quit")
        assert not user.trials
        await user.press("s")
        await user.settle(1)
        project.write("hang", "")
        await user.press("t", *"900", "enter", "a")
        await user.see("RUNNING", "#2 run", "/15m00s", "kernel at 3")
        await user.press("K")
        await user.settle(2)
        assert user.trials[1].set_aside == "killed by hand"
        await user.press("a")
        await user.see("#3 run")
        await user.press("p")
        (project.folder / "hang").unlink()
        await user.settle(3)
        await user.see("PAUSED", "Traceback of trial 3", "hunt.py:", "in kernel")
        await user.press("a")
        await user.see("FOUND", "Found 1 culprit", "✗ settings.tile")
        assert user.app.live.result.findings[0].changes == CULPRIT
        assert user.covered(keys.SEARCH)


async def test_each_site_shows_its_error_and_the_finding_its_smallest_call(project):
    async with driving(new_session(project, HUNT.replace("torch.mm(x, x)", "x + 1").replace("== 8", "> 0"))) as user:
        await user.press("a")
        await user.see("FOUND", " 0.00×", "Smallest call: kernel@2.1")
        await user.press("tab", "home", "down", "down")
        await user.see("first bad call, at kernel@2.1", "Each site by itself")


async def test_steering_by_the_changes(project):
    async with driving(new_session(project)) as user:
        await user.see("7 of 7 selected")
        await user.press("left_square_bracket", "right_square_bracket")
        assert user.selection == ["kernel@1.1", "kernel@2.1"]
        await user.press("r")
        await user.settle(1)
        assert user.trials[0].verdict.status == "pass"
        await user.press("slash", *"tile", "enter")
        assert "2.1" not in user.text.split("Output")[0]
        await user.press("A", "escape", "end", "space", "space")
        assert user.selection == ["settings.tile=8", "kernel@1.1", "kernel@2.1"]
        await user.press("x", "up", "P")
        await user.see("⊘ 5.1", "▲ 4.1")
        await user.press("P", "left")
        await user.see("▸ kernel")
        await user.press("n")
        await user.see("FOUND")
        assert [trial.on.bit_count() for trial in user.trials if trial.purpose == "all"][:1] == [3]
        assert user.app.live.result.excluded == ["kernel@5.1"]
        await user.press("home", "down", "e", "x", "enter")
        await user.told("is a number")
        await user.press("e", *"16", "enter")
        await user.see("4→16", "⊘ settings.tile")
        await user.press("a")
        await user.see("NO FAILURE")
        assert user.covered(keys.CHANGES)
    async with driving(Session(project.folder / "sessions/hunt-1", write=True)) as user:
        await user.see("NO FAILURE", "⊘ 5.1")
        assert set(user.selection) == {"settings.tile=16", "kernel@1.1", "kernel@2.1"}


async def test_judging_and_comparing_trials(project):
    async with driving(new_session(project, shadow=False)) as user:
        await user.press("s")
        await user.settle(1)
        await user.press("s")
        await user.settle(2)
        await user.see("frames in torch")
        assert "in _call_impl" not in user.app.screen.detail.text.plain
        await user.press("tab", "T")
        assert "in _call_impl" in user.app.screen.detail.text.plain
        await user.press("c", "up")
        await user.see("Trial 2 and trial 1", "Only in #2: 7", "Changes: in trial 1")
        await user.press("c", "n")
        await user.told("did not fail")
        await user.press("down", "g")
        await user.see("marked good", "everything passed")
        await user.press("S")
        await user.see("marked skip")
        await user.press("b")
        await user.see("marked bad")
        await user.press("u", "u", "u")
        await user.until(lambda: not user.app.live.session.history.marks)
        await user.press("up", "v")
        assert user.selection == []
        await user.press("tab", "down", "n")
        await user.see("FOUND")
        assert user.covered(keys.TRIALS)


async def test_manual_mode_asks_for_each_verdict(project):
    text = "hunt = kbisect.Hunt(test=lambda: print('blurry' if 2 in ON else 'sharp'), changes=toggles(4))"
    async with driving(new_session(project, text, manual=True)) as user:
        await user.press("a")
        for number in range(1, 9):
            await user.until(lambda number=number: f"Was trial {number} good" in user.text or "FOUND" in user.text)
            if "FOUND" in user.text:
                break
            await user.until(
                lambda number=number: f"Output of trial {number}" in user.text and user.app.screen.output.lines
            )
            await user.press("b" if "blurry" in user.text else "g")
        assert user.app.live.result.findings[0].changes == ["t2"]


async def test_from_a_finding_to_its_fix(project, monkeypatch):
    editor = project.write("my editor", '#!/bin/sh\necho "$@" > opened\nsed -i "s/== 5/== 55/" "$2"')
    editor.chmod(0o755)
    monkeypatch.setenv("EDITOR", f"'{editor}'")
    async with driving(new_session(project)) as user:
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
        await user.told("the finding again: pass")
        await user.press("tab", "tab", "enter")
        await user.see("outdated", "Changes: in trial")
        await user.press("z")
        assert "Output of" not in user.text
        await user.press("z", "l")
        await user.see("Sessions and demos")
        assert user.covered(keys.FINDING + keys.VIEW)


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
        await user.press("enter")
        await user.see("demo kernels", "49 suspects")
        await user.press("q")
        assert user.covered(keys.START + keys.EVERYWHERE)


async def test_a_session_that_runs_elsewhere_is_followed_read_only(project):
    folder = example(project)
    with Session(folder, write=True) as writer:
        count = len(writer.history.trials)
        async with driving(Session(folder)) as user:
            await user.see("FOLLOWING", f"{count} trials")
            await user.press("a")
            await user.told("read-only")
            writer.record("trial", **writer.history.trials[2].to_record() | {"number": count + 1})
            await user.see(f"{count + 1} trials")
            writer.close()
            await user.see("READ-ONLY")
            await user.press("a")
            await user.until(lambda: user.app.live.controls)


async def test_outside_text_stays_text_in_a_light_theme(project):
    text = r"""
        def fail():
            os.write(1, b"[/a/b.py] layers[i] \x1b[2J\x07 \xff\n" + b"x" * 1_000_000)
            raise ValueError("[/bold] \x1b]0;title\x07 \udcff " + "y" * 1_000_000 + "\n[red]more")
        hunt = kbisect.Hunt(test=lambda: None, changes=[kbisect.Toggle("[/a][b]\x1b[31m\n" + "z" * 1_000_000, fail)])
    """
    async with driving(new_session(project, text), (200, 60)) as user:
        user.app.theme = "textual-light"
        await user.press("a")
        await user.see("FOUND", r"[/a][b]\x1b[31m\n")
        await user.press("tab", "home", "down")
        await user.see(r"ValueError: [/bold] \x1b]0;title\x07 \udcff")
        assert any(r"[/a/b.py] layers[i] \x1b[2J\x07 \xff" in line for line in user.app.screen.output.lines)
        for screen in ("f", "escape", "slash", "left_square_bracket", "slash", "enter", "l"):
            await user.press(screen)
            assert not {"\x1b", "\x07", "\udcff"} & set(user.text)
