"""The command line. Commands import PyTorch only when they run, so that help is instant."""

import importlib
import io
import signal
import sys
import warnings
from types import FrameType

import typer

from fedalign.errors import InputError, RunError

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


def main(arguments: list[str] | None = None) -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    # A terminal that lacks "×" or "±" must not turn a finished run into a traceback.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")
    # A scheduler's SIGTERM stops a run as cleanly as Ctrl-C does.
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        build_app()(arguments, prog_name="fedalign")
    except (InputError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
