"""The files that the commands write. None of them replaces a file that exists."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from fedalign.cli.merging.measuring import measure_details
from fedalign.cli.merging.model_set import ModelSet
from fedalign.cli.merging.results import Study
from fedalign.cli.merging.terminal import Terminal
from fedalign.config import Config
from fedalign.data.description import Description
from fedalign.errors import InputError
from fedalign.fusion.model_file import model_file_bytes
from fedalign.fusion.states import State
from fedalign.report.text import Table
from fedalign.util.files import replacing

if TYPE_CHECKING:
    from fedalign.report.page import Page

_TORCH_SUFFIXES = (".pt", ".pth")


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
    """A folder that lasts for the block, on the disk of `out`. The system's own may be in memory."""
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
    is_known = out.suffix.lower() in (".safetensors", *_TORCH_SUFFIXES)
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
    """A plain state dict for a .pt or .pth name, and for any other safetensors, which keeps the `description` too."""
    tensors = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in state.items()
    }
    with creating(path) as scratch, scratch.open("wb") as file:
        if path.suffix.lower() in _TORCH_SUFFIXES:
            torch.save(tensors, file)
        else:
            file.write(model_file_bytes(tensors, config, description))


def write_report(
    path: Path,
    title: str,
    bench: ModelSet,
    terminal: Terminal,
    study: Study,
    tables: Sequence[Table] = (),
    headline: Mapping[str, float] | None = None,
    *,
    first: Mapping[str, str] | None = None,
) -> None:
    from fedalign.cli.merging.page import fusion_page  # Matplotlib takes a second to import

    details = measure_details(bench, terminal, study)
    page = fusion_page(title, bench.config, study, details, tables, terminal.warnings, headline, first=first)
    write_page(path, page, terminal)


def write_page(path: Path, page: "Page", terminal: Terminal) -> None:
    with creating(path) as scratch:
        scratch.write_text(page.html(), encoding="utf-8", errors="replace")
    terminal.say(f"Report: {path}")
