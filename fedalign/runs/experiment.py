"""A config with its data loaded and its model ready to build. The server and every client make the same experiment."""

import json
import uuid
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fedalign.config import Config, ConfigSource, Overrides, dump_config, load_config
from fedalign.config.loading import parse_config
from fedalign.data import Data, Federation
from fedalign.data.description import Description
from fedalign.data.partitions.external import with_split_digest
from fedalign.errors import InputError
from fedalign.models.backbone import Backbone, keeps_backbone_local
from fedalign.models.build import data_for, init_description, model_for
from fedalign.models.checkpoints.loading import initial_weights
from fedalign.runs.moved import load_moved
from fedalign.runs.plugins import changed_plugins, check_globals, plugin_digests, plugin_globals
from fedalign.seeding import seeded_globals


class Experiment:
    """The data, the federation and the model factory of a config.

    Args:
        token: Identifies the run, so that a node knows when to build a new experiment. By default a new one is drawn.
        kept: The description of the `model.init` model, for a node that cannot read that file.
    """

    # Kept between a process's messages, and inherited by forked workers.
    _resident: ClassVar["Experiment | None"] = None

    def __init__(self, config: Config, token: str | None = None, kept: Description | None = None) -> None:
        self.plugins = plugin_digests(config)
        self.data = data_for(config, kept or init_description(config))
        # After the data, whose factory may set a global, and before any model is built.
        self.plugin_globals = plugin_globals(config)
        self.config = load_config(config, {"data.root": self.data.root} if self.data.root else {})
        self.federation = _federation_of(config, self.data)
        self.fingerprint = with_split_digest(self.data.fingerprint, config.partition, self.data)
        self.token = token or uuid.uuid4().hex
        self.workbench: Any = None
        """A client process's resident model, which lives as long as the experiment does."""

    @cached_property
    def description(self) -> Description:
        """What the model's inputs and logits stand for."""
        return Description.of(self.federation, self.config.rounds)

    @cached_property
    def entries(self) -> dict[str, str]:
        """What a message carries so that any node can build this experiment."""
        entries = {"experiment": dump_config(self.config), "token": self.token, "fingerprint": self.fingerprint}
        # A node need not be able to read `model.init`, whose alphabet or columns the data takes.
        entries |= {"description": self.description.model_dump_json()} if self.config.model.init else {}
        return entries | {"plugins": json.dumps(self.plugins), "globals": json.dumps(self.plugin_globals)}

    @classmethod
    def from_entries(cls, entries: dict[str, str], data_root: str | None = None) -> "Experiment":
        """The experiment that a message's `entries` describe. A process builds it once for each run."""
        if cls._resident is None or cls._resident.token != entries["token"]:
            config = load_config(parse_config(entries["experiment"]), {"data.root": data_root} if data_root else {})
            kept = Description.model_validate_json(entries["description"]) if "description" in entries else None
            experiment = cls(config, entries["token"], kept)
            if experiment.fingerprint != entries["fingerprint"]:
                raise InputError(f"this node's {config.data.name} or split file differs from the server's")
            if changed := changed_plugins(json.loads(entries["plugins"]), experiment.plugins):
                raise InputError(f"the code of {changed} was edited during the run, or differs on this node")
            check_globals(json.loads(entries["globals"]), config)
            cls._resident = experiment
        return cls._resident

    @classmethod
    def set_resident(cls, experiment: "Experiment | None") -> None:
        """Make `experiment` the result of `from_entries` in this process and in those that it forks."""
        cls._resident = experiment

    def make_model(self) -> nn.Module:
        """Build the model, with weights drawn from the global generator."""
        return model_for(self.config, self.federation)

    def seeded_model(self, *address: int | str) -> nn.Module:
        """Build the model, with weights that follow from the seed and `address`."""
        with seeded_globals(self.config.seed, "init", *address):
            return self.make_model()

    def backbone(self, model: nn.Module) -> Backbone:
        """The frozen weights of `model`, from `seeded_model()`. Any `model.init` is loaded into `model` first."""
        if self.config.model.init and keeps_backbone_local(self.config):
            model.load_state_dict(initial_weights(self.config.model, model))
        return Backbone(self.config, model)

    def initial_state(self, model: nn.Module, backbone: Backbone | None = None) -> dict[str, Tensor]:
        """The run's first weights, without those of `backbone`. `model` comes from `seeded_model()`."""
        state = initial_weights(self.config.model, model) if self.config.model.init else model.state_dict()
        state = backbone.without(state) if backbone else state
        return {name: tensor.detach().cpu().contiguous().clone() for name, tensor in state.items()}

    def example_inputs(self, device: torch.device | None = None) -> Tensor:
        """A batch of up to four training inputs."""
        return next(iter(self.federation.batches("train", 0, 4, stop=4, device=device)))[0]


def load_federation(config: ConfigSource, overrides: Overrides = ()) -> Federation:
    """Load the data and its division among the clients, exactly as a run of `config` does.

    Args:
        config: A TOML file, a ready experiment's name, a run folder, a mapping or a `Config`.
        overrides: "key=value" strings, or a mapping from dotted keys.

    Returns:
        The federation. Its `data` is the whole data set.
    """
    config = load_moved(config, overrides)
    return _federation_of(config, data_for(config, init_description(config)))


def _federation_of(config: Config, data: Data) -> Federation:
    return Federation(data, config.partition, config.stream, config.seed, pooled=config.strategy.name == "centralised")


def trainable(model: nn.Module) -> dict[str, Tensor]:
    """The parameters of `model` that need a gradient, by name."""
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def tied_names(model: nn.Module) -> dict[str, str]:
    """Map each further name of a tied parameter to the parameter's first name."""
    first = {id(weight): name for name, weight in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {name: first[id(weight)] for name, weight in every if name != first[id(weight)]}
