"""Settings for the server's strategy and the clients' training."""

import inspect
import pkgutil
from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from fedalign.config.base import IMPORT_PATH, PATH, Float, Int, OneOf, Section, UsedIf, used_if_set, used_with
from fedalign.config.local import CORRECTIONS
from fedalign.config.model import Patterns

PERSONALISED = ("fedbn", "fedper", "local")
PRESETS = (*CORRECTIONS, "fedacg")
"""The strategies that are FedAvg with the local method of the same name."""
MASKED = ("fedpfn", "fedpnu", "anchored")
STRATEGIES = ("fedavg", *MASKED, *PRESETS, *PERSONALISED, "centralised")
_ADAPTIVE = {"lr": "server_lr", "beta1": "server_momentum", "beta2": "server_beta2", "tau": "server_tau"}
# Each built-in aggregator: its class in strategies/aggregators, and the keys of [strategy] that give its arguments.
# None in place of the keys means that it takes `strategy.aggregator_args`, as a user's aggregator does.
AGGREGATOR_CLASSES: dict[str, tuple[str, dict[str, str] | None]] = {
    "mean": ("base:Aggregator", {}),
    "fedavgm": ("optimizers:FedAvgM", {"lr": "server_lr", "momentum": "server_momentum"}),
    "nesterov": ("optimizers:Nesterov", {"lr": "server_lr", "momentum": "server_momentum"}),
    "fedadam": ("optimizers:FedAdam", _ADAPTIVE),
    "fedyogi": ("optimizers:FedYogi", _ADAPTIVE),
    "median": ("robust:Median", {}),
    "trimmed-mean": ("robust:TrimmedMean", {"trim": "trim"}),
    "matched": ("matched:Matched", {}),
    "regmean": ("regmean:RegMean", None),
    "matched-regmean": ("regmean:MatchedRegMean", None),
}
AGGREGATORS = tuple(AGGREGATOR_CLASSES)
_LONGEST_WAIT = 43_200.0

_FEDERATED = UsedIf("name", lambda strategy: strategy.name != "centralised", swappable=True)
# Whether a class of the user's takes a mask cannot be told without importing it.
_MASKED = used_with("name", "fedpfn", "fedpnu", PATH, swappable=True)
_ANCHORED = used_with("name", "anchored", PATH, swappable=True)


def _argument(key: str, *, swappable: bool = False) -> UsedIf:
    return UsedIf("aggregator", lambda strategy: key in (strategy.aggregator_keys or {}).values(), swappable)


class StrategySettings(Section):
    name: Annotated[str, OneOf(STRATEGIES, importable=True)] = "fedavg"
    """The strategy. `anchored` fixes a few weights of each hidden neuron at large values that all clients share.
    `fedprox`, `scaffold`, `feddyn` and `fedacg` are `fedavg` with that method at the end of
    `local.name`. `fedbn`, `fedper` and `local` are `fedavg` with that `keep_local`. With `centralised`, one model
    trains on all clients' examples together."""
    keep_local: Annotated[Patterns, _FEDERATED] = []
    """Parameters and buffers that stay with each client, by name or `*` pattern. `fedbn` stands for the normalisation
    layers, `fedper` for the classifier, and `local` for everything."""
    mask_ratio: Annotated[Float, _MASKED] = Field(0.4, ge=0, le=1)
    """The chance that a weight is frozen."""
    mask_every: Annotated[Int, _MASKED] = Field(1, ge=0)
    """Redraw the mask every this many rounds; 0 never does."""
    mask_layers: Annotated[Patterns, used_with("name", *MASKED, PATH, swappable=True)] = []
    """Mask only these layers or parameters, by name or `*` pattern. Empty: all, or for `anchored` the hidden linear
    and convolution layers."""
    anchor_share: Annotated[Float, _ANCHORED] = Field(0.125, gt=0, lt=1)
    """The share of each hidden neuron's incoming weights that `anchored` fixes. It fixes at least two."""
    anchor_norm: Annotated[Float, _ANCHORED] = Field(3.0, gt=0, le=1e6)
    """The root-mean-square norm of a neuron's fixed weights. A fresh PyTorch neuron's whole norm is 0.58."""
    prune: Annotated[bool, used_with("name", "fedpfn", PATH, swappable=True)] = False
    """The pruning control: frozen weights are zero. Needs `fedpfn` with `mask_every = 0`."""
    fraction: Annotated[Float, _FEDERATED] = Field(1.0, gt=0, le=1)
    """The share of clients sampled each round, rounded to the nearest count and at least one."""
    sampler: Annotated[str, OneOf(("uniform", "power-of-choice"), importable=True), _FEDERATED] = "uniform"
    """Who trains. `power-of-choice` takes the candidates with the highest loss. A path names a `Sampler`."""
    candidates: Annotated[Int | None, used_with("sampler", "power-of-choice", swappable=True)] = Field(None, ge=1)
    """The clients that `power-of-choice` draws and scores each round. Unset: twice as many as train, or else all."""
    sampler_args: Annotated[dict[str, Any], used_with("sampler", PATH)] = {}
    """Keyword arguments for a sampler given by path."""
    dropout: Annotated[Float, _FEDERATED] = Field(0.0, ge=0, lt=1)
    """The chance that a sampled client drops out of a round."""
    min_replies: Int | None = Field(None, ge=1)
    """The run fails when a round has fewer good replies. Unset: 1, but a round whose every client drops out passes."""
    timeout: Float = Field(_LONGEST_WAIT, gt=0, le=_LONGEST_WAIT)
    """Seconds to wait for a client (on Flower's runtimes, for up to 64 together); a later reply is left out. It has no
    effect on the embedded engine with `engine.workers = 0`. Setting it leaves each worker one lane."""
    aggregator: Annotated[str, OneOf(AGGREGATORS, importable=True)] = "mean"
    """How replies become the next model. A path may name any Flower strategy."""
    server_lr: Annotated[Float | None, _argument("server_lr")] = Field(None, gt=0)
    """The server optimiser's learning rate. Unset: 1 for `fedavgm`, 0.7 for `nesterov`, and otherwise 0.01."""
    server_momentum: Annotated[Float, _argument("server_momentum")] = Field(0.9, ge=0, lt=1)
    """Momentum of `fedavgm` and `nesterov`; β₁ of `fedadam` and `fedyogi`."""
    server_beta2: Annotated[Float, _argument("server_beta2")] = Field(0.99, ge=0, lt=1)
    """β₂ of `fedadam` and `fedyogi`."""
    server_tau: Annotated[Float, _argument("server_tau")] = Field(1e-3, gt=0)
    """τ, added to the denominator of `fedadam` and `fedyogi`."""
    trim: Annotated[Float, _argument("trim", swappable=True)] = Field(0.2, ge=0, lt=0.5)
    """The share that `trimmed-mean` cuts from each end."""
    args: Annotated[dict[str, Any], used_with("name", PATH)] = {}
    """Keyword arguments for a strategy given by path."""
    aggregator_args: Annotated[dict[str, Any], UsedIf("aggregator", lambda it: it.aggregator_keys is None)] = {}
    """Keyword arguments for an aggregator given by path, and the `ridge` and `examples` of `regmean` and
    `matched-regmean`."""

    @property
    def aggregator_keys(self) -> dict[str, str] | None:
        """The keys that give the aggregator's arguments, or None if `aggregator_args` does."""
        return AGGREGATOR_CLASSES.get(self.aggregator, ("", None))[1]

    @property
    def kept_local(self) -> list[str]:
        """The patterns of `keep_local`, with the pattern that `name` stands for, if any."""
        preset = [self.name] if self.name in PERSONALISED else []
        return list(dict.fromkeys([*self.keep_local, *preset]))

    @property
    def shares_frozen_values(self) -> bool:
        """Whether the frozen weights are the same on every client, even from independent starts."""
        return self.name == "anchored" or self.prune

    @property
    def has_timeout(self) -> bool:
        """Whether `timeout` was shortened. Clients then train one at a time, in workers that can be ended."""
        return self.timeout < _LONGEST_WAIT

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.prune and (self.name == "fedpnu" or (self.name == "fedpfn" and self.mask_every != 0)):
            raise ValueError('prune needs a mask that never changes: set name = "fedpfn" and mask_every = 0')
        return self


_OPTIMIZER_DEFAULTS = {
    "sgd": {"lr": 0.03, "momentum": 0.9, "weight_decay": 5e-4},
    # Adam divides a coupled decay by its own size, so a weight with no other gradient falls by `lr` at every step.
    "adam": {"lr": 1e-3, "weight_decay": 0.0},
    "adamw": {"lr": 1e-3, "weight_decay": 5e-4},
}
_PLAIN_DEFAULTS = {"lr": 1e-3, "momentum": 0.0, "weight_decay": 0.0}


def _defaults_for(optimizer: str) -> dict[str, float]:
    """The `lr`, `momentum` and `weight_decay` that suit `optimizer`. Loading a config imports no code of a user's."""
    module, _, name = optimizer.rpartition(":")
    is_pytorchs = module.split(".")[:2] == ["torch", "optim"]
    if (is_pytorchs or not module) and name.lower() in _OPTIMIZER_DEFAULTS:
        return _OPTIMIZER_DEFAULTS[name.lower()]
    own = {}
    if is_pytorchs:
        # A bad path is reported when the optimiser is built.
        with suppress(ImportError, AttributeError, TypeError, ValueError):
            own = {
                key: one.default for key, one in inspect.signature(pkgutil.resolve_name(optimizer)).parameters.items()
            }
    return {
        key: float(own[key]) if isinstance(own.get(key), int | float) else plain
        for key, plain in _PLAIN_DEFAULTS.items()
    }


class ClientSettings(Section):
    epochs: Annotated[Int, UsedIf("steps", lambda client: not client.steps, swappable=True)] = Field(3, ge=1)
    """Passes over a client's data each round."""
    steps: Int | None = Field(None, ge=1)
    """Take exactly this many steps instead of whole epochs."""
    batch_size: Int = Field(64, ge=1)
    """Examples per step; an epoch's last batch may be smaller."""
    optimizer: Annotated[str, OneOf(("sgd", "adam", "adamw"), importable=True)] = "sgd"
    """The local optimiser. An import path, such as `torch.optim:RMSprop`, also gets whichever of `momentum` and
    `weight_decay` it names."""
    keep_optimizer: Annotated[bool, UsedIf("momentum", lambda client: client.has_state)] = False
    """Each client keeps its optimiser's state, such as the momentum, from round to round. A frozen weight's state
    stands still, and a reset clears it. Otherwise the optimiser is fresh each round, and in each half of `fedpnu`."""
    lr: Float = Field(0.03, gt=0)
    """The learning rate that the schedule starts from. The default is SGD's: `adam` and `adamw` get 0.001, and
    [other optimisers](methods.md#optimisers-and-schedules) their own."""
    schedule: Annotated[str, OneOf(("exponential", "cosine"), importable=True)] = "exponential"
    """How the learning rate changes: by `lr_decay`, or along half a cosine towards zero. A path names a PyTorch
    scheduler, or a function of (round, rounds) that gives a multiple of `lr`."""
    lr_decay: Annotated[Float, used_with("schedule", "exponential")] = Field(1.0, gt=0, le=1)
    """For `exponential`: multiplies the learning rate after each round."""
    warmup_rounds: Int = Field(0, ge=0)
    """Rounds in which the learning rate rises linearly towards `lr`. The schedule starts after them."""
    momentum: Annotated[Float, used_with("optimizer", "sgd", PATH)] = Field(0.9, ge=0, lt=1)
    """The optimiser's momentum. The default is SGD's."""
    weight_decay: Float = Field(5e-4, ge=0)
    """Adds this times the weight to its gradient; `adamw` shrinks the weight directly. The default is that of
    `sgd` and `adamw`; `adam` gets none."""
    clip: Float | None = Field(None, gt=0)
    """The gradient's largest norm, over the entries that train, after every method's terms and before weight decay and
    momentum. Unset: no clipping."""
    independent_init: bool = False
    """In round 1, each client draws its own initial weights: with `model.init`, those that the file lacks."""
    optimizer_args: Annotated[dict[str, Any], used_with("optimizer", PATH)] = {}
    """Keyword arguments for an optimiser given by path."""
    schedule_args: Annotated[dict[str, Any], used_with("schedule", PATH)] = {}
    """Keyword arguments for a schedule given by path."""
    mods: Patterns = []
    """Flower client mods to run around each client's training, outermost first, such as
    `flwr.clientapp.mod:fixedclipping_mod`."""
    mod_args: Annotated[dict[str, Any], used_if_set("mods")] = {}
    """Keyword arguments for the mods that are classes. Each gets those that it takes."""

    @property
    def has_state(self) -> bool:
        """Whether the optimiser may have state. Plain SGD has none."""
        return self.optimizer != "sgd" or self.momentum > 0

    @property
    def from_optimizer(self) -> set[str]:
        """The keys that were not set, and so hold the optimiser's defaults."""
        return _PLAIN_DEFAULTS.keys() - self.model_fields_set

    @model_validator(mode="after")
    def _fill_optimizer_defaults(self) -> Self:
        if unset := self.from_optimizer:
            # Written past the frozen model's guard, so that the keys still count as unset.
            vars(self).update({key: value for key, value in _defaults_for(self.optimizer).items() if key in unset})
        return self

    @field_validator("mods")
    @classmethod
    def _check_paths(cls, paths: list[str]) -> list[str]:
        if not all(map(IMPORT_PATH.fullmatch, paths)):
            raise ValueError('should be import paths, such as "flwr.clientapp.mod:fixedclipping_mod"')
        return paths
