"""Download a published data set, through pooch."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from fedalign.errors import InputError

RETRIES = 3
MAX_DOWNLOAD_BYTES = 2**30


@dataclass(frozen=True)
class Download:
    """Where a data set is published."""

    base_url: str
    md5: dict[str, str]  # by file name, as the publishers give them
    folder: str = ""  # under the root, where torchvision also looks


def fetch(name: str, download: Download, root: Path) -> None:
    """Put the files under `root` once every checksum matches. Files that arrived whole are kept for the next call."""
    from filelock import FileLock

    target, scratch = root / download.folder, root / f".{name}.partial"
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f".{name}.lock"):
            if all((target / file).exists() for file in download.md5):
                return  # another run fetched them while this run waited
            for file in download.md5:
                _fetch_file(download, file, scratch)
            target.mkdir(parents=True, exist_ok=True)
            for file in download.md5:
                (scratch / file).replace(target / file)
            shutil.rmtree(scratch, ignore_errors=True)
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"{name} is not in {root}, and downloading it from {download.base_url} failed ({error}); "
            "try again, or set data.root to a folder or archive that holds it"
        ) from error


def _fetch_file(download: Download, file: str, folder: Path) -> None:
    import pooch

    from fedalign.util.progress import Bar

    class Progress(Bar):
        """The bar, with the methods of tqdm's that pooch calls."""

        total = received = 0

        def update(self, done: float, **_: object) -> None:
            self.received += round(done)
            if self.received > MAX_DOWNLOAD_BYTES:
                raise OverflowError(f"{file} is over the limit of {MAX_DOWNLOAD_BYTES:,} bytes")
            super().update(self.received, total=self.total or None)

        def reset(self) -> None:
            self.received = 0

        close = reset

    files = pooch.create(
        folder, download.base_url, registry={file: f"md5:{download.md5[file]}"}, retry_if_failed=RETRIES
    )
    with Progress(file, None) as bar:

        def transfer(*arguments: object) -> None:
            bar.reset()
            # A server must not mark a .gz file as compressed for the journey, or it would arrive unpacked.
            pooch.HTTPDownloader(progressbar=bar, headers={"Accept-Encoding": "identity"})(*arguments)

        files.fetch(file, downloader=transfer)
