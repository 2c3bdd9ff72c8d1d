"""Running tasks on this machine, each forked from the warmest template that is safe and true for it."""

import selectors
import shutil
import tempfile
import time
from itertools import count
from pathlib import Path

import psutil

from kbisect.errors import UsageError
from kbisect.process.handle import Process
from kbisect.process.runner import Hooks
from kbisect.process.task import Limit, Task
from kbisect.process.templates import TemplateTree
from kbisect.process.toolchain import toolchain_folder
from kbisect.wire import Message

THIS_MACHINE = "this machine"
_MOST_FAMILIES = 4
_LEAST_FREE_MEMORY = 0.5
# A longer gap between two looks means that kbisect itself was suspended, and the trial may have been waiting for it.
_LONGEST_TICK = 1.0


class LocalRunner:
    slots, machine = 1, THIS_MACHINE

    def __init__(self, spec: Message, cwd: str | None, hooks: Hooks, home: Path | None = None) -> None:
        """`home` is a temporary folder to keep the scratch in. It is removed with it, however this process ends."""
        self.spec, self.cwd, self.hooks = spec, cwd, hooks
        self.warms_up = False
        try:
            self.scratch = Path(tempfile.mkdtemp(prefix="kbisect-scratch-", dir=home))
        except OSError as error:
            raise _no_scratch(error) from error
        self._home = home or self.scratch
        self._toolchain = toolchain_folder(fallback=self.scratch / "toolchain")
        self._selector = selectors.DefaultSelector()
        self._families: dict[tuple[tuple[str, str], ...], TemplateTree] = {}
        self._running: dict[Task, Process] = {}
        self._serial = count()
        self._last_tick = time.monotonic()
        self._caches_in_use = False

    def start(self, task: Task) -> None:
        family = self._family(task)
        if not family.has_loaded and (failed := self._load(family, task)):
            task.verdict, task.answer, task.lost, task.ended = failed.verdict, failed.answer, failed.lost, True
            self._retire(family)
            return
        template = family.cold
        if self.warms_up and not task.clean and task.job["do"] == "trial":
            template = family.warm = family.warm or self._warm(family, task.limit)
        self._fork(template, task, is_warm=template is not family.cold)

    def run(self, task: Task) -> Task:
        self.start(task)
        self._wait_for(task)
        return task

    def cancel(self, task: Task) -> None:
        if task in self._running:
            self._running[task].cancel()

    def pump(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            key.data()
        now = time.monotonic()
        passed, self._last_tick = min(now - self._last_tick, _LONGEST_TICK), now
        for task, process in list(self._running.items()):
            process.tick(passed, self.spec["options"].get("memory_limit"))
            if task.ended:
                del self._running[task]
                self._settle(task)

    def has(self, path: Path) -> bool:
        return path.exists()

    def discard(self, path: Path) -> None:
        shutil.rmtree(path, ignore_errors=True)

    def close(self) -> None:
        for family in list(self._families.values()):
            self._retire(family)
        self._selector.close()
        shutil.rmtree(self._home, ignore_errors=True)

    def _fork(self, template: Process, task: Task, is_warm: bool = False) -> Process:
        folder = self.scratch / f"job-{next(self._serial)}"
        try:
            folder.mkdir()
        except OSError as error:
            raise _no_scratch(error) from error
        shares = not task.clean
        task.clean = not is_warm
        cache = self.scratch / "cache" if shares else folder / "cache"
        task.job = {
            "environment": {},
            **task.job,
            "spec": self.spec,
            "cache": str(cache),
            "toolchain": str(self._toolchain),
            "shares_cache": shares,
        }
        if not self._running:
            self._last_tick = time.monotonic()
        process = self._running[task] = template.fork(task, folder)
        return process

    def _settle(self, task: Task) -> None:
        self.hooks.packages(task.answer.get("packages", []))
        self.warms_up |= task.answer.get("would_gain_from_warm_up", False)  # the workload compiles by itself
        self._caches_in_use |= task.answer.get("used_caches", False)
        task.clean &= not (task.job["shares_cache"] and self._caches_in_use)

    def _wait_for(self, task: Task) -> None:
        while task in self._running:
            self.hooks.waiting()
            self.pump(0.05)

    def _family(self, task: Task) -> TemplateTree:
        key = tuple(sorted(task.environment.items()))
        if (family := self._families.get(key)) and family.is_broken:
            self._retire(family)
        if key not in self._families:
            if key:
                self.hooks.note("Env changes need a new interpreter, so each combination of them starts its own.")
            self._make_room()
            hooks = self.hooks
            self._families[key] = TemplateTree(
                self._selector, task.environment, self.cwd, self._home, hooks.output, hooks.source
            )
        self._families[key] = self._families.pop(key)  # the most recently used is last
        return self._families[key]

    def _make_room(self) -> None:
        for family in list(self._families.values()):
            memory = psutil.virtual_memory()
            crowded = len(self._families) >= _MOST_FAMILIES or memory.available < _LEAST_FREE_MEMORY * memory.total
            if crowded and not family.bare.is_busy:
                self._retire(family)

    def _retire(self, family: TemplateTree) -> None:
        self._families = {key: other for key, other in self._families.items() if other is not family}
        family.close()

    def _prepare(self, template: Process, job: Message, limit: Limit) -> Process:
        task = Task(job, Limit(limit.loading, limit.loading), self.hooks.output)
        process = self._fork(template, task)
        self._wait_for(task)
        return process

    def _load(self, family: TemplateTree, task: Task) -> Task | None:
        """Find the warmest template that can fork. Returns the task that failed if the hunt cannot be loaded."""
        self.hooks.status("Loading the hunt")
        loaded = self._prepare(family.bare, {"do": "load"}, task.limit)
        reason = loaded.task.answer.get("unsafe")
        if not loaded.is_template and not reason:
            return loaded.task
        family.has_loaded = True
        if loaded.is_template:
            family.cold = loaded
            return None
        self.hooks.status("Importing the hunt's libraries")
        libraries = loaded.task.answer["libraries"]
        for modules in (libraries["modules"], ["torch"]):
            imported = self._prepare(family.bare, {"do": "libraries", **libraries, "modules": modules}, task.limit)
            if imported.is_template:
                family.cold = imported
                break
        way = (
            "imports everything anew"
            if family.cold is family.bare
            else "loads the hunt again, with its libraries already imported"
        )
        self.hooks.note(
            f"Loading the hunt {reason}, which makes a fork unsafe, so each trial {way}. For faster trials, leave that "
            "work to model= or inputs=, and keep setup= on the CPU."
        )
        return None

    def _warm(self, family: TemplateTree, limit: Limit) -> Process:
        self.hooks.status("Warming up the compiler")
        warmed = self._prepare(family.cold, {"do": "warm"}, limit)
        return warmed if warmed.is_template else family.cold


def _no_scratch(error: OSError) -> UsageError:
    return UsageError(f"Cannot write to the temporary folder: {error.strerror}. Make room there, or set TMPDIR.")
