"""A monitored job as it runs: its loss and its gradient's norm, each kernel's worst error, and the alarms."""

from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Grid
from textual.message import Message
from textual.widgets import Footer, Static

from kbisect import monitoring
from kbisect.export.text import count, one_line
from kbisect.export.wording import alarm_line
from kbisect.model.sections import Alarm, WatchedKernel
from kbisect.tui import keys, pages
from kbisect.tui.live import LiveHunt
from kbisect.tui.palette import Palette
from kbisect.tui.screens.base import LiveScreen
from kbisect.tui.widgets.panes import Page, Rows
from kbisect.workloads.monitor.news import RankNews, read_news, worst_kernels

_SECONDS_BETWEEN_LOOKS = 0.5


class AlarmRows(Rows):
    when_empty = "No alarm."
    alarms: list[Alarm]

    def row(self, index: int, width: int, palette: Palette) -> Text:
        alarm = self.alarms[index]
        return Text.assemble((f"step {alarm['step']:<6}", palette.bad), alarm["kind"].replace("_", " "))


class KernelRows(Rows):
    when_empty = "No kernel has been checked."
    kernels: list[WatchedKernel]

    def row(self, index: int, width: int, palette: Palette) -> Text:
        error = pages.site_error(kernel := self.kernels[index], palette)
        error.align("right", 10)
        return Text.assemble(error, (f" {kernel['calls']:>4} ", palette.dim), one_line(kernel["id"]))


class MonitorScreen(LiveScreen):
    KEYS = keys.MONITOR + keys.EVERYWHERE
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,m", "app.pop_screen", "Back"),
        *keys.bindings([keys.ZOOM, *KEYS]),
    ]
    AUTO_FOCUS = "#alarms"

    class AlarmChosen(Message):
        def __init__(self, folder: Path) -> None:
            super().__init__()
            self.folder = folder  # of the session that hunts it

    def __init__(self, live: LiveHunt) -> None:
        from kbisect.tui.widgets.chart import Chart  # late, for the sake of the first frame

        super().__init__(live)
        self.summary, self.about = Static(id="job"), Page(id="alarm")
        self.losses, self.norms = Chart("Loss", False), Chart("Gradient's norm, before clipping", False)
        self.alarms, self.kernels = AlarmRows(id="alarms"), KernelRows(id="watched")
        self.alarms.alarms, self.kernels.kernels = [], []
        self._news: dict[int, RankNews] = {}

    @property
    def help_sections(self) -> list[str]:
        return ["Monitor"]

    def compose(self) -> ComposeResult:
        self.alarms.border_title, self.kernels.border_title = "Alarms", "Kernels: worst error, calls checked"
        yield from (self.summary, Grid(self.losses, self.norms, self.alarms, self.kernels, self.about, id="vitals"))
        yield Footer(compact=True, show_command_palette=False)

    def on_mount(self) -> None:
        self.set_interval(_SECONDS_BETWEEN_LOOKS, self.take_in)

    def on_rows_moved(self) -> None:
        self.take_in()

    def on_rows_chosen(self) -> None:
        self.action_hunt()

    def action_hunt(self) -> None:
        if not self.alarms.alarms:
            self.tell("There is no alarm to hunt.")
            return
        with self.telling_errors():
            folder = monitoring.session_for(self.live.session.folder, self.alarms.cursor + 1, bool(self.live.controls))
            self.post_message(self.AlarmChosen(folder))

    def take_in(self) -> None:
        session, palette = self.live.session, Palette.of(self.app)
        if (news := read_news(session.folder)) != self._news:
            self._news, first = news, next(iter(news.values()), RankNews())
            self.losses.show({"": first.losses})
            self.norms.show({"": first.norms})
            self.kernels.kernels = worst_kernels(news)
            self.kernels.set_count(len(self.kernels.kernels))
        self.alarms.alarms = alarms = session.history.alarms
        self.alarms.set_count(len(alarms))
        status, steps = session.history.job_status, max((each.steps for each in news.values()), default=0)
        state = (
            "running"
            if self.live.is_running_elsewhere
            else "not watched to its end"
            if status is None
            else f"ended with status {status}"
        )
        words = f"{count(steps, 'step')} · {count(len(alarms), 'alarm')} · {state}"
        title = Text.assemble(
            ("kbisect  ", palette.accent),
            (one_line(session.name), "bold"),
            (one_line(f" · {self.live.workload.title}"), palette.dim),
        )
        self.summary.update(
            Text("\n").join([title, Text(words + (" · the curves are rank 0's" if len(news) > 1 else ""))])
        )
        remarks = dict.fromkeys(remark for each in news.values() for remark in each.remarks)
        lines = [*([alarm_line(alarms[self.alarms.cursor])] if alarms else []), *remarks]
        self.about.show(Text("\n".join(one_line(each, 1000) for each in lines)))
