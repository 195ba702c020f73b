"""Turn prompts and answers into token ids, as a model expects them, and generated ids back into text."""

import hashlib
import re
import warnings
from bisect import bisect_right
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np

from fedalign.config.data import DataSettings
from fedalign.data.batching import IGNORED
from fedalign.data.limits import check_memory
from fedalign.data.text.tokenising import Ids, Tokeniser, composed
from fedalign.data.text.tokens import Tokens, digest_of, id_type
from fedalign.errors import InputError

PROMPT_TOKENS, ANSWER_TOKENS = 512, 256
"""What `data.context` and `data.answer_tokens` are when they are unset, and the model has room."""
_TODAY, _FIXED_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""), datetime(2025, 1, 1)
_MARKER = "fedalign"
_USE_PLAIN = 'set data.prompt_format = "plain" to do without it'

Place = Callable[[int], str]
"""Names a row, given its index, for a message."""


class PromptReader:
    """Reads prompts and answers with a `tokeniser`, in the format and within the lengths that `tokens` give.

    An answer's ids run up to and including `end`, the token at which generation stops. In a chat template that is the
    special token that closes the assistant's turn. What a template puts after it is never generated, and is left out.
    A template that states today's date is given 1 January 2025, so that a run repeats on any day.
    """

    def __init__(self, tokeniser: Tokeniser, tokens: Tokens) -> None:
        assert tokens.longest and tokens.longest_answer
        self._tokeniser, self._library, self._format = tokeniser, tokeniser.library, tokens.prompt_format
        self._longest, self._longest_answer = tokens.longest, tokens.longest_answer
        self.end: int = self._end_token()
        if (fewest := len(self._prompt("a"))) > self._longest:
            raise InputError(
                f"data.context = {self._longest} leaves no room for a prompt, since the shortest has {fewest} tokens "
                "with its template"
            )

    def prompts(self, columns: Sequence[Sequence[str]], place: Place) -> list[Ids]:
        """The ids of each row's prompt. A second of the `columns`, where filled, follows after a blank line."""
        return [ids for _, ids in self._fitted_prompts(columns, place)]

    def pairs(
        self, columns: Sequence[Sequence[str]], answers: Sequence[str], place: Place
    ) -> tuple[list[Ids], list[Ids]]:
        """The ids of each row's prompt, as in `prompts`, and of its answer. An answer is never cut."""
        prompts, rows = self._fitted_prompts(columns, place), []
        for row, ((text, prompt), answer) in enumerate(zip(prompts, composed(answers), strict=True)):
            if (spelled := self._library.convert_ids_to_tokens(self.end)) in answer:
                raise InputError(f"{place(row)}: the answer holds {spelled}, which would end it early; take that out")
            ids = self._answer(text, prompt.tolist(), answer)
            ids = ids if self.end in ids else [*ids, self.end]
            rows.append(self._tokeniser.checked(ids, place(row)).astype(prompt.dtype))
        if long := [row for row, ids in enumerate(rows) if len(ids) > self._longest_answer]:
            raise InputError(
                f"{place(long[0])}: the answer has {len(rows[long[0]]):,} tokens, and data.answer_tokens is "
                f"{self._longest_answer:,}. An answer is never cut: raise that to {max(map(len, rows)):,}, or remove "
                f"the {len(long):,} such row(s)"
            )
        if spaced := [row for row, answer in enumerate(answers) if answer.startswith(" ")]:
            warnings.warn(
                f"{place(spaced[0])}: the answer begins with a space, which the model will learn to write, as in "
                f"{len(spaced):,} answer(s) in all",
                stacklevel=1,
            )
        unknown = self._library.unk_token_id
        if unknown not in (None, self.end) and (lossy := [row for row, ids in enumerate(rows) if unknown in ids]):
            warnings.warn(
                f"{place(lossy[0])}: the tokeniser has no token for part of the answer, so the model cannot learn to "
                f"write {len(lossy):,} such answer(s) in full",
                stacklevel=1,
            )
        return [ids for _, ids in prompts], rows

    def text(self, ids: list[int]) -> str:
        """The text of an answer's `ids`, up to its end and without special tokens."""
        return self._library.decode(ids[: ids.index(self.end)] if self.end in ids else ids, skip_special_tokens=True)

    def _fitted_prompts(self, columns: Sequence[Sequence[str]], place: Place) -> list[tuple[str, Ids]]:
        """The text and the ids of each prompt. A long prompt loses the end of its text, and keeps its template."""
        prompts, shortened, kind = [], 0, id_type(self._tokeniser.size)
        for row, parts in enumerate(zip(*columns, strict=True)):
            text = "\n\n".join(part for part in composed(parts) if part.strip())
            if len(ids := self._prompt(text)) > self._longest:
                text, ids = self._shortened(text)
                shortened += 1
            if not ids:
                raise InputError(f"{place(row)}: the prompt has no tokens")
            prompts.append((text, self._tokeniser.checked(ids, place(row)).astype(kind)))
        if shortened:
            warnings.warn(
                f"{shortened:,} of {len(prompts):,} prompts were cut to {self._longest:,} tokens (data.context)",
                stacklevel=1,
            )
        return prompts

    def _shortened(self, text: str) -> tuple[str, list[int]]:
        if self._format == "encoder-decoder":
            return text, self._library(text, truncation=True, max_length=self._longest)["input_ids"]
        text = text[: bisect_right(range(1, len(text)), self._longest, key=lambda end: len(self._prompt(text[:end])))]
        return text, self._prompt(text)

    def _prompt(self, text: str) -> list[int]:
        if self._format == "chat":
            return self._chat(text)
        if self._format == "plain":
            return [*self._tokeniser.opening, *self._tokeniser.plain(f"{text}\n")]
        return self._library(text, verbose=False)["input_ids"]

    def _answer(self, prompt: str, prompt_ids: list[int], answer: str) -> list[int]:
        if self._format == "plain":
            return self._tokeniser.plain(answer)
        if self._format == "encoder-decoder":
            return self._library(text_target=answer, verbose=False)["input_ids"]
        whole = self._chat(prompt, answer)
        ids = whole[len(prompt_ids) :]
        if whole[: len(prompt_ids)] != prompt_ids:
            # A token spans both, but the model will be given the prompt's own tokens when it generates.
            opening, text = self._chat(prompt, tokenize=False), self._chat(prompt, answer, tokenize=False)
            if not text.startswith(opening):
                raise InputError(
                    "the tokeniser's chat template writes a prompt in one way before an answer and in another way "
                    f"alone, so what the model learns would not be what it is asked; {_USE_PLAIN}"
                )
            ids = self._tokeniser.plain(text.removeprefix(opening))
        return ids[: len(ids) - ids[::-1].index(self.end)] if self.end in ids else ids

    def _chat(self, prompt: str, answer: str | None = None, *, tokenize: bool = True) -> Any:
        """The template's ids, or text, for the user's `prompt`, with the assistant's `answer` or ready for one."""
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        try:
            return self._library.apply_chat_template(
                turns[:1] if answer is None else turns,
                chat_template=self._template,
                add_generation_prompt=answer is None,
                tokenize=tokenize,
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
            )
        except Exception as error:
            raise InputError(f"the tokeniser's chat template fails: {error}; {_USE_PLAIN}") from error

    @cached_property
    def _template(self) -> str:
        return _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), self._library.get_chat_template())

    def _end_token(self) -> int:
        ends = [self._library.eos_token_id, *self._tokeniser.closing]
        if self._format == "chat":
            if not self._library.chat_template:
                raise InputError(f'data.prompt_format = "chat", but the tokeniser has no chat template; {_USE_PLAIN}')
            _, found, closing = self._chat("a", _MARKER, tokenize=False).rpartition(_MARKER)
            if not found:
                raise InputError(f"the tokeniser's chat template leaves the assistant's answer out; {_USE_PLAIN}")
            added = {token for token, entry in self._library.added_tokens_decoder.items() if entry.content.strip()}
            added -= {self._library.unk_token_id} - {self._library.eos_token_id}
            ends = [*(token for token in self._tokeniser.plain(closing) if token in added), *ends]
        if (end := next((token for token in ends if token is not None), None)) is None:
            raise InputError("data.tokenizer has no token that ends a text, so an answer could never end")
        return end


def pair_key(prompt: Ids, answer: Ids) -> bytes:
    """What identifies a row in any batch, from its ids."""
    return hashlib.blake2b(np.concatenate([prompt, answer], dtype="<i8").tobytes(), digest_size=16).digest()


def tokenised_answers(
    columns: Sequence[Sequence[str]], answers: Sequence[str], place: Place, settings: DataSettings
) -> tuple[Ids, Tokens, str, dict[bytes, str]]:
    """Tokenise a table of prompts and answers. The first three arguments are those of `PromptReader.pairs`.

    Returns:
        An array of (rows, 2, length) with each row's prompt and answer, filled out with `IGNORED`; what its ids mean;
        a digest of the table; and, by `pair_key`, each answer that its ids do not spell as it was written.
    """
    if not settings.tokenizer:
        raise InputError('data.task = "generation" needs data.tokenizer, or a pretrained model that brings its own')
    tokeniser = Tokeniser(settings.tokenizer, settings.vocabulary)
    tokens = Tokens(
        tokeniser.size,
        has_targets=True,
        longest=settings.context or PROMPT_TOKENS,
        longest_answer=settings.answer_tokens or ANSWER_TOKENS,
        prompt_format=settings.prompt_format or ("chat" if tokeniser.library.chat_template else "plain"),
        **tokeniser.described,
    )
    reader = PromptReader(tokeniser, tokens)
    planes = reader.pairs(columns, answers, place)
    texts = zip(*planes, composed(answers), strict=True)
    written = {pair_key(prompt, ids): text for prompt, ids, text in texts if reader.text(ids.tolist()) != text}
    length, kind = max(len(ids) for plane in planes for ids in plane), id_type(tokeniser.size)
    check_memory(2 * len(answers) * length * kind.itemsize, f"a table of {len(answers):,} rows of {length:,} tokens")
    array = np.full((len(answers), 2, length), IGNORED, kind)
    for plane, rows in enumerate(planes):
        for row, ids in zip(array, rows, strict=True):
            row[plane, : len(ids)] = ids
    spelling = [np.frombuffer(repr(list(written.values())).encode(), np.uint8)] if written else []
    return array, tokens, digest_of(array, tokeniser.points, *spelling), written
