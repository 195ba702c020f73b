"""Calls into timm and transformers, which may not be installed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from fedalign.config.model import ModelSettings
from fedalign.errors import InputError
from fedalign.util.imports import require

_SOURCE_ARGS = {
    "timm": ("pretrained_cfg", "pretrained_cfg_overlay", "cache_dir"),
    "huggingface": (
        "subfolder",
        "revision",
        "token",
        "cache_dir",
        "local_files_only",
        "trust_remote_code",
        "code_revision",
    ),
}
_LOADED: set[tuple[str, str]] = set()


@contextmanager
def loading(hub: str, pretrained: str | None, purpose: str) -> Iterator[str]:
    """Yield the name that the library knows the model by. Any error becomes an InputError for `model.pretrained`."""
    if not pretrained:
        raise InputError(f'model.name = "{hub}" needs model.pretrained, to say which model')
    require("timm" if hub == "timm" else "transformers", f'model.name = "{hub}"')
    try:
        if hub == "timm":
            is_folder = Path(pretrained, "config.json").is_file()
            yield f"local-dir:{pretrained}" if is_folder else pretrained.removeprefix("timm/")
        else:
            # Every worker and lane loads the model, and each would repeat the warnings.
            with quiet_transformers(warnings=(pretrained, purpose) not in _LOADED):
                yield pretrained
            _LOADED.add((pretrained, purpose))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"model.pretrained: cannot load {pretrained}: {type(error).__name__}: {error}") from error


def source_args(settings: ModelSettings) -> dict[str, Any]:
    """Those of `model.args` that say where a pretrained model's files are, and so apply to all that is loaded."""
    given = {key: value for key, value in settings.args.items() if key in _SOURCE_ARGS.get(settings.name, ())}
    return {"trust_remote_code": False} | given if settings.name == "huggingface" else given


def is_transformers(model: nn.Module) -> bool:
    """Whether `model` is one of transformers' own."""
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


@contextmanager
def quiet_transformers(*, warnings: bool = False) -> Iterator[None]:
    """Have transformers draw no progress bar and, unless `warnings` are wanted, log only errors."""
    from transformers.utils import logging

    had_bars, level = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.set_verbosity(level if warnings else logging.ERROR)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()
