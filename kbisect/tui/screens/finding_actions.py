"""What can be done with a finding, from the hunt's screen or from the findings'."""

import threading
from functools import partial
from pathlib import Path

from textual.message import Message

from kbisect import diffing
from kbisect.analyses.divergence.parent import usual_set
from kbisect.engine.controls import Controls
from kbisect.errors import UsageError
from kbisect.export.files import unused_path, write_export
from kbisect.export.finding_wording import finding_text
from kbisect.export.text import printable
from kbisect.model.options import BUNDLE_MEGABYTES
from kbisect.model.result import Finding
from kbisect.model.trial import Trial
from kbisect.session.session import Session
from kbisect.tui.editor import open_in_editor, place_to_open
from kbisect.tui.live import LiveHunt
from kbisect.tui.screens.base import BaseScreen


class FindingActions(BaseScreen):
    class WantsControl(Message):
        """The session was opened read-only, and its writer has gone."""

    live: LiveHunt

    def chosen_finding(self) -> Finding | None:
        raise NotImplementedError

    def chosen_trial(self) -> Trial | None:
        raise NotImplementedError

    def steer(self) -> Controls | None:
        if self.live.controls is None:
            if self.live.is_running_elsewhere:
                self.tell("Another kbisect is running this session, so it is read-only here.", warning=True)
            else:
                self.post_message(self.WantsControl())
        return self.live.controls

    def action_open_editor(self) -> None:
        finding, result = self.chosen_finding(), self.live.result
        changes = finding.changes if finding else []
        located = result.location["source"] if result and result.location else None
        with self.telling_errors():
            open_in_editor(self.app, *place_to_open(self.live.session, self.chosen_trial(), changes, located))

    def show_diff(self, changes: list[str]) -> None:
        from kbisect.tui.screens.divergence import DivergenceScreen  # late, for the sake of the first frame

        is_done = partial(diffing.is_done, changes=changes)
        if not self.live.planner.workload.is_steerable:
            self.tell("A diff needs a hunt file or a command.")
        elif self.live.result and is_done(self.live.result):
            self.app.push_screen(DivergenceScreen(self.live, changes))
        elif controls := self.steer():
            controls.analyse(is_done, diff=True, diff_of=changes)
            self.app.push_screen(DivergenceScreen(self.live, changes))

    def action_diff(self) -> None:
        self.show_diff(self.live.session.ids(usual_set(self.live.planner.view, self.chosen_finding())))

    def action_recheck(self) -> None:
        if controls := self.steer():
            controls.recheck()

    def action_watch(self) -> None:
        if self.live.watcher:
            self.live.watcher = None
        elif controls := self.steer():
            with self.telling_errors():
                self.live.watch()
                controls.recheck()

    def action_copy(self) -> None:
        if finding := self._finding():
            self.app.copy_to_clipboard(printable(finding_text(finding)))
            self.tell("Copied the finding.")

    def action_export(self) -> None:
        # Not a Textual worker: one that is still running would hold up the exit.
        threading.Thread(target=self._export, args=(self.chosen_finding(),), daemon=True).start()

    def _export(self, finding: Finding | None) -> None:
        from kbisect.export.report import render_report  # late, for the sake of the first frame
        from kbisect.export.repro import write_repro

        result = self.live.result
        try:
            session = Session(self.live.session.folder)  # a still copy, as the engine may be writing to the other
            report = unused_path(Path(f"{session.name}.html"))
            write_export(report, render_report(session))
            if not (finding and result):
                self.tell(f"Wrote {report}. There is no finding to make a repro of yet.")
                return
            repro = unused_path(Path(f"{session.name}-repro.py"))
            self.tell(f"Wrote {report}. Writing {repro}, and checking that it fails...")
            fails = write_repro(session, result, finding, repro).fails
            self.tell(
                f"{repro} fails, as it should." if fails else f"{repro} does not show the failure now.",
                warning=not fails,
            )
        except UsageError as error:
            self.tell(str(error), warning=True)

    def action_bundle(self) -> None:
        self.tell("Writing the bundle, and running its repro...")
        threading.Thread(target=self._bundle, daemon=True).start()

    def _bundle(self) -> None:
        from kbisect.export.bundle import write_bundle  # late, for the sake of the first frame

        try:
            session = Session(self.live.session.folder)
            made = write_bundle(session, unused_path(Path(f"{session.name}.zip")), [], BUNDLE_MEGABYTES)
        except UsageError as error:
            self.tell(str(error), warning=True)
            return
        own = [name.removeprefix("project/") for name in made.files if name.startswith("project/")]
        verdict = "fails, as it should" if made.reproduces else "does not show the failure"
        for line in made.blanked_lines:
            self.tell(line, warning=True)
        self.tell(f"Wrote {made.path}, with {', '.join(own)}. Its repro {verdict}.", warning=not made.reproduces)

    def _finding(self) -> Finding | None:
        if (finding := self.chosen_finding()) is None:
            self.tell("There is no finding yet.")
        return finding
