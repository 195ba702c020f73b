"""LoRA (Hu et al., arXiv 2106.09685), through peft."""

import re

from torch import nn

from fedalign.config.training import ModelSettings
from fedalign.errors import InputError
from fedalign.extras import require
from fedalign.masks import check_layers, select_layers


def add_adapters(model: nn.Module, settings: ModelSettings, classifier: nn.Module | None) -> None:
    """Put adapters into `model`, and freeze all but them and `classifier`."""
    require("peft", "model.lora_rank")
    import peft
    from transformers.pytorch_utils import Conv1D

    modules = dict(model.named_modules())
    attention = [name for name, module in modules.items() if isinstance(module, nn.MultiheadAttention)]
    kinds = (nn.Linear, Conv1D, nn.MultiheadAttention, *[nn.Conv2d] * bool(settings.lora_layers))
    # An embedding that doubles as the output layer must stay one matrix.
    tables = {id(module.weight) for module in modules.values() if isinstance(module, nn.Embedding)}
    layers = [
        name
        for name, module in modules.items()
        if isinstance(module, kinds)
        and module is not classifier
        and name.rpartition(".")[0] not in attention
        and id(getattr(module, "weight", None)) not in tables
    ]
    check_layers(layers, settings.lora_layers, "model.lora_layers")
    if not (chosen := list(select_layers(layers, settings.lora_layers))):
        raise InputError(
            "model.lora_rank: the model has no hidden linear layer; name convolutions in model.lora_layers"
        )
    rank, is_transposed = settings.lora_rank, isinstance(modules[chosen[0]], Conv1D)
    options = {"r": rank, "lora_alpha": settings.lora_alpha or rank, "fan_in_fan_out": is_transposed}
    # As one pattern: a list would also take every layer whose name merely ends like one of them.
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules="|".join(map(re.escape, chosen)), **options), model)
    if classifier is not None:
        classifier.requires_grad_(True)
