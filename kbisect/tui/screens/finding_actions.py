"""What can be done with a finding, from the hunt's screen or from the findings'."""

import os
import shlex
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from textual.app import App
from textual.message import Message

from kbisect import followups, hunts
from kbisect.analyses.divergence.parent import usual_set
from kbisect.debugging import why_no_call
from kbisect.engine.loop import Controls
from kbisect.errors import UsageError
from kbisect.export.sources import listings
from kbisect.export.text import printable, unused_path, write_export
from kbisect.export.wording import finding_text
from kbisect.model import secrets
from kbisect.model.failures import blamed_frame
from kbisect.model.options import BUNDLE_MEGABYTES
from kbisect.model.places import python_calling
from kbisect.model.result import Finding
from kbisect.model.sections import SourceLine
from kbisect.model.trial import Trial
from kbisect.session.session import Session
from kbisect.tui.screens.base import LiveScreen

_GOTO_EDITORS = ("code", "codium", "cursor")
_COLON_EDITORS = ("subl", "zed", "hx")


class FindingActions(LiveScreen):
    """A screen that offers what can be done with a finding."""

    class WantsControl(Message):
        """A request to reopen a session that was opened read-only, now that its writer has gone."""

    class WantsSource(Message):
        def __init__(self, finding: Finding) -> None:
            super().__init__()
            self.finding = finding

    def chosen_finding(self) -> Finding | None:
        raise NotImplementedError

    def chosen_trial(self) -> Trial | None:
        return None

    def steer(self) -> Controls | None:
        """Returns the hunt's controls. If the session is read-only, it says so or asks for control instead."""
        if self.live.controls is None:
            if self.live.is_running_elsewhere:
                self.tell("Another kbisect is running this session, so it is read-only here.", warning=True)
            else:
                self.post_message(self.WantsControl())
        return self.live.controls

    def action_open_editor(self) -> None:
        finding, result, session = self.chosen_finding(), self.live.result, self.live.session
        located = result.location["source"] if result and result.location else None
        with self.telling_errors():
            trial = self.chosen_trial()
            sources = (
                listings(session, finding) if finding and not located and not (trial and trial.verdict.frames) else []
            )
            if sources and sources[0].file:
                open_in_editor(self.app, Path(sources[0].file), sources[0].line)
            else:
                open_in_editor(self.app, *place_to_open(session, trial, finding.changes if finding else [], located))

    def action_source(self) -> None:
        with self.telling_errors():
            if finding := self._finding():
                if listings(self.live.session, finding):
                    self.post_message(self.WantsSource(finding))
                else:
                    self.tell("No Python source is known for this finding.")

    def action_debug(self, *options: str) -> None:
        if (finding := self._finding()) is None or not (result := self.live.result):
            return
        same = (number for number, each in enumerate(result.failures, 1) if each.changes == finding.changes)
        if reason := why_no_call(self.live.session, finding):
            self.tell(reason)
        elif (number := next(same, None)) is None or finding.now == "fixed":
            self.tell("This finding no longer shows. Press a to search the sources as they are.")
        else:
            folder = str(self.live.session.folder.absolute())
            command = python_calling("kbisect.cli.main", "debug", folder, f"--finding={number}", *options)
            with nullcontext() if self.app.is_headless else self.app.suspend(), _ignoring_interrupts():
                # The user must get to read why it ended, before the app covers that.
                if (
                    subprocess.run(command, env=os.environ | secrets.given(), check=False).returncode
                    and not self.app.is_headless
                ):
                    with suppress(EOFError):
                        input("Press enter to go back. ")

    def _finding(self) -> Finding | None:
        if (finding := self.chosen_finding()) is None:
            self.tell("There is no finding yet. Press a to run the search.")
        return finding

    def show_diff(self, changes: list[str]) -> None:
        from kbisect.tui.screens.divergence import DivergenceScreen  # late, for the sake of the first frame

        is_done = partial(followups.is_done, changes=changes)
        if not self.live.workload.is_steerable:
            self.tell("A diff needs a hunt file or a command.")
        elif self.live.result and is_done(self.live.result):
            self.app.push_screen(DivergenceScreen(self.live, changes))
        elif controls := self.steer():
            controls.analyse(is_done, diff=True, diff_of=changes)
            self.app.push_screen(DivergenceScreen(self.live, changes))

    def action_diff(self) -> None:
        self.show_diff(self.live.session.ids(usual_set(self.live.view, self.chosen_finding())))

    def action_recheck(self) -> None:
        if controls := self.steer():
            controls.recheck()

    def action_watch(self) -> None:
        if self.live.watcher:
            self.live.watcher = None
            self.header.refresh()  # an idle hunt sends no news that would redraw it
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
        with self.telling_errors():
            session = Session(self.live.session.folder)
            report = unused_path(Path(f"{session.name}.html"))
            write_export(report, render_report(session))
            if not (finding and result):
                self.tell(f"Wrote {report}. There is no finding to make a repro of yet.")
                return
            repro = unused_path(Path(f"{session.name}-repro.py"))
            self.tell(f"Wrote {report}. Writing {repro}, and checking that it fails...")
            fails = write_repro(session, result, finding, repro).fails
            verdict = "fails, as it should" if fails else "does not show the failure now"
            self.tell(f"{repro} {verdict}.", warning=not fails)

    def action_bundle(self) -> None:
        self.tell("Writing the bundle, and running its repro...")
        threading.Thread(target=self._bundle, daemon=True).start()

    def _bundle(self) -> None:
        from kbisect.export.bundle import write_bundle  # late, for the sake of the first frame

        with self.telling_errors():
            session = Session(self.live.session.folder)
            made = write_bundle(session, unused_path(Path(f"{session.name}.zip")), [], BUNDLE_MEGABYTES)
            own = [name.removeprefix("project/") for name in made.files if name.startswith("project/")]
            verdict = "fails, as it should" if made.reproduces else "does not show the failure"
            for line in made.blanked_lines:
                self.tell(line, warning=True)
            self.tell(f"Wrote {made.path}, with {', '.join(own)}. Its repro {verdict}.", warning=not made.reproduces)


@contextmanager
def _ignoring_interrupts() -> Iterator[None]:
    """Leaves Ctrl+C to the program that has the terminal, where it would otherwise end the app too."""
    wakeup, usual = signal.set_wakeup_fd(-1), signal.signal(signal.SIGINT, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        signal.set_wakeup_fd(wakeup)


def place_to_open(
    session: Session, trial: Trial | None, changes: list[str], located: SourceLine | None
) -> tuple[Path, int]:
    """Returns the line that was located, the failing frame, the code behind one of `changes`, or else the hunt file."""
    if located:
        return hunts.located(session).folder / located["file"], located["line"]
    if trial and (frame := blamed_frame(trial.verdict.frames)):
        return Path(frame.path), frame.line
    workload = hunts.located(session)
    for change in session.state.changes:
        if change.id in changes and change.defined_at:
            return workload.folder / change.defined_at[0], change.defined_at[1]
    return next(iter(workload.files), workload.folder), 1


def open_in_editor(app: App[Any], path: Path, line: int) -> None:
    editor = os.environ.get("EDITOR") or os.environ.get("VISUAL")
    if not editor:
        raise UsageError(f"Set $EDITOR to open {path}, line {line}.")
    try:
        command = shlex.split(editor)
        name = os.path.basename(command[0])
    except (ValueError, IndexError) as error:
        raise UsageError(f"$EDITOR is no command: {editor!r}.") from error
    if name in _GOTO_EDITORS:
        command += ["--goto", f"{path}:{line}"]
    elif name in _COLON_EDITORS:
        command.append(f"{path}:{line}")
    else:
        command += [f"+{line}", str(path)]
    problem = None
    with nullcontext() if app.is_headless else app.suspend():
        try:
            subprocess.run(command, check=False)
        except OSError as error:  # raised only once the app has its terminal back
            problem = UsageError(f"Cannot run $EDITOR ({editor}): {error.strerror}.")
    if problem:
        raise problem
