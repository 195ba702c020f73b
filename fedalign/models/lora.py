"""LoRA (Hu et al., arXiv 2106.09685), through peft: add adapters to a model, and fold them into its layers."""

import copy
import re
import warnings
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fedalign.config.model import ModelSettings
from fedalign.errors import InputError
from fedalign.masks import check_layers, select_layers
from fedalign.models.head import modules_run
from fedalign.models.libraries import is_transformers
from fedalign.models.origin import origin_of, probe
from fedalign.util.imports import require

_ALL_LINEAR = "all-linear"
ADAPTER = "default"
ADAPTER_CONFIG = "adapter_config.json"
_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?A\.default(?:\.weight)?")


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
    chosen = [name for name, module in model.named_modules() if name in layers and _takes_adapter(module)]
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


def _takes_adapter(module: nn.Module) -> bool:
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


def adapter_ranks(state: Mapping[str, Tensor]) -> dict[str, int]:
    """The layers that have an adapter in `state`, with its rank."""
    return {match[1]: len(tensor) for name, tensor in state.items() if (match := _FACTOR.fullmatch(name))}


def without_adapters(model: nn.Module, *, merge: bool = False) -> nn.Module:
    """A copy of `model` whose adapters are dropped, or with `merge` added to the layers under them."""
    return unloaded(copy.deepcopy(model), merge=merge)


@torch.no_grad()
def unloaded(model: nn.Module, *, merge: bool) -> nn.Module:
    """Drop the adapters of `model` in place, or with `merge` add them to the layers under them."""
    for name, child in list(model.named_children()):
        layer: Any = child
        # The adapters on fused experts come as one wrapper inside another.
        while hasattr(layer, "lora_A"):
            layer = _merged(layer) if merge else layer.base_layer
        if layer is not child:
            setattr(model, name, layer)
        unloaded(layer, merge=merge)
    return model


def _merged(layer: Any) -> nn.Module:
    if isinstance(layer.base_layer, nn.MultiheadAttention):
        layer.base_layer.in_proj_weight.add_(layer.get_delta_weight(ADAPTER))
    else:
        layer.merge()
    return layer.base_layer


def adapted_like(model: nn.Module, saved: Mapping[str, Tensor], scale: float) -> nn.Module:
    """A copy of `model` with the adapters that `saved` has, in place of its own. `scale` is alpha over their rank."""
    require("peft", "a checkpoint with LoRA adapters")
    import peft

    plain, ranks = without_adapters(model), adapter_ranks(saved)
    layers = [name for name, _ in plain.named_modules() if name]
    # A wrapper may have put a prefix before the names, and attention brings its own output layer's adapter.
    targets = {
        max((name for name in layers if f".{saved}".endswith(f".{name}")), key=len, default=""): rank
        for saved, rank in ranks.items()
        if ".base_layer" not in saved
    }
    asked = {name: rank for name, rank in targets.items() if _takes_adapter(plain.get_submodule(name))}
    if "" in targets or len(set(asked.values())) != 1:
        raise InputError("has LoRA adapters on layers that the model lacks, or of several ranks")
    rank, pattern = min(asked.values()), "|".join(map(re.escape, asked))
    with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=scale * rank, target_modules=pattern), plain)
    return plain


def with_peft_folder(plain: nn.Module, folder: Path) -> nn.Module:
    """`plain`, which is used up, with the adapter and the head that peft saved in `folder` merged into it."""
    require("peft", f"the adapter in {folder}")
    import peft

    try:
        with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
            adapted = peft.PeftModel.from_pretrained(plain, folder, torch_device="cpu")
            # Only this call tells what did not fit.
            report = adapted.load_adapter(str(folder), ADAPTER, torch_device="cpu")
            merged = adapted.merge_and_unload()
    except Exception as error:
        raise InputError(f"peft cannot merge it into the model: {type(error).__name__}: {error}") from error
    if report.unexpected_keys or report.missing_keys:
        odd = [*report.unexpected_keys, *report.missing_keys][0]
        raise InputError(f"is an adapter for another model, as {odd!r} shows")
    return merged
