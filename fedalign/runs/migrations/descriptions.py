"""Say what a run's inputs and logits stood for, and what it began from, where its release did not record that."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from fedalign.config import Config, load_config
from fedalign.config.data import DataSettings, PartitionSettings
from fedalign.config.identity import digest
from fedalign.config.local import CORRECTIONS, REGULARIZERS
from fedalign.config.model import HUBS
from fedalign.config.training import STRATEGIES
from fedalign.data import Federation, load_data
from fedalign.data.description import Description, read_description
from fedalign.data.limits import cache_folder
from fedalign.data.registry import open_source
from fedalign.errors import InputError
from fedalign.models.backbone import weights_fingerprint
from fedalign.models.libraries import loading
from fedalign.models.pretrained import data_settings
from fedalign.runs.checkpoint import read_checkpoint
from fedalign.runs.migrations.settings import began_before_4f246c3, saved_settings
from fedalign.runs.moved import load_moved
from fedalign.runs.record import CHECKPOINT_FILE, FORMAT, PARTITION_FILE, SUMMARY_FILE, read_json

PLAIN_RESIZING: dict[str, Any] = {"interpolation": "bilinear", "bgr": False, "centre_crop": 1.0, "keep_aspect": False}
"""How the first two releases resized images, and what a description means when it leaves these keys out."""
_WHOLE_PARTITIONS = ("iid", "dirichlet", "quantity", "natural")
_UNTOUCHING = {*CORRECTIONS, *REGULARIZERS}


def describe_run(folder: Path, config: Config) -> Description:
    """The description of the saved model of the run in `folder`, whose settings are `config`."""
    kept = read_description(folder)
    if kept is None and not began_before_4f246c3(folder):
        raise InputError(f"{folder} is damaged: its model.json is missing")
    is_unfinished = read_json(folder / SUMMARY_FILE).get("status") != "completed"
    # Format 1 described the last task that was planned.
    stopped_in_stream = is_unfinished and config.stream.name != "none" and saved_settings(folder) is not None
    if kept and not stopped_in_stream:
        return kept
    found = _from_data(folder, config, read_checkpoint(folder / CHECKPOINT_FILE).round if stopped_in_stream else None)
    return kept.model_copy(update={"classes": found.classes}) if kept else found


def _from_data(folder: Path, config: Config, last_round: int | None) -> Description:
    settings = data_settings(_as_trained(config, folder)).model_copy(update={"join_names": False})
    try:
        data = load_data(_with_old_normalisation(settings))
    except InputError as error:
        if "is in both the train and the" not in str(error):
            raise
        data = load_data(_with_old_normalisation(_with_overlapping_splits(settings)))
    trained_on = sum(map(sum, read_json(folder / PARTITION_FILE)["counts"]))
    follows_data = data.batcher.recipe and settings.normalize and settings.mean is None
    uses_every_example = config.stream.name == "none" and config.partition.name in _WHOLE_PARTITIONS
    if follows_data and uses_every_example and trained_on != data.size("train"):
        raise InputError(
            f"{folder} trained on {trained_on:,} examples, and its data now gives {data.size('train'):,}, so its "
            "normalisation cannot be worked out"
        )
    pooled = Federation(data, PartitionSettings(name="shared", clients=1), config.stream, config.seed)
    return Description.of(pooled, last_round or config.rounds)


def known_of_old_run(folder: Path) -> Description | None:
    """The description of the run in `folder` or, if its data is out of reach, the names of its classes."""
    with suppress(InputError):
        return describe_run(folder, load_moved(folder))
    with suppress(InputError, KeyError):
        if not (config := load_config(folder)).data.is_text and config.stream.name == "none":
            return Description(classes=read_json(folder / PARTITION_FILE)["classes"])
    return None


def _as_trained(config: Config, folder: Path) -> Config:
    """`config`, stating how the run in `folder` prepared images for its pretrained model, if today's code differs."""
    data, model = config.data, config.model
    if model.name not in HUBS or data.is_text or data.tokens or not began_before_4f246c3(folder):
        return config
    used = _old_image_settings(model.name, model.pretrained) | PLAIN_RESIZING
    return load_config(config, {f"data.{key}": value for key, value in used.items() if getattr(data, key) is None})


def _with_overlapping_splits(data: DataSettings) -> DataSettings:
    """`data`, read from a copy in which a file is in every split that its name mentions, as it was then."""
    from datasets import load_dataset

    copy = cache_folder() / "overlapping" / digest(data.model_dump(include={"dataset", "subset", "root"}))[:16]
    splits = load_dataset(data.dataset or data.root, data.subset, cache_dir=data.root if data.dataset else None)
    splits.save_to_disk(copy)
    return data.model_copy(update={"dataset": None, "subset": None, "root": str(copy)})


def _with_old_normalisation(data: DataSettings) -> DataSettings:
    """Images and arrays were normalised by channel, over the whole source and so with any held-out examples."""
    if data.is_text or data.tokens or (data.mean and data.std):
        return data
    # With a mean of its own, an array of rows is read as it was then.
    stored, _ = open_source(data.model_copy(update={"mean": [0.0], "std": [1.0]}), None)
    mean, std = (stored.mean, [value or 1.0 for value in stored.std]) if data.normalize else ([0.0], [1.0])
    return data.model_copy(update={"normalize": True, "mean": data.mean or mean, "std": data.std or std})


def _old_image_settings(hub: str, pretrained: str | None) -> dict[str, Any]:
    with loading(hub, pretrained, "preprocessing") as name, torch.random.fork_rng([]):
        if hub == "timm":
            import timm

            found = timm.create_model(name).pretrained_cfg
            (channels, side, _), mean, std = found["input_size"], found["mean"], found["std"]
        else:
            from transformers import AutoImageProcessor

            processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
            size = processor["crop_size"] if processor.get("do_center_crop") else processor["size"]
            side = size.get("height") or size["shortest_edge"]
            mean, std = processor["image_mean"], processor["image_std"]
            channels = len(mean)
            mean, std = (mean, std) if processor.get("do_normalize", True) else ([0.0], [1.0])
    return {"resize": side, "channels": channels, "mean": list(mean), "std": list(std)}


def migrated_facts(facts: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The `facts` of the summary in `folder`, with digests that can be compared with today's."""
    if "init_fingerprint" not in facts and (saved := load_config(folder)).model.init:
        facts = facts | {"init_fingerprint": _first_weights_digest(folder, saved)}
    if facts.get("format") != FORMAT and any(name.startswith("the object ") for name in facts.get("plugins", {})):
        # Objects were digested in another way.
        facts = {key: value for key, value in facts.items() if key != "plugins"}
    return facts


def _first_weights_digest(folder: Path, saved: Config) -> str | None:
    """The digest of the checkpoint's first weights, unless the config `saved` changed them before round 1."""
    if saved.strategy.name in STRATEGIES and not saved.strategy.prune and saved.methods.keys() <= _UNTOUCHING:
        # A finished run needs no checkpoint.
        with suppress(InputError):
            return weights_fingerprint(read_checkpoint(folder / CHECKPOINT_FILE).parts.get("initial", {}))
    return None
