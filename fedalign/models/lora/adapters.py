"""Add LoRA adapters (Hu et al., arXiv 2106.09685) to a model, through peft, and see that they take effect."""

import re
from collections.abc import Collection
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call

from fedalign.config.model import ModelSettings
from fedalign.errors import InputError
from fedalign.masks import check_layers, select_layers
from fedalign.models.last_layers import modules_run
from fedalign.models.libraries import is_transformers
from fedalign.models.origin import origin_of, probe
from fedalign.util.extras import require

_ALL_LINEAR = "all-linear"
ADAPTER = "default"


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
    chosen = [name for name, module in model.named_modules() if name in layers and takes_adapter(module)]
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
    _keep_adapters_in_use(model)


def takes_adapter(module: nn.Module) -> bool:
    """Whether peft can be asked for an adapter on `module`. It adapts fused experts too, but only unasked."""
    from transformers.pytorch_utils import Conv1D

    return isinstance(module, nn.Linear | Conv1D | nn.MultiheadAttention | nn.modules.conv._ConvNd | nn.Embedding)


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
        if not found:
            check_layers(inside, [pattern], "model.lora_layers")
        chosen |= set(found)
    if not chosen:
        raise InputError(
            "model.lora_rank: the model has no hidden linear layer; name convolutions in model.lora_layers"
        )
    return [name for name in modules if name in chosen]


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    """peft's layers in `model`, by name."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def _keep_adapters_in_use(model: nn.Module) -> None:
    """See that every pass through `model` goes through its adapters, and leaves the weights under them as they are."""
    from peft.tuners.lora.layer import MultiheadAttention

    layers, origin = adapted_layers(model), origin_of(model)
    for layer in layers.values():
        if isinstance(layer, MultiheadAttention):
            layer.__class__ = _exact_attention()
            layer.base_layer.out_proj.__class__ = _with_summed_weight(layer.base_layer.out_proj.__class__)
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            # PyTorch scores through a fused kernel that reads the bare weights, unless the layer has a hook.
            module.register_forward_pre_hook(_do_nothing)
    if origin.input_shape and not next(model.parameters()).is_meta:
        called = set(modules_run(model, probe(model)))
        for name, layer in layers.items():
            if name not in called and type(layer).__module__.startswith("peft."):
                layer.__class__ = _with_summed_weight(layer.__class__)
                origin.never_called.append(name)


def _do_nothing(*_: Any) -> None: ...


@cache
def _with_summed_weight(kind: Any) -> type:
    class Summed(kind):  # type: ignore[misc]
        """A layer whose `weight` includes its adapter, for code that reads that, as timm's SwinV2 does."""

        @property
        def weight(self) -> Tensor:
            plain = self.base_layer.weight
            return plain if self.merged else plain + self.get_delta_weight(ADAPTER).to(plain.dtype)

    return Summed


@cache
def _exact_attention() -> type:
    from peft.tuners.lora.layer import MultiheadAttention

    class Attention(MultiheadAttention):  # type: ignore[misc]
        """Leaves the frozen weights alone. peft adds the adapter to them and takes it off, so their rounding drifts."""

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            plain = self.base_layer.in_proj_weight
            summed = {"in_proj_weight": plain + self.get_delta_weight(ADAPTER).to(plain.dtype)}
            return functional_call(self.base_layer, summed, args, kwargs, tie_weights=False)

    return Attention
