"""The header's three lines: which hunt, what the search is doing, and how far it has come."""

from rich.style import Style
from rich.text import Text
from textual.strip import Strip
from textual.widget import Widget

from kbisect.engine.events import TrialClock
from kbisect.export import wording
from kbisect.export.text import count, duration, one_line
from kbisect.model.result import Outcome, Result
from kbisect.tui.live import LiveHunt
from kbisect.tui.palette import Palette

_BAR = 10


class Header(Widget):
    def __init__(self, live: LiveHunt) -> None:
        super().__init__()
        self.live = live

    def render_line(self, y: int) -> Strip:
        palette, width = Palette.of(self.app), self.size.width
        left, right = (self._identity, self._activity, self._progress)[min(y, 2)](palette)
        left.truncate(max(1, width - right.cell_len - 1), overflow="ellipsis", pad=True)
        strip = Strip(Text.assemble(left, " ", right).render(self.app.console))
        return strip.apply_style(self.rich_style).adjust_cell_length(width, self.rich_style)

    def _identity(self, palette: Palette) -> tuple[Text, Text]:
        session = self.live.session
        about = filter(None, (self.live.workload.title, session.state.traits.get("device")))
        left = Text.assemble(
            ("kbisect  ", palette.accent),
            (one_line(session.name), "bold"),
            (one_line("".join(f" · {part}" for part in about)), palette.dim),
        )
        state = state_of(self.live)
        styles = dict.fromkeys(("FOLLOWING", "READ-ONLY", "RUNNING"), palette.accent)
        style = (styles | {"ERROR": palette.bad, "FOUND": palette.bad, "NO FAILURE": palette.good}).get(
            state, palette.warning
        )
        return left, Text.assemble((f" {state} ", style + Style(reverse=True, bold=True)))

    def _activity(self, palette: Palette) -> tuple[Text, Text]:
        live, plan = self.live, self.live.plan
        if live.halted:
            words = f"Stopped: {live.halted}"
        elif live.awaiting:
            words = f"Was trial {live.awaiting.number} good (g), bad (b), or to be skipped (S)?"
        elif live.preparing:
            words = f"{live.preparing}..."
        elif (
            live.result and live.result.outcome != Outcome.STOPPED and not (live.is_searching and plan and plan.request)
        ):
            words = wording.headline(live.result) + _what_next(live.result)
        elif plan is None:
            words = "Reading the session..."
        elif live.is_searching or live.is_running_elsewhere:
            words = plan.activity
        elif running := live.running:
            words = f"Running trial {running[0].number} ({running[0].purpose}). The search waits after it."
        else:
            words = f"Paused. Next: {plan.activity[:1].lower()}{plan.activity[1:]}"
        return Text(one_line(words)), Text.assemble(("watching for saves" if live.watcher else "", palette.accent))

    def _progress(self, palette: Palette) -> tuple[Text, Text]:
        live, plan = self.live, self.live.plan
        done = len(live.session.history.trials)
        diffs = live.result.diff_trials if live.result else 0
        parts = [count(done - diffs, "trial"), *([f"{diffs} more for the diff"] if diffs else [])]
        has_answer = live.result and (live.result.outcome == Outcome.FOUND or live.result.recheck)
        if plan and plan.request and not has_answer:
            parts = [count(plan.suspects.bit_count(), "suspect"), f"trials {done} of ~{done + plan.expected}"]
            if usual := live.usual_seconds:
                parts.append(f"~{duration(usual * plan.expected)} left")
        return Text.assemble((" · ".join(parts), palette.dim)), _clock(live.running, palette)


def state_of(live: LiveHunt) -> str:
    if not live.controls:
        return "FOLLOWING" if live.is_running_elsewhere else "READ-ONLY"
    if live.halted:
        return "ERROR"
    if live.awaiting:
        return "YOUR VERDICT"
    if live.running or (live.is_searching and (not live.plan or live.plan.request)):
        return "RUNNING"
    if live.result and live.result.outcome != Outcome.STOPPED:
        return live.result.outcome.replace("_", " ").upper()
    return "PAUSED"


def _what_next(result: Result) -> str:
    if result.recheck:
        return ""
    if result.findings:
        return ". C shows the code, D debugs it, d finds the layer."
    if result.location:
        return ". Press L to see it." if result.location["name"] else ""
    return ". Press L to locate it in the compiler." if "--locate" in result.reason else ""


def _clock(running: tuple[TrialClock, ...], palette: Palette) -> Text:
    if not running:
        return Text()
    task = running[0]
    filled = min(_BAR, round(_BAR * task.seconds / task.limit))
    return Text.assemble(
        f"#{task.number} {task.phase} ",
        ("━" * filled, palette.warning if filled > _BAR // 2 else palette.accent),
        ("─" * (_BAR - filled), palette.dim),
        f" {duration(task.seconds)}/{duration(task.limit)}",
        f" +{len(running) - 1}" if running[1:] else "",
    )
