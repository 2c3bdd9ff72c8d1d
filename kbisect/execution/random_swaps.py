"""A trial in which a swap may draw its random numbers in its own way, as a fused dropout does.

Such a swap is judged by itself, by its statistics. The run goes on with the original's result, so that all else can
still be held against the reference.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kbisect.changes.applying import Function
from kbisect.execution.calls import Call
from kbisect.execution.lockstep import Lockstep
from kbisect.model.trial import Status
from kbisect.oracle.following import Judging
from kbisect.process.reporter import Reporter


@dataclass
class RandomSwaps:
    running: Callable[[], Lockstep | None]  # that of the run that is being judged
    reporter: Reporter
    has_backward: bool
    found: set[str] = field(default_factory=set)  # the changes that draw in their own way
    _calls: Counter[object] = field(default_factory=Counter)
    _draws_otherwise: dict[object, bool] = field(default_factory=dict)
    _is_judging: bool = False

    def around(self, change_id: str, original: Function, replacement: Function) -> Function:
        def site(*args: Any, **kwargs: Any) -> Any:
            lockstep = self.running()
            if self._is_judging or lockstep is None:
                return (original if self._is_judging else replacement)(*args, **kwargs)
            module = args[0] if args and isinstance(args[0], torch.nn.Module) else None
            switches = [each for each in (*args, *kwargs.values()) if isinstance(each, bool | float)]
            likeness = (change_id, module, module is not None and module.training, *switches)
            self._calls[likeness] += 1
            # The test takes eighty runs, so it is repeated ever more seldom.
            if self._draws_otherwise.get(likeness, True) and self._calls[likeness].bit_count() == 1:
                self._is_judging = True
                try:
                    with lockstep.paused(), lockstep.aside():
                        call = Call.met(original, replacement, args, kwargs, self.has_backward)
                        self._draws_otherwise[likeness] = self._judge(change_id, call, lockstep.run)
                finally:
                    self._is_judging = False
            return (original if self._draws_otherwise[likeness] else replacement)(*args, **kwargs)

        return site

    def _judge(self, change_id: str, call: Call, run: object) -> bool:
        """False if it draws as the original does, and so can be judged as any other."""
        verdict = call.judge_draws(self._enter) if call.draws else None
        if verdict is None:
            return False
        self.found.add(change_id)
        if verdict.status != Status.PASS and isinstance(run, Judging):
            run.part(replace(verdict, detail=f"at {change_id}: {verdict.detail}"))
        return True

    def _enter(self, phase: str) -> None:
        self.reporter.phase("run" if phase == "run" else "compare")
        self.reporter.restart_clock()  # the limit is for one run of a swap, and not for all that its test takes
