"""Running a call under each config that a Triton autotuner may pick for it."""

import sys
from collections.abc import Callable, Generator
from typing import Any

from kbisect.instrument.patches import patch, wrap
from kbisect.model import quirks
from kbisect.oracle import limits


def each_config(run: Callable[[], object]) -> Generator[tuple[str, str], None, None]:
    """Yields each autotuned kernel that `run` uses with each of its configs, while that is the only one it has."""
    if (autotuner := sys.modules.get(quirks.TRITON_AUTOTUNER)) is None:
        return
    allowed: dict[Any, list[Any]] = {}

    def noted(launch: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if len(tuner.configs) > 1:
            # Triton prunes only where it has several configs, so one that it rules out would run if it stood alone.
            with patch(tuner, "nargs", dict(zip(tuner.arg_names, args, strict=False))):
                kept = tuner.prune_configs(kwargs)
            allowed[tuner] = [each for each in allowed.get(tuner, kept) if each in kept]
        return launch(tuner, *args, **kwargs)

    with wrap(autotuner.Autotuner, "run", noted):
        run()
    for tuner, configs in allowed.items():
        for config in configs[: limits.MOST_CONFIGS]:
            settings = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
            with patch(tuner, "configs", [config]):  # with one config, it does not tune
                yield tuner.base_fn.__name__, ", ".join(f"{name}={value}" for name, value in settings.items())
