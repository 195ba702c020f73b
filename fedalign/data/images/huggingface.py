"""A Hugging Face data set, by name or from a folder, through the `datasets` library."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from fedalign.config.data import DataSettings
from fedalign.data.images.arrow import ROWS_AT_ONCE, Shard, read_shards
from fedalign.data.images.folders import TEST_NAMES, TRAIN_NAMES
from fedalign.data.readers.base import Source, Wanted
from fedalign.data.readers.tree import on_disk
from fedalign.errors import InputError
from fedalign.util.imports import require


def huggingface_source(settings: DataSettings, wanted: Wanted) -> Source:
    """The data set that `settings` name. The library downloads it if need be."""
    require("datasets", 'data.name = "huggingface"')
    root = settings.root and str(Path(settings.root).expanduser().resolve())
    if not (name := settings.dataset or root):
        raise InputError('data.name = "huggingface" needs data.dataset, such as "ylecun/mnist", or data.root')
    try:
        splits = _load(settings.dataset, settings.subset, root)
    except Exception as error:
        raise InputError(f"cannot load the data set {name}: {type(error).__name__}: {error}") from error
    trains, tests = ([split for split in names if split in splits] for names in (TRAIN_NAMES, TEST_NAMES))
    if not trains:
        raise InputError(f"{name} has no train split; it has {', '.join(splits)}")

    def shards(split: str) -> list[Shard]:
        return [Shard(f"{name} ({split})", splits[split].features.arrow_schema, partial(_cells, splits[split]))]

    files = [file["filename"] for split in (trains[0], *tests) for file in splits[split].cache_files]
    read = partial(read_shards, shards(trains[0]), [partial(shards, split) for split in tests], wanted)
    return Source(wanted.name, f"{name} {settings.subset or ''}".strip(), root, files or None, lambda _: read())


def _load(dataset: str | None, subset: str | None, root: str | None) -> Any:
    # The library reads these when it is imported. Counting a download is a call home.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import datasets

    if dataset or root is None:
        return _load_without_overlap(dataset, subset, cache=root)
    folder = Path(root)
    if not folder.is_dir():
        raise FileNotFoundError("there is no such folder")
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        saved = datasets.load_from_disk(root)
        return saved if isinstance(saved, dict) else {"train": saved}
    if (revision := folder / "refs" / "main").exists():
        folder = folder / "snapshots" / revision.read_text().strip()
    elif prepared := sorted({file.parent for file in folder.rglob("*.arrow")}):
        folder, subset = _only_version(prepared, folder, subset), None
        if (folder / "dataset_info.json").exists():
            return _prepared(folder)
    return _load_without_overlap(str(folder), subset)


def _prepared(folder: Path) -> dict[str, Any]:
    """The splits of a folder in the library's cache, from the files that the library itself names for them."""
    from datasets import Dataset, DatasetInfo, concatenate_datasets
    from datasets.naming import filenames_for_dataset_split

    info, splits = DatasetInfo.from_directory(str(folder)), {}
    for split, about in info.splits.items():
        name = info.dataset_name or info.builder_name
        files = filenames_for_dataset_split(str(folder), name, split, "arrow", about.shard_lengths)
        splits[split] = concatenate_datasets([Dataset.from_file(file) for file in files])
    return splits


def _load_without_overlap(path: str | None, subset: str | None, *, cache: str | None = None) -> Any:
    """Load a data set, but refuse a file in two splits: the library puts a file in each split that its name has."""
    from datasets import load_dataset, load_dataset_builder

    files = load_dataset_builder(path, subset, cache_dir=cache).config.data_files or {}
    trained = {file for split in TRAIN_NAMES for file in files.get(split, ())}
    for split in TEST_NAMES:
        if both := sorted(trained.intersection(files.get(split, ()))):
            raise ValueError(f"{both[0]} is in both the train and the {split} split; name it after only one")
    return load_dataset(path, subset, cache_dir=cache)


def _only_version(prepared: list[Path], folder: Path, subset: str | None) -> Path:
    """Choose one folder of the library's cache, which keeps subsets and revisions side by side, with their splits."""
    versions = [one for one in prepared if (one / "dataset_info.json").exists()] or [folder]
    chosen = [one for one in versions if subset is None or subset in one.parts]
    if len(chosen) != 1:
        listed = ", ".join(str(one.relative_to(folder)) for one in versions)
        raise ValueError(f"it holds {listed}; choose one with data.subset, or set data.root to it")
    return chosen[0]


def _cells(split: Any, column: str) -> Iterator[Any]:
    for table in split.select_columns([column]).with_format("arrow").iter(ROWS_AT_ONCE):
        for cell in table.column(0).to_pylist():
            # A data set made from image files holds their paths.
            is_path = isinstance(cell, dict) and cell.get("path") and not cell.get("bytes")
            yield on_disk(Path(cell["path"])).read() if is_path else cell
