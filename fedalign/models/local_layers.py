"""Which of a model's tensors stay with each client, under FedBN, FedPer or `strategy.keep_local`."""

import re
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from fedalign.errors import InputError
from fedalign.masks import check_layers, select_layers
from fedalign.models.last_layers import head_modules

_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
_NORM_NAME = re.compile(r"Norm(?![a-z])")


def kept_names(patterns: Sequence[str], model: nn.Module, inputs: Tensor) -> list[str]:
    """The names of the tensors that `patterns`, the value of `strategy.keep_local`, choose. `inputs` is a batch."""
    state, chosen = model.state_dict(keep_vars=True), set()
    for pattern in patterns:
        match pattern.lower():
            case "local":
                found = list(state.values())
            case "fedbn":
                found = _tensors_of(filter(_is_norm, model.modules()))
                if not found:
                    raise InputError("fedbn keeps the normalisation layers, and the model has none; set model.norm")
            case "fedper":
                found = _tensors_of(map(model.get_submodule, head_modules(model, inputs)))
                if not found:
                    raise InputError(
                        "fedper found no linear or convolution layer; name the classifier in strategy.keep_local"
                    )
            case _:
                check_layers(list(state), [pattern], "strategy.keep_local")
                found = [state[name] for name in select_layers(state, [pattern])]
        if all(isinstance(tensor, nn.Parameter) and not tensor.requires_grad for tensor in found):
            raise InputError(
                f"all that {pattern} would keep local is frozen, so the clients would share everything, as in FedAvg; "
                "name weights that train in strategy.keep_local"
            )
        chosen |= set(map(id, found))
    return [name for name, tensor in state.items() if id(tensor) in chosen]


def _tensors_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    return [tensor for module in modules for tensor in module.state_dict(keep_vars=True).values()]


def _is_norm(module: nn.Module) -> bool:
    """Whether `module` is a norm. transformers and timm have their own, such as LlamaRMSNorm, known only by name."""
    is_named = _NORM_NAME.search(type(module).__name__) is not None
    is_small = all(sum(side > 1 for side in weight.shape) <= 1 for weight in module.parameters())
    return isinstance(module, _NORMS) or (is_named and is_small)
