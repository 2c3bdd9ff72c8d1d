"""Make docs/screenshot.svg by running a hunt and its diff in the app: python docs/screenshot.py"""

import asyncio
import re
import tempfile
from pathlib import Path

from kbisect import followups, hunts
from kbisect.session.store import Store
from kbisect.tui.app import KbisectApp

HUNT = Path(__file__).parent.parent / "examples/attention.py"


async def main(sessions):
    store = Store(sessions)
    session = hunts.start_session(hunts.typed_workload([str(HUNT)], store), {"shrink": 0}, store)
    app = KbisectApp(store, session, {}, autostart=True)
    try:
        async with app.run_test(size=(104, 34)) as pilot:
            while not (app.live.result and app.live.result.outcome == "found" and not app.live.is_searching):
                await pilot.pause(0.2)
            await pilot.press("d")
            while not followups.is_done(app.live.result):
                await pilot.pause(0.2)
            await pilot.pause(1)
            await pilot.press("3")
            await pilot.pause(1)
            picture = app.export_screenshot(title="kbisect tui")
    finally:
        app.close_hunt()
    # Without the web fonts, so that looking at the picture fetches nothing.
    Path(__file__).with_suffix(".svg").write_text(re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(folder))
