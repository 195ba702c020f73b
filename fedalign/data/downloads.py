"""Fetch a published data set, carrying on after a broken connection or an earlier run."""

import hashlib
import shutil
from http import HTTPStatus
from pathlib import Path

import requests
import tenacity
from filelock import FileLock

from fedalign.data.catalog import Download
from fedalign.errors import InputError
from fedalign.util.progress import Bar

TIMEOUT_SECONDS = 30
MAX_DOWNLOAD_BYTES = 2**30
ATTEMPTS = 5
"""So many in a row that get no further end a download."""
FIRST_WAIT_SECONDS = 1.0


def fetch(name: str, download: Download, root: Path) -> None:
    """Put the files under `root`, only when every checksum matches. What has arrived is kept for the next call."""
    target, scratch = root / download.folder, root / f".{name}.partial"
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f".{name}.lock"):
            if all((target / file).exists() for file in download.md5):
                return  # another run fetched them while this one waited
            scratch.mkdir(exist_ok=True)
            for file, md5 in download.md5.items():
                _fetch_file(download.base_url + file, md5, scratch / file, f"{name} is not in {root}")
            _move_in(scratch, target)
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
    path.touch()
    if _checksum(path) == md5:
        return
    furthest, stalled = path.stat().st_size, 0

    def is_stuck(_: tenacity.RetryCallState) -> bool:
        nonlocal furthest, stalled
        size = path.stat().st_size
        furthest, stalled = max(furthest, size), 0 if size > furthest else stalled + 1
        return stalled >= ATTEMPTS

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        stop=is_stuck,
        wait=lambda _: FIRST_WAIT_SECONDS * 2**stalled,
        reraise=True,
    )
    try:
        retrying(_transfer, url, path)
    except requests.RequestException as error:
        is_cut = isinstance(error, requests.exceptions.ChunkedEncodingError)
        size = path.stat().st_size
        kept = f"the {size:,} bytes so far are kept, so try again to carry on, or " * bool(size)
        cause = "the connection was cut" if is_cut else error
        raise InputError(f"{context}, and downloading {url} failed ({cause}); {kept}{advice}") from error
    if (found := _checksum(path)) != md5:
        size = path.stat().st_size
        path.unlink()
        raise InputError(
            f"{context}, and the {size:,} bytes from {url} have MD5 checksum {found}, not {md5}; try again, or {advice}"
        )


def _transfer(url: str, path: Path) -> None:
    """Add to `path` what it lacks, or start again if the server cannot send a part."""
    received = path.stat().st_size
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={received}-"} if received else {})
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        response.raise_for_status()
        received *= response.status_code == HTTPStatus.PARTIAL_CONTENT
        length = response.headers.get("Content-Length")
        with (
            path.open("ab" if received else "wb") as file,
            Bar(path.name, (length and received + int(length)) or None) as bar,
        ):
            bar.say(f"Downloading {path.name}" + f", from {received / 1e6:,.0f} MB on" * bool(received))
            # Small blocks, since a cut loses the one that it falls in.
            for block in response.iter_content(2**13):
                received += file.write(block)
                bar.update(received, label=f"{path.name}, {received / 1e6:,.0f} MB")
                if received > MAX_DOWNLOAD_BYTES:
                    return


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code >= 500 or error.response.status_code == HTTPStatus.TOO_MANY_REQUESTS
    return isinstance(error, requests.ConnectionError | requests.Timeout | requests.exceptions.ChunkedEncodingError)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
