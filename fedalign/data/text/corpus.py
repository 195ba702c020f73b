"""Plain text as windows for next-token prediction: Tiny Shakespeare by speaker, or a user's files."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedalign.config.data import DEFAULT_CONTEXT, DataSettings
from fedalign.data.batching import IGNORED, Indices
from fedalign.data.cache import Stored, StoredSplit
from fedalign.data.catalog import SHAKESPEARE
from fedalign.data.columns import CodedColumn
from fedalign.data.limits import check_memory
from fedalign.data.sources import data_root
from fedalign.data.text.tokenising import Characters, Ids, Tokeniser, reader_for
from fedalign.data.text.tokens import Tokens, digest_of, id_type
from fedalign.errors import InputError

_SPEECH = re.compile(r"(?:\A|(?<=\n\n))(?=[^\n]+:\n)")
_CHARACTERS_AT_ONCE = 2**15
# Two bytes hold most ids, and a window has a place in several lists of indices.
_BYTES_PER_CHARACTER, _BYTES_PER_WINDOW = 2, 100


def read_text(settings: DataSettings) -> tuple[Stored, str]:
    """The windows of the text that `settings` name, each with its client, and the root that it was found in.

    Hidden files are passed over. If a tokeniser opens a text with special tokens, so does every window, and any that
    close a text end each file. Each natural client keeps a window to train on; where that would leave too few to test
    on, texts of one window are cut in two.
    """
    root, context = data_root(settings), settings.context or DEFAULT_CONTEXT
    texts: Mapping[str, str | Path]
    texts = _by_speaker("".join(_pieces(_shakespeare(root)))) if settings.name == "shakespeare" else _by_file(root)
    names = sorted(texts)
    size = sum(len(text) if isinstance(text, str) else text.stat().st_size for text in texts.values())
    needed = (size + len(names) * context) * (_BYTES_PER_CHARACTER + _BYTES_PER_WINDOW / context)
    check_memory(round(needed), f"data.root: {root}, in windows of {context:,} tokens,")
    every_piece = chain.from_iterable(map(_pieces, texts.values()))
    reader = reader_for(every_piece, settings)
    windows, owners = _all_windows({name: texts[name] for name in names}, reader, context, settings)
    if len(windows) < 2:
        raise InputError(f"data.root: {root} holds one window of {context} tokens; lower data.context, or add text")
    # The inputs and the targets are two views of one window.
    array = sliding_window_view(windows, context, axis=1, writeable=True)
    split, columns = (
        StoredSplit(array, np.zeros(len(array), np.int64)),
        {"client": CodedColumn(names, owners, owners[:0])},
    )
    tokens = Tokens(reader.size, has_targets=True, in_windows=True, **reader.described)
    digest = digest_of(array, owners, reader.points, in_windows=True)
    return Stored(split, None, ["text"], [], [], digest, columns, tokens), str(root)


def _all_windows(
    texts: Mapping[str, str | Path], reader: Characters | Tokeniser, context: int, settings: DataSettings
) -> tuple[Ids, Indices]:
    """An array of (windows, context + 1), and for each window the place of its text."""
    opening, closing = reader.opening, reader.closing
    if len(opening) > context:
        raise InputError(f"data.context = {context} leaves no room beside the tokeniser's special tokens")
    # A bytearray grows in place, where joining arrays would hold everything twice.
    stored, counts, kind = bytearray(), [], id_type(reader.size)
    for name, text in texts.items():
        counts.append(0)
        for windows in _windows(reader.stream(_pieces(text), f"data.root: {name}"), opening, closing, context):
            stored += windows.astype(kind).tobytes()
            counts[-1] += len(windows)
        if not counts[-1]:
            raise InputError(f"data.root: {name} has fewer than two tokens, so there is nothing to predict in it")
    windows = np.frombuffer(stored, kind).reshape(-1, context + 1)
    owners = np.repeat(np.arange(len(counts)), counts)
    # Each client keeps a window to train on, so very short texts would leave none to hold out.
    spare, wanted = len(windows) - len(counts), max(1, round(settings.test_share * len(windows)))
    if settings.client_column and spare < wanted:
        return _halved(windows, owners, opening)
    return windows, owners


def _halved(windows: Ids, owners: Indices, opening: Sequence[int]) -> tuple[Ids, Indices]:
    """Cut in two each window that is the whole of its text, if it has two targets or more."""
    lead, counts = max(1, len(opening)), np.bincount(owners)
    made, made_owners = [], []
    for window, owner in zip(windows, owners, strict=True):
        ids = window[window != IGNORED]
        middle = lead + (len(ids) - lead) // 2
        parts = [ids]
        if counts[owner] == 1 and middle > lead:
            parts = [ids[:middle], np.concatenate([ids[:lead] if opening else ids[middle - 1 : middle], ids[middle:]])]
        made += [np.pad(part, (0, len(window) - len(part)), constant_values=IGNORED) for part in parts]
        made_owners += [owner] * len(parts)
    return np.stack(made), np.array(made_owners)


def _windows(parts: Iterable[Ids], opening: Sequence[int], closing: Sequence[int], context: int) -> Iterator[Ids]:
    """Cut one text, whose ids come in `parts`, so that each token is a target once.

    A window begins with the tokeniser's `opening` tokens or, if there are none, with the last token of the one before.
    """
    width = context + 1 - len(opening)
    step, pending, is_empty = width if opening else context, np.empty(0, np.int64), True

    def cut(ids: Ids) -> Ids:
        bodies = sliding_window_view(ids, width)[::step]
        return np.hstack([np.tile(np.array(opening, np.int64), (len(bodies), 1)), bodies])

    for part in parts:
        pending, is_empty = np.concatenate([pending, part]), is_empty and not len(part)
        if len(pending) >= width:
            yield (windows := cut(pending))
            pending = pending[len(windows) * step :]
    pending = np.concatenate([pending, np.array(closing, np.int64)])
    if (left := len(pending) - (width - step)) > 0 and not is_empty:
        yield cut(np.pad(pending, (0, -left % step), constant_values=IGNORED))


def _shakespeare(root: Path) -> Path:
    [name] = SHAKESPEARE.md5
    usual = root / SHAKESPEARE.folder / name
    if found := next((path for path in (root, usual, root / name) if path.is_file()), None):
        return found

    from fedalign.data.downloads import fetch

    fetch("shakespeare", SHAKESPEARE, root)
    return usual


def _by_speaker(play: str) -> Mapping[str, str]:
    """Each speaker's text. A speech is a block that opens with a `NAME:` line, and keeps that line."""
    texts: dict[str, str] = {}
    for speech in filter(None, _SPEECH.split(play)):
        speaker = speech.partition("\n")[0].removesuffix(":")
        texts[speaker] = texts.get(speaker, "") + speech
    return texts


def _by_file(root: Path) -> Mapping[str, Path]:
    if root.is_file():
        return {root.name: root}
    files = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
    texts = {file.as_posix(): root / file for file in files if not any(part[0] == "." for part in file.parts)}
    if not texts:
        raise InputError(f"data.root: {root} holds no files")
    return texts


def _pieces(text: str | Path) -> Iterator[str]:
    """A text, or the file that holds it, a little at a time and with accents composed."""
    if isinstance(text, str):
        yield from (text[at : at + _CHARACTERS_AT_ONCE] for at in range(0, len(text), _CHARACTERS_AT_ONCE))
        return
    held = ""
    try:
        with text.open(encoding="utf-8-sig") as file:
            while more := file.read(_CHARACTERS_AT_ONCE):
                piece = unicodedata.normalize("NFC", held + more)
                # The last letter waits for any accents that follow it.
                last = next((at for at in reversed(range(len(piece))) if not unicodedata.combining(piece[at])), 0)
                yield piece[:last]
                held = piece[last:]
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"data.root: cannot read {text} as UTF-8 text: {error}") from None
    yield held
