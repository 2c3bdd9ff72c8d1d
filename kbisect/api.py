"""kbisect from Python."""

import inspect
import os
from typing import Any

from kbisect.model.flag_files import read_configurations, read_flags
from kbisect.model.options import Options, as_words, fuzz_settings
from kbisect.model.result import Result

PathLike = str | os.PathLike[str]


def run(path: PathLike, *, name: str | None = None, sessions: PathLike | None = None, **options: Any) -> Result:
    """Run the hunt in the file at `path`, as `kbisect run` does. The options are that command's, with underscores.

    Raises `UsageError` for bad input.
    """
    if flags_from := options.pop("flags_from", None):
        options["flags"] = [*read_flags(flags_from), *as_words(options.get("flags", []))]
    if replay := options.pop("replay", None):
        options["only"] = read_configurations(replay)
    # Late, because every worker and hunt file imports this package, and none of them needs the engine.
    from kbisect import hunts as blocking
    from kbisect.engine import origins
    from kbisect.session.store import Store

    store = Store(sessions)
    session = origins.start_session(origins.file_source(path, store), Options().updated(**options), store, name)
    return blocking.hunt_to_the_end(session, lambda _: None)


def fuzz(path: PathLike, **options: Any) -> Result:
    """Fuzz the hunt in the file at `path`, as `kbisect fuzz` does. The options are that command's, with underscores."""
    own = {name: options.pop(name) for name in inspect.signature(fuzz_settings).parameters if name in options}
    return run(path, fuzz=fuzz_settings(**own), **options)
