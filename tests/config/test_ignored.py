"""Settings that do nothing are refused, and are no part of a run's identity."""

import pytest
import torch

import fedalign
from fedalign.config import load_config, ready_configs
from fedalign.config.identity import effective_settings
from fedalign.config.ignored import IgnoredSettingWarning, ignored_settings
from fedalign.config.loading import read_overrides
from fedalign.config.model import MODELS
from fedalign.errors import InputError
from fedalign.models import build_model
from tests import toys

FLOWERS = "flwr.serverapp.strategy:FedAdam"


def ignored(source, *overrides):
    """The refusal's first sentence, if there is one."""
    config = load_config(source, overrides)
    try:
        return ignored_settings([config], source, read_overrides(overrides))
    except InputError as error:
        return str(error).partition(". Make")[0]


@pytest.mark.parametrize(
    ("key", "value", "choice", "ignoring", "using"),
    [
        ("model.depth", 8, "model.name", "cnn", "mlp"),
        ("model.width", 8, "model.name", "mine:net", "cnn"),
        ("model.dropout", 0.5, "model.name", "mine:net", "vgg11"),
        ("model.args.size", 8, "model.name", "cnn", "mine:net"),
        ("partition.file", "split.json", "partition.name", "iid", "file"),
        ("strategy.server_lr", 0.1, "strategy.aggregator", FLOWERS, "fedadam"),
        ("strategy.server_momentum", 0.5, "strategy.aggregator", "mean", "fedavgm"),
        ("strategy.server_beta2", 0.5, "strategy.aggregator", "fedavgm", "fedyogi"),
        ("strategy.aggregator_args.eta", 0.1, "strategy.aggregator", "fedadam", FLOWERS),
        ("client.lr_decay", 0.9, "client.schedule", "cosine", "exponential"),
        ("client.momentum", 0.5, "client.optimizer", "adam", "sgd"),
        ("local.args.tau", 2, "local.name", "ntd", "mine:Method"),
        ("reset.redo.noise", 0.5, "reset.redo.action", "recycle", "noise"),
        ("reset.redo.fraction", 0.5, "reset.redo.select", "dormant", "top"),
    ],
)
def test_a_setting_is_named_exactly_where_it_is_no_part_of_the_identity(key, value, choice, ignoring, using):
    settings = {key: value, "partition.clients": 2, "reset.name": "redo"}
    assert ignored(settings | {choice: ignoring}) == f'{key} does nothing with {choice} = "{ignoring}"'
    assert key not in effective_settings(load_config(settings | {choice: ignoring}))
    assert ignored(settings | {choice: using}) == []
    assert key in effective_settings(load_config(settings | {choice: using}))


@pytest.mark.parametrize("model", [*MODELS, "tests.toys:normalised_convnet"])
def test_the_table_agrees_with_the_models(model):
    def build(settings):
        config = load_config({"model.name": model} | settings)
        with torch.device("meta"):
            shape = (1, 32, 32) if model in MODELS else (1, 6, 6)
            return effective_settings(config), repr(build_model(config.model, shape, 3))

    plain = build({})
    for key, value in {"width": 12, "depth": 4, "norm": "group", "activation": "tanh", "dropout": 0.5}.items():
        identity, built = build({f"model.{key}": value})
        assert (identity == plain[0]) == (built == plain[1]), key


@pytest.mark.filterwarnings("ignore")
def test_what_is_left_out_of_the_identity_changes_no_result(tmp_path):
    chosen = {"rounds": 2, "strategy.aggregator": "fedavgm", "client.schedule": "cosine", "data.normalize": False}
    chosen |= {"reset.name": ["redo", "cbp"], "reset.redo.tau": 0.8, "reset.cbp.select": "random"}
    chosen |= {"reset.cbp.maturity": 1, "reset.cbp.fraction": 0.2}
    idle = {"strategy.server_beta2": 0.1, "strategy.server_tau": 1, "client.lr_decay": 0.1, "data.mean": 0.9}
    idle |= {"reset.redo.fraction": 0.9, "reset.redo.noise": 1, "reset.redo.weight": 1, "reset.cbp.decay": 0.1}
    idle |= {"reset.cbp.score": "activation", "barrier.align": "weight", "diagnostics.examples": 2}
    idle |= {"local.sam.rho": 1, "local.name": "none", "diagnostics.every": 0, "engine.deterministic": False}
    assert effective_settings(toys.config(chosen, idle)) == effective_settings(toys.config(chosen))
    toys.assert_same(toys.run(tmp_path / "a", chosen, idle), toys.run(tmp_path / "b", chosen))


@pytest.mark.parametrize("name", ready_configs())
def test_a_swap_of_one_key_is_quiet_in_every_ready_config(name):
    swaps = ["strategy=fedavg", "model=lenet", "partition=iid", "client.schedule=cosine", "client.optimizer=adam"]
    assert ignored(name) == ignored(name, *swaps) == []


def test_a_methods_own_settings_may_stay_in_a_config_that_names_another_method():
    config = {"strategy.name": "fedavg", "strategy.mask_ratio": 0.2, "local.name": "none", "local.sam.rho": 0.1}
    assert ignored(config) == ignored({}, "strategy=fedavg", "strategy.mask_ratio=0.2") == []
    assert ignored(config, "local.sam.rho=0.2") == 'local.sam.rho does nothing with local.name = "none"'
    assert ignored("quickstart", "model=cnn", "model.depth=8") == 'model.depth does nothing with model.name = "cnn"'


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("strategy.mask_ratio", 0.4),
        ("strategy.mask_every", 5),
        ("local.sam.rho", 0.1),
        ("upload.bits", 4),
        ("attack.share", 0.1),
        ("stream.rounds_per_task", 2),
        ("model.lora_alpha", 8),
    ],
)
def test_a_methods_setting_is_refused_where_no_method_is_named(key, value):
    for source in ({key: value}, load_config({key: value})):
        with pytest.raises(InputError, match=f"{key} does nothing"):
            ignored_settings([load_config(source)], source, ())


def test_a_mask_ratio_passes_if_an_arm_or_a_grid_uses_it():
    assert "model.lora_alpha does nothing" in ignored({"model.name": "mlp", "model.lora_alpha": 8})
    config = {"strategy.mask_ratio": 0.2}
    assert ignored(config | {"arm": [{"label": "Masked", "set": {"strategy": "fedpfn"}}]}) == []
    grid = [load_config(config, {"strategy": name}) for name in ("fedavg", "fedpfn")]
    assert ignored_settings(grid, config, {"strategy.name"}) == []
    # Each cell of the comparison is then run by itself, and must not be refused.
    cell = load_config(load_config({"model.lora_alpha": 8}), {"seed": 1})
    assert ignored_settings([cell], cell, ()) == ["model.lora_alpha does nothing without model.lora_rank"]


def test_a_run_refuses_an_idle_setting_but_runs_again_with_what_a_swap_left_behind(tmp_path):
    with pytest.raises(InputError, match=r'strategy\.server_lr does nothing with strategy\.aggregator = "mean"'):
        fedalign.run(toys.BASE, iter(["rounds=1", "strategy.server_lr=0.5"]), out=tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
    first = fedalign.run(toys.BASE, ["rounds=1", "model=tests.toys:Faulty"], out=tmp_path / "first")
    with pytest.warns(IgnoredSettingWarning, match=r"model\.width does nothing"):
        toys.assert_same(fedalign.run(first.path, out=tmp_path / "again"), first)
