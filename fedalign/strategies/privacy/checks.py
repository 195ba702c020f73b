"""Under [privacy], refuse each way by which a client's data could reach the model without the clip and the noise."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from fedalign.config import Config, load_config
from fedalign.config.ignored import IgnoredSettingWarning
from fedalign.config.uploads import FORGERIES
from fedalign.data import Data
from fedalign.data.catalog import CATALOG
from fedalign.data.tables.schema import TableSchema
from fedalign.errors import InputError
from fedalign.models.build import data_for, init_description
from fedalign.models.checkpoints.files import run_folder_of
from fedalign.models.pretrained import data_settings
from fedalign.runs.experiment import Experiment
from fedalign.runs.identity import recorded_facts
from fedalign.runs.moved import load_moved
from fedalign.seeding import seeded_globals
from fedalign.strategies.aggregators import Aggregator
from fedalign.strategies.fedavg import FedAvg
from fedalign.strategies.parts import Protocol
from fedalign.training.needs import Needs
from fedalign.util.imports import load_object

if TYPE_CHECKING:
    from fedalign.resets import Resets

# Their channel statistics and alphabet are public knowledge.
_PUBLISHED = (*CATALOG, "fashion-mnist-sample", "shakespeare")
_LEAST_DELTA = 1e-9
_UNDECLARED = "does not declare Needs(private=True), so it may use the clients' data without noise"


def check_privacy(experiment: Experiment, strategy: FedAvg, resets: "Resets | None") -> None:
    """Raise InputError, naming every setting of `experiment` that lies outside the guarantee."""
    config = experiment.config
    found = [*_settings(experiment), *_first_weights(experiment), *_parts(experiment, strategy, resets)]
    found += [*_data(experiment), *_model(experiment)]
    if config.privacy.hides_clients:
        found += [*_measurements(config, strategy), *_description(experiment)]
    if found:
        raise InputError("\n- ".join(["[privacy] could not vouch for its ε, because", *found]))
    if config.privacy.hides_clients and config.barrier.every and config.barrier != type(config.barrier)():
        warnings.warn(
            "[barrier] does nothing under [privacy], since barriers are measured on clients' own models; "
            "on public data, set privacy.public_data = true",
            IgnoredSettingWarning,
            stacklevel=1,
        )


def has_public_scores(experiment: Experiment) -> bool:
    """Whether the run's scores are on examples that are no client's."""
    return _has_public_test_set(experiment) and not experiment.config.scores_training_set


def _has_public_test_set(experiment: Experiment) -> bool:
    return not (experiment.data.holds_out_test or experiment.config.partition.name == "natural")


def _measurements(config: Config, strategy: FedAvg) -> Iterator[str]:
    asked = {
        "output.keep_clients": config.output.keep_clients,
        "[clock]": config.clock.is_set,
        "eval.clients": config.eval.clients,
        "diagnostics.every": config.diagnostics.every,
        "data.validation": config.data.validation,
        "the strategy's fraction_evaluate": strategy.fraction_evaluate,
    }
    for key in filter(asked.get, asked):
        yield f"{key} would write figures of clients without noise; on public data, set privacy.public_data = true"
    if config.output.wandb:
        yield "output.wandb would send out each round's time, which tells who joined; use output.tensorboard"


def _description(experiment: Experiment) -> Iterator[str]:
    """The model's shape and `model.json` get no noise, so no single client may decide them."""
    settings, data, kept = experiment.config.data, experiment.data, init_description(experiment.config)
    if settings.name in _PUBLISHED:
        return
    # Columns or an array's width name the labels of multi-label data; lists in a table do not.
    has_columns = settings.task == "multi-label" and bool(settings.label_columns or settings.name != "table")
    is_known = settings.classes or has_columns or (kept and kept.classes == data.classes)
    is_read = not (data.is_regression or data.predicts_tokens or is_known)
    if is_read and not (_has_public_test_set(experiment) and data.class_totals(data.examples("test")).all()):
        yield "the classes are read from the clients' labels; list them in data.classes"
    if data.tokens and data.tokens.longest and data.input_shape[0] < data.tokens.longest:
        yield (
            "the inputs are as long as the clients' longest text; set data.context to a round number that some texts "
            "reach"
        )


def _settings(experiment: Experiment) -> Iterator[str]:
    config, strategy = experiment.config, experiment.config.strategy
    delta, clients = config.privacy.delta, len(experiment.federation.client_sizes(0))
    if delta < _LEAST_DELTA:
        yield f"privacy.delta = {delta:g} is under {_LEAST_DELTA:g}, where the accountant's rounding makes ε too low"
    if delta * clients >= 1:
        yield (
            f"privacy.delta = {delta:g} would allow one of the {clients:,} clients' data to be published whole; "
            f"set it well under {1 / clients:.2g}"
        )
    if strategy.name == "centralised":
        yield "strategy.name = \"centralised\" pools all clients' examples, so no client's part can be clipped"
    if strategy.kept_local:
        named = "strategy.keep_local" if strategy.keep_local else f'strategy.name = "{strategy.name}"'
        yield f"{named} puts the exact mean of the clients' own weights into the global model"
    if strategy.has_timeout:
        yield "strategy.timeout lets one slow client make others late"
    if config.partition.name == "shared":
        yield 'partition.name = "shared" gives every client all the data, so hiding one client hides nothing'


def _first_weights(experiment: Experiment) -> Iterator[str]:
    """Follow `model.init` back through every run that it came from."""
    init, visited = experiment.config.model.init, set()
    while init and (folder := run_folder_of(Path(init))) and folder.resolve() not in visited:
        visited.add(folder.resolve())
        earlier = load_moved(folder)
        is_same = _trained_on_same_data(experiment, earlier, recorded_facts(folder).get("data_fingerprint"))
        if is_same is None:
            yield f"model.init comes from {folder}, whose data cannot be read to tell that it is not this same data"
        elif is_same:
            yield f"model.init was trained on this same data, in {folder}, which ε would not count"
        init = earlier.model.init


def _trained_on_same_data(experiment: Experiment, earlier: Config, fingerprint: str | None) -> bool | None:
    """Whether the run of `earlier`, whose data had `fingerprint`, saw any of these examples. None if unknowable."""
    ours, theirs = experiment.config.data, earlier.data
    if fingerprint in (experiment.fingerprint, experiment.data.fingerprint):
        return True
    # Nothing is downloaded or imported for another source than this run's own.
    is_same_source = (theirs.name, theirs.dataset) == (ours.name, ours.dataset)
    if theirs.name in _PUBLISHED and not is_same_source:
        return False
    if is_same_source or (theirs.root and ":" not in theirs.name and not theirs.dataset):
        with suppress(InputError):
            if _share_examples(experiment.data, data := data_for(earlier, init_description(earlier))):
                return True
            if fingerprint in (None, data.fingerprint):
                return False
    if fingerprint is None:
        return None
    # The earlier run's files have moved or changed, so try this run's files under the earlier settings.
    if is_same_source and ours.root:
        with suppress(InputError):
            data = data_for(load_config(earlier, {"data.root": ours.root}), init_description(earlier))
            return data.fingerprint == fingerprint and _share_examples(experiment.data, data)
    return False


def _share_examples(first: Data, second: Data) -> bool:
    """Whether two training sets have more examples in common than chance gives, as it does in a table of few values."""
    ours, theirs = first.example_digests(), second.example_digests()
    # On average, unrelated sets share no more examples than they repeat within themselves.
    repeats = first.size("train") - len(ours) + second.size("train") - len(theirs)
    return len(ours & theirs) > min(repeats, len(ours) / 2, len(theirs) / 2)


def _parts(experiment: Experiment, strategy: FedAvg, resets: "Resets | None") -> Iterator[str]:
    config, aggregator = experiment.config, strategy.aggregator
    if not _is_private(strategy):
        yield f'strategy.name = "{config.strategy.name}" {_UNDECLARED}'
    if type(strategy.protocol) is not Protocol:
        yield f'ε covers protocol.name = "sync" alone, and the protocol is {type(strategy.protocol).__name__}'
    if strategy.required_replies is not None:
        yield "strategy.min_replies would stop the run according to who took part"
    for key in ("fraction", "dropout") if ":" in config.strategy.name else ():
        if getattr(strategy, key) != getattr(config.strategy, key):
            yield f'strategy.name = "{config.strategy.name}" has a {key} of its own; give it in strategy.{key}'
    # A Flower strategy that is named as the strategy runs as its aggregator.
    key = "name" if config.strategy.aggregator == "mean" else "aggregator"
    if aggregator.needs.all_replies or type(aggregator).add is not Aggregator.add:
        yield f'strategy.{key} = "{getattr(config.strategy, key)}" reads single clients\' updates'
    elif not _is_private(aggregator):
        yield f'strategy.{key} = "{getattr(config.strategy, key)}" {_UNDECLARED}'
    for name, half in zip(config.methods, strategy.local_methods, strict=False):
        if half.method.keeps_local:
            yield f'the local method "{name}" puts the exact mean of the clients\' own weights into the global model'
        elif half.method.overrides("personalise"):
            yield f'the local method "{name}" has the run judged by the clients\' own models, which get no noise'
        elif half.method.overrides("collect"):
            yield f'the local method "{name}" collects single clients\' replies on the server'
        elif not _is_private(half.method):
            yield f'the local method "{name}" {_UNDECLARED}'
    if (packing := strategy.client_setup.packing) and packing.codec and not _is_private(packing.codec):
        yield f'upload.name = "{config.upload.name}" {_UNDECLARED}'
    if config.attack.share and config.attack.name in FORGERIES:
        yield f"attack.name = \"{config.attack.name}\" lets one client's data change every attacker's update"
    for path in config.client.mods:
        if not _is_private(load_object(path, "client.mods")):
            yield f'client.mods = "{path}" {_UNDECLARED}'
    for name in resets.reading_activations if resets else ():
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
        fitted = [feature for feature in schema.features if feature not in known.features]
        if schema.fill != known.fill or any(feature.marks_missing for feature in fitted):
            yield "missing cells are filled and marked from all clients' rows; fill them with public constants"
        if column := next((feature.column for feature in fitted if feature.categories), None):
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
    written = (name for name, tensor in tensors().items() if name not in before or not tensor.equal(before[name]))
    if name := next(written, None):
        yield (
            f"the model's forward pass writes to {name}, as BatchNorm does to its statistics; use GroupNorm or "
            'LayerNorm, as with model.norm = "group"'
        )
