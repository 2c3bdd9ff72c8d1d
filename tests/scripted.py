"""A runner that starts no process. Its hunt file is a script, which says how each trial ends.

The script defines `changes`, a list of ChangeInfo, and `trial(on)`. That returns a verdict, or a boolean for one, or
is a generator that yields the seconds that pass until it does. It may define `traits`, `watch`, `room`,
`reference()` and `other(job)`, for the jobs of analyses. In it, `load(name)` imports a file, `print` is the trial's
output, and `task` is the task at hand.
"""

import inspect
import os
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from kbisect.errors import UsageError
from kbisect.instrument.errors import chain_of
from kbisect.model import failures
from kbisect.model.changes import ChangeInfo
from kbisect.model.failures import verdict_of
from kbisect.model.places import content_hash
from kbisect.model.traits import Traits
from kbisect.model.trial import Status, Verdict
from kbisect.process.jobs import ComputeReference, Describe, Description, RunTrial
from kbisect.process.messages import Imported
from kbisect.process.runner import Runner
from kbisect.wire import Tagged


def toggles(count):
    return [ChangeInfo(f"t{index}", "toggle") for index in range(count)]


class ScriptedRunner(Runner):
    def __init__(self, spec, *hooks):
        super().__init__(spec, *hooks)
        self.running, self.left, self.script = {}, set(), None

    @property
    def room(self):
        return (self.script or {}).get("room", 1)

    def start(self, task):
        self.running[task] = self.perform(task)

    def cancel(self, task):
        task.cancelled = task.ended = True
        self.running.pop(task, None)

    def pump(self, seconds):
        for task, steps in list(self.running.items()):
            if self.script:
                self.script["task"] = task
            try:
                passed = next(steps)
                task.seconds += passed or 0
                time.sleep(0 if passed else seconds / 5)  # it waits for the test
                if task.seconds <= task.limit.seconds:
                    continue
                task.verdict = failures.timed_out(task.limit.seconds, task.phase, [])
            except StopIteration as end:
                task.reply, task.verdict = end.value, end.value if isinstance(end.value, Verdict) else None
                self.left.add(task.job.leaves)
            except SyntaxError as error:
                task.verdict, task.refusal = Verdict(Status.EXCEPTION), str(error)
            except Exception as error:
                task.verdict, task.refusal = verdict_of(chain_of(error)), str(error) * isinstance(error, UsageError)
            task.clean = task.ended = True
            del self.running[task]

    def has(self, name):
        return name in self.left

    def discard(self, name):
        self.left.discard(name)

    def close(self):
        self.running.clear()

    def perform(self, task):
        job, script = task.job, self.script or self.load(self.spec.source.value.files[0], task)
        self.script, task.phase = script, "run"
        if isinstance(job, Describe):
            return self.describe(script)
        if isinstance(job, ComputeReference):
            answer = script.get("reference", lambda: "cpu")()
        else:
            answer = script["trial"](set(job.on)) if isinstance(job, RunTrial) else script["other"](job)
        if inspect.isgenerator(answer):
            answer = yield from answer
        if answer is False:
            return Verdict(Status.WRONG_RESULT, "the test returned False")
        return Verdict(Status.PASS) if answer in (None, True) else answer

    def describe(self, script):
        changes, traits = list(script["changes"]), replace(script.get("traits", Traits()), meanings={})
        for typed in self.spec.options.flags:
            target, _, value = typed.partition("=")
            if not value.isdigit():
                raise UsageError(f"{target} is a number.")
            changes.append(replace(next(each for each in changes if each.target == target), id=typed, value=value))
            traits.meanings[typed] = [typed]
        watched = [str(self.spec.source.value.folder / name) for name in script.get("watch", [])]
        return Description(changes, Tagged(traits), watched)

    def load(self, path, task):
        self.notify(Imported({str(path): content_hash(str(path))}))
        names = {each.__name__: each for each in (toggles, ChangeInfo, Status, Traits, Verdict, os)}
        names |= {"task": task, "here": Path(self.spec.source.value.cwd)}
        names["load"] = lambda name: SimpleNamespace(**self.load(path.with_name(name), task))
        names["print"] = lambda *words: names["task"].on_output(f"{' '.join(map(str, words))}\n".encode())
        exec(compile(path.read_text(), path, "exec"), names)
        return names
