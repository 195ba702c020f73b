"""Read a model's weights, whoever saved them: a run, PyTorch, transformers or peft."""

import copy
import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fedalign.config import load_config
from fedalign.data.description import Description
from fedalign.errors import InputError
from fedalign.models.backbone import weights_fingerprint
from fedalign.models.checkpoints.descriptions import description_with, run_folder_of
from fedalign.models.checkpoints.files import checkpoint_file, read_weights
from fedalign.models.checkpoints.fitting import fit_state
from fedalign.models.last_layers import in_class_order, match_labels
from fedalign.models.lora import folding
from fedalign.models.origin import origin_of
from fedalign.models.transformers_support import is_transformers, quiet_transformers
from fedalign.neurons import State

BASE_FOLDER = "base"
"""Where an exported adapter keeps the model under it."""


def load_checkpoint(path: str | os.PathLike[str], model: nn.Module) -> State:
    """Read a state from disk, on the CPU and with the model's own tensor names and dtypes. No code in it runs.

    Counters that the model lacks, such as a profiler's `total_ops`, are left out with a warning. LoRA adapters that
    are not the model's own are folded into the layers under them. A model from `build_model` gets its own order of
    the classes, where the checkpoint names them.

    Args:
        path: A safetensors, `torch.save` or `np.savez` file, or a folder that a run, transformers or peft wrote.
        model: The architecture that the state must fit, or InputError is raised. It is not changed.
    """
    file = checkpoint_file(Path(path).expanduser())
    origin = origin_of(model)
    kept = description_with(file) if origin.input_shape else None
    try:
        _check_vocabulary(file, model, kept)
        classes = kept.classes if kept else None
        if file.name.startswith("adapter_") and file.with_name(folding.ADAPTER_CONFIG).is_file():
            state, classes = _from_peft(file.parent, model), classes or origin.labels
        else:
            state = _from_file(file, model)
        order, unmatched = match_labels(classes, origin.classes)
        state = in_class_order(model, state, order) if order else state
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    if unmatched:
        warnings.warn(f"{file} was trained for other classes, and has none called {unmatched[0]!r}", stacklevel=1)
    return state


def _check_vocabulary(file: Path, model: nn.Module, kept: Description | None) -> None:
    ours, theirs = origin_of(model), kept.tokens if kept else None
    if theirs and (theirs.alphabet or theirs.words) and (ours.alphabet or ours.words):
        if theirs.words != ours.words:
            raise InputError(f"was trained on {theirs.tokenizer or 'characters'}, and data.tokenizer has other tokens")
        if theirs.alphabet != ours.alphabet:
            raise InputError("has another alphabet, so its ids stand for other characters; see data.alphabet")
    elif ours.alphabet:
        warnings.warn(
            f"{file} has no record of its alphabet, and is taken to have this text's; name its run's folder instead, "
            "or set data.alphabet",
            stacklevel=1,
        )


def _from_file(file: Path, model: nn.Module) -> State:
    saved = read_weights(file)
    if isinstance(saved, list):
        return fit_state(saved, model, file)
    run, origin = run_folder_of(file.absolute()), origin_of(model)
    saved = _with_backbone(saved, file, run, model)
    if ranks := folding.adapter_ranks(saved):
        own, scale = folding.adapter_ranks(model.state_dict()), _scale_of(run) or origin.lora_scale
        is_alike = sorted(ranks.values()) == sorted(own.values()) and all(map(_ends_alike, sorted(ranks), sorted(own)))
        if not is_alike or origin.lora_scale not in (None, scale):
            return _folded(saved, file, model, scale)
    try:
        return fit_state(saved, model, file)
    except InputError:
        if not is_transformers(model) or ranks:
            raise
        return fit_state(_through_transformers(saved, model), model, file)


def _ends_alike(saved: str, own: str) -> bool:
    return f".{saved}".endswith(f".{own}")


def _folded(saved: Mapping[str, Tensor], file: Path, model: nn.Module, scale: float | None) -> State:
    if scale is None:
        raise InputError("has LoRA adapters whose scale is unknown; name its run's folder, or set model.lora_rank")
    adapted = folding.adapted_like(model, saved, scale)
    adapted.load_state_dict(fit_state(saved, adapted, file))
    return fit_state(folding.unloaded(adapted, merge=True).state_dict(), model, file)


def _scale_of(run: Path | None) -> float | None:
    return load_config(run / "config.toml").model.lora_scale if run else None


def _with_backbone(saved: Mapping[str, Tensor], file: Path, run: Path | None, model: nn.Module) -> Mapping[str, Tensor]:
    """A client's file holds only what travels. The rest is in its run's model, or else is frozen in `model`."""
    digest = None
    with suppress(SafetensorError), safe_open(file, "pt") as opened:
        digest = (opened.metadata() or {}).get("backbone")
    if not digest:
        return saved
    whole = run / "model.safetensors" if run else None
    source: Any = read_weights(whole) if whole and whole.is_file() else model.state_dict()
    # Under a model without adapters, the frozen layers have other names.
    adapted = set(folding.adapter_ranks(saved)) - set(folding.adapter_ranks(source))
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
    """transformers saves many tensors under older names than its modules have."""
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
    """The adapter goes on the model that it was exported with, if any, and else on the weights that `model` has."""
    plain, origin = folding.without_adapters(model).cpu(), origin_of(model)
    base = checkpoint_file(folder / BASE_FOLDER)
    if base.is_file():
        plain.load_state_dict(_from_file(base, plain))
    elif order := match_labels(origin.classes, origin.labels)[0]:
        plain.load_state_dict(in_class_order(plain, plain.state_dict(), order))
    drawn = {name: plain.get_parameter(name).clone() for name in origin.fresh if not base.is_file()}
    state = folding.with_peft_folder(plain, folder).state_dict()
    if left := [name for name, before in drawn.items() if before.ndim > 1 and torch.equal(state[name], before)]:
        warnings.warn(
            f"{folder} holds no {left[0]}, which the pretrained model lacks too, so it is random", stacklevel=1
        )
    return fit_state(state, model, folder)
