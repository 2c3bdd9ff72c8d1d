"""The command that looks for failing combinations of flags."""

from typing import Annotated

from typer import Argument, Exit, Option

from kbisect.cli.hunting import conduct, start
from kbisect.cli.options import Dtype, Name, Shared, Tui, with_shared
from kbisect.model.options import fuzz_settings
from kbisect.workloads.hunt_file.parent import HuntFile

_WHAT, _HOW = "What to fuzz", "How to choose configurations (default: a covering array of all pairs)"


@with_shared
def fuzz(
    shared: Shared,
    hunt: Annotated[str, Argument(metavar="HUNT", help="A Python file with a module-level `hunt`.")],
    name: Name = None,
    tui: Tui = False,
    dtype: Dtype = None,
    config: Annotated[
        list[str] | None,
        Option(
            metavar="MODULE",
            help="inductor (the default), dynamo, functorch, or any torch config module.",
            rich_help_panel=_WHAT,
        ),
    ] = None,
    include: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Only these flags.", rich_help_panel=_WHAT)
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Never these flags.", rich_help_panel=_WHAT)
    ] = None,
    override: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Try this value, not sampled ones.", rich_help_panel=_WHAT)
    ] = None,
    pin: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Hold this in every trial.", rich_help_panel=_WHAT)
    ] = None,
    sampling: Annotated[
        str | None,
        Option(metavar="toggle|random", help="How values are chosen. Default: toggle.", rich_help_panel=_WHAT),
    ] = None,
    attempts: Annotated[int | None, Option(metavar="N", help="N random configurations.", rich_help_panel=_HOW)] = None,
    p: Annotated[
        float | None,
        Option(
            "-p", "--probability", help="The chance of each flag in a random one. Default: 0.5.", rich_help_panel=_HOW
        ),
    ] = None,
    tuples: Annotated[int | None, Option(metavar="N", help="Every choice of N flags.", rich_help_panel=_HOW)] = None,
    max_combinations: Annotated[
        int | None, Option(metavar="N", help="At most N tuples. Default: 1000.", rich_help_panel=_HOW)
    ] = None,
) -> None:
    """Look for combinations of torch.compile flags that fail, and minimise each."""
    settings = fuzz_settings(config, include, exclude, override, pin, sampling, attempts, p, tuples, max_combinations)
    session = start(HuntFile.at(hunt, shared.store), shared, name, tui, fuzz=settings, dtype=dtype)
    raise Exit(conduct(session, shared, tui).exit_code)
