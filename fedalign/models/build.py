"""Make a config's model and data, and check that they fit each other."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from fedalign.config import Config
from fedalign.config.model import HUBS, ModelSettings
from fedalign.data import Data, Federation, load_data
from fedalign.data.description import Description
from fedalign.data.text.tokens import Tokens
from fedalign.errors import InputError
from fedalign.models.checkpoints.files import description_with
from fedalign.models.feedforward import Shape, cnn, lenet, mlp, resnet18, resnet20, vgg11
from fedalign.models.head import follow_classes, last_layer, library_head
from fedalign.models.layers import Style
from fedalign.models.libraries import is_transformers
from fedalign.models.lora import add_adapters
from fedalign.models.origin import Origin, attach_origin, origin_of, probe
from fedalign.models.padding import settle_padding, unpack_for
from fedalign.models.pretrained import data_settings, load_pretrained
from fedalign.models.sequences import gpt, lstm, vit
from fedalign.seeding import seeded_globals
from fedalign.training import Objective, objective_of
from fedalign.training.generation import Generation
from fedalign.training.objectives import MultiLabel, OneLogit, Segmentation, SquaredError
from fedalign.util.imports import accepted_arguments, load_object

_BUILT_IN: dict[str, tuple[Callable[..., nn.Module], str]] = {
    "mlp": (mlp, "none"),
    "cnn": (cnn, "none"),
    "lenet": (lenet, "none"),
    "resnet20": (resnet20, "batch"),
    "resnet18": (resnet18, "batch"),
    "vgg11": (vgg11, "batch"),
    "vit": (vit, "layer"),
    "gpt": (gpt, "layer"),
    "lstm": (lstm, "none"),
}
_OBJECTIVES: dict[str, type[Objective]] = {"multi-label": MultiLabel, "segmentation": Segmentation}
_FOR_TEXT = ("gpt", "lstm")
_PROBE_IDS = 8
_STREAMS_THAT_KEEP_CLASSES = ("none", "permuted", "noisy")


def build_model(
    settings: ModelSettings,
    input_shape: Shape,
    num_classes: int,
    tokens: Tokens | None = None,
    *,
    classes: Sequence[str] | None = None,
    adapters: Collection[str] = (),
    task: str = "classification",
) -> nn.Module:
    """Build a freshly initialised model. It draws from the global generator: call it inside `seeded_globals`.

    Args:
        settings: The config's `model` section. The checkpoint that `init` names is not loaded here.
        input_shape: One image's (channels, height, width), a sequence's (positions,) or a row's (features,).
        num_classes: The number of logits. With one, the model predicts a number.
        tokens: For text, the data's `tokens`.
        classes: The names of the logits. A head that is loaded, now or from a checkpoint, is put in their order.
        adapters: Under LoRA, the layers that get adapters, in place of those that `settings` choose.
        task: The config's `data.task`, which decides the model's objective and the shape of its logits.

    Examples:
        >>> model = build_model(ModelSettings(name="mlp", width=16), (1, 28, 28), num_classes=10)
        >>> model(torch.zeros(5, 1, 28, 28)).shape
        torch.Size([5, 10])
    """
    _check_kind(settings.name, input_shape, tokens, task)
    make = partial(_construct, settings, input_shape, num_classes, tokens)
    model, name = make(), settings.pretrained if settings.name in HUBS else settings.name
    if not (tokens and tokens.has_targets):
        _attach_objective(model, task, num_classes, input_shape)
    origin = _record_origin(model, settings, input_shape, tokens)
    origin.task = task
    origin.classes = None if classes is None else list(classes)
    is_causal = bool(tokens and tokens.has_targets and settings.name in HUBS)
    hook = unpack_for(model, tokens, is_causal=is_causal) if tokens else None
    if settings.name not in _BUILT_IN:
        # This also gives lazy layers their weights, while the generator is still seeded.
        _check_fit(model, name, input_shape, num_classes, tokens, may_have_one_logit=settings.name not in HUBS)
        if hook and is_transformers(model) and not hook.tokens.has_targets:
            settle_padding(model, hook)
        follow_classes(model)
    if settings.lora_rank:
        _add_lora(model, settings, None if tokens and tokens.has_targets else num_classes, make, adapters)
    return model


def _attach_objective(model: Any, task: str, num_classes: int, input_shape: Shape) -> None:
    """Give `model` the objective of `task`, unless it carries its own."""
    needed = _OBJECTIVES.get(task)
    if isinstance(own := getattr(model, "objective", None), Objective):
        if needed and not isinstance(own, needed):
            raise InputError(
                f'data.task = "{task}" needs an objective that derives from fedalign.training.{needed.__name__}, '
                f"and the model carries a {type(own).__name__}"
            )
    elif needed or num_classes == 1:
        model.objective = (needed or SquaredError)()
    if task == "segmentation" and is_transformers(model):
        model.objective.size = tuple(input_shape[1:])


def _construct(settings: ModelSettings, input_shape: Shape, num_classes: int, tokens: Tokens | None) -> nn.Module:
    if settings.name in _BUILT_IN:
        factory, usual_norm = _BUILT_IN[settings.name]
        style = Style(settings.norm or usual_norm, settings.activation, settings.dropout)
        sizes = settings.model_dump(include={"width", "depth", "heads", "mlp_ratio", "patch"})
        return factory(input_shape, num_classes, style, **accepted_arguments(factory, sizes | {"tokens": tokens}))
    if settings.name in HUBS:
        model = load_pretrained(settings, num_classes, tokens)
    else:
        model = _from_factory(settings, input_shape, num_classes, tokens)
    # The engine chooses the device, and the server works on the CPU.
    if any(tensor.device.type not in ("cpu", "meta") for tensor in (*model.parameters(), *model.buffers())):
        model.cpu()
    # Updates are too small for half precision to hold; `engine.precision` chooses what the sums run in.
    if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in model.parameters()):
        model.float()
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            # In scoring alone, it would put zeros at the padding.
            module.use_nested_tensor = False
        elif isinstance(module, nn.DataParallel):
            module.device_ids = []
    return model


def _record_origin(model: Any, settings: ModelSettings, shape: Shape, tokens: Tokens | None) -> Origin:
    origin = attach_origin(model)
    origin.input_shape, origin.head = tuple(shape), library_head(model)
    origin.lora_scale = settings.lora_scale
    if tokens:
        origin.tokens = tokens
        highest = [one for one in range(tokens.vocabulary)[-_PROBE_IDS:] if one != tokens.pad] or [0]
        if is_transformers(model) and model.config.is_encoder_decoder:
            origin.end = model.config.eos_token_id
        origin.ids = [one for one in highest if one != origin.end] or highest
        # A probe always holds the last id, so that id takes the highest token type too.
        origin.ids[-1] += tokens.vocabulary * max(0, tokens.segments - 1)
    return origin


def _add_lora(
    model: nn.Module,
    settings: ModelSettings,
    classes: int | None,
    make: Callable[[], nn.Module],
    layers: Collection[str],
) -> None:
    """Add adapters. A classifier with that number of `classes` trains whole, as does any weight drawn at random."""
    origin, head = attach_origin(model), None
    if settings.name in _BUILT_IN:
        head = _classifier(model, classes) if classes else None
    else:
        if classes and not origin.head:
            # With two classes, the head may have one logit.
            is_two = classes == 2 and isinstance(objective_of(model), OneLogit | Segmentation)
            last = last_layer(model, probe(model), None if is_two else classes)
            head = _classifier(model, classes) if last is None else model.get_submodule(last)
        if settings.name not in HUBS:
            fresh = _drawn_at_random(model, make)
            origin.fresh, origin.is_random = fresh or [], fresh is None
    origin.is_random |= settings.name in _BUILT_IN or settings.args.get("pretrained") is False
    inside = [
        name
        for name, _ in model.named_parameters()
        if classes and name.startswith(tuple(f"{one}." for one in origin.head))
    ]
    add_adapters(model, settings, head, trained=[*inside, *origin.fresh], layers=layers)


def _drawn_at_random(model: nn.Module, make_another: Callable[[], nn.Module]) -> list[str] | None:
    """The parameters that differ in another model from the same factory. None if the factory loads nothing."""
    with seeded_globals(0, "another model"):
        other = dict(make_another().named_parameters())
    weights = dict(model.named_parameters())
    fresh = [name for name, one in weights.items() if is_lazy(other[name]) or not torch.equal(one, other[name].to(one))]
    layers = {name.rpartition(".")[0] for name in fresh}
    # A bias of zeros belongs with its layer's weight.
    fresh += [name for name in weights if name.endswith(".bias") and name[:-5] in layers and name not in fresh]
    # Constants and tables of positions are the same in every draw, so only a layer's matrix shows a loaded body.
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    same = (one for name, one in weights.items() if name.endswith("weight") and name not in fresh and one.ndim > 1)
    return fresh if any(id(one) not in tables and (one != one.flatten()[0]).any() for one in same) else None


def _classifier(model: nn.Module, num_classes: int) -> nn.Module | None:
    """The last linear or convolution layer that has an output for each class."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return next((layer for layer in reversed(layers) if len(layer.weight) == num_classes), None)


def _from_factory(settings: ModelSettings, input_shape: Shape, num_classes: int, tokens: Tokens | None) -> nn.Module:
    factory = load_object(settings.name, "model.name")
    offered: dict[str, Any] = {"num_classes": num_classes, "input_shape": input_shape}
    offered |= {"vocabulary": tokens.vocabulary, "pad_token": tokens.pad} if tokens else {}
    try:
        # torchvision's factories take num_classes through **kwargs, and would refuse input_shape.
        model = factory(**accepted_arguments(factory, offered, through_kwargs=["num_classes"]) | settings.args)
        if not isinstance(model, nn.Module):
            raise TypeError(f"it returned a {type(model).__name__}, not a torch.nn.Module")
    except Exception as error:
        raise InputError(f"model.name: {settings.name} failed: {type(error).__name__}: {error}") from error
    return model


def _check_kind(name: str, input_shape: Shape, tokens: Tokens | None, task: str) -> None:
    if task == "segmentation" and name in (*_BUILT_IN, *HUBS):
        raise InputError(
            f'model.name = "{name}" gives no logits for each pixel, so it cannot apply to data.task = "segmentation"; '
            'name a factory, such as "torchvision.models.segmentation:lraspp_mobilenet_v3_large" or your own U-Net'
        )
    if tokens and (name in _BUILT_IN or name == "timm") and name not in _FOR_TEXT:
        raise InputError(f'model.name = "{name}" cannot apply to text; use gpt, lstm, huggingface or a factory')
    if not tokens and name in _FOR_TEXT:
        raise InputError(
            f'model.name = "{name}" needs text: shakespeare, text, a table with data.text_column, '
            "or a factory with data.tokens = true"
        )
    if not tokens and len(input_shape) != 3 and name in (*_BUILT_IN, *HUBS) and name != "mlp":
        if len(input_shape) == 1:
            raise InputError(
                f'model.name = "{name}" cannot apply to rows of features; use mlp or a factory, or set data.text_column'
            )
        raise InputError(f'model.name = "{name}" needs (channels, height, width) images, not the shape {input_shape}')


def _check_fit(
    model: nn.Module,
    name: str | None,
    input_shape: Shape,
    num_classes: int,
    tokens: Tokens | None,
    *,
    may_have_one_logit: bool,
) -> None:
    """Refuse a model that does not turn the data's inputs into its logits. One logit may stand for two classes."""
    modes = [(module, module.training) for module in model.modules()]
    first = next(model.parameters(), None)
    if first is None:
        raise InputError(f"model {name!r} has no parameters to train")
    inputs, noun = torch.zeros(2, *input_shape, device=first.device), "images"
    what = f"{'×'.join(map(str, input_shape))} images"
    if len(input_shape) == 1:
        noun, what = "rows", f"rows of {input_shape[0]:,} features"
    if tokens:
        inputs, noun = probe(model), "sequences"
        what = f"sequences of {input_shape[0]} tokens from a vocabulary of {tokens.vocabulary:,}"
    try:
        with torch.no_grad():
            logits = objective_of(model).logits(model.eval()(inputs))
    except Exception as error:
        is_grey = len(input_shape) == 3 and input_shape[0] == 1
        hint = " For a colour model, set data.channels = 3." if is_grey else ""
        hint = " For another size, set model.args.image_size." if "image size" in str(error) else hint
        hint = " For token ids, set data.tokens = true." if "'indices'" in str(error) and not tokens else hint
        raise InputError(f"model {name!r} does not fit {what}: {error}{hint}") from error
    for module, training in modes:
        module.training = training
    shape = tuple(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
    wanted: tuple[int, ...] = (2, inputs.shape[-1], num_classes) if tokens and tokens.has_targets else (2, num_classes)
    if origin_of(model).task == "segmentation":
        wanted = (2, num_classes, *input_shape[1:])
    has_own = isinstance(getattr(model, "objective", None), Objective)
    if wanted == (2, 2) and shape in ((2,), (2, 1)) and may_have_one_logit and not has_own:
        model.objective = OneLogit()  # type: ignore[assignment]
        return
    # A language model may have spare logits beyond its tokeniser's ids.
    is_wider = len(wanted) == 3 and isinstance(shape, tuple) and shape[:-1] == wanted[:-1] and shape[-1] > num_classes
    if shape != wanted and not is_wider:
        raise InputError(f"model {name!r} gives {shape} for 2 {noun}; {num_classes} classes need {wanted}")


def init_description(config: Config) -> Description | None:
    """What is known of the weights that `config` starts from. A new head leaves a table's labels to be read afresh."""
    description = description_with(Path(config.model.init)) if config.model.init else None
    if description and description.table and config.model.new_head:
        description.table = description.table.model_copy(update={"classes": [], "target": None})
    return description


def data_for(config: Config, description: Description | None) -> Data:
    """The data of `config`, with the alphabet or the columns that `description` gives."""
    settings = data_settings(config)
    if description and description.tokens and not settings.alphabet:
        settings = settings.model_copy(update={"alphabet": description.tokens.alphabet})
    return load_data(settings, description.table if description else None)


def model_for(config: Config, federation: Federation) -> nn.Module:
    """The model of `config` for the data of `federation`, with fresh weights from the global generator."""
    data = federation.data
    classes = data.classes if config.stream.name in _STREAMS_THAT_KEEP_CLASSES and not data.predicts_tokens else None
    model = build_model(
        config.model, data.input_shape, federation.num_classes, data.tokens, classes=classes, task=data.task
    )
    origin_of(model).is_alphabet_given = bool(config.data.alphabet)
    if isinstance(objective := objective_of(model), Generation):
        objective.written = data.written_answers
    return model
