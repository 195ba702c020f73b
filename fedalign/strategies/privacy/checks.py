"""Under [privacy], refuse each way by which a client's data could reach the model without the clip and the noise."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fedalign.clients.uploads.packing import RESIDUAL_KEY
from fedalign.config import Config, load_config
from fedalign.config.uploads import FORGERIES
from fedalign.data.catalog import CATALOG
from fedalign.data.tables.schema import TableSchema
from fedalign.errors import InputError
from fedalign.models.checkpoints.descriptions import description_with, run_folder_of
from fedalign.models.for_config import init_description
from fedalign.models.pretrained import data_settings
from fedalign.runs.experiment import Experiment
from fedalign.seeding import seeded_globals
from fedalign.strategies.aggregators import Aggregator
from fedalign.strategies.fedavg import FedAvg
from fedalign.strategies.privacy.accounting import noise_for
from fedalign.training.needs import Needs
from fedalign.util.imports import load_object

if TYPE_CHECKING:
    from fedalign.resets import Resets

# Their channel statistics and alphabet are public knowledge.
_PUBLISHED = (*CATALOG, "fashion-mnist-sample", "shakespeare")
_UNDECLARED = "does not declare Needs(private=True), so it may use the clients' data without noise"


def check_privacy(experiment: Experiment, strategy: FedAvg, resets: "Resets | None") -> None:
    """Raise InputError, naming every setting of `experiment` that lies outside the guarantee."""
    found = [*_settings(experiment), *_parts(experiment, strategy, resets), *_data(experiment), *_model(experiment)]
    if found:
        raise InputError("\n- ".join(["[privacy] could not vouch for its ε, because", *found]))
    delta, clients = experiment.config.privacy.delta, len(experiment.federation.client_sizes(0))
    if delta * clients >= 1:
        warnings.warn(
            f"privacy.delta = {delta:g} would allow one of the {clients:,} clients' data to be published whole; "
            f"set it well under {1 / clients:.2g}",
            stacklevel=1,
        )


def check_extension(folder: Path, config: Config, last: dict[str, Any]) -> None:
    """Refuse to carry on the run in `folder` as `config` if it would pass its target ε. `last` is its latest line."""
    target, delta, planned = config.privacy.epsilon, config.privacy.delta, load_config(folder).rounds
    if target is None:
        return
    if config.rounds > planned:
        raise InputError(
            f"cannot extend {folder}: its noise spends all of privacy.epsilon = {target:g} in {planned} rounds. "
            "Only a run that sets privacy.noise_multiplier can be extended, and its ε then grows"
        )
    if (noise := noise_for(target, config.strategy.fraction, planned, delta)) != last["noise_multiplier"]:
        raise InputError(
            f"cannot resume {folder}: its noise multiplier was {last['noise_multiplier']}, and the accountant now "
            f"gives {noise}; install the releases of fedalign and dp-accounting that it began with"
        )


def _settings(experiment: Experiment) -> Iterator[str]:
    config, strategy = experiment.config, experiment.config.strategy
    if strategy.name == "centralised":
        yield "strategy.name = \"centralised\" pools all clients' examples, so no client's part can be clipped"
    if strategy.kept_local:
        named = "strategy.keep_local" if strategy.keep_local else f'strategy.name = "{strategy.name}"'
        yield f"{named} puts the exact mean of the clients' own weights into the global model"
    if strategy.has_timeout:
        yield "strategy.timeout lets one slow client make others late"
    if config.partition.name == "shared":
        yield 'partition.name = "shared" gives every client all the data, so hiding one client hides nothing'
    if config.model.init and (earlier := run_folder_of(Path(config.model.init))):
        source = {"name", "dataset", "subset", *["root"] * (config.data.name not in _PUBLISHED)}
        theirs, kept = load_config(earlier).data, description_with(earlier)
        is_apart = (
            theirs.classes and config.data.classes and kept and {*kept.classes}.isdisjoint(experiment.data.classes)
        )
        if theirs.model_dump(include=source) == config.data.model_dump(include=source) and not is_apart:
            yield "model.init was trained on this same data, which ε would not count"


def _parts(experiment: Experiment, strategy: FedAvg, resets: "Resets | None") -> Iterator[str]:
    config, aggregator = experiment.config, strategy.aggregator
    if not _is_private(strategy):
        yield f'strategy.name = "{config.strategy.name}" {_UNDECLARED}'
    if not strategy._allows_empty_rounds:
        yield "strategy.min_replies would stop the run according to who took part"
    if strategy.fraction != config.strategy.fraction and ":" in config.strategy.name:
        yield f'strategy.name = "{config.strategy.name}" has a fraction of its own; give it in strategy.fraction'
    # A Flower strategy that is named as the strategy runs as its aggregator.
    key = "name" if config.strategy.aggregator == "mean" else "aggregator"
    if aggregator.needs.all_replies or type(aggregator).add is not Aggregator.add:
        yield f'strategy.{key} = "{getattr(config.strategy, key)}" reads single clients\' updates'
    elif not _is_private(aggregator):
        yield f'strategy.{key} = "{getattr(config.strategy, key)}" {_UNDECLARED}'
    halves = [half for half in strategy.server_halves if half.slot != RESIDUAL_KEY]
    for name, half in zip([*config.methods, "correction"], halves, strict=False):
        if half.method.overrides("collect"):
            yield f'the local method "{name}" collects single clients\' replies on the server'
        elif not _is_private(half.method):
            yield f'the local method "{name}" {_UNDECLARED}'
    if strategy._packing and strategy._packing.codec and not _is_private(strategy._packing.codec):
        yield f'upload.name = "{config.upload.name}" {_UNDECLARED}'
    if strategy._attack and config.attack.name in FORGERIES:
        yield f"attack.name = \"{config.attack.name}\" lets one client's data change every attacker's update"
    for path in config.client.mods:
        if not _is_private(load_object(path, "client.mods")):
            yield f'client.mods = "{path}" {_UNDECLARED}'
    for name in resets._reading_activations if resets else ():
        yield f'reset.name = "{name}" is given the clients\' activation counts'


def _is_private(part: object) -> bool:
    return isinstance(needs := getattr(part, "needs", None), Needs) and needs.private


def _data(experiment: Experiment) -> Iterator[str]:
    """What is fitted to all clients' examples lets one client change every other client's update."""
    settings, data, kept = data_settings(experiment.config), experiment.data, init_description(experiment.config)
    if settings.name in _PUBLISHED:
        return
    if schema := data.schema:
        # What the run of `model.init` did not supply was fitted here.
        known = kept.table if kept and kept.table else TableSchema()
        if settings.normalize and (schema.mean, schema.std, schema.target) != (known.mean, known.std, known.target):
            yield (
                "data.normalize standardises columns and regression's labels by all clients' rows; scale them by "
                "public constants, and set it to false"
            )
        for column in [one.column for one in schema.features if one.categories and one not in known.features][:1]:
            yield f"the categories of the column {column!r} are read from the clients' rows; write them as numbers"
    if data.tokens is None:
        is_fitted = settings.normalize and (settings.mean is None or settings.std is None)
        if is_fitted and not (data.schema and data.schema.features):
            yield (
                "data.normalize measures its means and deviations on all clients' images; give public ones in "
                "data.mean and data.std, or set it to false"
            )
    elif settings.tokens and ":" in settings.name:
        if settings.vocabulary is None:
            yield "the vocabulary is read from the clients' tokens; set data.vocabulary"
    elif data.tokens.alphabet and not (settings.alphabet or (kept and kept.tokens and kept.tokens.alphabet)):
        yield "the alphabet is read from the clients' texts; set data.alphabet or data.tokenizer"


def _model(experiment: Experiment) -> Iterator[str]:
    """Whatever a forward pass writes into a model holds data, and even an unsaved buffer passes to the next client."""
    model = experiment.seeded_model().train()

    def tensors() -> dict[str, torch.Tensor]:
        return dict(model.named_parameters()) | dict(model.named_buffers())

    before = {name: tensor.detach().clone() for name, tensor in tensors().items()}
    with torch.no_grad(), seeded_globals(0, "check"):
        model(experiment.example_inputs(next(model.parameters()).device))
    for name in [name for name, tensor in tensors().items() if name not in before or not tensor.equal(before[name])][
        :1
    ]:
        yield (
            f"the model's forward pass writes to {name}, as BatchNorm does to its statistics; use GroupNorm or "
            'LayerNorm, as with model.norm = "group"'
        )
