"""Read a model's weights, whoever saved them: a run, PyTorch, transformers or peft."""

import copy
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fedalign.config import load_config
from fedalign.config.model import ModelSettings
from fedalign.data.description import Description
from fedalign.errors import InputError
from fedalign.models import lora
from fedalign.models.backbone import weights_fingerprint
from fedalign.models.build import build_model
from fedalign.models.checkpoints.files import checkpoint_file, description_with, read_weights, run_folder_of
from fedalign.models.checkpoints.fitting import fit_state
from fedalign.models.head import head_modules, in_class_order, last_layer, match_labels
from fedalign.models.libraries import is_transformers, quiet_transformers
from fedalign.models.origin import origin_of, probe
from fedalign.neurons import State
from fedalign.seeding import seeded_globals

BASE_FOLDER = "base"
"""Where an exported adapter keeps the model under it."""
_USE_NEW_HEAD = "to start a new task from it, set model.new_head = true"


def load_checkpoint(path: str | os.PathLike[str], model: nn.Module) -> State:
    """Read a state from disk, on the CPU and with the model's own tensor names and dtypes. No code in it runs.

    Counters that the model lacks, such as a profiler's `total_ops`, are left out with a warning. LoRA adapters that
    are not the model's own are folded into the layers under them. A model from `build_model` gets its own order of
    the classes, where the checkpoint names them. Other classes, or another vocabulary, are refused. Where a file holds
    several sets of weights, the first of `state_dict`, `model_state_dict`, `model`, `model_state` and `net` is read, so
    timm's `state_dict_ema` is not.

    Args:
        path: A safetensors, `torch.save` or `np.savez` file, or a folder that a run, transformers or peft wrote.
        model: The architecture that the state must fit, or InputError is raised. It is not changed.
    """
    file = checkpoint_file(Path(path).expanduser())
    origin = origin_of(model)
    description = description_with(file) if origin.input_shape else None
    try:
        _check_vocabulary(model, description)
        classes = description.classes if description else None
        if classes and origin.classes and len(classes) != len(origin.classes):
            raise InputError(
                f"was trained for {len(classes)} other classes, not {len(origin.classes)}; {_USE_NEW_HEAD}"
            )
        if file.name.startswith("adapter_") and file.with_name(lora.ADAPTER_CONFIG).is_file():
            state, classes = _from_peft(file.parent, model), classes or origin.labels
        else:
            state = _from_file(file, model)
        order, unmatched = match_labels(classes, origin.classes)
        if unmatched:
            raise InputError(f"was trained for other classes, and has none called {unmatched[0]!r}; {_USE_NEW_HEAD}")
        return in_class_order(model, state, order) if order else state
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def initial_weights(settings: ModelSettings, model: nn.Module) -> State:
    """The state that `model.init` gives a `model` from `build_model`. Under `model.new_head`, the head is kept."""
    assert settings.init
    if not settings.new_head:
        return load_checkpoint(settings.init, model)
    origin, head = origin_of(model), tuple(f"{name}." for name in head_modules(model, probe(model)))
    if not head or (origin.tokens and origin.tokens.has_targets):
        raise InputError("model.new_head needs a model that ends in a layer of classes, or in a number")
    own = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    with seeded_globals(0, "earlier task"):
        outputs = _saved_outputs(settings.init, model)
        earlier = build_model(settings, origin.input_shape, outputs, origin.tokens, task=origin.task)
    # A checkpoint with no adapters leaves the model its own.
    earlier.load_state_dict({name: one for name, one in own.items() if not name.startswith(head)}, strict=False)
    origin_of(earlier).is_alphabet_given = origin.is_alphabet_given
    origin_of(earlier).fresh = []
    loaded = load_checkpoint(settings.init, earlier)
    return {name: tensor.clone() if name.startswith(head) else loaded[name] for name, tensor in own.items()}


def _saved_outputs(path: str, model: nn.Module) -> int:
    """The number of logits that the checkpoint at `path` was trained for."""
    file, last = checkpoint_file(Path(path).expanduser()), last_layer(model, probe(model))
    if (description := description_with(file)) and (description.outputs or description.classes):
        return description.outputs or len(description.classes)
    try:
        saved = read_weights(file)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    saved = dict(zip(model.state_dict(), saved, strict=False)) if isinstance(saved, list) else saved
    sizes = [len(tensor) for name, tensor in saved.items() if _ends_with(name, f"{last}.weight")]
    return sizes[-1] if sizes else len(model.get_parameter(f"{last}.weight"))


def _check_vocabulary(model: nn.Module, description: Description | None) -> None:
    origin, theirs = origin_of(model), description.tokens if description else None
    if not (ours := origin.tokens) or not (ours.alphabet or ours.words):
        return
    if theirs and (theirs.alphabet or theirs.words):
        if theirs.words != ours.words:
            raise InputError(f"was trained on {theirs.tokenizer or 'characters'}, and data.tokenizer has other tokens")
        if theirs.alphabet != ours.alphabet:
            raise InputError("has another alphabet, so its ids stand for other characters; see data.alphabet")
    elif ours.alphabet and not origin.is_alphabet_given:
        raise InputError(
            "has no record of its alphabet, so its ids may stand for other characters; name its run's folder "
            "instead, or set data.alphabet to the characters that it was trained on"
        )


def _from_file(file: Path, model: nn.Module) -> State:
    saved = read_weights(file)
    if isinstance(saved, list):
        return fit_state(saved, model, file)
    run, origin = run_folder_of(file.absolute()), origin_of(model)
    saved = _with_backbone(saved, file, run, model)
    if ranks := lora.adapter_ranks(saved):
        own, scale = lora.adapter_ranks(model.state_dict()), _scale_of(run) or origin.lora_scale
        is_alike = sorted(ranks.values()) == sorted(own.values()) and all(map(_ends_with, sorted(ranks), sorted(own)))
        if not is_alike or origin.lora_scale not in (None, scale):
            return _folded(saved, file, model, scale)
    try:
        return fit_state(saved, model, file)
    except InputError:
        if not is_transformers(model) or ranks:
            raise
        return fit_state(_through_transformers(saved, model), model, file)


def _ends_with(saved: str, own: str) -> bool:
    return f".{saved}".endswith(f".{own}")


def _folded(saved: Mapping[str, Tensor], file: Path, model: nn.Module, scale: float | None) -> State:
    if scale is None:
        raise InputError("has LoRA adapters whose scale is unknown; name its run's folder, or set model.lora_rank")
    adapted = lora.adapted_like(model, saved, scale)
    adapted.load_state_dict(fit_state(saved, adapted, file))
    return fit_state(lora.unloaded(adapted, merge=True).state_dict(), model, file)


def _scale_of(run: Path | None) -> float | None:
    return load_config(run / "config.toml").model.lora_scale if run else None


def _with_backbone(saved: Mapping[str, Tensor], file: Path, run: Path | None, model: nn.Module) -> Mapping[str, Tensor]:
    """Add the frozen weights to a client's file, from its run's model or else from `model`."""
    digest = None
    with suppress(SafetensorError), safe_open(file, "pt") as opened:
        digest = (opened.metadata() or {}).get("backbone")
    if not digest:
        return saved
    whole = run / "model.safetensors" if run else None
    source: Any = read_weights(whole) if whole and whole.is_file() else model.state_dict()
    # Under a model without adapters, the frozen layers have other names.
    adapted = set(lora.adapter_ranks(saved)) - set(lora.adapter_ranks(source))
    source = {_under_adapter(name, adapted): tensor for name, tensor in source.items()}
    frozen = {name: tensor for name, tensor in source.items() if name not in saved}
    if weights_fingerprint(frozen) != digest:
        raise InputError("holds only what trained, and needs its run's model.safetensors one folder up for the rest")
    return frozen | dict(saved)


def _under_adapter(name: str, adapted: set[str]) -> str:
    parts: list[str] = []
    for part in name.split("."):
        parts += ["base_layer", part] if ".".join(parts) in adapted else [part]
    return ".".join(parts)


def _through_transformers(saved: Mapping[str, Tensor], model: Any) -> State:
    """Have transformers rename the tensors, since it saves many under older names than its modules have."""
    options = {"dtype": torch.float32, "ignore_mismatched_sizes": True, "output_loading_info": True}
    with quiet_transformers(), torch.random.fork_rng([]):
        config = copy.deepcopy(model.config)
        loaded, report = type(model).from_pretrained(None, config=config, state_dict=dict(saved), **options)
    for name, theirs, ours in sorted(report["mismatched_keys"]):
        raise InputError(f"tensor {name!r} has shape {tuple(theirs)}, the model's {tuple(ours)}")
    if report["missing_keys"]:
        raise InputError(f"lacks the model's tensor {min(report['missing_keys'])!r}")
    # A pooler that the task does not use is often saved too.
    if extra := [name for name in report["unexpected_keys"] if "pooler" not in name]:
        raise InputError(f"has tensor {min(extra)!r}, which the model lacks")
    return loaded.state_dict()


def _from_peft(folder: Path, model: nn.Module) -> State:
    """Merge the adapter in `folder` into the base that was exported with it, or else into the weights of `model`."""
    plain, origin = lora.without_adapters(model).cpu(), origin_of(model)
    base = checkpoint_file(folder / BASE_FOLDER)
    if base.is_file():
        plain.load_state_dict(_from_file(base, plain))
    elif order := match_labels(origin.classes, origin.labels)[0]:
        plain.load_state_dict(in_class_order(plain, plain.state_dict(), order))
    drawn = {name: plain.get_parameter(name).clone() for name in origin.fresh if not base.is_file()}
    state = lora.with_peft_folder(plain, folder).state_dict()
    if left := [name for name, before in drawn.items() if before.ndim > 1 and torch.equal(state[name], before)]:
        raise InputError(f"holds no {left[0]}, which the pretrained model lacks too, so it would be random")
    return fit_state(state, model, folder)
