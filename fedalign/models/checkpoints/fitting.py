"""Fit tensors, under the names that people save them by, to a model."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from fedalign.errors import InputError
from fedalign.neurons import State

# DataParallel and Lightning modules prefix every name; torch.compile marks whichever part was compiled.
_WRAPPER_NAMES = re.compile(r"^(?:(?:module|model|_orig_mod)\.)+|(?<=\.)(?:_orig_mod\.)+")
_LISTED = 4
_ADAPTER = ".lora_"


def fit_state(saved: Mapping[str, Tensor] | list[Tensor], model: nn.Module, origin: object) -> State:
    """The tensors in `saved`, checked and renamed to be a state of `model`. `origin` names their file in a warning."""
    wanted = model.state_dict(keep_vars=True)
    names = _saved_names(saved, wanted)
    expected = {name: wanted[own] for own, name in names.items()}
    found, extra = _by_own_name(saved, expected)
    fitted = _fitted(found, expected, extra)
    if extra:
        more = f" and {len(extra) - _LISTED} more" if len(extra) > _LISTED else ""
        listed = ", ".join(list(extra)[:_LISTED]) + more
        warnings.warn(f"{origin}: left out single values that the model lacks: {listed}", stacklevel=1)
    return {own: fitted[names[own]] if own in names else one.detach().cpu().clone() for own, one in wanted.items()}


def _saved_names(saved: Mapping[str, Tensor] | list[Tensor], wanted: Mapping[str, Tensor]) -> dict[str, str]:
    """What the file should call each of the model's tensors. A file with no adapters fills the layers under them."""
    if isinstance(saved, list) or any(_ADAPTER in name for name in saved):
        return {name: name for name in wanted}
    return {name: name.replace(".base_layer", "") for name in wanted if _ADAPTER not in name}


def _by_own_name(saved: Mapping[str, Tensor] | list[Tensor], wanted: Mapping[str, Tensor]) -> tuple[State, State]:
    """The tensors that the model has a name for, and the rest."""
    if isinstance(saved, list):
        if len(saved) != len(wanted):
            raise InputError(
                f"holds {len(saved)} arrays without names, but the model's state_dict has {len(wanted)} tensors"
            )
        return dict(zip(wanted, saved, strict=True)), {}
    if saved.keys() <= wanted.keys():
        return dict(saved), {}
    # The names as they are come first, since a module may well have a child that is called `model`.
    as_given = _under_prefix(saved, wanted, str)
    if len(as_given[0]) == len(wanted):
        return as_given
    bare = _under_prefix(saved, wanted, partial(_WRAPPER_NAMES.sub, ""))
    return max(bare, as_given, key=lambda split: len(split[0]))


def _under_prefix(
    saved: Mapping[str, Tensor], wanted: Collection[str], spelt: Callable[[str], str]
) -> tuple[State, State]:
    own_names, bare_names = {spelt(name): name for name in wanted}, {name: spelt(name) for name in saved}
    prefix = _prefix(bare_names.values(), own_names)
    found, extra = {}, {}
    for name, bare in bare_names.items():
        own = own_names.get(bare.removeprefix(prefix)) if bare.startswith(prefix) else None
        if own is None:
            extra[name] = saved[name]
        elif own in found:
            raise InputError(f"has more than one tensor that could be {own!r}, among them {name!r}")
        else:
            found[own] = saved[name]
    return found, extra


def _prefix(names: Collection[str], wanted: Collection[str]) -> str:
    """The prefix under which most of `wanted` are among `names`."""
    cuts = ((name, dot.end()) for name in names for dot in re.finditer(r"^|\.", name))
    counts = Counter(name[:cut] for name, cut in cuts if name[cut:] in wanted)
    best = sorted(prefix for prefix, count in counts.items() if count == max(counts.values())) or [""]
    if best[0] and len(best) > 1 and counts[best[0]] == len(wanted):
        raise InputError(f"holds the model under both {best[0]!r} and {best[1]!r}; save the one that you want")
    return best[0]


def _fitted(found: State, wanted: Mapping[str, Tensor], extra: State) -> State:
    # A lone value is a counter, unless it is named as a layer's parameter is.
    layers = [name for name, value in extra.items() if value.numel() > 1 or name.endswith(("weight", "bias"))]
    # Safetensors stores tied weights under only one of their names.
    tied = {id(wanted[name]): name for name in found}
    state = {}
    for name, target in wanted.items():
        source = name if name in found else tied.get(id(target))
        if source is None and name.endswith("num_batches_tracked"):
            state[name] = torch.zeros_like(target, device="cpu")
            continue
        if source is None:
            raise InputError(f"lacks the model's tensor {name!r}" + (f", and has {layers[0]!r}" if layers else ""))
        tensor = found[source].detach()
        if tensor.shape != target.shape:
            raise InputError(f"tensor {name!r} has shape {tuple(tensor.shape)}, the model's {tuple(target.shape)}")
        if isinstance(target, nn.Parameter) and not tensor.to(target.dtype).isfinite().all():
            raise InputError(f"tensor {name!r} has values that are not finite")
        if (twin := tied[id(target)]) != source and not torch.equal(tensor, found[twin]):
            raise InputError(f"tensors {name!r} and {twin!r} differ, but the model ties them together")
        state[name] = tensor.to(target.dtype, copy=True, memory_format=torch.contiguous_format)
    if layers:
        raise InputError(f"has tensor {layers[0]!r}, which the model lacks")
    return state
