"""Rewrite a model's weights so that it computes the same function of inputs that are prepared in another way.

A change of scaling, or of the order of columns, categories or tokens, can be folded into the first layer, and a change
of a regression's units into the last. Every conversion is checked by running the model before and after.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedalign.cli.merging.compatibility import SavedModel
from fedalign.data.description import Description
from fedalign.data.tables.schema import Feature, TableSchema
from fedalign.errors import InputError
from fedalign.fusion.states import State
from fedalign.models.head import LAYERS, last_layer, modules_run
from fedalign.models.origin import probe
from fedalign.neurons.permuting import outputs_of, same_outputs

# A table's input, as its column, its kind ("number", "category" or "missing") and its place or category.
_InputName = tuple[str, str, int | str]


def shared_description(models: Sequence[SavedModel], base: SavedModel | None) -> Description | None:
    """How `models` and their `base` are to read inputs: as the first does, with a table's categories from them all."""
    described = [model for model in (*models, base) if model and model.description.input_shape]
    if not described or (described[0] is base and base.description.images):
        return None
    first = described[0].description
    tables = [(model.name, table) for model in described if (table := model.description.table) and table.features]
    return first.model_copy(update={"table": _union(tables)}) if tables else first


def converted(saved: SavedModel, state: State, own: nn.Module, model: nn.Module, shared: Description) -> State:
    """The `state` of `saved`, whose architecture is `own`, for `model` and the inputs and units of `shared`."""
    theirs = saved.description
    if change := _input_change(theirs, shared):
        inputs = probe(model)
        result = _with_first_layer_changed(state, own, change)
        if result is None or not same_outputs(
            outputs_of(own, state, change(inputs)), outputs_of(model, result, inputs)
        ):
            raise InputError(
                f"{saved.name} was trained with {change.difference}, and its first layer cannot take up the "
                f"difference exactly; {change.advice}"
            )
        state = result
    if theirs.table and shared.table and theirs.table.target and shared.table.target:
        return _in_other_units(saved, state, model, theirs.table.target, shared.table.target)
    return state


def with_token_order(saved: SavedModel, state: State, model: nn.Module, order: list[int]) -> State:
    """The `state` of `saved`, changed so that id i stands for what id `order[i]` did."""
    sizes = [layer.num_embeddings for layer in model.modules() if isinstance(layer, nn.Embedding)]
    rows, inputs = next((size for size in sizes if size >= len(order)), 0), probe(model)
    if rows and sorted(order) == list(range(len(order))):
        index = torch.tensor([*order, *range(len(order), rows)])
        result = state | {name: tensor[index] for name, tensor in state.items() if tensor.shape[:1] == (rows,)}
        moved = (index != torch.arange(rows)).nonzero()[:, 0].to(inputs.device)
        inputs[:, :2] = moved[:2]
        index = index.to(inputs.device)
        expected = outputs_of(model, state, index[inputs % len(order)])
        if expected.numel() == inputs.numel() * rows:
            expected = expected.view(-1, rows)[:, index].view_as(expected)
        if same_outputs(expected, outputs_of(model, result, inputs % len(order))):
            return result
    raise InputError(f"{saved.name} has a tokeniser that gives its tokens other ids, and cannot be put in order")


@dataclass(frozen=True)
class _InputChange:
    """A model's own inputs, or channels, as a function of the `size` shared ones.

    Own input i is `offsets[i]`, plus factor × shared input j for each of the `terms` (i, j, factor).
    """

    terms: list[tuple[int, int, float]]
    offsets: list[float]
    size: int
    difference: str
    advice: str

    def __call__(self, inputs: Tensor) -> Tensor:
        own, shared, factors = self.columns()
        values = inputs.cpu().double().movedim(1, -1)
        result = torch.tensor(self.offsets, dtype=torch.float64).repeat(*values.shape[:-1], 1)
        return result.index_add(-1, own, values[..., shared] * factors).movedim(-1, 1).contiguous().to(inputs)

    def columns(self) -> tuple[Tensor, Tensor, Tensor]:
        own, shared, factors = zip(*self.terms, strict=True)
        return torch.tensor(own), torch.tensor(shared), torch.tensor(factors, dtype=torch.float64)


def _input_change(theirs: Description, shared: Description) -> _InputChange | None:
    if theirs.table and shared.table and theirs.table.features and shared.table.features:
        keys = {"features", "mean", "std", "fill"}
        is_same = theirs.table.model_dump(include=keys) == shared.table.model_dump(include=keys)
        return None if is_same else _table_change(theirs.table, shared.table)
    if not (theirs.images and shared.images):
        return None
    (own_mean, own_std), (mean, std) = (
        (images.settings["mean"], images.settings["std"]) for images in (theirs.images, shared.images)
    )
    if (own_mean, own_std) == (mean, std):
        return None
    channels = range(len(mean))
    return _InputChange(
        [(channel, channel, std[channel] / own_std[channel]) for channel in channels],
        [(mean[channel] - own_mean[channel]) / own_std[channel] for channel in channels],
        len(mean),
        f"images scaled by the mean {_rounded(own_mean)} and std {_rounded(own_std)}, not {_rounded(mean)} and "
        f"{_rounded(std)}",
        "train and read all the models with the same data.normalize, data.mean and data.std",
    )


def _rounded(values: Sequence[float]) -> list[float]:
    return [round(value, 4) for value in values]


def _table_change(theirs: TableSchema, shared: TableSchema) -> _InputChange:
    places, terms, offsets = _places(shared.features), [], []
    for (column, kind, detail), own in _places(theirs.features).items():
        place, std = places[column, kind, detail], theirs.std[own]
        terms.append((own, place, shared.std[place] / std))
        offsets.append((shared.mean[place] - theirs.mean[own]) / std)
        if kind == "number" and (marker := places.get((column, "missing", detail))) is not None:
            # Where the cell is missing, the marker swaps the shared filling value for the model's own.
            gap = (theirs.fill or theirs.mean)[own] - (shared.fill or shared.mean)[place]
            terms.append((own, marker, gap / std))
    difference = "another scaling or order of its table's columns"
    return _InputChange(terms, offsets, len(places), difference, "start all the models from one run, with model.init")


def _places(features: Sequence[Feature]) -> dict[_InputName, int]:
    """The place of each of a table's inputs, by what it stands for."""
    names: list[_InputName] = []
    for feature in features:
        if feature.categories is None:
            names += [(feature.column, "number", place) for place in range(feature.width)]
        else:
            names += [(feature.column, "category", category) for category in feature.categories]
        names += [(feature.column, "missing", place) for place in range(feature.inputs - feature.width)]
    return {name: place for place, name in enumerate(names)}


def _union(tables: Sequence[tuple[str, TableSchema]]) -> TableSchema:
    """The first of the named `tables`, with every category and every marker of a missing value that any has."""
    first_name, first = tables[0]
    features = {feature.column: feature for feature in first.features}
    for name, table in tables[1:]:
        if odd := features.keys() ^ {feature.column for feature in table.features}:
            raise InputError(f"{first_name} and {name} read different columns: only one of them has {min(odd)!r}")
        for theirs in table.features:
            ours = features[theirs.column]
            changes: dict[str, object] = {"marks_missing": ours.marks_missing or theirs.marks_missing}
            if ours.categories is not None and theirs.categories is not None:
                categories = list(dict.fromkeys([*ours.categories, *theirs.categories]))
                changes |= {"categories": categories, "width": len(categories)}
            elif (ours.categories, ours.width) != (theirs.categories, theirs.width):
                raise InputError(
                    f"the column {ours.column!r} holds {_content(ours)} for {first_name}, "
                    f"but {_content(theirs)} for {name}"
                )
            features[ours.column] = ours.model_copy(update=changes)
    old, new = _places(first.features), _places(list(features.values()))

    def spread(values: list[float], added: float) -> list[float]:
        return [values[old[name]] if name in old else added for name in new] if values else []

    scaling = {"mean": spread(first.mean, 0.0), "std": spread(first.std, 1.0), "fill": spread(first.fill, 0.0)}
    return first.model_copy(update={"features": list(features.values()), **scaling})


def _content(feature: Feature) -> str:
    return "categories" if feature.categories is not None else f"{feature.width} number(s)"


def _with_first_layer_changed(state: State, own: nn.Module, change: _InputChange) -> State | None:
    """`state` with `change` folded into the first layer of `own`, or None if that layer has no weights for it."""
    ran = modules_run(own, probe(own))
    first = next((name for name in ran if isinstance(own.get_submodule(name), LAYERS)), None)
    weight = state.get(name := _inside(first, "weight"))
    if first is None or weight is None or weight[0].numel() % len(change.offsets):
        return None
    # The last axis holds a kernel's positions, or a flattened channel's pixels.
    by_input = weight.double().reshape(len(weight), len(change.offsets), -1)
    own_inputs, shared_inputs, factors = change.columns()
    changed = by_input.new_zeros(len(weight), change.size, by_input.shape[2])
    changed.index_add_(1, shared_inputs, by_input[:, own_inputs] * factors[:, None])
    result = state | {name: changed.view(len(weight), -1, *weight.shape[2:]).to(weight.dtype)}
    shift = by_input.sum(2) @ torch.tensor(change.offsets, dtype=torch.float64)
    # A layer before BatchNorm has no bias, and the shift then goes into the norm's mean.
    after = next(iter(ran[ran.index(first) + 1 :]), None)
    for name, sign in ((_inside(first, "bias"), 1), (_inside(after, "running_mean"), -1)):
        if name in state and state[name].shape == shift.shape:
            return result | {name: (state[name] + sign * shift).to(state[name].dtype)}
    return result


def _in_other_units(
    saved: SavedModel, state: State, model: nn.Module, own: tuple[float, float], shared: tuple[float, float]
) -> State:
    """`state`, predicting a label that is standardised by the `shared` mean and deviation in place of its `own`."""
    if own == shared:
        return state
    factor, shift, inputs = own[1] / shared[1], (own[0] - shared[0]) / shared[1], probe(model)
    last = last_layer(model, inputs, 1)
    weight, bias = _inside(last, "weight"), _inside(last, "bias")
    if weight in state and bias in state:
        result = state | {weight: state[weight] * factor, bias: state[bias] * factor + shift}
        if same_outputs(outputs_of(model, state, inputs) * factor + shift, outputs_of(model, result, inputs)):
            return result
    raise InputError(
        f"{saved.name} was trained with another scaling of the label, and its last layer cannot take up the difference "
        "exactly; start all the models from one run, with model.init"
    )


def _inside(module: str | None, tensor: str) -> str:
    return f"{module}.{tensor}" if module else tensor
