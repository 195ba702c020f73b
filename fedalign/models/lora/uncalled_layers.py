"""Make peft's adapters count in models that read a layer's weight and never call the layer."""

from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call

from fedalign.models.last_layers import modules_run
from fedalign.models.origin import origin_of, probe

ADAPTER = "default"


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    """peft's layers in `model`, by name."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def keep_adapters_in_use(model: nn.Module) -> None:
    """See that every pass through `model` goes through its adapters, and leaves the weights under them as they are."""
    from peft.tuners.lora.layer import MultiheadAttention

    layers, origin = adapted_layers(model), origin_of(model)
    for layer in layers.values():
        if isinstance(layer, MultiheadAttention):
            layer.__class__ = _attention()
            layer.base_layer.out_proj.__class__ = _summed(layer.base_layer.out_proj.__class__)
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            # PyTorch scores through a fused kernel that reads the bare weights, unless the layer has a hook.
            module.register_forward_pre_hook(_do_nothing)
    if origin.input_shape and not next(model.parameters()).is_meta:
        called = set(modules_run(model, probe(model)))
        for name, layer in layers.items():
            if name not in called and type(layer).__module__.startswith("peft."):
                layer.__class__ = _summed(layer.__class__)
                origin.never_called.append(name)


def _do_nothing(*_: Any) -> None: ...


@cache
def _summed(kind: Any) -> type:
    class Summed(kind):  # type: ignore[misc]
        """A layer whose `weight` includes its adapter, for code that reads that, as timm's SwinV2 does."""

        @property
        def weight(self) -> Tensor:
            plain = self.base_layer.weight
            return plain if self.merged else plain + self.get_delta_weight(ADAPTER).to(plain.dtype)

    return Summed


@cache
def _attention() -> type:
    from peft.tuners.lora.layer import MultiheadAttention

    class Attention(MultiheadAttention):  # type: ignore[misc]
        """peft adds the adapter to the frozen weights and takes it off again, and their rounding drifts."""

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            plain = self.base_layer.in_proj_weight
            summed = {"in_proj_weight": plain + self.get_delta_weight(ADAPTER).to(plain.dtype)}
            return functional_call(self.base_layer, summed, args, kwargs, tie_weights=False)

    return Attention
