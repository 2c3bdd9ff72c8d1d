"""Running a real job once, whole, with a watch inside it, and choosing the alarm whose step a session then hunts."""

import itertools
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from kbisect import hunts, wire
from kbisect.errors import UsageError, resume_command
from kbisect.instrument.process import MONITOR_VARIABLE
from kbisect.model import failures
from kbisect.model.places import MONITOR, booting, keeping_boot, python_calling, whereabouts
from kbisect.model.result import Outcome, Result
from kbisect.model.sections import Alarm
from kbisect.process.jobs import Replay
from kbisect.session.session import Session
from kbisect.session.state import State
from kbisect.session.store import Store
from kbisect.workloads.monitor.news import BATCH_HEADER, STOPPED, RankFiles, read_news
from kbisect.workloads.monitor.parent import CRASH, EXCEPTION, NOTHING, ONLY_THE_BATCH, MonitoredCommand

_TICK, _SECONDS_TO_STOP = 0.25, 10.0
_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_FROM_THE_TERMINAL = 0x80  # SI_KERNEL. The terminal sends such a signal to the job too, so it is not passed on


def start(argv: list[str], options: dict[str, Any], store: Store, name: str | None) -> Session:
    _check(argv)
    return hunts.start_session(MonitoredCommand(argv=argv, cwd=os.getcwd()), options, store, name)


def start_detached(argv: list[str], store: Store, log: Path) -> Path:
    """Starts `kbisect monitor` so that it outlives this process. Returns the folder that its session will have."""
    _check(argv := ["env", *argv] if "=" in argv[0] else argv)
    folders = (store.root / f"job-{number}" for number in itertools.count(1))
    folder = next(each for each in folders if not os.path.lexists(each))
    words = ["monitor", f"--sessions={store.root}", f"--name={folder.name}", "--", *argv]
    try:
        with log.open("xb") as output:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            subprocess.Popen(python_calling("kbisect.cli.main", *words), start_new_session=True, **streams)
    except OSError as error:
        raise UsageError(f"Cannot write {log}: {error.strerror}.") from error
    return folder


def _check(argv: list[str]) -> None:
    if not shutil.which(argv[0]):
        hint = f" Run a script through its interpreter: python {argv[0]}" if argv[0].endswith(".py") else ""
        raise UsageError(f"The command {argv[0]!r} was not found, or cannot be executed.{hint}")


def watch(session: Session, stops: bool, tell: Callable[[Alarm], object], output: int | None = None) -> Result:
    """Runs a new session's job to its end, and closes the session. `tell` is given each alarm as it is raised."""
    with session:
        job = _Job(session, stops, tell)
        job.run(output)
        result = hunts.current_result(session)
        if not result.alarms:
            news = read_news(session.folder)
            marks = (RankFiles(session.folder, rank).running.read_bytes().strip() for rank in news)
            if not any(each.steps for each in news.values()):
                result.reason = "No step was seen, so nothing was judged."
            elif STOPPED in marks or not all(each.is_whole for each in news.values()):
                result.reason = "Only a part of the job was watched."
            else:
                result.reason = ""
            result.outcome = Outcome.INCONCLUSIVE if result.reason or job.status else Outcome.NO_FAILURE
        else:
            result.reason = f"{resume_command(session.name)} hunts step {result.alarms[0]['step']}."
        with suppress(UsageError):
            session.record("result", result=result.to_json())
        result.monitored = result.monitored and result.monitored | {"status": job.status}
        return result


def exit_code(result: Result) -> int:
    """Returns the job's own status as a shell gives it, or 1 if that is 0 and there was an alarm."""
    status = (result.monitored and result.monitored["status"]) or 0
    return 128 - status if status < 0 else status or int(bool(result.alarms))


class _Job:
    def __init__(self, session: Session, stops: bool, tell: Callable[[Alarm], object]) -> None:
        self.status = 0
        self._session, self._stops, self._tell = session, stops, tell
        self._folder, self._was_signalled = session.folder.absolute(), False

    def run(self, output: int | None) -> None:
        workload = hunts.workload_of(self._session)
        assert isinstance(workload, MonitoredCommand)
        (self._folder / MONITOR).mkdir()
        (self._folder / MONITOR / "options").write_bytes(wire.pack(self._session.state.options))
        environment = booting(dict(os.environ)) | {
            MONITOR_VARIABLE: ascii([str(self._folder), self._stops, whereabouts()])
        }
        # A launcher may have handed the job descriptors of its own.
        process = subprocess.Popen(
            list(map(keeping_boot, workload.argv)), env=environment, stdout=output, close_fds=False
        )
        usual, stop_at = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON), None
        try:
            while process.poll() is None:
                if received := signal.sigtimedwait(_PASSED_ON, _TICK):
                    self._was_signalled = True
                    if received.si_code != _FROM_THE_TERMINAL:
                        process.send_signal(received.si_signo)
                self._take_alarms()
                if self._stops and self._session.history.alarms:  # its ranks end by themselves, but a shell may go on
                    stop_at = stop_at or time.monotonic() + _SECONDS_TO_STOP
                    if time.monotonic() > stop_at:
                        _terminate(process.pid)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, usual)
        self._take_alarms()
        self.status = 0 if self._stops and self._session.history.alarms and not self._has_failed else process.returncode
        with suppress(OSError, UsageError):
            if self.status and not self._was_signalled:
                self._take_remains()
            self._session.record("job", status=self.status)
            for path in (self._folder / MONITOR).glob("*.batch"):
                path.unlink()

    @property
    def _has_failed(self) -> bool:
        return self._session.history.alarms[0]["kind"] == EXCEPTION

    def _take_alarms(self) -> None:
        """Records each step's alarms as one. A full disk ends that, and not the job."""
        news, by_step = read_news(self._folder), dict[int, Alarm]()
        for alarm in (alarm for each in news.values() for alarm in each.alarms):
            first = by_step.setdefault(alarm["step"], alarm)
            first["ranks"] = sorted({*first["ranks"], *alarm["ranks"]})
        with suppress(OSError, UsageError):
            for alarm in sorted(by_step.values(), key=lambda each: each["step"]):
                files = (Replay(alarm["step"], str(self._folder)).file(rank) for rank in news)
                self._record(alarm if all(each.exists() for each in files) else alarm | {"caught": NOTHING})

    def _record(self, alarm: Alarm) -> None:
        known = self._session.history.alarms
        if alarm not in known:
            if all(each["step"] != alarm["step"] for each in known):
                self._tell(alarm)
            self._session.record("alarm", alarm=alarm)
            self._session.state.source = hunts.as_saved(
                _monitored(self._session).for_alarm(self._session.history.alarms[0])
            )
            self._session.save_state()

    def _take_remains(self) -> None:
        """Makes an alarm of what the ranks had written down before they died, or adds that to their exception's."""
        ranks = [RankFiles(self._folder, rank) for rank in read_news(self._folder)]
        last = next((each for each in self._session.history.alarms if each["kind"] == EXCEPTION), None)
        dead = sorted(
            (each for each in ranks if each.running.read_bytes().strip() not in (b"", STOPPED)),
            key=lambda each: not _dump_of(each),
        )
        if last is None and dead:
            step, _, kernel = dead[0].running.read_text(errors="replace").strip().partition(" ")
            frames = failures.frames_from_dump(dump := _dump_of(dead[0]))
            fatal = dump.partition("\n")[0].removeprefix("Fatal Python error: ")
            place = failures.in_blamed_frame(frames)
            reason = f"the process died ({fatal}){place}" if fatal else failures.died(self.status, [], False).detail
            own = [dead[0].rank] if ranks[1:] else []
            last = Alarm(
                step=int(step),
                reason=reason,
                site=kernel or None,
                kind=CRASH,
                caught=NOTHING,
                ranks=own,
                loss=None,
                gradient_norm=None,
            )
        if last and last["caught"] == NOTHING:
            is_kept = [_keep_batch(each, Replay(last["step"], str(self._folder))) for each in ranks]
            self._record(last | {"caught": ONLY_THE_BATCH if all(is_kept) else NOTHING})


def _dump_of(rank: RankFiles) -> str:
    return rank.dump.read_text(errors="replace") if rank.dump.exists() else ""


def _keep_batch(rank: RankFiles, replay: Replay) -> bool:
    """Makes a caught step of the batch that a rank wrote down last. Returns False if that is of another step."""
    data = rank.batch.read_bytes()
    step, length = BATCH_HEADER.unpack_from(data) if data else (-1, 0)
    if step == replay.step and length and not replay.file(rank.rank).exists():
        replay.folder.mkdir(parents=True, exist_ok=True)
        replay.file(rank.rank).write_bytes(data[BATCH_HEADER.size :][:length])
    return replay.file(rank.rank).exists()


def _terminate(pid: int) -> None:
    with suppress(psutil.Error):
        for each in [job := psutil.Process(pid), *job.children(recursive=True)]:
            each.terminate()


def _monitored(session: Session) -> MonitoredCommand:
    if not isinstance(workload := hunts.workload_of(session), MonitoredCommand):
        raise UsageError(f"--alarm is for a session of `kbisect monitor`, and {session.name} is none.")
    return workload


def session_for(folder: Path, number: int, is_ours: bool = False) -> Path:
    """Returns the session that hunts an alarm, counting from 1.

    The first has the job's own session, once the job has ended. Any other gets a session beside that one.
    `is_ours` says that it is the caller who holds the session open.
    """
    session = Session(folder)
    workload, alarms = _monitored(session), session.history.alarms
    if not 1 <= number <= len(alarms):
        raise UsageError(
            f"{session.name} has no alarm {number}. `kbisect show {session.name}` lists its {len(alarms)}."
        )
    alarm, store = alarms[number - 1], Store(folder.parent)
    if workload == workload.for_alarm(alarm) and (is_ours or not session.is_running_elsewhere):
        return folder
    if not (path := store.root / f"{session.name}-step-{alarm['step']}").exists():
        state = State(hunts.as_saved(workload.for_alarm(alarm)), session.state.options, session.state.analyses)
        with store.create(state, path.name, "") as own:
            if (caught := Replay(alarm["step"], str(folder)).folder).exists():
                shutil.copytree(caught, Replay(alarm["step"], str(path)).folder, copy_function=os.link)
            own.record("alarm", alarm=alarm)
    return path
