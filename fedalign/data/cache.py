"""Decode once into files that every process maps into memory."""

import hashlib
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedalign.data.readers.base import Source
from fedalign.data.sampling import Indices

FORMAT = 1


@dataclass(frozen=True)
class StoredSplit:
    images: NDArray[Any]
    labels: Indices


@dataclass(frozen=True)
class Stored:
    train: StoredSplit
    test: StoredSplit
    classes: list[str]
    mean: list[float]
    std: list[float]
    digest: str


def cache_folder() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("FEDALIGN_CACHE") or user_cache_path("fedalign")).expanduser().absolute()


def open_cached(source: Source, resize: int | None) -> Stored:
    home = cache_folder() / "decoded" / _hash([FORMAT, source.name, source.location, resize])
    entry = home / _hash(
        [(str(f), (s := os.stat(f)).st_size, s.st_mtime_ns, s.st_ctime_ns) for f in source.files or ()]
    )
    if not entry.exists():
        from filelock import FileLock

        from fedalign.data.decoding import write_decoded

        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / "lock"):
            if not entry.exists():
                shutil.rmtree(home / "partial", ignore_errors=True)
                (home / "partial").mkdir()
                write_decoded(source, resize, home / "partial")
                (home / "partial").rename(entry)
    return _open(entry)


def _open(entry: Path) -> Stored:
    about = json.loads((entry / "about.json").read_bytes())
    splits = []
    for split in ("train", "test"):
        count = about["sizes"][split]
        # Copy-on-write, because PyTorch has no read-only tensors. Nothing writes, so the pages stay shared.
        images = np.memmap(entry / f"{split}-images", about["dtype"], "c", shape=(count, *about["shape"]))
        splits.append(StoredSplit(images, np.fromfile(entry / f"{split}-labels", "<i8").reshape(count)))
    return Stored(splits[0], splits[1], about["classes"], about["mean"], about["std"], about["digest"])


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]
