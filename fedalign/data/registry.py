"""Every `data.name`, and the function that opens it."""

from collections.abc import Callable

from fedalign.config.data import TEXTS, DataSettings
from fedalign.data import sources
from fedalign.data.cache import Stored, open_cached
from fedalign.data.catalog import CATALOG
from fedalign.data.images.huggingface import huggingface_source
from fedalign.data.readers.base import Source, Wanted
from fedalign.data.readers.factory import tensor_shape
from fedalign.data.selection import with_joined_classes
from fedalign.data.tables.rows import as_table, holds_vectors
from fedalign.data.tables.schema import TableSchema
from fedalign.data.text.corpus import read_text
from fedalign.data.text.factory import read_tokens

Opened = tuple[Stored, str | None]
"""A data set, and the root that it was found in."""
Opener = Callable[[DataSettings, TableSchema | None], Opened]


def open_source(settings: DataSettings, kept: TableSchema | None) -> Opened:
    """The data set that `settings` name. `kept` is the schema of an earlier run, by which rows are then read."""
    if settings.name in SOURCES:
        return SOURCES[settings.name](settings, kept)
    return read_tokens(settings) if settings.tokens else _decoded(sources.factory_source)(settings, kept)


def _decoded(find: Callable[[DataSettings, Wanted], Source]) -> Opener:
    """An opener for images or arrays, which go through the cache."""

    def opener(settings: DataSettings, kept: TableSchema | None) -> Opened:
        wanted = Wanted(
            settings.name,
            resize=settings.resize,
            image_column=settings.image_column,
            label_column=settings.label_column,
            interpolation=settings.interpolation or "bilinear",
            task=settings.task,
        )
        source = find(settings, wanted)
        stored = open_cached(source, settings)
        if settings.has_classes:
            stored = with_joined_classes(stored, settings)
        are_arrays = settings.name == "npz" or (":" in settings.name and tensor_shape(settings.name) is None)
        # With a mean or a deviation of the user's own, all columns are scaled alike.
        if (
            are_arrays
            and holds_vectors(stored)
            and not (settings.mean or settings.std or settings.task == "segmentation")
        ):
            stored = as_table(stored, kept)
        return stored, source.root

    return opener


def _table(settings: DataSettings, kept: TableSchema | None) -> Opened:
    # Imported late, so that other data does not wait for Arrow.
    from fedalign.data.tables.source import read_table

    root = sources.data_root(settings)
    return read_table(root, settings, kept), str(root)


def _leaf(settings: DataSettings, kept: TableSchema | None) -> Opened:
    from fedalign.data.tables.leaf import read_leaf

    root = sources.data_root(settings)
    return read_leaf(root, settings, kept), str(root)


SOURCES: dict[str, Opener] = {
    **dict.fromkeys(CATALOG, _decoded(sources.published_source)),
    "fashion-mnist-sample": _decoded(sources.sample_source),
    "folder": _decoded(sources.folder_source),
    "npz": _decoded(sources.npz_source),
    "huggingface": _decoded(huggingface_source),
    **dict.fromkeys(TEXTS, lambda settings, _: read_text(settings)),
    "table": _table,
    "leaf": _leaf,
}
"""Any other name is the import path of a factory."""
