"""Refuse the settings that a `data.task` cannot follow, such as those that need one class for each example."""

from collections.abc import Iterator

from fedalign.config.data import TABLES, DataSettings
from fedalign.config.schema import Config
from fedalign.errors import InputError

_SOURCES = {"regression": (*TABLES, "npz"), "multi-label": ("table", "npz"), "segmentation": ("npz",)}
"""The sources, besides a Dataset, that hold each task's labels."""
_METHODS = ("logit-adjust", "ntd")
_STREAMS = ("shuffled", "random-label", "noisy", "class-pairs")


def check_task(config: Config) -> None:
    """Refuse, by name, whatever in `config` cannot apply to its task."""
    data = config.data
    if data.label_columns and data.name == "table" and data.task != "multi-label":
        # Left unused, those labels would become features.
        raise InputError(
            f'data.label_columns needs data.task = "multi-label", not "{data.task}". For one label, set '
            "data.label_columns = [], name that label in data.label_column, and the others in data.ignore_columns"
        )
    if data.task == "generation":
        _check_generation(config)
    if data.task not in _SOURCES:
        return
    if data.name not in _SOURCES[data.task] and ":" not in data.name:
        names = ", ".join(f'"{name}"' for name in _SOURCES[data.task])
        raise InputError(
            f'data.name = "{data.name}" holds no labels for data.task = "{data.task}"; use {names} or a Dataset'
        )
    if setting := next(_needing_classes(config), None):
        raise needs_classes(setting, data)
    if data.label_columns and data.task == "multi-label":
        if data.label_column:
            raise InputError("set data.label_columns for columns of 0 or 1, or data.label_column for lists; not both")
        if len(set(data.label_columns)) < max(2, len(data.label_columns)):
            raise InputError(f"data.label_columns = {data.label_columns} should name two or more columns, each once")
    if data.task == "segmentation" and (setting := next(_losing_pixels(config), None)):
        raise InputError(f'{setting} would move or cut away pixels, so it cannot apply to data.task = "segmentation"')


def needs_classes(setting: str, data: DataSettings) -> InputError:
    """The error for a `setting` that works only where each example has one class."""
    needed = "classes" if data.is_regression else "one class for each example"
    return InputError(f'{setting} needs {needed}, so it cannot apply to data.task = "{data.task}"')


def _check_generation(config: Config) -> None:
    data = config.data
    if data.name != "table":
        raise InputError(f'data.task = "generation" needs a table of prompts and answers, not "{data.name}"')
    if not data.text_column:
        raise InputError('data.task = "generation" needs data.text_column, to name the column of prompts')
    refused = {
        "data.alphabet": data.alphabet,
        "data.classes": data.classes is not None,
        f'stream.name = "{config.stream.name}"': config.stream.name != "none",
        "model.new_head": config.model.new_head,
    }
    if setting := next(filter(refused.get, refused), None):
        raise InputError(f'{setting} cannot apply to data.task = "generation"')


def _needing_classes(config: Config) -> Iterator[str]:
    data = config.data
    if data.tokens and ":" in data.name:
        yield "data.tokens"
    if data.classes is not None and data.is_regression:
        yield "data.classes"
    if config.stream.name in _STREAMS:
        yield f'stream.name = "{config.stream.name}"'
    if config.attack.name == "label-flip":
        yield 'attack.name = "label-flip"'
    yield from (f'local.name = "{name}"' for name in config.methods if name in _METHODS)


def _losing_pixels(config: Config) -> Iterator[str]:
    if config.stream.name == "permuted":
        yield 'stream.name = "permuted"'
    if config.data.centre_crop not in (None, 1):
        yield "data.centre_crop"
    if config.data.keep_aspect:
        yield "data.keep_aspect"
