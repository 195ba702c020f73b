"""Make a language model ready for batches of prompts and answers."""

from typing import Any

from torch import nn

from fedalign.data.text.tokens import Tokens
from fedalign.errors import InputError
from fedalign.models.libraries import is_transformers
from fedalign.models.origin import attach_origin
from fedalign.models.pretrained import longest_text
from fedalign.training import Objective
from fedalign.training.generation import Generation

_PROBE_LENGTH = 8


def prepare_for_answers(model: Any, tokens: Tokens) -> None:
    """Give `model` its objective, and refuse it if it cannot take the prompts and answers that `tokens` describe."""
    if isinstance(own := getattr(model, "objective", None), Objective) and type(own) is not Generation:
        raise InputError(
            f'data.task = "generation" has its own objective, so the model\'s {type(own).__name__} cannot apply'
        )
    model.objective = Generation(tokens)
    has_encoder = is_transformers(model) and model.config.is_encoder_decoder
    if has_encoder != tokens.is_encoder_decoder:
        needs = 'needs "encoder-decoder"' if has_encoder else "is no encoder-decoder of transformers"
        raise InputError(f'data.prompt_format is "{tokens.prompt_format}", but the model {needs}')
    if not is_transformers(model):
        return
    assert tokens.longest and tokens.longest_answer
    lengths, positions = (tokens.longest, tokens.longest_answer), longest_text(model.config)
    if (needed := max(lengths) if has_encoder else sum(lengths)) > positions:
        raise InputError(
            f"data.context = {lengths[0]:,} and data.answer_tokens = {lengths[1]:,} need {needed:,} positions, and the "
            f"model has {positions:,}; lower them"
        )
    # The longest rows are now known to fit, and would make every check of a large model slow.
    length = min(_PROBE_LENGTH, *lengths)
    attach_origin(model).probe_shape = (2, length) if has_encoder else (length,)
    if has_encoder:
        model.register_forward_pre_hook(_SplitPairs(tokens.longest), with_kwargs=True)


class _SplitPairs:
    """A forward pre-hook that hands an encoder-decoder a batch's prompts, of at most `longest` tokens, and answers.

    The answers go in as `labels`, from which each model makes its decoder's inputs in its own way. A call by keyword,
    as `generate` makes, is left alone.
    """

    def __init__(self, longest: int) -> None:
        self._longest = longest

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if len(args) != 1 or kwargs:
            return args, kwargs
        return (), pair_arguments(args[0], self._longest)


def pair_arguments(inputs: Any, longest: int | None = None) -> dict[str, Any]:
    """The keyword arguments of a transformers encoder-decoder for a batch's `inputs`."""
    prompts, answers = inputs[:, :-1].flatten(1)[:, :longest], inputs[:, -1].contiguous()
    mask = (prompts >= 0).long()
    return {"input_ids": prompts.clamp(min=0), "attention_mask": mask, "labels": answers, "use_cache": False}
