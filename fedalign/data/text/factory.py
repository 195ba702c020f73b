"""Token sequences from a user's own Datasets."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import Tensor

from fedalign.config.data import DataSettings
from fedalign.data.batching import IGNORED, Indices
from fedalign.data.cache import Stored, StoredSplit
from fedalign.data.limits import check_memory
from fedalign.data.readers.factory import called_factory, items_of, matched_labels
from fedalign.data.sources import factory_root
from fedalign.data.text.tokens import Tokens, digest_of, stacked
from fedalign.errors import InputError

_Example = tuple[Indices, Any, str]
"""A row of tokens above any row of token types; a class or a row of targets; and a name for errors."""


def read_tokens(settings: DataSettings) -> tuple[Stored, str | None]:
    """The sequences of the factory that `settings` name, and the root that it was given."""
    path, root = settings.name, factory_root(settings)
    with ExitStack() as resources:
        pair = called_factory(path, root, resources)
        train, test = (
            [_example(item, origin, settings) for item, origin in items_of(dataset, f"{path} ({name})")]
            for dataset, name in zip(pair, ("train", "test"), strict=True)
        )
    if not train or not test:
        raise InputError(f"data.name: {path} gives no {'test' if train else 'training'} examples")
    has_targets = isinstance(train[0][1], np.ndarray)
    if odd := [origin for _, label, origin in train + test if isinstance(label, np.ndarray) != has_targets]:
        raise InputError(f"{odd[0]} differs from the first example: give each a class, or each a target per token")
    classes, relabelled = (["text"], test) if has_targets else matched_labels(pair, test, path)
    splits = train, list(relabelled)
    lengths = {ids.shape[1] for ids, _, _ in train + test}
    tokens = _tokens(train + test, settings, has_targets, is_ragged=len(lengths) > 1)
    stored = [_stored(split, max(lengths), tokens) for split in splits]
    count = 1 + max(int(split.labels.max()) for split in stored)
    if classes and count > len(classes):
        raise InputError(f"data.name: {path} has label {count - 1}, but names only {len(classes)} classes")
    digest = digest_of(*(part for split in stored for part in (split.images, split.labels)))
    return Stored(stored[0], stored[1], classes or list(map(str, range(count))), [], [], digest, tokens=tokens), root


def _example(item: Any, origin: str, settings: DataSettings) -> _Example:
    item, mask, types, pad = _on_cpu(item), None, None, settings.pad_token
    if isinstance(item, Mapping) and "input_ids" in item:
        given, label, mask = item["input_ids"], item.get("label", item.get("labels")), item.get("attention_mask")
        # The mask alone says what is padding, since the same id often ends a text.
        types, pad = item.get("token_type_ids"), pad if mask is None else None
    else:
        is_pair = isinstance(item, tuple | list) and len(item) == 2 and np.ndim(item[0]) > 0
        given, label = item if is_pair else (item, None)
    ids, label = _whole_numbers(given, origin), None if label is None else _whole_numbers(label, origin)
    if ids.ndim != 1 or (label is not None and label.shape not in ((), ids.shape)):
        raise InputError(f"{origin} should be one row of token ids, with a class or with a target for each")
    if any(part is not None and np.shape(part) != ids.shape for part in (mask, types)):
        raise InputError(f"{origin}: attention_mask and token_type_ids should be as long as input_ids")
    kept = (np.ones(len(ids), bool) if mask is None else np.asarray(mask, bool)) & (ids != pad)
    ids = np.stack([ids] if types is None else [ids, _whole_numbers(types, origin)])[:, kept]
    answer: Any
    if label is not None and label.ndim == 0:
        answer, is_usable = int(label), label >= 0
    else:
        answer = ids[0] if label is None else np.where(label[kept] == pad, IGNORED, label[kept])
        # Hugging Face's labels line up with the inputs, and its models shift them.
        if label is None or isinstance(item, Mapping):
            ids, answer = ids[:, :-1], answer[1:]
        is_usable = (answer >= 0).any() and ((answer >= 0) | (answer == IGNORED)).all()
    if not ids.size or ids.min() < 0 or not is_usable:
        raise InputError(f"{origin} has nothing to learn from, or a negative token or label other than {IGNORED}")
    return ids, answer, origin


def _on_cpu(value: Any) -> Any:
    """`value`, with any tensors in it as arrays."""
    if isinstance(value, Mapping):
        return {key: _on_cpu(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_on_cpu, value))
    return value.detach().cpu().numpy() if isinstance(value, Tensor) else value


def _whole_numbers(value: Any, origin: str) -> Indices:
    array = np.asarray(value)
    if array.size and array.dtype.kind not in "iub":
        raise InputError(f"{origin}: with data.tokens, tokens and labels should be whole numbers, not {array.dtype}")
    return array.astype(np.int64)


def _tokens(examples: list[_Example], settings: DataSettings, has_targets: bool, *, is_ragged: bool) -> Tokens:
    highest = max(int(max(ids[0].max(), label.max() if has_targets else 0)) for ids, label, _ in examples)
    pad, highest = settings.pad_token, max(highest, settings.pad_token or 0)
    vocabulary = settings.vocabulary or highest + 1
    if highest >= vocabulary:
        raise InputError(f"data.vocabulary is {vocabulary:,}, but there is a token {highest:,}")
    segments = max(1 + int(ids[1].max()) if len(ids) > 1 else 0 for ids, _, _ in examples)
    is_text_too = pad is not None and any(pad in ids[0] or (has_targets and pad in label) for ids, label, _ in examples)
    free = None if is_text_too else pad
    if free is None and is_ragged and not has_targets:
        # A classifier reads every position, so padding needs an id that no text has.
        return Tokens(vocabulary + 1, has_targets, pad=vocabulary, own_pad=pad, segments=segments)
    return Tokens(vocabulary, has_targets, free, own_pad=pad, segments=segments)


def _stored(examples: list[_Example], length: int, tokens: Tokens) -> StoredSplit:
    inputs, labels = (
        [ids[0] + tokens.vocabulary * ids[1:].sum(0) for ids, _, _ in examples],
        [one[1] for one in examples],
    )
    check_memory(
        len(inputs) * length * 4 * (1 + tokens.has_targets), f"a set of {len(inputs):,} sequences of {length:,} tokens"
    )
    array = stacked(inputs, labels if tokens.has_targets else None, length, tokens.pad or 0)
    return StoredSplit(array, np.zeros(len(array), np.int64) if tokens.has_targets else np.array(labels, np.int64))
