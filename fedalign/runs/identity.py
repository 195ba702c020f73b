"""Tell whether a folder holds a run of a given config: the same settings, data, weights and code.

A resume and a comparison both decide by `find_changes`. Inputs are known by their content, so they may move.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from fedalign.config import Config
from fedalign.config.identity import SIDE_FILES, digest, effective_settings, settings_changes
from fedalign.config.model import HUBS
from fedalign.data import Data, Federation
from fedalign.data.partitions.external import with_split_digest
from fedalign.errors import InputError
from fedalign.models.backbone import weights_fingerprint
from fedalign.models.build import data_for, init_description, model_for
from fedalign.models.checkpoints.loading import initial_weights
from fedalign.models.origin import origin_of
from fedalign.models.pretrained import data_settings
from fedalign.runs.checkpoint import read_private_facts
from fedalign.runs.migrations.descriptions import migrated_facts
from fedalign.runs.migrations.faults import training_faults
from fedalign.runs.moved import moved_with
from fedalign.runs.object_digests import UNREADABLE
from fedalign.runs.plugins import changed_plugins, plugin_digests, plugin_inputs
from fedalign.runs.record import CHECKPOINT_FILE, SUMMARY_FILE, read_json, saved_config
from fedalign.seeding import seeded_globals
from fedalign.util.objects import PREFIX

WEIGHT_FACTS = ("init_fingerprint", "pretrained_fingerprint", "first_weights")
"""The entries of a summary that describe the weights that the run began with."""


@dataclass(frozen=True)
class Change:
    """One difference between a stored run and a config.

    Attributes:
        kind: What differs.
        text: A clause for the user, which `str` gives too.
        is_certain: False if it cannot be told whether there is a difference.
    """

    kind: Literal["settings", "data", "weights", "code", "training"]
    text: str
    is_certain: bool = True

    def __str__(self) -> str:
        return self.text


class Fingerprints:
    """Digests of what configs read. Each input is read once."""

    def __init__(self) -> None:
        self._data: dict[str, Data] = {}
        self._init: dict[str, str] = {}
        self._pretrained: dict[str, str] = {}
        self._first_weights: dict[str, dict[str, Any]] = {}

    def use_data(self, config: Config, data: Data) -> None:
        """Take `data`, which is loaded already, as that of `config`."""
        self._data[_data_key(config)] = data

    def facts(self, config: Config) -> dict[str, Any]:
        """The entries by which a summary identifies a run of `config`."""
        facts = {
            "data_fingerprint": self.data(config),
            "init_fingerprint": self.init(config),
            "pretrained_fingerprint": self.pretrained(config),
            "first_weights": self.first_weights(config),
            "file_fingerprints": file_fingerprints(config) or None,
            "plugins": plugin_digests(config),
            "plugin_inputs": plugin_inputs(config),
        }
        return {key: value for key, value in facts.items() if value is not None}

    def data(self, config: Config) -> str:
        """A digest of the data and of any split file."""
        data = self._loaded(config)
        return with_split_digest(data.fingerprint, config.partition, data)

    def init(self, config: Config) -> str | None:
        """A digest of the weights in `model.init`, if it is set."""
        key = _model_key(config)
        if config.model.init and key not in self._init:
            self._init[key] = weights_fingerprint(initial_weights(config.model, self._model(config)))
        return self._init.get(key)

    def pretrained(self, config: Config) -> str | None:
        """A digest of the weights that `model.pretrained` gives and, for a folder, of its JSON files."""
        if config.model.name not in HUBS:
            return None
        plain = config.model_copy(update={"seed": 0, "model": config.model.model_copy(update={"lora_rank": None})})
        if (key := _model_key(plain)) not in self._pretrained:
            model = self._model(plain)
            drawn = model.state_dict() if config.model.args.get("pretrained") is False else origin_of(model).fresh
            weights = weights_fingerprint({name: one for name, one in model.state_dict().items() if name not in drawn})
            files = Path(config.model.pretrained or "", config.model.args.get("subfolder", "")).glob("*.json")
            self._pretrained[key] = digest(
                {"weights": weights} | {file.name: file.read_bytes().hex() for file in files}
            )[:16]
        return self._pretrained[key]

    def first_weights(self, config: Config) -> dict[str, Any] | None:
        """For a model of the user's: a digest of its shapes, and two sums of its first weights."""
        key = _model_key(config)
        if ":" in config.model.name and key not in self._first_weights:
            self._first_weights[key] = _describe_weights(self._model(config))
        return self._first_weights.get(key)

    def _model(self, config: Config) -> nn.Module:
        federation = Federation(self._loaded(config), config.partition, config.stream, config.seed)
        with seeded_globals(config.seed, "init"):
            return model_for(config, federation)

    def _loaded(self, config: Config) -> Data:
        if (key := _data_key(config)) not in self._data:
            self._data[key] = data_for(config, init_description(config))
        return self._data[key]


def file_fingerprints(config: Config) -> dict[str, str]:
    """A digest of each small file that `config` reads beside its data, such as a list of devices, by key."""
    digests = {}
    for key, path in effective_settings(config).items():
        try:
            if key in SIDE_FILES:
                with Path(path).open("rb") as file:
                    digests[key] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        except OSError as error:
            raise InputError(f"{key}: {path} cannot be read: {error.strerror}") from None
    return digests


def find_changes(folder: Path, config: Config, fingerprints: Fingerprints) -> list[Change]:
    """How the run in `folder` differs from a run of `config`, which may have more rounds. Empty if it has not begun."""
    if not (folder / SUMMARY_FILE).is_file():
        return []
    saved, facts = saved_config(folder), recorded_facts(folder)
    if changed := settings_changes(saved, config):
        return [Change("settings", changed)]
    if "data_fingerprint" not in facts:
        # A private run keeps this digest in its checkpoint, so it has none before the first.
        has_ended = facts.get("status") in ("completed", "diverged")
        return [Change("data", "it has no checkpoint to tell which data it trained on", False)] if has_ended else []
    if facts["data_fingerprint"] != fingerprints.data(config):
        return [Change("data", "the data or the split file has changed since the run began")]
    for key, now in file_fingerprints(config).items():
        if facts.get("file_fingerprints", {}).get(key) != now:
            return [Change("data", f"the file in {key} has changed since the run began")]
    code = list(_code_changes(facts, config))
    return code + list(_weight_changes(facts, config, fingerprints, has_same_code=not code))


def check_same_run(folder: Path, config: Config, fingerprints: Fingerprints, *, allow_changed_code: bool) -> list[str]:
    """Refuse to carry on the run in `folder` with other inputs than it began with. Returns the changes let through."""
    allowed = []
    for change in find_changes(folder, config, fingerprints):
        if change.kind == "weights" and not change.is_certain and _names_same_init(folder, config):
            # The checkpoint holds the weights that train, and a digest of the others.
            continue
        if change.kind in ("settings", "data") and change.is_certain:
            raise InputError(f"cannot resume {folder}: {change}")
        if not allow_changed_code:
            raise InputError(
                f"cannot resume {folder}: {change}. Start a new run, or add --allow-changed-code to carry on from the "
                "checkpoint all the same"
            )
        allowed.append(str(change))
    return allowed


def find_flaws(folder: Path, config: Config) -> list[Change]:
    """Why the run in `folder` cannot stand for `config` in a comparison, even if nothing has changed since."""
    if not (folder / SUMMARY_FILE).is_file():
        return []
    summary = read_json(folder / SUMMARY_FILE)
    edits = summary.get("code_changes", [])
    flaws = [Change("code", f"it was resumed in spite of a change ({edit['modules']})") for edit in edits]
    if "plugin_inputs" not in summary and (inputs := plugin_inputs(config)):
        flaws.append(Change("code", f"it has no record of what your code read, such as {min(inputs)}", False))
    return flaws + [Change("training", fault) for fault in training_faults(folder, config)]


def recorded_facts(folder: Path) -> dict[str, Any]:
    """The summary of the run in `folder`, with the entries that only its checkpoint holds."""
    return migrated_facts(read_json(folder / SUMMARY_FILE) | read_private_facts(folder / CHECKPOINT_FILE), folder)


def _code_changes(facts: Mapping[str, Any], config: Config) -> Iterator[Change]:
    plugins = plugin_digests(config)
    if plugins and "plugins" not in facts:
        yield Change("code", f"it has no record of the code of {', '.join(plugins)}, which may have changed", False)
    elif changed := changed_plugins(facts.get("plugins", {}), plugins):
        yield Change("code", f"the code of {changed} has changed")
    else:
        inputs = plugin_inputs(config)
        # A file that came into being later is most likely one that the code wrote.
        for name, recorded in facts.get("plugin_inputs", {}).items():
            if UNREADABLE in (recorded, inputs.get(name)):
                yield Change("code", f"{name} cannot be inspected, and may have changed", False)
            elif recorded != inputs.get(name):
                yield Change("code", f"{name} has changed")


def _weight_changes(
    facts: Mapping[str, Any], config: Config, fingerprints: Fingerprints, *, has_same_code: bool
) -> Iterator[Change]:
    for key, source, now in (
        ("pretrained", config.model.pretrained, fingerprints.pretrained(config)),
        ("init", config.model.init, fingerprints.init(config)),
    ):
        recorded = facts.get(f"{key}_fingerprint")
        if now and not recorded:
            yield Change("weights", f"it has no record of the weights in model.{key}, {source}", False)
        elif now and now != recorded:
            yield Change("weights", f"model.{key}, {source}, has changed")
    first = facts.get("first_weights")
    if has_same_code and first and not _are_same_weights(first, fingerprints.first_weights(config) or {}):
        yield Change("weights", f"the model that {config.model.name.removeprefix(PREFIX)} makes has changed")


def _names_same_init(folder: Path, config: Config) -> bool:
    """Whether `config` names the same `model.init` file as the run in `folder`, which may have moved along with it."""
    before, now = saved_config(folder).model.init, config.model.init
    return not (before and now) or Path(moved_with(folder, before)).resolve() == Path(now).resolve()


def _describe_weights(model: nn.Module) -> dict[str, Any]:
    """Sums stand in for a digest, because the last bits of drawn weights differ between processors."""
    weights = dict(model.named_parameters())
    shapes = digest({name: [*weight.shape, weight.requires_grad] for name, weight in weights.items()})
    norm = math.hypot(*(float(weight.detach().double().norm()) for weight in weights.values()))
    # Unlike the norm, this sum depends on each value's sign and place, and on the buffers.
    projection = 0.0
    for place, tensor in enumerate((*weights.values(), *model.buffers())):
        values = tensor.detach().cpu().to_dense().double().flatten().nan_to_num(0, 0, 0).tanh()
        projection += float(values @ torch.arange(place, place + len(values), dtype=torch.float64).cos())
    return {"shapes": shapes[:16], "norm": norm, "projection": projection}


def _are_same_weights(recorded: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    tolerance = 1e-6 * (recorded["norm"] or 0)
    return recorded["shapes"] == now.get("shapes") and all(
        abs((recorded[key] or 0) - now[key]) <= tolerance for key in recorded.keys() - {"shapes"}
    )


def _data_key(config: Config) -> str:
    return f"{data_settings(config).model_dump_json()} {config.model.init}"


def _model_key(config: Config) -> str:
    return config.model_dump_json(include={"data", "model", "stream", "seed"})
