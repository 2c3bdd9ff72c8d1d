"""Running tasks on this machine, each forked from the warmest template that is safe and true for it."""

import os
import selectors
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from kbisect.errors import UsageError
from kbisect.model.places import SCRATCH, cache_folder, python_calling, remove_tree
from kbisect.process.child.preparations import (
    ImportAlong,
    ImportLibraries,
    ImportModelsLibraries,
    Load,
    Preparation,
    Prepared,
    WarmUp,
)
from kbisect.process.handle import Process
from kbisect.process.headroom import Headroom, Usage
from kbisect.process.jobs import ComputeReference, Order, RunTrial, Spec
from kbisect.process.messages import Note, Notice, Output, Preparing
from kbisect.process.runner import Limit, Runner, Task
from kbisect.wire import Tagged

_MOST_HEADER_BYTES = 4 << 30
_LEAST_HEADER_AGE_SECONDS = 24 * 3600  # another kbisect may be using anything more recent
_SECONDS_TO_CLEAN_UP = 10
# A new process spends half its time on large tensors in page faults. This moves no allocation, so it hides no fault.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_MOST_TREES = 4
_LEAST_FREE_MEMORY = 0.5
# A longer gap between two looks means that kbisect itself was suspended, and the trial may have been waiting for it.
_LONGEST_TICK = 1.0
_SECONDS_A_MEASUREMENT = 0.1


def _trim_headers(folder: Path) -> None:
    """Deletes the least recently used precompiled headers that are over the limit on size."""
    headers = sorted(((path.stat(), path) for path in folder.glob("headers/*.?ch")), key=lambda each: -each[0].st_atime)
    kept = 0
    for stat, path in headers:
        kept += stat.st_size
        if kept > _MOST_HEADER_BYTES and time.time() - stat.st_atime > _LEAST_HEADER_AGE_SECONDS:
            path.unlink()


class TemplateTree:
    def __init__(
        self,
        selector: selectors.BaseSelector,
        environment: dict[str, str],
        cwd: str | None,
        scratch: Path,
        notify: Callable[[Notice], None],
    ) -> None:
        ours, theirs = socket.socketpair()
        their_lifeline, self._lifeline = os.pipe()
        output, their_output = os.pipe()
        arguments = [str(theirs.fileno()), str(their_lifeline), str(scratch)]
        # Left over from a run of torch's own bisector, these would switch parts of the compiler off.
        ambient = {name: value for name, value in os.environ.items() if not name.startswith("TORCH_BISECT_")}
        try:
            self._keeper = subprocess.Popen(
                python_calling("kbisect.process.child.keeper", *arguments),
                env=HUGE_PAGES | ambient | environment,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=their_output,
                stderr=their_output,
                pass_fds=(theirs.fileno(), their_lifeline),
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(f"Cannot start a worker in {cwd or 'this folder'}: {error.strerror}.") from error
        finally:
            theirs.close()
            os.close(their_lifeline)
            os.close(their_output)
        started = Task(Load(), Limit(0, 0), lambda data: notify(Output(None, data)), ended=True)
        self.bare = Process(selector, started, scratch / "none", ours, output, notify)
        self.bare.is_template = True
        self.cold = self.bare  # has inherited nothing but imports and the hunt's setup
        self.importing: Process | None = None  # a script's libraries, beside its first run
        self.compiling: Process | None = None  # the compiler's warm-up, beside a hunt file's reference
        self.warm: Process | None = None
        self.compiler: Process | None = None  # where the warm one has only imported a script's libraries
        self.environment, self.has_loaded = environment, False

    @property
    def is_broken(self) -> bool:
        return any(each and each.is_gone for each in (self.bare, self.cold, self.warm, self.compiler))

    def close(self) -> None:
        with suppress(OSError):
            os.write(self._lifeline, b"q")
        os.close(self._lifeline)
        with suppress(subprocess.TimeoutExpired):
            self._keeper.wait(_SECONDS_TO_CLEAN_UP)
        self.bare.lose()


class LocalRunner(Runner):
    def __init__(self, spec: Spec, *hooks: Any, home: Path | None = None, cwd: str | None = None) -> None:
        """Makes the scratch folder, in `home` if given. Both are removed however this process ends."""
        super().__init__(spec, *hooks)
        try:
            self.scratch = Path(tempfile.mkdtemp(prefix=SCRATCH, dir=home))
        except OSError as error:
            raise _no_scratch(error) from error
        self._home, self._cwd = home or self.scratch, cwd or spec.source.value.cwd
        # Hunts can share headers and CPU probes: torch keys them by its own version, the compiler and the options.
        self._toolchain = cache_folder("toolchain") or self.scratch / "toolchain"
        with suppress(OSError):
            _trim_headers(self._toolchain)
        self._selector = selectors.DefaultSelector()
        self._trees: dict[tuple[tuple[str, str], ...], TemplateTree] = {}
        self._running: dict[Process, bool] = {}  # and whether it uses the shared cache
        self._serial = count()
        self._last_tick = time.monotonic()
        self._caches_in_use = False
        self._libraries: list[str] = []  # a model may import its code only as it is built
        self._headroom = Headroom()
        self._usage: list[Usage] = []  # from just before the running trial began, if it has been alone since
        self._began = 0.0

    @property
    def room(self) -> int:
        return self._headroom.trials

    def start(self, task: Task[Any]) -> None:
        source = self.spec.source.value
        tree = self._tree(source.variables if source.starts_interpreter else task.job.environment)
        if not tree.has_loaded and (failed := self._load(tree, task.limit)):
            task.verdict, task.refusal, task.lost, task.ended = failed.verdict, failed.refusal, failed.lost, True
            self._retire(tree)
            return
        template = tree.cold
        gains = task.job.compiles or (source.starts_interpreter and self.spec.traits.value.warms_up)
        if task.job.compiles and not task.job.is_trial and source.starts_interpreter:  # it runs no command
            template = tree.compiler = tree.compiler or self._warm_compiler(tree, task.limit)
        elif self.warms_up and not task.clean and gains:
            warm = self._warm_script if source.starts_interpreter else self._warm_compiler
            template = tree.warm = tree.warm or warm(tree, task.limit)
        elif tree.importing and task.job.reads_reference and not self.warms_up:
            tree.importing.cancel()
            tree.importing = None
        self._fork(template, task, is_warm=template is not tree.cold)
        is_first_reference = isinstance(task.job, ComputeReference) and not (tree.warm or tree.compiling)
        if task.job.is_followed and not tree.importing:
            tree.importing = self._begin(tree, ImportAlong(needs=task.job.leaves), task.limit, tree.cold)
        elif is_first_reference and self.warms_up and not source.starts_interpreter:
            tree.compiling = self._begin(tree, WarmUp(only_compiler=True), task.limit, tree.cold)

    def cancel(self, task: Task[Any]) -> None:
        for process in self._running:
            if process.task is task:
                process.cancel()

    def pump(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            key.data()
        now = time.monotonic()
        passed, self._last_tick = min(now - self._last_tick, _LONGEST_TICK), now
        if self._usage and now - self._began > _SECONDS_A_MEASUREMENT * len(self._usage):
            self._usage.append(Usage.now(self.scratch))
        for process, shares_cache in list(self._running.items()):
            process.tick(passed, self.spec.options.memory_limit)
            if process.task.ended:
                del self._running[process]
                if self._usage and not process.task.cancelled:
                    self._headroom.note(now - self._began, self._usage[0], [*self._usage, Usage.now(self.scratch)])
                self._usage = []
                if process.done:
                    self.warms_up |= process.done.would_gain_from_warm_up  # the workload compiles by itself
                    self._caches_in_use |= process.done.used_caches
                    self._libraries = process.done.libraries or self._libraries
                process.task.clean &= not (shares_cache and self._caches_in_use)

    def has(self, name: str) -> bool:
        return (self.scratch / name).exists()

    def discard(self, name: str) -> None:
        remove_tree(self.scratch / name)

    def close(self) -> None:
        for tree in list(self._trees.values()):
            self._retire(tree)
        self._selector.close()
        remove_tree(self._home)

    def _fork(self, template: Process, task: Task[Any], is_warm: bool = False) -> Process:
        folder = self.scratch / f"job-{next(self._serial)}"
        try:
            folder.mkdir()
        except OSError as error:
            raise _no_scratch(error) from error
        shares_cache, task.clean = not task.clean, not is_warm
        order = Order(
            Tagged(task.job),
            self.spec,
            str(folder),
            cache=str((self.scratch if shares_cache else folder) / "cache"),
            toolchain=str(self._toolchain),
            variables=task.variables | task.job.environment,
            ambient={name: os.environ.get(name) for name in task.job.environment},
        )
        is_measured = isinstance(task.job, RunTrial) and task.job.parts is None and not self._running
        self._usage = [Usage.now(self.scratch)] if is_measured else []
        if not self._running:
            self._began = self._last_tick = time.monotonic()
        process = template.fork(task, order)
        self._running[process] = shares_cache
        return process

    def _tree(self, environment: dict[str, str]) -> TemplateTree:
        key = tuple(sorted(environment.items()))
        if (tree := self._trees.get(key)) and tree.is_broken:
            self._retire(tree)
        if key not in self._trees:
            if key and not self.spec.source.value.starts_interpreter:
                self.notify(Note("Env changes need a new interpreter, so each combination of them starts its own."))
            self._make_room()
            self._trees[key] = TemplateTree(self._selector, environment, self._cwd, self._home, self.notify)
        self._trees[key] = self._trees.pop(key)  # the most recently used is last
        return self._trees[key]

    def _make_room(self) -> None:
        for tree in list(self._trees.values()):
            memory = psutil.virtual_memory()
            crowded = len(self._trees) >= _MOST_TREES or memory.available < _LEAST_FREE_MEMORY * memory.total
            if crowded and not tree.bare.is_busy:
                self._retire(tree)

    def _retire(self, tree: TemplateTree) -> None:
        self._trees = {key: other for key, other in self._trees.items() if other is not tree}
        tree.close()

    def _begin(self, tree: TemplateTree, job: Preparation, limit: Limit, template: Process) -> Process:
        job.environment = tree.environment
        task = Task(job, Limit(limit.loading, limit.loading), lambda data: self.notify(Output(None, data)))
        return self._fork(template, task)

    def _ended(self, process: Process) -> Process:
        self.wait_for(process.task)
        return process

    def _prepare(self, tree: TemplateTree, job: Preparation, limit: Limit, doing: str) -> Process:
        self.notify(Preparing(doing))
        return self._ended(self._begin(tree, job, limit, tree.cold))

    def _load(self, tree: TemplateTree, limit: Limit) -> Task[Prepared] | None:
        """Finds the warmest template that can fork. Returns the task that failed if the hunt cannot be loaded."""
        loaded = self._prepare(tree, Load(), limit, "Loading the hunt")
        if loaded.is_template:
            tree.cold, tree.has_loaded = loaded, True
            return None
        if (prepared := loaded.task.reply) is None:
            return loaded.task
        way = "imports everything anew"
        for modules in (prepared.modules, ["torch"]):
            job = ImportLibraries(modules=modules, variables=prepared.variables)
            if (imported := self._prepare(tree, job, limit, "Importing the hunt's libraries")).is_template:
                tree.cold, way = imported, "loads the hunt again, with its libraries already imported"
                break
        tree.has_loaded = True
        advice = "For faster trials, leave that work to model= or inputs=, and keep setup= on the CPU."
        text = f"Loading the hunt {prepared.unsafe}, which makes a fork unsafe, so each trial {way}. {advice}"
        self.notify(Note(text))
        return None

    def _warm_compiler(self, tree: TemplateTree, limit: Limit) -> Process:
        """Returns a template in which the compiler has run, and which has imported the model's libraries if it may."""
        self.notify(Preparing("Warming up the compiler"))
        warmed = self._ended(tree.compiling or self._begin(tree, WarmUp(only_compiler=True), limit, tree.cold))
        tree.compiling = None
        if not warmed.is_template or warmed.is_gone:
            return tree.cold
        if not self._libraries:
            return warmed
        whole = self._ended(self._begin(tree, ImportModelsLibraries(modules=self._libraries), limit, warmed))
        return whole if whole.is_template else warmed  # importing them may draw random numbers, or start threads

    def _warm_script(self, tree: TemplateTree, limit: Limit) -> Process:
        """Returns a template that has imported as many of a script's libraries as can be imported ahead."""
        self.notify(Preparing("Importing the script's libraries"))
        job, warmed, tree.importing = WarmUp(only_compiler=False), tree.importing, None
        if warmed and self._ended(warmed).is_template and not warmed.is_gone:
            warmed = self._ended(self._begin(tree, job, limit, warmed))
        if not (warmed and (warmed.is_template or warmed.task.reply)):
            warmed = self._ended(self._begin(tree, job, limit, tree.cold))
        if (prepared := warmed.task.reply) and prepared.unsafe:
            what = prepared.library or "the script's libraries"
            cost = "imports that and the later libraries anew" if prepared.library else "starts from scratch"
            self.notify(Note(f"Importing {what} {prepared.unsafe}, which makes a fork unsafe, so each trial {cost}."))
            if prepared.library:
                warmed = self._ended(self._begin(tree, replace(job, stops_before=prepared.library), limit, tree.cold))
        return warmed if warmed.is_template and not warmed.is_gone else tree.cold


def _no_scratch(error: OSError) -> UsageError:
    return UsageError(f"Cannot write to the temporary folder: {error.strerror}. Make room there, or set TMPDIR.")
