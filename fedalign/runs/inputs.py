"""Know a run's data, split file and first weights by their content, wherever they now lie."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from fedalign.config import Config
from fedalign.config.identity import digest
from fedalign.data import Data, Federation
from fedalign.data.partitions.split_file import with_split_digest
from fedalign.errors import InputError
from fedalign.fusion import load_checkpoint
from fedalign.models.backbone import weights_fingerprint
from fedalign.models.for_config import data_for, init_description, model_for
from fedalign.models.pretrained import data_settings
from fedalign.runs.migrations.inputs import init_of_old_run
from fedalign.runs.record import SUMMARY_FILE, read_json
from fedalign.runs.resuming import moved_with
from fedalign.seeding import seeded_globals


class Fingerprints:
    """Digests of what configs read. Each input is read once."""

    def __init__(self) -> None:
        self._data: dict[str, Data] = {}
        self._weights: dict[str, str] = {}
        self._first_weights: dict[str, dict[str, Any]] = {}

    def data(self, config: Config) -> str:
        """The `data_fingerprint` that a run of `config` would record."""
        data = self._loaded(config)
        return with_split_digest(data.fingerprint, config.partition, data)

    def init(self, config: Config) -> str | None:
        """The `init_fingerprint` that a run of `config` would record."""
        # Adapters that the file lacks are drawn from the seed.
        key = config.model_dump_json(include={"data", "model", "stream", *["seed"] * bool(config.model.lora_rank)})
        if config.model.init and key not in self._weights:
            self._weights[key] = weights_fingerprint(load_checkpoint(config.model.init, self._model(config)))
        return self._weights.get(key)

    def has_same_model(self, summary: Mapping[str, Any], config: Config) -> bool:
        """Whether the user's code for the model of `config` draws the first weights that `summary` records, if any."""
        if not (recorded := summary.get("first_weights")):
            return True
        key = config.model_dump_json(include={"data", "model", "stream", "seed"})
        if key not in self._first_weights:
            self._first_weights[key] = describe_first_weights(self._model(config))
        now = self._first_weights[key]
        return now["shapes"] == recorded["shapes"] and math.isclose(now["norm"], recorded["norm"] or 0, rel_tol=1e-6)

    def match(self, folder: Path, saved: Config, config: Config) -> bool:
        """Whether `config` reads what the run in `folder` did, whose config is `saved`. False if that is unreadable."""
        with suppress(InputError):
            same_data = read_json(folder / SUMMARY_FILE).get("data_fingerprint") == self.data(config)
            return same_data and has_same_init(folder, saved, config, self.init(config))
        return False

    def _model(self, config: Config) -> nn.Module:
        federation = Federation(self._loaded(config), config.partition, config.stream, config.seed)
        with seeded_globals(config.seed, "init"):
            return model_for(config, federation)

    def _loaded(self, config: Config) -> Data:
        key = f"{data_settings(config).model_dump_json()} {config.model.init}"
        if key not in self._data:
            self._data[key] = data_for(config, init_description(config))
        return self._data[key]


def describe_first_weights(model: nn.Module) -> dict[str, Any]:
    """A digest of the shapes of `model`, and its norm. The weights' last bits would differ between processors."""
    weights = dict(model.named_parameters())
    shapes = digest({name: [*weight.shape, weight.requires_grad] for name, weight in weights.items()})
    norm = math.hypot(*(float(weight.detach().double().norm()) for weight in weights.values()))
    return {"shapes": shapes[:16], "norm": norm}


def recorded_init(folder: Path, saved: Config) -> str | None:
    """The digest of the `model.init` that the run in `folder`, whose config is `saved`, began with, if it is known."""
    return read_json(folder / SUMMARY_FILE).get("init_fingerprint") or init_of_old_run(folder, saved)


def has_same_init(folder: Path, saved: Config, config: Config, fingerprint: str | None) -> bool:
    """Whether the run in `folder`, whose config is `saved`, began with the `model.init` of `config`.

    `fingerprint` is that file's digest now. Where the run's own cannot be told, the file's place decides.
    """
    if saved.model.init and config.model.init and (recorded := recorded_init(folder, saved)):
        return recorded == fingerprint
    return names_same_init(folder, saved, config)


def names_same_init(folder: Path, saved: Config, config: Config) -> bool:
    """Whether `config` names the `model.init` file of `saved`, allowing for a move together with its run's `folder`."""
    before, now = saved.model.init, config.model.init
    return before == now or bool(
        before and now and os.path.realpath(moved_with(folder, before)) == os.path.realpath(now)
    )
