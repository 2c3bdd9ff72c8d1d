"""Make docs/screenshot.svg by running the kernels demo in the app: python docs/screenshot.py"""

import asyncio
import re
import tempfile
from pathlib import Path

from kbisect.engine import origins
from kbisect.model.options import Options
from kbisect.session.store import Store
from kbisect.tui.app import KbisectApp


async def main(sessions):
    store = Store(sessions)
    session = origins.start_session({"kind": "demo", "name": "kernels"}, Options(), store, None)
    app = KbisectApp(store, session, {}, autostart=True)
    try:
        async with app.run_test(size=(112, 38)) as pilot:
            while not (app.live.result and app.live.result.outcome == "found" and not app.live.is_searching):
                await pilot.pause(0.2)
            await pilot.pause(1)
            picture = app.export_screenshot(title="kbisect demo")
    finally:
        app.close_hunt()
    # Without the web fonts, so that looking at the picture fetches nothing.
    Path(__file__).with_suffix(".svg").write_text(re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(folder))
