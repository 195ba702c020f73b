"""Fetch a published data set. This is the only code that contacts the network."""

import hashlib
import http.client
import shutil
import urllib.request
from pathlib import Path

from filelock import FileLock

from fedalign.data.catalog import Download
from fedalign.errors import InputError
from fedalign.progress import Bar

TIMEOUT_SECONDS = 30
MAX_DOWNLOAD_BYTES = 2**30


def fetch(name: str, download: Download, root: Path) -> None:
    """Put the files under `root`, only when every checksum matches."""
    target, scratch = root / download.folder, root / f".{name}.partial"
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f".{name}.lock"):
            if all((target / file).exists() for file in download.md5):
                return  # another run fetched them while this one waited
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            try:
                for file, md5 in download.md5.items():
                    _fetch_file(download.base_url + file, md5, scratch / file, f"{name} is not in {root}")
                _move_in(scratch, target)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise InputError(f"{name} is not in {root}, and cannot be downloaded there: {error}") from error


def _move_in(scratch: Path, target: Path) -> None:
    if target.exists():
        for file in list(scratch.iterdir()):
            file.replace(target / file.name)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch.rename(target)


def _fetch_file(url: str, md5: str, path: Path, context: str) -> None:
    advice = "set data.root to a folder or archive that holds it"
    digest, received = hashlib.md5(usedforsecurity=False), 0
    try:
        with (
            urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
            path.open("wb") as file,
            Bar(path.name, response.length) as bar,
        ):
            bar.say(f"Downloading {path.name}")
            while received <= MAX_DOWNLOAD_BYTES and (block := response.read(2**16)):
                file.write(block)
                digest.update(block)
                received += len(block)
                bar.update(received, label=f"{path.name}, {received / 1e6:,.0f} MB")
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"{context}, and downloading {url} failed ({error}); {advice}") from error
    if digest.hexdigest() != md5:
        raise InputError(
            f"{context}, and the {received:,} bytes from {url} have MD5 checksum {digest.hexdigest()}, not {md5}; "
            f"try again, or {advice}"
        )
