"""What is known of a model from how it was built, kept on the model itself."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fedalign.data.text.tokens import Tokens

_ATTRIBUTE = "_fedalign_origin"


@dataclass
class Origin:
    """How `build_model` made a model. Every field is empty for a model from elsewhere.

    Attributes:
        head: The modules that the model's library adds to its body for the task.
        fresh: The parameters that were drawn at random, where others were loaded.
        missing: Those of `fresh` that belong to the body of a pretrained model, whose files should have held them.
        is_random: Under LoRA: no weights were loaded at all.
        labels: The names that the library has for the logits of a head that it loaded, in its own order.
        classes: What the logits stand for in the run, if their names are known.
        task: The run's `data.task`.
        input_shape, ids: One input's shape and, for text, some ids that the model accepts.
        probe_shape: The shape of a made-up input, if it is not `input_shape`.
        end: The id that the model needs at the end of a sequence, if any.
        tokens: For text, the data's `Tokens`.
        is_alphabet_given: The config states the alphabet, which was not merely taken from the text.
        lora_scale: LoRA's alpha over its rank, in the config.
        never_called: The layers with adapters whose weights the model reads for itself.
        pads_left: The model needs its padding before a text.
        reads_padding: The model's logits depend on its padding, whatever it is told.
    """

    head: list[str] = field(default_factory=list)
    fresh: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    is_random: bool = False
    labels: list[str] | None = None
    classes: list[str] | None = None
    task: str = "classification"
    input_shape: tuple[int, ...] = ()
    probe_shape: tuple[int, ...] = ()
    ids: list[int] = field(default_factory=list)
    end: int | None = None
    tokens: Tokens | None = None
    is_alphabet_given: bool = False
    lora_scale: float | None = None
    never_called: list[str] = field(default_factory=list)
    pads_left: bool = False
    reads_padding: bool = False


def origin_of(model: nn.Module) -> Origin:
    """The `Origin` that `model` carries, or else an empty `Origin`, which is not attached to the model."""
    return vars(model).get(_ATTRIBUTE) or Origin()


def attach_origin(model: nn.Module) -> Origin:
    """The `Origin` that `model` carries, to be filled in. An empty `Origin` is attached if need be."""
    return vars(model).setdefault(_ATTRIBUTE, Origin())


def probe(model: nn.Module) -> Tensor:
    """Two made-up inputs for a model from `build_model`, always the same."""
    origin, generator = origin_of(model), torch.Generator().manual_seed(0)
    shape, device = (2, *(origin.probe_shape or origin.input_shape)), next(model.parameters()).device
    if not origin.ids:
        return torch.randn(shape, generator=generator, device="cpu").to(device)
    inputs = torch.tensor(origin.ids)[torch.randint(len(origin.ids), shape, generator=generator)]
    inputs[:, 0] = origin.ids[-1]
    if origin.end is not None:
        inputs[:, -1] = origin.end
    return inputs.to(device)
