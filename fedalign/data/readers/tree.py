"""One view of folders and archives. An archive's names never become paths on disk."""

import io
import os
import re
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO

from fedalign.data import limits
from fedalign.errors import InputError

ARCHIVE_SUFFIX = re.compile(r"\.(zip|tgz|tar(\.(gz|bz2|xz))?)$", re.IGNORECASE)
CLUTTER = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini"}
MAX_DEPTH = 32


@contextmanager
def reading(origin: object) -> Iterator[None]:
    """Name the file in any failure to parse it. Decoders fail in too many ways to list."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"cannot read {origin}: {error.strerror}") from error
        raise InputError(f"{origin} is damaged or cut short: {str(error) or type(error).__name__}") from error


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in CLUTTER


class Node:
    """A file or folder on disk. Its children are sorted by name, without hidden files and system clutter."""

    def __init__(self, path: str, name: str, is_folder: bool) -> None:
        self.path, self.name, self.is_folder = path, name, is_folder

    def __str__(self) -> str:
        return self.path

    @cached_property
    def children(self) -> dict[str, "Node"]:
        found = self._list() if self.is_folder else []
        return {node.name: node for node in sorted(found, key=lambda node: node.name) if not is_clutter(node.name)}

    def folders(self) -> list["Node"]:
        return [child for child in self.children.values() if child.is_folder]

    def files(self) -> list["Node"]:
        return [child for child in self.children.values() if not child.is_folder]

    def file(self, name: str) -> "Node | None":
        child = self.children.get(name)
        return child if child and not child.is_folder else None

    def walk(self, depth: int = 0) -> Iterator["Node"]:
        """Every file at any depth."""
        if depth > MAX_DEPTH:
            raise InputError(f"{self} is more than {MAX_DEPTH} folders deep; does a link lead back to its own folder?")
        yield from self.files()
        for folder in self.folders():
            yield from folder.walk(depth + 1)

    def open(self) -> IO[bytes]:
        return Path(self.path).open("rb")

    def size(self) -> int:
        return Path(self.path).stat().st_size

    def read(self) -> bytes:
        with reading(self):
            size = self.size()
            limits.check_memory(size, self)
            with self.open() as file:
                return file.read(size + 1)

    def _list(self) -> list["Node"]:
        with reading(self), os.scandir(self.path) as entries:
            return [Node(entry.path, entry.name, entry.is_dir()) for entry in entries]


def on_disk(path: Path) -> Node:
    """The file or folder at `path`."""
    return Node(str(path), path.name, path.is_dir())


class _Member(Node):
    """A file in an archive or, with no `opener`, a folder."""

    def __init__(self, path: str, name: str, size: int = 0, opener: Callable[[], IO[bytes]] | None = None) -> None:
        super().__init__(path, name, opener is None)
        self._size, self._opener = size, opener
        self._members: dict[str, _Member] = {}

    def open(self) -> IO[bytes]:
        assert self._opener
        return self._opener()

    def size(self) -> int:
        return self._size

    def _list(self) -> list[Node]:
        return list(self._members.values())

    def add(self, name: str, size: int, opener: Callable[[], IO[bytes]]) -> None:
        parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
        if not parts or ".." in parts or re.match(r"[/\\]|[A-Za-z]:[/\\]", name):
            raise InputError(f"{self} is unsafe: its member {name!r} points outside the archive")
        folder = self
        for part in parts[:-1]:
            if part not in folder._members:
                folder._members[part] = _Member(f"{folder}/{part}", part)
            folder = folder._members[part]
        folder._members[parts[-1]] = _Member(f"{folder}/{parts[-1]}", parts[-1], size, opener)


def open_archive(path: str, resources: ExitStack) -> Node:
    """The zip or tar archive at `path` as a folder, which can be read until `resources` close."""
    top = _Member(path, ARCHIVE_SUFFIX.sub("", Path(path).name))
    list_members = _zip_members if path.lower().endswith(".zip") else _tar_members
    room, total = limits.disk_room(), 0
    with reading(path):
        for count, (name, size, prepare) in enumerate(list_members(path, resources)):
            total += size
            limits.check_disk(total, room, path)
            if count >= limits.MAX_ARCHIVE_MEMBERS:
                raise InputError(f"{path} holds more than the limit of {limits.MAX_ARCHIVE_MEMBERS:,} files")
            top.add(name, size, prepare())
    return top


# Name, size, and a step to take once the size is accepted, which gives the member's opener.
_Listed = Iterator[tuple[str, int, Callable[[], Callable[[], IO[bytes]]]]]


def _zip_members(path: str, resources: ExitStack) -> _Listed:
    archive = resources.enter_context(zipfile.ZipFile(path))

    def prepare(member: zipfile.ZipInfo) -> Callable[[], IO[bytes]]:
        return partial(archive.open, member)

    for member in archive.infolist():
        if not member.filename.endswith(("/", "\\")):
            yield member.filename, member.file_size, partial(prepare, member)


def _tar_members(path: str, resources: ExitStack) -> _Listed:
    """List a tar's files, and copy them into one scratch file, since a compressed tar can only be read in order."""
    spool = resources.enter_context(tempfile.TemporaryFile(dir=limits.cache_folder()))  # noqa: SIM115

    def recall(start: int, size: int) -> IO[bytes]:
        spool.seek(start)
        return io.BytesIO(spool.read(size))

    def prepare(member: tarfile.TarInfo) -> Callable[[], IO[bytes]]:
        limits.check_memory(member.size, f"{path}/{member.name}")
        start, content = spool.tell(), archive.extractfile(member)
        assert content
        spool.writelines(iter(partial(content.read, 2**20), b""))
        return partial(recall, start, member.size)

    with tarfile.open(path) as archive:
        for member in archive:
            if member.isfile():
                yield member.name, member.size, partial(prepare, member)
            elif not member.isdir():
                raise InputError(f"{path} is unsafe: its member {member.name!r} is a link or a device")
        archive.fileobj.read(2**24)  # reaching the end makes the decompressor verify its checksum
