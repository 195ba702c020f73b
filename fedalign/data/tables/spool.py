"""Keep a large table's columns in a temporary file, so that only the column in use takes memory."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

from fedalign.errors import InputError

_BYTES_IN_MEMORY = 2**22


class SpooledDict(MutableMapping[Any, Any]):
    """A dict of these `items`, whose values are in a temporary file. Only the latest to be used is in memory."""

    def __init__(self, items: Iterable[tuple[Any, Any]] = ()) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets: dict[Any, int] = {}
        self._latest: dict[int, Any] = {}
        self.update(items)

    def __setitem__(self, key: Any, value: Any) -> None:
        try:
            offset = self._offsets[key] = self._file.seek(0, os.SEEK_END)
            pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise InputError(f"cannot keep a table's columns in {folder}: {error.strerror}; set TMPDIR") from None
        self._latest = {offset: value}

    def __getitem__(self, key: Any) -> Any:
        offset = self._offsets[key]
        if offset not in self._latest:
            self._file.seek(offset)
            self._latest = {offset: pickle.load(self._file)}
        return self._latest[offset]

    def __delitem__(self, key: Any) -> None:
        del self._offsets[key]

    def __contains__(self, key: object) -> bool:
        return key in self._offsets

    def __iter__(self) -> Iterator[Any]:
        return iter(self._offsets)

    def __len__(self) -> int:
        return len(self._offsets)
