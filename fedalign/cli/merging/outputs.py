"""What the commands print, and the files that they write. No file that exists is replaced."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
import torch

from fedalign.config import Config
from fedalign.data.batching import Passes
from fedalign.data.description import Description
from fedalign.errors import InputError
from fedalign.fusion.model_file import model_metadata
from fedalign.fusion.scoring import Batch, Batches
from fedalign.fusion.states import State
from fedalign.report.terminal import print_table
from fedalign.report.text import TextTable
from fedalign.util.files import replacing
from fedalign.util.progress import Bar

TORCH_SUFFIXES = (".pt", ".pth")


class Terminal:
    """Prints tables, progress and warnings, and keeps the warnings for the report. With `quiet`, all go to stderr."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._stream = sys.stderr if quiet else sys.stdout
        self.warnings: list[str] = []

    def say(self, text: str) -> None:
        print(text, file=self._stream, flush=True)

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if warning not in self.warnings:
                self.warnings.append(warning)
                print(f"warning: {warning}", file=sys.stderr, flush=True)

    def table(self, table: TextTable) -> None:
        print_table(table, self._stream)

    @contextmanager
    def progress(self, label: str, total: int) -> Iterator[Callable[[], None]]:
        """Yields the function to call after each step."""
        with Bar(label, total) as bar:
            yield bar.advance

    @contextmanager
    def counting(self, label: str, batches: Batches, passes: int) -> Iterator[Batches]:
        """Yields `batches`, with each pass over them moving a progress bar."""
        with self.progress(label, passes) as advance:

            def one_pass() -> Iterator[Batch]:
                yield from batches
                advance()

            yield Passes(one_pass)


def check_new(path: Path) -> None:
    """Refuse now, before any work, a file that could not be written."""
    if os.path.lexists(path):
        raise InputError(f"{path} already exists, and is never overwritten; choose another --out")
    nearest = _nearest_folder(path)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{path} cannot be written: {nearest} is not a folder that you can write in")


def _nearest_folder(path: Path) -> Path:
    return next(folder for folder in path.absolute().parents if os.path.lexists(folder))


@contextmanager
def scratch_folder(out: Path) -> Iterator[Path]:
    """A temporary folder on the disk of `out`, since the system's temporary folder may be held in memory."""
    with tempfile.TemporaryDirectory(prefix=".fedalign-", dir=_nearest_folder(out)) as folder:
        yield Path(folder)


def model_outputs(out: Path, *, report: bool) -> tuple[Path, Path | None]:
    """The checked paths of a model and of the report beside it."""
    out = out.expanduser()
    if out.is_dir() or out.suffix.lower() == ".html":
        raise InputError(f"--out should name the model's file, such as fused.safetensors, not {out}")
    check_new(out)
    if not report:
        return out, None
    is_known = out.suffix.lower() in (".safetensors", *TORCH_SUFFIXES)
    page = out.with_name(f"{out.stem if is_known else out.name}.html")
    check_new(page)
    return out, page


@contextmanager
def creating(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        yield scratch
        check_new(path)  # another command may have written it while this one worked


def save_model(state: State, path: Path, config: Config, description: Description) -> None:
    """Write a plain state dict for a .pt or .pth name, and otherwise safetensors with `config` and `description`."""
    tensors = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in state.items()
    }
    with creating(path) as scratch, scratch.open("wb") as file:
        if path.suffix.lower() in TORCH_SUFFIXES:
            torch.save(tensors, file)
        else:
            file.write(safetensors.torch.save(tensors, model_metadata(config, description)))


def write_page(path: Path, html: str, terminal: Terminal) -> None:
    with creating(path) as scratch:
        scratch.write_text(html, encoding="utf-8", errors="replace")
    terminal.say(f"Report: {path}")
