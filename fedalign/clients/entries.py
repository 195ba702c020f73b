"""A message's config entries, which note who asked for them, so that the server can name one that nothing read."""

from collections.abc import Collection, Iterator, MutableMapping
from typing import Any

from flwr.app import ConfigRecord

from fedalign.clients import messages


class NotedEntries(dict[str, Any]):
    """A dict whose `read` holds the keys that have been looked up."""

    def __init__(self, entries: Any) -> None:
        super().__init__(entries)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[str]:
        # With this overridden, `dict(entries)` and `**entries` look each key up.
        return super().__iter__()

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)


class MethodEntries(NotedEntries):
    """As `NotedEntries`, and going through the items reads them all. A mod does that merely to count their bytes."""

    def items(self) -> Any:
        self.read.update(self.keys())
        return super().items()


def note_reads(content: MutableMapping[str, Any], keys: Collection[str]) -> None:
    """Add `keys` to those that a reply's `content` says were read."""
    if keys:
        known = content[messages._READ]["keys"] if messages._READ in content else []
        content[messages._READ] = ConfigRecord({"keys": sorted({*known, *keys})})
