"""Turn text into token ids: characters, or whatever a Hugging Face tokeniser makes of it."""

import hashlib
import json
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedalign.config.data import DEFAULT_CONTEXT, DataSettings
from fedalign.data.limits import check_memory
from fedalign.data.text.tokens import Tokens, digest_of, id_type
from fedalign.errors import InputError
from fedalign.util.imports import require

Ids = NDArray[np.integer]
_ROWS_AT_ONCE = 256
_WORD_END = re.compile(r"(?<=\w)(?=\W)")
_HUB_PLACE = re.compile(r"(?P<name>[\w.-]+(?:/[\w.-]+)?)(?:@(?P<revision>[^:]+))?(?::(?P<subfolder>.+))?")
_OVERLAP, _CUTS_TRIED = 256, 16


class Characters:
    """Makes a token of each character, numbered as in `alphabet`. The attributes are those of `Tokeniser`."""

    opening = closing = ()

    def __init__(self, alphabet: str) -> None:
        if len(set(alphabet)) < len(alphabet):
            raise InputError("data.alphabet has a character twice")
        self.alphabet, self.size, self.points = alphabet, len(alphabet), _code_points(alphabet)
        self.described: dict[str, Any] = {"alphabet": alphabet}
        self._ids = np.full(int(self.points.max(initial=0)) + 2, -1, np.int32)
        self._ids[self.points] = np.arange(self.size)

    def encode(self, text: str, origin: object) -> Ids:
        ids = self._ids.take(_code_points(text), mode="clip")
        if (ids < 0).any():
            unknown = "".join(sorted(set(text) - set(self.alphabet)))
            raise InputError(
                f"{origin} has characters that the model's alphabet lacks: {unknown[:20]!r}. Take them out, or train "
                "the first model with a data.alphabet that has them"
            )
        return ids

    def stream(self, pieces: Iterable[str], origin: object) -> Iterator[Ids]:
        return (self.encode(piece, origin) for piece in pieces)

    def spell(self, token: int) -> str:
        return self.alphabet[token]


class Tokeniser:
    """The Hugging Face tokeniser in the folder `name`, or at `NAME[@REVISION][:SUBFOLDER]` on the Hub.

    Ids from `limit` on are refused in a text: a tokeniser may list ids that its model has no embedding for.

    Attributes:
        library: The tokeniser itself.
        size, points: The number of ids, and the numbers that stand for them in a data set's digest.
        described: The fields of `Tokens` that say what the ids mean.
        opening, closing: The special tokens that the tokeniser puts before and after a text.
    """

    def __init__(self, name: str, limit: int | None = None) -> None:
        require("transformers", "data.tokenizer")
        from transformers import AutoTokenizer

        on_hub = None if Path(name).is_dir() else _HUB_PLACE.fullmatch(name)
        place = {key: value for key, value in on_hub.groupdict().items() if value} if on_hub else {}
        try:
            self.library = AutoTokenizer.from_pretrained(place.pop("name", name), trust_remote_code=False, **place)
            plain, whole = self.plain("a"), self.library("a")["input_ids"]
            start = next(at for at in range(len(whole) + 1) if whole[at : at + len(plain)] == plain)
        except Exception as error:
            raise InputError(f"data.tokenizer: cannot load {name}: {error}") from error
        if len(self.library) <= len(set(self.library.all_special_ids)):
            raise InputError(f"data.tokenizer: {name} holds no tokeniser; save one there, or name another")
        words = self.library.get_vocab()
        listed = max(len(self.library), 1 + max(words.values()))
        self.size, self.points = min(listed, limit or listed), np.array([len(self.library)])
        self.opening, self.closing = whole[:start], whole[start + len(plain) :]
        self.checked([*self.opening, *self.closing], "every text")
        self.described: dict[str, Any] = {
            # A folder is noted in full, so that a run can be used from anywhere.
            "tokenizer": str(Path(name).resolve()) if Path(name).is_dir() else name,
            "words": hashlib.sha256(json.dumps(sorted(words.items())).encode()).hexdigest()[:16],
        }

    def checked(self, ids: Sequence[int], origin: object) -> Ids:
        """`ids` as an array. `origin` names their text if the model lacks one of them."""
        if (highest := max(ids, default=0)) >= self.size:
            raise InputError(
                f"{origin} has the token {self.spell(highest)!r}, whose id {highest:,} is past the model's "
                f"{self.size:,} embeddings; take it out, or set data.tokenizer to the model's own"
            )
        return np.array(ids, np.int64)

    def stream(self, pieces: Iterable[str], origin: object = None) -> Iterator[Ids]:
        """The ids of the text that `pieces` make up, a part at a time, since a tokeniser needs 100 times its text.

        Each part is read after the end of the one before, so that it is not taken for the start of a text.
        """
        before, pending = "", ""
        for piece in pieces:
            if cut := self._safe_cut(pending):
                yield self.checked(self._after(before, pending[:cut]), origin)
                before, pending = pending[max(0, cut - _OVERLAP) : cut], pending[cut:]
            pending += piece
        yield self.checked(self._after(before, pending), origin)

    def spell(self, token: int) -> str:
        return self.library.decode([token])

    def plain(self, text: str) -> list[int]:
        """The ids of `text`, with no special tokens put around them."""
        return self.library(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _after(self, before: str, text: str) -> list[int]:
        return self.plain(before + text)[len(self.plain(before)) :]

    def _safe_cut(self, text: str) -> int:
        """The end of a word, late in `text`, that no token spans; 0 if none is found."""
        ends = _WORD_END.finditer(text, max(_OVERLAP, len(text) - 8 * _OVERLAP), max(0, len(text) - _OVERLAP))
        for cut in (end.start() for end in islice(ends, _CUTS_TRIED)):
            left = self.plain(text[cut - _OVERLAP : cut])
            if self.plain(text[cut - _OVERLAP : cut + _OVERLAP])[: len(left)] == left:
                return cut
        return 0


def reader_for(texts: Iterable[str], settings: DataSettings) -> Characters | Tokeniser:
    """The tokeniser or the alphabet that `settings` give, or else the characters of `texts`."""
    if settings.tokenizer:
        return Tokeniser(settings.tokenizer, settings.vocabulary)
    return Characters(settings.alphabet or "".join(sorted({character for text in texts for character in set(text)})))


def tokenised(columns: Sequence[Sequence[str]], settings: DataSettings) -> tuple[Ids, Tokens, str]:
    """Texts to classify, as an array of (rows, 1, length), with what its ids mean and a digest of it.

    Args:
        columns: The texts, or the first and the second of each pair.
        settings: They choose the tokeniser, and in `context` the most tokens that a text keeps.
    """
    reader = reader_for(composed(*columns), settings)
    rows, segments, limit = _rows(columns, reader, settings.context or DEFAULT_CONTEXT)
    tokens = _classifier_tokens(reader, rows, segments, len(columns), limit)
    array = _packed(rows, segments, tokens, max(map(len, rows)))
    return array, tokens, digest_of(array, reader.points)


def tokenised_like(columns: Sequence[Sequence[str]], tokens: Tokens) -> Ids:
    """New texts to classify, as (rows, length), read as the data that `tokens` describes was."""
    assert tokens.longest
    rows, segments, _ = _rows(columns, reader_of(tokens), tokens.longest)
    return _packed(rows, segments, tokens, max(map(len, rows)))[:, 0]


def prompts_like(texts: Sequence[str], tokens: Tokens, context: int) -> list[Ids]:
    """The last `context` ids of each of `texts`, opened as the windows of the data that `tokens` describes are."""
    reader, prompts = reader_of(tokens), []
    for number, text in enumerate(composed(texts), start=1):
        ids = np.concatenate(list(reader.stream([text], f"text {number}")))
        kept = ids[max(0, len(ids) + len(reader.opening) - context) :]
        prompts.append(np.concatenate([np.array(reader.opening, np.int64), kept]))
        if not len(prompts[-1]):
            raise InputError(f"text {number} has no tokens")
    return prompts


def reader_of(tokens: Tokens) -> Characters | Tokeniser:
    """The tokeniser or the alphabet that made the ids that `tokens` describes."""
    if tokens.tokenizer:
        has_new_pad = tokens.pad not in (None, tokens.own_pad)
        reader = Tokeniser(tokens.tokenizer, tokens.pad if has_new_pad else tokens.vocabulary)
        if reader.described["words"] != tokens.words:
            raise InputError(f"{tokens.tokenizer} has other tokens than the run trained on; see data.tokenizer")
        return reader
    if tokens.alphabet is None:
        raise InputError("the run was trained on token ids from a factory, so it cannot read text")
    return Characters(tokens.alphabet)


def _rows(
    columns: Sequence[Sequence[str]], reader: Characters | Tokeniser, most: int
) -> tuple[list[Ids], list[Ids] | None, int]:
    """Each row's ids, their segments if the tokeniser gives any, and the length that rows were cut to."""
    rows: list[Ids] = []
    segments: list[Ids] = []
    shortened, kind = 0, id_type(reader.size + 2)
    if isinstance(reader, Characters):
        for number, texts in enumerate(zip(*columns, strict=True), start=1):
            parts = [reader.encode(text, f"text {number}") for text in composed(texts)]
            shortened += sum(map(len, parts)) + len(parts) - 1 > most
            if len(parts) == 2:
                # The longer of a pair is cut first, and an id past the alphabet stands between them.
                first = parts[0][: max((most - 1) // 2, most - 1 - len(parts[1]))]
                parts = [first, np.array([reader.size]), parts[1]]
            rows.append(np.concatenate(parts)[:most].astype(kind))
    else:
        most = min(most, reader.library.model_max_length)
        if most <= reader.library.num_special_tokens_to_add(pair=len(columns) == 2):
            raise InputError(f"data.context = {most} leaves no room beside the tokeniser's special tokens")
        for start in range(0, len(columns[0]), _ROWS_AT_ONCE):
            texts = tuple(list(column[start : start + _ROWS_AT_ONCE]) for column in columns)
            made = reader.library(*texts, truncation=True, max_length=most)
            rows += [
                reader.checked(ids, f"text {at}").astype(kind) for at, ids in enumerate(made["input_ids"], start + 1)
            ]
            segments += [np.array(ids, np.int8) for ids in made.get("token_type_ids", ())]
            shortened += _count_longer(reader.library, texts, made["input_ids"], most)
    if empty := [number for number, ids in enumerate(rows, start=1) if not len(ids)]:
        raise InputError(f"text {empty[0]} has no tokens")
    if shortened:
        warnings.warn(f"{shortened:,} of {len(rows):,} texts were cut to {most:,} tokens (data.context)", stacklevel=1)
    return rows, segments or None, most


def _count_longer(library: Any, texts: Sequence[Sequence[str]], rows: Sequence[Sequence[int]], most: int) -> int:
    full = (row for row, ids in enumerate(rows) if len(ids) == most)
    return sum(len(library(*(column[row] for column in texts), verbose=False)["input_ids"]) > most for row in full)


def _classifier_tokens(
    reader: Characters | Tokeniser, rows: Sequence[Ids], segments: Sequence[Ids] | None, columns: int, most: int
) -> Tokens:
    if isinstance(reader, Characters):
        size = reader.size + columns - 1
        return Tokens(size + 1, has_targets=False, pad=size, longest=most, **reader.described)
    own, end = reader.library.pad_token_id, reader.library.eos_token_id
    own = None if own is None or own >= reader.size else own
    # Padding is known by its id alone, so it gets a new id where the tokeniser's padding can also be text.
    is_free = own not in (None, end) and not any((ids == own).any() for ids in rows)
    return Tokens(
        vocabulary=reader.size + (not is_free),
        has_targets=False,
        pad=own if is_free else reader.size,
        own_pad=end if own is None else own,
        segments=1 + max(int(ids.max()) for ids in segments) if segments else 0,
        longest=most,
        **reader.described,
    )


def _packed(rows: Sequence[Ids], segments: Sequence[Ids] | None, tokens: Tokens, length: int) -> Ids:
    kind = id_type(tokens.vocabulary * max(1, tokens.segments))
    check_memory(len(rows) * length * kind.itemsize, f"a table of {len(rows):,} texts of {length:,} tokens")
    array = np.full((len(rows), 1, length), tokens.pad, kind)
    for place, ids in enumerate(rows):
        array[place, 0, : len(ids)] = ids
        if segments and tokens.segments > 1:
            array[place, 0, : len(ids)] += segments[place].astype(kind) * tokens.vocabulary
    return array


def composed(*columns: Iterable[str]) -> Iterator[str]:
    """The texts of `columns`, with each accent and its letter as one character, however they were typed."""
    return (unicodedata.normalize("NFC", text) for column in columns for text in column)


def _code_points(text: str) -> Ids:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
