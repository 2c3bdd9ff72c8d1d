"""Driving the app by keyboard."""

import asyncio
import shutil
import time
from contextlib import asynccontextmanager

from support import PATIENCE, ROOT

from kbisect import hunts
from kbisect.session.store import Store
from kbisect.tui.app import KbisectApp
from kbisect.workloads.hunt_file.parent import HuntFile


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


def new_session(project, text, **options):
    project.write("settings.py", "tile = 4")
    return hunts.start_session(HuntFile.at(project.hunt(text), Store()), options, Store())


def example(project):
    shutil.copytree(ROOT / "sessions/example", project.folder / "sessions/example")
    return project.folder / "sessions/example"
