"""The `kbisect` command."""

import gc
import io
import signal
import sys
import traceback
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

import kbisect
from kbisect.cli import (
    browsing,
    diffing,
    evaluating,
    exporting,
    fuzzing,
    gating,
    hunting,
    rechecking,
    starting,
    verifying,
)
from kbisect.cli.printing import print_json, say
from kbisect.errors import KbisectError
from kbisect.model.result import SCHEMA_VERSION

# By default the collector takes a third of the time that a long session needs to open.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def _without_types(parameters: list[Any]) -> list[Any]:
    """Some versions of Typer show a type beside each switch."""
    for switch in (each for each in parameters if getattr(each, "is_flag", False)):
        switch.display_type_rich = lambda ctx: None
    return parameters


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))


app = typer.Typer(
    cls=_Group,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for panel, commands in {
    "Hunt": (hunting.tui, hunting.run, fuzzing.fuzz, hunting.resume),
    "After the finding": (diffing.diff, rechecking.recheck, exporting.repro, exporting.report, exporting.bundle),
    "Kernels": (verifying.verify, evaluating.eval, gating.validate, gating.mutate),
    "Sessions": (browsing.sessions, browsing.show, browsing.mark),
    "Get started": (hunting.demo, starting.init, starting.doctor),
}.items():
    for command in commands:
        app.command(cls=_Command, rich_help_panel=panel)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kbisect {kbisect.__version__}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find the custom kernel or torch.compile flag that broke a PyTorch model."""


class _Pipe(io.FileIO):
    """A reader such as `head` may leave early. The command goes on, and its exit code keeps its meaning."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) and stream is getattr(sys, f"__{name}__") and not stream.isatty():
            pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
            text = io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)
            vars(sys).update({name: text, f"__{name}__": text})
    # Exiting through the stack stops the workers at once and leaves the session's result up to date.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's background job starts with it ignored
    # Building the options of every command takes a tenth of a second, and only one of them runs.
    wanted = [each for each in app.registered_commands if each.callback and [each.callback.__name__] == sys.argv[1:2]]
    app.registered_commands = wanted or app.registered_commands
    try:
        app(prog_name="kbisect")
    except KbisectError as error:
        _fail(str(error), error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        traceback.print_exc()
        _fail(f"This is a fault in kbisect ({error!r}). The trials recorded so far are safe.", KbisectError.exit_code)


def _fail(message: str, code: int) -> NoReturn:
    say(("error: ", "bold red"), message, error=True)
    own_arguments = sys.argv[: sys.argv.index("--")] if "--" in sys.argv else sys.argv
    if "--json" in own_arguments:
        print_json({"schema_version": SCHEMA_VERSION, "error": message})
    sys.exit(code)
