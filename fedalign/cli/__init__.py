"""The command line. Commands import PyTorch only when they run, so that help is instant."""

import importlib
import io
import os
import signal
import sys
import warnings
from types import FrameType
from typing import Any

import typer

from fedalign.errors import InputError, RunError
from fedalign.util.secrets import redacted

# Each is a module of this package, with the function `command`.
_COMMANDS = (
    "demo",
    "run",
    "compare",
    "report",
    "partition",
    "barrier",
    "fuse",
    "star",
    "export",
    "predict",
    "doctor",
    "list",
)
_INTERRUPTED = 130


def build_app() -> typer.Typer:
    # Typer 0.20 escapes "[required]" for Rich whenever Rich is installed, even in plain help.
    typer.core.HAS_RICH = False
    app = typer.Typer(
        help="Federated learning on Flower, with training-time neuron alignment.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in _COMMANDS:
        app.command(name)(importlib.import_module(f"fedalign.cli.{name}").command)
    return app


def _interrupt(signal_number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt


def _prepare_output() -> None:
    if not isinstance(sys.stdout, io.TextIOWrapper):
        return
    # A terminal that lacks "×" or "±" must not turn a finished run into a traceback.
    if sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")
    # A line that cannot be written then stays in the buffer, so `_flush_output` names standard output as the cause.
    sys.stdout.reconfigure(line_buffering=True)
    # Unbuffered, as under PYTHONUNBUFFERED, Python drops what a full disk does not take, with no error.
    if isinstance(sys.stdout.buffer, io.FileIO):
        options: dict[str, Any] = {"encoding": sys.stdout.encoding, "errors": sys.stdout.errors}
        sys.stdout = open(sys.stdout.fileno(), "w", buffering=1, closefd=False, **options)  # noqa: SIM115


def _flush_output() -> None:
    try:
        sys.stdout.flush()
    except OSError as error:
        # Python would try again as it exits, and print a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise RunError(f"cannot write to standard output: {error.strerror}") from None


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and exit with 1 if it failed, 2 for bad input, or 130 if it was stopped."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {redacted(str(message))}\n"
    _prepare_output()
    # A scheduler's SIGTERM stops a run as cleanly as Ctrl-C does.
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        try:
            build_app()(arguments, prog_name="fedalign")
        finally:
            _flush_output()
    except (InputError, RunError, OSError) as error:
        print(f"error: {redacted(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
