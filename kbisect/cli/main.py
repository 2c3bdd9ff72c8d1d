"""The `kbisect` command."""

import gc
import io
import signal
import sys
import traceback
from typing import Annotated, Any, NoReturn

import typer

import kbisect
from kbisect.cli import findings, hunts, kernels, sessions, setup
from kbisect.cli.output import print_json, say
from kbisect.errors import KbisectError

# By default the collector takes a third of the time that a long session needs to open.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000
# For these, the words after `--` are the user's own command. They go unparsed into Typer's context, as its `obj`.
_TAKE_A_COMMAND = ("run", "monitor", "diff", "init")


app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for panel, commands in {
    "Hunt": (hunts.tui, hunts.run, hunts.monitor, hunts.fuzz, hunts.resume),
    "After the finding": (
        findings.diff,
        findings.debug,
        findings.recheck,
        findings.repro,
        findings.report,
        findings.bundle,
    ),
    "Kernels": (kernels.verify, kernels.eval, kernels.validate, kernels.mutate),
    "Sessions": (sessions.sessions, sessions.show, sessions.mark),
    "Get started": (hunts.demo, setup.init, setup.doctor),
}.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)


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
    """An output whose reader, such as `head`, may leave early. The command goes on, and its exit code holds."""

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
    words, command = sys.argv[1:], None
    wanted = [each for each in app.registered_commands if each.callback and [each.callback.__name__] == words[:1]]
    app.registered_commands = wanted or app.registered_commands
    if "--" in words and words[0] in _TAKE_A_COMMAND:
        words, command = words[: words.index("--")], words[words.index("--") + 1 :]
    try:
        app(words, prog_name="kbisect", obj=command)
    except KbisectError as error:
        _fail(str(error), error.exit_code, "--json" in words)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        traceback.print_exc()
        message = f"This is a fault in kbisect ({error!r}). The trials recorded so far are safe."
        _fail(message, KbisectError.exit_code, "--json" in words)


def _fail(message: str, code: int, is_json: bool) -> NoReturn:
    say(("error: ", "bold red"), message, error=True)
    if is_json:
        print_json({"error": message})
    sys.exit(code)
