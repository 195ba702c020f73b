"""Recognise and quieten transformers, which may not be installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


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
