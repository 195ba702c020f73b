"""LoRA (Hu et al., arXiv 2106.09685), through peft."""

import re
from collections.abc import Collection
from typing import Any

from torch import nn

from fedalign.config.model import ModelSettings
from fedalign.errors import InputError
from fedalign.masks import check_layers, select_layers
from fedalign.models.lora.uncalled_layers import keep_adapters_in_use
from fedalign.models.transformers_support import is_transformers
from fedalign.util.extras import require

_ALL_LINEAR = "all-linear"


def add_adapters(
    model: nn.Module,
    settings: ModelSettings,
    classifier: nn.Module | None,
    *,
    trained: Collection[str] = (),
    layers: Collection[str] = (),
) -> None:
    """Put adapters into `model`, and freeze all but them, `classifier` and the parameters named in `trained`.

    The adapters go on `layers` if any are given, and otherwise on the layers that `settings` choose.
    """
    require("peft", "model.lora_rank")
    import peft
    from transformers.pytorch_utils import Conv1D

    whole = [*map(model.get_parameter, trained), *(classifier.parameters() if classifier else ())]
    chosen = [name for name, _ in model.named_modules() if name in layers]
    chosen = chosen or _chosen_layers(model, settings.lora_layers, {id(weight) for weight in whole})
    adapted = {id(weight) for name in chosen for weight in model.get_submodule(name).parameters()}
    whole = [weight for weight in whole if not layers or id(weight) not in adapted]
    rank, is_transposed = settings.lora_rank, isinstance(model.get_submodule(chosen[0]), Conv1D)
    options = {"r": rank, "lora_alpha": settings.lora_alpha or rank, "fan_in_fan_out": is_transposed}
    try:
        # As one pattern: a list would also take every layer whose name merely ends like one of them.
        config = peft.LoraConfig(target_modules="|".join(map(re.escape, chosen)), **options)
        peft.inject_adapter_in_model(config, model)
    except ValueError as error:
        raise InputError(f"model.lora_layers: peft refuses these layers; name others. {error}") from error
    for weight in whole:
        weight.requires_grad_(True)
    keep_adapters_in_use(model)


def _chosen_layers(model: Any, patterns: list[str], whole: set[int]) -> list[str]:
    """The layers that get adapters. Those with a weight in `whole` train as they are."""
    from transformers.pytorch_utils import Conv1D

    modules = dict(model.named_modules())
    attention = [name for name, module in modules.items() if isinstance(module, nn.MultiheadAttention)]
    uses = [id(weight) for _, weight in model.named_parameters(remove_duplicate=False)]
    tables = {id(module.weight) for module in modules.values() if isinstance(module, nn.Embedding)}
    # An embedding that doubles as the output layer must stay one matrix.
    tied = {weight for weight in tables if uses.count(weight) > 1}

    def of_kind(*kinds: type) -> list[str]:
        return [
            name
            for name, module in modules.items()
            if isinstance(module, kinds)
            and name.rpartition(".")[0] not in attention
            and id(getattr(module, "weight", getattr(module, "in_proj_weight", None))) not in whole | tied
        ]

    linear = (nn.Linear, Conv1D, nn.MultiheadAttention)
    output = model.get_output_embeddings() if is_transformers(model) else None
    hidden = [name for name in of_kind(*linear) if modules[name] is not output]
    inside, named = of_kind(*linear, nn.Conv2d), of_kind(*linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding)
    chosen = set() if patterns else set(hidden)
    for pattern in patterns:
        found = hidden if pattern == _ALL_LINEAR else select_layers(inside, [pattern])
        # As in peft, a name also stands for every layer whose own ends in it.
        found = found + [name for name in named if f".{name}".endswith(f".{pattern}")]
        if not found and any(f".{name}".endswith(f".{pattern}") for name in modules):
            raise InputError(
                f"model.lora_layers: {pattern!r} can take no adapter: it trains whole as the head, is tied to an "
                "embedding, or is no linear, convolution or embedding layer"
            )
        check_layers(inside, [pattern] * (not found), "model.lora_layers")
        chosen |= set(found)
    if not chosen:
        raise InputError(
            "model.lora_rank: the model has no hidden linear layer; name convolutions in model.lora_layers"
        )
    return [name for name in modules if name in chosen]
