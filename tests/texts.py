"""Small texts and token data sets, and runs on them."""

import torch
from torch.utils.data import TensorDataset

from tests import toys

PLAY = "".join(
    f"{speaker}:\n{line * (2 + turn % 3)}\n\n"
    for turn in range(6)
    for speaker, line in (("Ann", "the cat sat. "), ("Old Bo", "a dog ran, "), ("Cy", "we three sing! "))
)
GPT = {"model.name": "gpt", "model.width": 8, "model.heads": 2, "model.depth": 1, "client.optimizer": "adam"}
GPT |= {"client.lr": 0.02, "partition.name": "iid", "partition.clients": 3}


def play(folder):
    """Settings for a small GPT on `PLAY`, which is written into `folder`."""
    (folder / "input.txt").write_text(PLAY)
    return GPT | {"data.name": "shakespeare", "data.root": str(folder / "input.txt"), "data.context": 10}


def run(folder, name, *changes, resume=False):
    return toys.run(folder / name, play(folder), *changes, resume=resume)


def ragged():
    """Sequences of 2 to 6 tokens, whose class is whether they are of the tokens under 3."""
    generator = torch.Generator().manual_seed(0)

    def split(count):
        return [(torch.randint(3, (2 + at % 5,), generator=generator) + 3 * (at % 2), at % 2) for at in range(count)]

    return split(60), split(20)


def counting():
    """Each token is the last plus one, modulo 7."""
    rows = (torch.arange(48)[:, None] + torch.arange(7)) % 7
    return TensorDataset(rows[:, :-1], rows[:, 1:]), TensorDataset(rows[:14, :-1], rows[:14, 1:])


WORDS = ["[PAD]", "[UNK]", "<s>", "</s>", "the", "cat", "sat", "a", "dog", "ran", "on", "mat"]


def save_tokeniser(folder, *, pad="[PAD]", single="<s> $A </s>", types=False, **options):
    """A tokeniser of `WORDS`, which puts special tokens around a text as in `single`."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        single, f"{single} $B:1 </s>:1", [("<s>", 2), ("</s>", 3)]
    )
    names = ["input_ids", *["token_type_ids"] * types, "attention_mask"]
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token=pad, bos_token="<s>", eos_token="</s>", model_input_names=names, **options
    )
    made.save_pretrained(folder)
    return str(folder)
