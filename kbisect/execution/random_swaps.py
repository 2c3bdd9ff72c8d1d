"""A trial in which a swap may draw its random numbers in its own way, as a fused dropout does.

Such a swap is judged by itself, by its statistics. The run goes on with the original's result, so that all else can
still be held against the reference.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kbisect.execution.calls import Call
from kbisect.execution.judging import Judge
from kbisect.model.trial import Status
from kbisect.oracle.tape import Judging

Function = Callable[..., Any]


@dataclass
class RandomSwaps:
    judge: Judge
    has_backward: bool
    restart_clock: Callable[[], object]  # the limit is for one run of a swap, and not for all that its test takes
    found: set[str] = field(default_factory=set)  # the changes that draw in their own way
    _calls: Counter[object] = field(default_factory=Counter)
    _draws_otherwise: dict[object, bool] = field(default_factory=dict)
    _is_judging: bool = False

    def around(self, change_id: str, original: Function, replacement: Function) -> Function:
        def site(*args: Any, **kwargs: Any) -> Any:
            passes = self.judge.passes
            if self._is_judging or passes is None or not passes.is_running:
                return (original if self._is_judging else replacement)(*args, **kwargs)
            module = args[0] if args and isinstance(args[0], torch.nn.Module) else None
            switches = [each for each in (*args, *kwargs.values()) if isinstance(each, bool | float)]
            likeness = (change_id, module, module is not None and module.training, *switches)
            self._calls[likeness] += 1
            # The test takes eighty runs, so it is repeated ever more seldom.
            if self._draws_otherwise.get(likeness, True) and self._calls[likeness].bit_count() == 1:
                self._is_judging = True
                try:
                    with passes.lockstep.paused(), passes.lockstep.aside():
                        call = Call.met(original, replacement, args, kwargs, self.has_backward)
                        self._draws_otherwise[likeness] = self._judge(change_id, call, passes.lockstep.run)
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
        self.judge.enter("run" if phase == "run" else "compare")
        self.restart_clock()
