"""Sizes past which data is refused before it is decoded."""

import os
import shutil
from functools import cache
from pathlib import Path

from fedalign.config.data import MAX_IMAGE_SIDE
from fedalign.errors import InputError
from fedalign.util.cgroups import memory_bytes

GIB = 2**30
MAX_CLASSES = 100_000
MAX_FILE_PIXELS = 80_000_000
MAX_ARCHIVE_MEMBERS = 2_000_000
MAX_MEMORY_BYTES = 16 * GIB
MAX_DISK_BYTES = 64 * GIB
ENLARGE_BY_BATCH_FROM = 96


def stays_small(height: int, width: int, resize: int | None) -> bool:
    """Whether images of this size are stored as they are, and brought up to `resize` a batch at a time."""
    return resize is not None and resize >= ENLARGE_BY_BATCH_FROM and max(height, width) < resize


def cache_folder() -> Path:
    """Where downloads and decoded data sets are kept."""
    from platformdirs import user_cache_path

    return Path(os.environ.get("FEDALIGN_CACHE") or user_cache_path("fedalign")).expanduser().absolute()


@cache
def _half_of_memory() -> int:
    return memory_bytes() // 2


def check_memory(size: int, origin: object) -> None:
    """Refuse to read `origin` whole if that takes `size` bytes, and those are over the limit."""
    limit = min(MAX_MEMORY_BYTES, _half_of_memory())
    if size > limit:
        raise InputError(
            f"{origin} needs {size / GIB:,.1f} GiB of memory to read; the limit here is {limit / GIB:.1f} GiB"
        )


def disk_room() -> int:
    """The bytes that one decoded data set may take."""
    return min(MAX_DISK_BYTES, shutil.disk_usage(cache_folder()).free)


def check_disk(size: int, room: int, origin: object) -> None:
    """Refuse `origin` if its decoded `size` is over the `disk_room`."""
    if size > room:
        raise InputError(
            f"{origin} needs at least {size / GIB:,.1f} GiB once decoded, and the limit is {room / GIB:.1f} GiB "
            f"({MAX_DISK_BYTES // GIB} GiB, or the free space in {cache_folder()}); "
            "set a smaller data.resize, or point FEDALIGN_CACHE at a larger disk"
        )


def check_shape(height: int, width: int, channels: int, origin: object) -> None:
    """Refuse images that are empty or too large."""
    if not height * width * channels:
        raise InputError(f"{origin}: its images are empty ({height}×{width}×{channels})")
    # A feature vector is stored as an image of one row.
    longest = MAX_IMAGE_SIDE**2 if height == channels == 1 else MAX_IMAGE_SIDE
    if max(height, width, channels) > longest:
        raise InputError(
            f"{origin}: images of {height}×{width}×{channels} are over the limit of {longest:,} a side; set data.resize"
        )
