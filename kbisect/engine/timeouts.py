"""How long a trial may take."""

from kbisect.process.task import Limit

# With nothing to go by, only a run that has plainly hung is stopped.
_FIRST_RUN = 3600.0
_LEAST, _TIMES_SLOWEST = 10.0, 5.0
_RETRY_FACTOR = 3.0
# The baseline often compiles nothing, so its time says nothing about a kernel's first build.
_COLD_COMPILE = 300.0
# The reference runs in float64 too, which some GPUs do 64 times slower.
_REFERENCE_FACTOR = 10.0
_INSTRUMENT_FACTOR = 30.0
_LEAST_FOR_A_MUTANT = 2.0


def trial_limit(chosen: float | None, slowest: float | None, is_retry: bool) -> Limit:
    """`chosen` is the user's; `slowest` is the longest trial so far that ran to its end."""
    if chosen is not None:
        return Limit(chosen, _FIRST_RUN)
    if slowest is None:
        return Limit(_FIRST_RUN, _FIRST_RUN)
    seconds = max(_LEAST, _TIMES_SLOWEST * slowest)
    return Limit(seconds * (_RETRY_FACTOR if is_retry else 1), _FIRST_RUN, _COLD_COMPILE)


def for_instruments(limit: Limit) -> Limit:
    """Timing runs the model dozens of times, and a sanitizer runs it dozens of times slower."""
    return Limit(_INSTRUMENT_FACTOR * limit.seconds, limit.loading, limit.compiling)


def for_mutants(chosen: float | None, slowest_kernel: float) -> Limit:
    """For each suite. Many mutants hang, so it is short."""
    return Limit(chosen or max(_LEAST_FOR_A_MUTANT, 2 * slowest_kernel), _FIRST_RUN)


def preparation_limit(chosen: float | None, in_float64: bool = False) -> Limit:
    return Limit(chosen * (_REFERENCE_FACTOR if in_float64 else 2) if chosen else _FIRST_RUN, _FIRST_RUN)
