"""Hand a model its tokens as it expects them: with a mask, token types, and its own padding on its own side."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedalign.data.text.tokens import Tokens
from fedalign.models.generation import prepare_for_answers
from fedalign.models.libraries import is_transformers
from fedalign.models.origin import attach_origin, probe
from fedalign.neurons.permuting import same_outputs
from fedalign.neurons.watching import in_mode

_PROBE_LENGTH = 16


@dataclass
class Unpack:
    """A forward pre-hook that turns one of our batches into the arguments that the model `takes`.

    A call by keyword, as transformers itself makes, is left alone.
    """

    tokens: Tokens
    takes: frozenset[str]
    filler: int | None = None
    """The model's own id for padding."""
    pads_left: bool = False

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if len(args) != 1 or kwargs:
            return args, kwargs
        ids, tokens, more = args[0], self.tokens, {}
        if self.pads_left:
            places = torch.arange(ids.shape[1], device=ids.device) - (ids == tokens.pad).sum(1, keepdim=True)
            ids = ids.gather(1, places % ids.shape[1])
        if tokens.segments:
            ids, more["token_type_ids"] = ids % tokens.vocabulary, ids // tokens.vocabulary
        if tokens.pad is not None:
            more["attention_mask"] = (ids != tokens.pad).long()
            ids = ids if self.filler in (None, tokens.pad) else ids.masked_fill(ids == tokens.pad, self.filler)
        return (ids,), {name: value for name, value in more.items() if name in self.takes}


def unpack_for(model: nn.Module, tokens: Tokens, *, is_causal: bool) -> Unpack | None:
    """Register the `Unpack` hook on `model`, if it needs that. A causal model needs no mask for padding at the end."""
    if tokens.prompt_format:
        prepare_for_answers(model, tokens)
        return None
    takes = set() if isinstance(model, torch.jit.ScriptModule) else set(inspect.signature(model.forward).parameters)
    hook = Unpack(tokens, frozenset(takes - {"attention_mask"} if is_causal else takes))
    if is_transformers(model) and not tokens.has_targets:
        hook.filler = _own_padding(model, tokens)
    if not tokens.segments and (tokens.pad is None or "attention_mask" not in hook.takes):
        return None
    model.register_forward_pre_hook(hook, with_kwargs=True)
    return hook


def settle_padding(model: Any, hook: Unpack) -> None:
    """Pad so that a Hugging Face classifier gives a padded text the logits of that text alone."""
    pad, config, text = hook.tokens.pad, model.config.get_text_config(), probe(model)[:1, -_PROBE_LENGTH:]
    if pad is None or text.shape[1] < 4:
        return

    def logits(ids: Tensor) -> Tensor:
        with torch.no_grad(), in_mode(model, training=False):
            return model(ids).logits

    if (
        hook.tokens.own_pad in (None, pad)
        and hook.filler != pad
        and pad < _embedding_rows(model)
        and attach_origin(model).end is None
    ):
        # A decoder passes over its own padding id at the end of a text, and in this data that id can be a word.
        ending = text.index_fill(1, torch.tensor([text.shape[1] - 1]), hook.filler or 0)
        before, config.pad_token_id = logits(ending), pad
        if not same_outputs(before, logits(ending)):
            hook.filler = pad
        config.pad_token_id = hook.filler
    short = text[:, 2:]
    alone, padded = logits(short), nn.functional.pad(short, (0, 2), value=pad)
    if not same_outputs(alone, logits(padded)):
        hook.pads_left = True
        if not same_outputs(alone, logits(padded)):
            hook.pads_left, attach_origin(model).reads_padding = False, True
    attach_origin(model).pads_left = hook.pads_left


def _own_padding(model: Any, tokens: Tokens) -> int | None:
    """Choose the model's padding id, and put it in its config: a decoder finds the end of each text by that id."""
    config = model.config.get_text_config()
    ids = [getattr(config, "pad_token_id", None)]
    if tokens.pad is not None:
        ids += [tokens.own_pad, tokens.pad, getattr(config, "eos_token_id", None), 0]
    filler = next((one for one in ids if isinstance(one, int) and 0 <= one < _embedding_rows(model)), None)
    config.pad_token_id = -1 if filler is None else filler
    return filler


def _embedding_rows(model: Any) -> float:
    """How many ids the model has embeddings for. A model that hashes characters takes any id."""
    return getattr(model.config.get_text_config(), "vocab_size", float("inf"))
