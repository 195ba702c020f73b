"""Settings for the model."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from fedalign.config.base import PATH, Float, Int, OneOf, Section, as_list, used_if_set, used_with

MODELS = ("cnn", "mlp", "lenet", "resnet20", "resnet18", "vgg11")
SEQUENCE_MODELS = ("vit", "gpt", "lstm")
BUILT_IN_MODELS = (*MODELS, *SEQUENCE_MODELS)
HUBS = ("timm", "huggingface")
NORMS = ("none", "batch", "group", "layer")
ACTIVATIONS = ("relu", "leaky-relu", "tanh", "identity", "crelu")

Patterns = Annotated[list[str], BeforeValidator(as_list)]

_BUILT_IN = used_with("name", *BUILT_IN_MODELS)
_DEEP = used_with("name", "mlp", "resnet20", "resnet18", *SEQUENCE_MODELS)
_WITH_LORA = used_if_set("lora_rank", swappable=True)


class ModelSettings(Section):
    name: Annotated[str, OneOf((*BUILT_IN_MODELS, *HUBS), importable=True)] = "cnn"
    """The architecture. A factory is called with whichever of `num_classes` and `input_shape` it accepts, and for
    text of `vocabulary` and `pad_token`."""
    pretrained: Annotated[str | None, used_with("name", *HUBS)] = None
    """For `timm` and `huggingface`: the model's name, such as `resnet18.a1_in1k`, or a folder."""
    width: Annotated[Int | None, _BUILT_IN] = Field(None, ge=1, le=65_536)
    """Units in the first layer; the other layers scale with it. Unset: the model's standard width."""
    depth: Annotated[Int | None, _DEEP] = Field(None, ge=1, le=1_000)
    """Layers of `mlp`, `gpt` and `lstm` (unset: 2) or of `vit` (4), or blocks per stage of a ResNet."""
    heads: Annotated[Int | None, used_with("name", "vit", "gpt")] = Field(None, ge=1)
    """Attention heads of `gpt` and `vit`. Unset: 4."""
    mlp_ratio: Annotated[Int | None, used_with("name", "vit", "gpt")] = Field(None, ge=1, le=64)
    """Their MLP's units, as a multiple of the width. Unset: 4."""
    patch: Annotated[Int | None, used_with("name", "vit")] = Field(None, ge=1)
    """The side of `vit`'s patches. Unset: about an eighth of the image's."""
    norm: Annotated[Annotated[str, OneOf(NORMS)] | None, used_with("name", *MODELS)] = None
    """Normalisation. Unset: `batch` for the ResNets and VGG, else `none`."""
    activation: Annotated[str, OneOf(ACTIVATIONS), used_with("name", *MODELS, "vit", "gpt")] = "relu"
    """The non-linearity."""
    dropout: Annotated[Float, _BUILT_IN] = Field(0.0, ge=0, lt=1)
    """Dropout after each hidden dense layer, or before the classifier where there is none."""
    init: str | None = None
    """A checkpoint, run folder or peft adapter to start from."""
    new_head: Annotated[bool, used_if_set("init")] = False
    """Take all but the head from `init`, which may then have been trained for other classes."""
    args: Annotated[dict[str, Any], used_with("name", *HUBS, PATH)] = {}
    """Further keyword arguments for a factory, or for the library that loads `pretrained`."""
    lora_rank: Int | None = Field(None, ge=1, le=4_096)
    """Train only LoRA adapters of this rank, and the head. Needs the `lora` extra. Unset: train everything."""
    lora_alpha: Annotated[Float | None, _WITH_LORA] = Field(None, gt=0)
    """An adapter's output is scaled by this over the rank. Unset: the rank."""
    lora_layers: Annotated[Patterns, _WITH_LORA] = []
    """The layers that get adapters: by name, by the end of the name as in peft, or by `*` pattern. Empty: every hidden
    linear layer."""

    @property
    def lora_scale(self) -> float | None:
        """What an adapter's output is multiplied by; None without adapters."""
        return (self.lora_alpha or self.lora_rank) / self.lora_rank if self.lora_rank else None
