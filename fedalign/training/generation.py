"""The objective for prompts and answers, which also has a model write its answers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedalign.data.text.answers import batch_of, pairs_of
from fedalign.data.text.prompts import PromptReader, pair_key
from fedalign.data.text.tokenising import Ids, Tokeniser, reader_of
from fedalign.data.text.tokens import Tokens
from fedalign.errors import InputError
from fedalign.neurons.watching import in_mode
from fedalign.training.objectives import Objective

_PROMPTS_AT_ONCE = 16


class Generation(Objective):
    """Cross-entropy on the tokens of the answers, for data that `tokens` describe.

    Answers are generated greedily, up to the end token or `data.answer_tokens`. A transformers model does that with
    its own `generate`, under the rest of its own generation config.
    """

    def __init__(self, tokens: Tokens) -> None:
        super().__init__()
        self.tokens = tokens
        self.written: Mapping[bytes, str] = {}
        """The data's `written_answers`. A tokeniser may lose case, line breaks or whole characters."""

    def trimmed(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return batch_of(pairs_of(inputs, labels), self.tokens, inputs.device)

    def run_for_activations(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> None:
        # Padding can be most of a batch, so each example runs alone.
        for pair in pairs_of(inputs, labels):
            prompt, answer = (torch.from_numpy(ids)[None].to(inputs.device) for ids in pair)
            if self.tokens.is_encoder_decoder:
                model(input_ids=prompt, labels=answer, use_cache=False)
            else:
                model(torch.cat([prompt, answer[:, :-1]], dim=1))

    def texts(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> tuple[list[str], list[str]]:
        """The answers that `model` generates for a batch's prompts, and the batch's own as they were written."""
        pairs, spell = pairs_of(inputs, labels), prompt_reader(self.tokens).text
        references = [self.written.get(pair_key(prompt, ids)) or spell(ids.tolist()) for prompt, ids in pairs]
        return self._generate(model, [prompt for prompt, _ in pairs]), references

    def answer(self, model: nn.Module, columns: Sequence[Sequence[str]], numbers: Sequence[int]) -> list[str]:
        """The answers that `model` generates for one or two `columns` of prompts. `numbers` name the rows in errors."""
        if broken := [name for name, weight in model.named_parameters() if not weight.isfinite().all()]:
            raise InputError(f"the model has diverged, and can give no answer: {broken[0]} is not finite")
        return self._generate(model, prompt_reader(self.tokens).prompts(columns, lambda row: f"row {numbers[row]:,}"))

    def _generate(self, model: nn.Module, prompts: Sequence[Ids]) -> list[str]:
        # Only prompts of one length share a batch, since not every model can pass over padding.
        by_length, answers = defaultdict(list), [""] * len(prompts)
        for row, ids in enumerate(prompts):
            by_length[len(ids)].append(row)
        reader, device = prompt_reader(self.tokens), next(model.parameters()).device
        generate = self._with_transformers if hasattr(model, "generation_config") else self._token_by_token
        with in_mode(model, training=False), torch.no_grad():
            for rows in by_length.values():
                for chosen in (rows[at : at + _PROMPTS_AT_ONCE] for at in range(0, len(rows), _PROMPTS_AT_ONCE)):
                    batch = torch.from_numpy(np.stack([prompts[row] for row in chosen])).long().to(device)
                    for row, generated in zip(chosen, generate(model, batch, reader.end).tolist(), strict=True):
                        answers[row] = reader.text(generated)
        return answers

    def _with_transformers(self, model: Any, prompts: Tensor, end: int) -> Tensor:
        generated = model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            num_beams=1,
            max_length=None,
            max_new_tokens=self.tokens.longest_answer,
            eos_token_id=end_tokens(model, end),
            pad_token_id=end,
            use_cache=True,
        )
        # A decoder's output begins with its start token.
        return generated[:, 1 if self.tokens.is_encoder_decoder else prompts.shape[1] :]

    def _token_by_token(self, model: nn.Module, prompts: Tensor, end: int) -> Tensor:
        ids, start = prompts, prompts.shape[1]
        for _ in range(self.tokens.longest_answer or 0):
            ids = torch.cat([ids, self.logits(model(ids))[:, -1, : self.tokens.vocabulary].argmax(1, keepdim=True)], 1)
            if (ids[:, start:] == end).any(1).all():
                break
        return ids[:, start:]


def end_tokens(model: Any, end: int) -> list[int]:
    """The ids at which a transformers `model` stops generating: the `end` of an answer, and any of its own."""
    own = model.generation_config.eos_token_id
    return list(dict.fromkeys([end, *([] if own is None else [own] if isinstance(own, int) else own)]))


@lru_cache(1)
def prompt_reader(tokens: Tokens) -> PromptReader:
    """The reader of the prompts and answers that `tokens` describe."""
    tokeniser = reader_of(tokens)
    assert isinstance(tokeniser, Tokeniser)
    return PromptReader(tokeniser, tokens)
