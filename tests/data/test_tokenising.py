import pytest

from fedalign.config.data import DataSettings
from fedalign.data.text.tokenising import Tokeniser, tokenised, tokenised_like
from fedalign.errors import InputError
from tests import texts


def test_characters_to_classify():
    array, tokens, _ = tokenised([["ba", "c"]], DataSettings())
    assert (array[:, 0].tolist(), tokens.vocabulary, tokens.alphabet) == ([[1, 0], [2, 3]], 4, "abc")
    with pytest.warns(match="1 of 2 texts were cut to 4 tokens"):
        assert tokenised([["aaaa", "b"], ["b", "a"]], DataSettings(context=4))[0][:, 0].tolist() == [
            [0, 0, 2, 1],
            [1, 2, 0, 3],
        ]
    with pytest.raises(InputError, match="text 2 has characters that the model's alphabet lacks: 'z'"):
        tokenised_like([["a", "az"]], tokens)


@pytest.mark.parametrize(("pad", "filler"), [("[PAD]", 0), ("</s>", 12), (None, 12)])
def test_pairs_keep_their_special_tokens_and_types_and_padding_is_no_token_of_theirs(tmp_path, pad, filler):
    pytest.importorskip("transformers")
    settings = DataSettings(tokenizer=texts.save_tokeniser(tmp_path, pad=pad, types=True))
    array, tokens, _ = tokenised([["the cat", "a"], ["sat", "dog"]], settings)
    assert (array[:, 0] % tokens.vocabulary).tolist() == [[2, 4, 5, 3, 6, 3], [2, 7, 3, 8, 3, filler]]
    assert (array[:, 0] // tokens.vocabulary).tolist() == [[0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 0]]


@pytest.mark.parametrize("kind", ["ByteLevel", "Metaspace"])
def test_a_text_read_in_parts_has_the_ids_of_the_whole(tmp_path, kind):
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    text, pairs = texts.PLAY * 12, tokenizers.Tokenizer(tokenizers.models.BPE())
    # Without a split at spaces, tokens span words.
    options = {"split": False, "prepend_scheme": "first"} if kind == "Metaspace" else {}
    pairs.pre_tokenizer = getattr(tokenizers.pre_tokenizers, kind)(**options)
    pairs.train_from_iterator([text], tokenizers.trainers.BpeTrainer(vocab_size=60, show_progress=False))
    transformers.PreTrainedTokenizerFast(tokenizer_object=pairs).save_pretrained(tmp_path)
    parts = list(Tokeniser(str(tmp_path)).stream(text[at : at + 701] for at in range(0, len(text), 701)))
    assert len(parts) > 5 and [token for part in parts for token in part] == pairs.encode(text).ids
