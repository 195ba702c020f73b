"""Plain text as windows for next-token prediction: Tiny Shakespeare by speaker, or a user's files."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fedalign.config.data import DataSettings
from fedalign.data.cache import Stored, StoredSplit
from fedalign.data.catalog import SHAKESPEARE
from fedalign.data.columns import Column
from fedalign.data.sampling import Indices
from fedalign.data.sources import data_root
from fedalign.data.tokens import Tokens, digest_of, stacked
from fedalign.errors import InputError
from fedalign.extras import require

_SPEECH = re.compile(r"(?:\A|(?<=\n\n))(?=[^\n]+:\n)")


def read_text(settings: DataSettings) -> tuple[Stored, str]:
    """The windows of the text that `settings` name, each with its client, and the root that it was found in."""
    root = data_root(settings)
    texts = _by_speaker(_read(_shakespeare(root))) if settings.name == "shakespeare" else _by_file(root)
    names, context = sorted(texts), settings.context
    encoded, vocabulary, meaning = _encode([texts[name] for name in names], settings.tokenizer)
    if short := [name for name, ids in zip(names, encoded, strict=True) if len(ids) < 2]:
        raise InputError(f"data.root: {short[0]} has fewer than two tokens, so there is nothing to predict in it")
    cuts = [(owner, at) for owner, ids in enumerate(encoded) for at in range(0, len(ids) - 1, context)]
    if len(cuts) < 2:
        raise InputError(f"data.root: {root} holds one window of {context} tokens; lower data.context, or add text")
    windows = [encoded[owner][at : at + context + 1] for owner, at in cuts]
    array = stacked([window[:-1] for window in windows], [window[1:] for window in windows], context, pad=0)
    owners = np.array([owner for owner, _ in cuts])
    split, columns = StoredSplit(array, np.zeros(len(array), np.int64)), {"client": Column(names, owners, owners[:0])}
    digest = digest_of(array, owners, meaning)
    return Stored(split, None, ["text"], [], [], digest, columns, Tokens(vocabulary, has_targets=True)), str(root)


def _shakespeare(root: Path) -> Path:
    [name] = SHAKESPEARE.md5
    usual = root / SHAKESPEARE.folder / name
    if found := next((path for path in (root, usual, root / name) if path.is_file()), None):
        return found

    from fedalign.data.downloads import fetch

    fetch("shakespeare", SHAKESPEARE, root)
    return usual


def _by_speaker(play: str) -> Mapping[str, str]:
    """A speech is a block that opens with a `NAME:` line, which stays in it."""
    texts: dict[str, str] = {}
    for speech in filter(None, _SPEECH.split(play)):
        speaker = speech.partition("\n")[0].removesuffix(":")
        texts[speaker] = texts.get(speaker, "") + speech
    return texts


def _by_file(root: Path) -> Mapping[str, str]:
    if root.is_file():
        return {root.name: _read(root)}
    files = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
    texts = {file.as_posix(): _read(root / file) for file in files if not any(part[0] == "." for part in file.parts)}
    if not texts:
        raise InputError(f"data.root: {root} holds no files")
    return texts


def _read(path: Path) -> str:
    try:
        return unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"data.root: cannot read {path} as UTF-8 text: {error}") from None


def _encode(texts: Sequence[str], tokenizer: str | None) -> tuple[list[Indices], int, Indices]:
    """Each text's ids, the size of the vocabulary, and numbers that tell one vocabulary from another."""
    if tokenizer is None:
        points = [np.frombuffer(text.encode("utf-32-le"), "<u4") for text in texts]
        alphabet = np.unique(np.concatenate(points))
        return [np.searchsorted(alphabet, one) for one in points], len(alphabet), alphabet
    require("transformers", "data.tokenizer")
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"data.tokenizer: cannot load {tokenizer}: {error}") from error
    ids = loaded(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
    return [np.array(one, np.int64) for one in ids], len(loaded), np.array([len(loaded)])
