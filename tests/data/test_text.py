import sys
import types
from dataclasses import replace

import numpy as np
import pytest
import torch

from fedalign.config.data import DataSettings, PartitionSettings, StreamSettings
from fedalign.data import Federation, load_data
from fedalign.errors import InputError
from tests import texts


def windows(data):
    batches = [batch for split in ("train", "test") for batch in data.batches(split, 100)]
    return [pair for inputs, targets in batches for pair in zip(inputs.tolist(), targets.tolist(), strict=True)]


def own(root, **settings):
    return load_data(DataSettings(name="text", root=str(root), **{"context": 3} | settings))


def federation(data, stream="none", **partition):
    settings = PartitionSettings(**{"name": "iid", "clients": 2} | partition)
    return Federation(data, settings, StreamSettings(name=stream, task_size=6), seed=0)


@pytest.fixture
def play(tmp_path):
    return load_data(DataSettings(name="shakespeare", root=texts.play(tmp_path)["data.root"], context=10))


@pytest.fixture
def from_items(monkeypatch):
    def load(items, **settings):
        monkeypatch.setitem(sys.modules, "own_tokens", types.SimpleNamespace(load=lambda: (items, items)))
        data = load_data(DataSettings(name="own_tokens:load", tokens=True, **settings))
        inputs, labels = next(data.batches("test", 100))
        return data.tokens, sorted(zip(inputs.tolist(), labels.tolist(), strict=True))

    return load


@pytest.mark.parametrize("content", [b"abc\nba", b"abc\r\nba", b"\xef\xbb\xbfabc\nba"])
def test_every_character_but_the_first_is_a_target_once(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    data = own(tmp_path / "a.txt")
    assert data.tokens.vocabulary == 4
    assert sorted(windows(data)) == [([0, 2, 0], [2, 1, -100]), ([1, 2, 3], [2, 3, 0])]


def test_a_folder_has_a_client_for_each_file_and_no_window_spans_two(tmp_path):
    (tmp_path / "more").mkdir()
    for name, text in {"b.txt": "e\u0301" * 31, "more/a.md": "x" * 61, ".DS_Store": "hidden"}.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    clients = federation(own(tmp_path), name="natural")
    assert clients.client_names == ["b.txt", "more/a.md"]
    assert (clients.client_sizes(0) + clients.held_out_sizes("test", 0)).tolist() == [10, 20]
    first, second = clients.client_sizes(0)
    assert [clients.client_class_counts(client, 0).tolist() for client in (0, 1)] == [[0, 3 * first], [3 * second, 0]]


def test_speakers_hold_their_own_speeches(play):
    clients, alphabet = federation(play, name="natural"), np.array(sorted(set(texts.PLAY)))
    assert clients.client_names == ["Ann", "Cy", "Old Bo"]
    assert set(alphabet[clients.client_class_counts(0, 0) > 0]) == set("Ann:\nthe cat sat. ")
    assert sum(target >= 0 for _, targets in windows(play) for target in targets) == len(texts.PLAY) - 3


def test_shakespeare_is_fetched_once_into_its_folder(tmp_path, monkeypatch):
    def fetch_file(download, file, folder):
        asked.append(download.base_url + file)
        folder.mkdir()
        (folder / file).write_text(texts.PLAY)

    asked = []
    monkeypatch.setattr("fedalign.data.downloads._fetch_file", fetch_file)
    for _ in range(2):
        load_data(DataSettings(name="shakespeare", root=str(tmp_path), context=10))
    assert [url.rpartition("/data/")[2] for url in asked] == ["tinyshakespeare/input.txt"]
    assert (tmp_path / "shakespeare/input.txt").read_text() == texts.PLAY


def test_a_permuted_task_renames_the_vocabulary_on_a_fresh_sample(play):
    clients, plain = federation(play, "permuted"), {}
    for task in (0, 1):
        [(inputs, targets)] = clients.batches("test", task, 100)
        examples = clients._examples("train", task)
        [(old_inputs, old_targets)] = play.batcher.in_order(replace(examples, token_order=None), 9, None)
        real = old_targets >= 0
        renaming = set(zip(old_targets[real].tolist(), targets[real].tolist(), strict=True))
        renaming |= set(zip(old_inputs.flatten().tolist(), inputs.flatten().tolist(), strict=True))
        assert len(renaming) == len(dict(renaming)) == len(set(dict(renaming).values()))
        assert torch.equal(targets < 0, ~real) and len(inputs) == 6
        plain[task] = set(examples.rows), renaming
    assert plain[0][0] != plain[1][0] and len(plain[0][1] & plain[1][1]) < 5


def test_a_tokeniser_in_a_folder(tmp_path):
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "cat": 1, "sat": 2, "the": 3}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "words")
    (tmp_path / "a.txt").write_text("the cat sat on the cat")
    data = own(tmp_path / "a.txt", tokenizer=str(tmp_path / "words"))
    assert sorted(windows(data)) == [([0, 3, 0], [3, 1, -100]), ([3, 1, 2], [1, 2, 0])]


def test_a_factorys_sequences(from_items):
    tokens, found = from_items([([1, 0], 1), (torch.tensor([2, 2, 0]), 0)])
    assert (tokens.vocabulary, tokens.pad, found) == (4, 3, [([1, 0, 3], 1), ([2, 2, 0], 0)])
    expected = [([1, 0], [2, -100]), ([3, 4], [4, 5])]
    assert from_items([[1, 2], [3, 4, 5]])[1] == expected
    assert from_items([([1], [2]), ([3, 4], [4, 5])])[1] == expected
    assert from_items([torch.tensor([0, 1, 2]), torch.tensor([3, 4, 5])], pad_token=0)[1] == expected
    masked = [{"input_ids": [1, 2, 9], "attention_mask": [1, 1, 0]}, {"input_ids": [3, 4, 5], "labels": [3, 4, 5]}]
    assert from_items(masked)[1] == expected
    assert from_items([([1, 2], [2, 0]), ([3, 4], [4, 5])], pad_token=0)[1][0] == ([1, 2], [2, -100])


@pytest.mark.parametrize(
    ("items", "settings", "message"),
    [
        ([([0.5, 1.0], 1)], {}, "whole numbers"),
        ([([1, 2], [1])], {}, "one row of token ids"),
        ([([1, 2], 1), ([1, 2], [2, 3])], {}, "example 1 differs"),
        ([([1, 2], [-100, -100])], {}, "nothing to learn"),
        ([([1, 7], 0)], {"vocabulary": 7}, "there is a token 7"),
        ([([1, 2], 0)], {"augment": ["flip"]}, "data.augment cannot apply to text"),
    ],
)
def test_bad_sequences_are_named(from_items, items, settings, message):
    with pytest.raises(InputError, match=message):
        from_items(items, **settings)


def test_what_needs_classes_or_is_no_text_is_refused_by_name(play, tmp_path):
    with pytest.raises(InputError, match=r'partition\.name = "dirichlet" needs classes'):
        federation(play, name="dirichlet")
    with pytest.raises(InputError, match=r'stream\.name = "shuffled" needs classes'):
        federation(play, "shuffled")
    (tmp_path / "old.txt").write_bytes("café".encode("cp1252"))
    with pytest.raises(InputError, match=r"old\.txt as UTF-8"):
        own(tmp_path)
