"""Find a data set's files, given its folder, that folder's parent or its archive."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from fedalign.config.data import DataSettings
from fedalign.data.catalog import CATALOG, GENERAL_LAYOUTS, Published, named_after
from fedalign.data.images.folders import described_folders
from fedalign.data.images.published import SAMPLE, read_sample
from fedalign.data.limits import cache_folder
from fedalign.data.readers.arrays import read_npz
from fedalign.data.readers.base import Decoded, FolderLayout, Found, Source, Wanted
from fedalign.data.readers.factory import read_factory
from fedalign.data.readers.tree import ARCHIVE_SUFFIX, Node, on_disk, open_archive
from fedalign.errors import InputError

INNER_FOLDERS = ("raw", "plain_text", "data")
SEARCH_DEPTH = 3
EXPECTED = "expected train/CLASS/ and test/CLASS/ folders of images, parquet files, or a published data set's own files"
_OTHER_FOLDERS = 'For a folder of each client, set data.layout, as in "client/class" or "client/split/class"'


def sample_source(settings: DataSettings, wanted: Wanted) -> Source:
    """The part of Fashion-MNIST that comes with the package."""
    return Source(settings.name, str(SAMPLE), None, [str(SAMPLE)], lambda _: read_sample())


def factory_source(settings: DataSettings, wanted: Wanted) -> Source:
    """The Datasets that the factory `data.name` returns."""
    path, root = settings.name, factory_root(settings)
    return Source(
        path, f"{path} in {Path.cwd()}", root, None, lambda stack: read_factory(path, root, stack, wanted.task)
    )


def npz_source(settings: DataSettings, wanted: Wanted) -> Source:
    """The .npz file that `data.root` is, or holds."""
    root = data_root(settings)
    path = _only_npz(on_disk(root))
    return Source(settings.name, path, str(root), [path], lambda _: read_npz(path, wanted.task))


def folder_source(settings: DataSettings, wanted: Wanted) -> Source:
    """A user's own class folders or parquet files."""
    root = data_root(settings)
    return _described(root, settings.layout, wanted) if settings.layout else _own_folder(root, wanted)


def published_source(settings: DataSettings, wanted: Wanted) -> Source:
    """A data set of the catalogue, downloaded first if `data.root` shows no sign of it."""
    return _published(data_root(settings), CATALOG[settings.name], wanted)


def factory_root(settings: DataSettings) -> str | None:
    """The root that the user gave, by `data.root` or by `$FEDALIGN_DATA`."""
    given = settings.root or os.environ.get("FEDALIGN_DATA")
    return str(Path(os.path.expanduser(given)).resolve()) if given else None  # noqa: PTH111  (never raises)


def data_root(settings: DataSettings) -> Path:
    """The folder or file to look in. Only a published data set has a default, which need not exist yet."""
    name, is_published = settings.name, settings.name in (*CATALOG, "shakespeare")
    # Any folder holds files, so $FEDALIGN_DATA would pass for a folder of texts.
    given = None if name == "text" and not settings.root else factory_root(settings)
    if not is_published and not given:
        raise InputError(f'data.name = "{name}" needs data.root, to say where the data is')
    root = Path(given or cache_folder() / "data").resolve()
    if (settings.root or not is_published) and not os.path.exists(root):  # noqa: PTH110  (never raises)
        hint = f"; create that folder to have {name} downloaded into it" if is_published else ""
        raise InputError(f"data.root: {root} does not exist{hint}")
    return root


def _only_npz(root: Node) -> str:
    if not root.is_folder:
        return root.path
    files = [file for file in root.files() if file.name.lower().endswith(".npz")]
    if len(files) != 1:
        raise InputError(f"data.root: {root} holds {len(files)} .npz files; set data.root to the one to read")
    return files[0].path


def _described(root: Path, layout: str, wanted: Wanted) -> Source:
    if not root.is_dir():
        raise InputError(f"data.layout describes folders, and data.root, {root}, is a file; unpack it")
    found = described_folders(layout, on_disk(root), wanted)
    return Source(wanted.name, str(root), str(root), [file.path for file in found.files], lambda _: found.read())


def _own_folder(root: Path, wanted: Wanted) -> Source:
    top = on_disk(root)
    source = _search(top, wanted, GENERAL_LAYOUTS)
    if source:
        return source
    inside = [source for child in top.folders() if (source := _search(child, wanted, GENERAL_LAYOUTS))]
    if len(inside) > 1:
        raise InputError(
            f"data.root: {root} holds several data sets; choose {inside[0].location} or another. {_OTHER_FOLDERS}"
        )
    if not inside:
        raise InputError(f"data.root: found no data set in {root}; {EXPECTED}. {_OTHER_FOLDERS}")
    return replace(inside[0], root=str(root))


def _published(root: Path, published: Published, own: Wanted) -> Source:
    wanted = replace(published.wanted, resize=own.resize, interpolation=own.interpolation)
    if root.exists():
        top = on_disk(root)
        if source := _search(top, wanted, published.layouts):
            return source
        for folder in _places(top, wanted.name):
            if named_after(folder.name) == wanted.name and next(folder.walk(), None):
                raise InputError(f"data.root: {folder} holds no layout of {wanted.name} that can be read; {EXPECTED}")
        if other := _other_data_set(top, wanted.name):
            raise InputError(f"data.root: {root} is a folder of {other}, but data.name is {wanted.name}")

    from fedalign.data.downloads import fetch

    fetch(wanted.name, published.download, root)
    source = _search(on_disk(root), wanted, published.layouts)
    if not source:
        raise InputError(f"data.root: the {wanted.name} that was downloaded is no longer in {root}")
    return source


def _search(top: Node, wanted: Wanted, layouts: Sequence[FolderLayout]) -> Source | None:
    """The data set under `top`, if there is one. Unpacked files are preferred to an archive."""
    if not top.is_folder:
        return _archive(top, top, wanted, layouts)
    if recognised := _recognise(top, wanted, layouts):
        folder, found = recognised
        return Source(wanted.name, folder.path, top.path, [file.path for file in found.files], lambda _: found.read())
    for folder in _places(top, wanted.name):
        for file in folder.files():
            if ARCHIVE_SUFFIX.search(file.name) and named_after(file.name) == wanted.name:
                return _archive(file, top, wanted, layouts)
    return None


def _archive(file: Node, root: Node, wanted: Wanted, layouts: Sequence[FolderLayout]) -> Source:
    if not ARCHIVE_SUFFIX.search(file.name):
        raise InputError(f"data.root: {file} is neither a folder nor a zip or tar archive")

    def read(resources: ExitStack) -> Decoded:
        top = open_archive(file.path, resources)
        while not (recognised := _recognise(top, wanted, layouts)):
            if len(top.folders()) != 1:
                raise InputError(f"data.root: found no layout of {wanted.name} in {file}; {EXPECTED}")
            top = top.folders()[0]
        return recognised[1].read()

    return Source(wanted.name, file.path, root.path, [file.path], read)


def _recognise(top: Node, wanted: Wanted, layouts: Sequence[FolderLayout]) -> tuple[Node, Found] | None:
    places = [folder for folder in _places(top, wanted.name) if not _other_data_set(folder, wanted.name)]
    for layout in layouts:
        for folder in places:
            if found := layout(folder, wanted):
                return folder, found
    return None


def _places(folder: Node, name: str, depth: int = 0) -> Iterator[Node]:
    """Where the data set could be: folders named after it before the folder that holds them."""
    if depth < SEARCH_DEPTH:
        for child in folder.folders():
            if named_after(child.name) == name:
                yield from _places(child, name, depth + 1)
    yield folder
    if depth < SEARCH_DEPTH:
        for child in folder.folders():
            if child.name in INNER_FOLDERS:
                yield from _places(child, name, depth + 1)


def _other_data_set(folder: Node, name: str) -> str | None:
    """The other published data set that `folder` belongs to, if any. MNIST's files have Fashion-MNIST's names."""
    path = Path(folder.path)
    owner = named_after(path.parent.name if path.name in INNER_FOLDERS else path.name)
    return owner if name in CATALOG and owner != name else None
