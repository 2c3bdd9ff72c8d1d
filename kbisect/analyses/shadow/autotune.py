"""Judging a call under each config of the Triton autotuners that it goes through."""

import sys
from contextlib import suppress
from typing import Any
from unittest import mock

from kbisect.execution.calls import Call
from kbisect.model.rows import ConfigRow
from kbisect.model.trial import SIDE_EFFECT, Status
from kbisect.oracle.rules import Criteria

_MOST_CONFIGS = 64


def judge_configs(call: Call, criteria: Criteria) -> list[ConfigRow]:
    if (autotuner := sys.modules.get("triton.runtime.autotuner")) is None:
        return []
    tuners: dict[Any, None] = {}
    run, rows = autotuner.Autotuner.run, []

    def noted(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuners[tuner] = None
        return run(tuner, *args, **kwargs)

    with mock.patch.object(autotuner.Autotuner, "run", noted), suppress(Exception):
        call.judge(criteria)
    for tuner in (each for each in tuners if len(each.configs) > 1):
        for config in tuner.configs[:_MOST_CONFIGS]:
            with mock.patch.object(tuner, "configs", [config]):  # with one config, it does not tune
                verdict = call.judge(criteria)
            status = Status.PASS if verdict.signature == SIDE_EFFECT else verdict.status
            settings = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
            words = ", ".join(f"{name}={value}" for name, value in settings.items())
            rows.append(
                ConfigRow(kernel=tuner.base_fn.__name__, config=words, status=status.value, detail=verdict.detail)
            )
            if "device fault" in verdict.signature:
                return rows
    return rows
