"""Fold LoRA adapters into the layers under them, through peft. Products can be averaged, and factors cannot."""

import copy
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedalign.errors import InputError
from fedalign.models.lora.adapters import takes_adapter
from fedalign.util.extras import require

ADAPTER_CONFIG = "adapter_config.json"
_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?A\.default(?:\.weight)?")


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
        layer.base_layer.in_proj_weight.add_(layer.get_delta_weight("default"))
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
    asked = {name: rank for name, rank in targets.items() if takes_adapter(plain.get_submodule(name))}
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
            report = adapted.load_adapter(str(folder), "default", torch_device="cpu")
            merged = adapted.merge_and_unload()
    except Exception as error:
        raise InputError(f"peft cannot merge it into the model: {type(error).__name__}: {error}") from error
    if report.unexpected_keys or report.missing_keys:
        odd = [*report.unexpected_keys, *report.missing_keys][0]
        raise InputError(f"is an adapter for another model, as {odd!r} shows")
    return merged
