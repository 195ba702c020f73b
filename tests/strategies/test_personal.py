"""Results by client, layers that stay with each client, and state that lives on disk."""

import numpy as np
import pytest
import torch
from safetensors import safe_open

import fedalign
from fedalign.errors import InputError, RunError
from fedalign.models.head import kept_names
from fedalign.runs.checkpoint import Checkpoint, read_checkpoint
from fedalign.runs.experiment import Experiment
from fedalign.seeding import numpy_rng
from fedalign.strategies import FedPFN
from tests import toys

SKEWED = {"partition.name": "dirichlet", "partition.alpha": 0.5, "model.norm": "batch", "client.batch_size": 200}


def parts(run):
    return read_checkpoint(run.path / "checkpoint.safetensors").parts


def plain_loop(experiment, is_kept):
    """Each client's model after the last round, and the global one."""
    config, federation, model = experiment.config, experiment.federation, experiment.seeded_model()
    sizes = federation.client_sizes(0)
    held = [{name: tensor.clone() for name, tensor in model.state_dict().items()} for _ in sizes]
    for number in range(1, config.rounds + 1):
        for client, state in enumerate(held):
            model.load_state_dict(state)
            optimizer = torch.optim.SGD(model.train().parameters(), 0.03, momentum=0.9, weight_decay=5e-4)
            rng = numpy_rng(config.seed, "batches", number, client)
            for inputs, labels in federation.client_batches(client, 0, batch_size=200, steps=1, rng=rng):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
            state |= {name: tensor.clone() for name, tensor in model.state_dict().items()}
        mean = {
            name: sum(state[name].double() * size for state, size in zip(held, sizes, strict=True)) / sizes.sum()
            for name in held[0]
        }
        mean = {
            name: (one if "num_b" not in name else one.round()).to(held[0][name].dtype) for name, one in mean.items()
        }
        held = [{name: state[name] if is_kept(name) else mean[name] for name in mean} for state in held]
    return held, mean


@pytest.mark.parametrize("name", ["fedavg", "fedbn", "fedper", "local"])
def test_against_a_plain_loop(tmp_path, name):
    run = toys.run(tmp_path, SKEWED, {"strategy.name": name, "eval.clients": True})
    experiment = Experiment(run.config)
    model = experiment.seeded_model()
    layers = dict(model.named_modules())
    last = [layer for layer, module in layers.items() if isinstance(module, torch.nn.Linear)][-1]
    is_kept = {
        "fedavg": lambda layer: False,
        "fedbn": lambda layer: isinstance(layers[layer], torch.nn.BatchNorm1d),
        "fedper": lambda layer: layer == last,
        "local": lambda layer: True,
    }[name]
    held, mean = plain_loop(experiment, lambda key: is_kept(key.rpartition(".")[0]))
    torch.testing.assert_close(toys.weights(run), mean, rtol=1e-4, atol=1e-5)
    scores = []
    for client, state in enumerate(held):
        model.load_state_dict(state)
        examples = experiment.federation.client_test_examples(client, 0)
        [(inputs, labels)] = experiment.data.batcher.in_order(examples, 999, None)
        scores.append((model.eval()(inputs).argmax(1) == labels).double().mean().item())
    last_round = run.metrics[-1]
    assert (
        last_round["by_client"]["accuracy"] == pytest.approx(scores) and sum(last_round["by_client"]["examples"]) == 60
    )
    expected = {"mean": np.mean(scores), "worst": min(scores), "p10": np.quantile(scores, 0.1), "std": np.std(scores)}
    assert last_round["client_accuracy"] == pytest.approx(expected)
    assert (last_round["bytes_up"] == last_round["bytes_down"] == 0) == (name == "local")


def test_the_global_model_counts_clients_that_sat_out(tmp_path):
    run = toys.run(tmp_path, {"strategy.name": "fedper", "strategy.fraction": 0.25, "rounds": 2})
    saved, sizes = parts(run), np.sum(run.partition()["counts"], axis=1)
    for name, first in saved["kept/start"].items():
        own = [saved.get(f"kept/{client}", {name: first})[name] * size for client, size in enumerate(sizes)]
        torch.testing.assert_close(toys.weights(run)[name], sum(own) / sizes.sum())
        assert torch.equal(first, saved["initial"][name])


@pytest.mark.parametrize("other", [{"local.name": "scaffold"}, {"strategy.aggregator": "fedadam"}])
def test_nothing_passes_between_local_clients(tmp_path, other):
    alone = parts(toys.run(tmp_path / "alone", {"strategy.name": "local"}))
    mixed = parts(toys.run(tmp_path / "mixed", {"strategy.name": "local"}, other))
    torch.testing.assert_close(mixed["kept/2"], alone["kept/2"], rtol=0, atol=0)


def test_a_mask_holds_each_clients_own_values(tmp_path):
    settings = {"strategy.name": "fedpfn", "strategy.keep_local": "local"}
    before = parts(toys.run(tmp_path, settings, {"rounds": 2}))["kept/1"]
    after = parts(toys.run(tmp_path, settings, resume=True))["kept/1"]
    for name, frozen in FedPFN().mask(3).frozen(before).items():
        assert torch.equal(before[name][frozen], after[name][frozen]) and not torch.equal(before[name], after[name])


@pytest.mark.parametrize(
    ("reset", "left"),
    [({"reset.name": "head"}, 0), ({"reset.name": "shrink-perturb", "reset.shrink_perturb.shrink": 0.8}, 0.8)],
)
def test_a_reset_reaches_every_client(tmp_path, reset, left):
    settings = {"strategy.name": "fedper", "rounds": 1}
    plain, done = parts(toys.run(tmp_path / "plain", settings)), parts(toys.run(tmp_path / "reset", settings, reset))
    for name, own in done["kept/3"].items():
        assert not torch.equal(done["model"][name], plain["model"][name])
        torch.testing.assert_close(own - done["model"][name], left * (plain["kept/3"][name] - plain["model"][name]))


@pytest.mark.parametrize("more", [{"strategy.keep_local": ["fedbn", "8"]}, {"local.name": "feddyn"}])
def test_engines_the_disk_and_a_resume_agree(tmp_path, more):
    settings = toys.DEMANDING | more | {"rounds": 4, "data.validation": 20, "eval.clients": True}
    whole = toys.run(tmp_path / "whole", settings)
    assert not (whole.path / "state").exists() and whole.metrics[0]["client_validation_accuracy"]["mean"] > 0
    for rounds, how in enumerate([{"engine.lanes": 3}, {"engine.state_mb": 0.004}, {"engine.workers": 2}], start=2):
        resumed = toys.run(tmp_path / "parts", settings, how, {"rounds": rounds}, resume=True)
    assert resumed.model_path.read_bytes() == whole.model_path.read_bytes()
    assert toys.without_times(resumed.metrics)[-1] == toys.without_times(whole.metrics)[-1]
    assert len(list(resumed.path.glob("state/local.0/*"))) == 4


def test_a_checkpoint_writes_only_the_clients_that_trained(tmp_path):
    settings = {"strategy.name": "scaffold", "engine.state_mb": 0, "partition.clients": 12, "strategy.fraction": 0.25}
    toys.run(tmp_path, settings, {"rounds": 6})
    before = {file: file.stat().st_mtime_ns for file in tmp_path.glob("state/*/*")}
    toys.run(tmp_path, settings, {"rounds": 7}, resume=True)
    changed = [file for file in tmp_path.glob("state/*/*") if before.get(file) != file.stat().st_mtime_ns]
    assert len(changed) == 3 < len(before)
    with safe_open(tmp_path / "checkpoint.safetensors", "pt") as checkpoint:
        assert checkpoint.metadata()["format"] == "3"
    changed[0].unlink()
    with pytest.raises(RunError, match=f"{changed[0].name} is missing"):
        toys.run(tmp_path, settings, {"rounds": 8}, resume=True)


def test_state_from_after_the_last_checkpoint_is_dropped(tmp_path, monkeypatch):
    settings = {"strategy.name": "fedper", "local.name": "scaffold", "rounds": 5, "strategy.fraction": 0.5}
    whole, write = toys.run(tmp_path / "whole", settings), Checkpoint.write

    def fail_in_round_4(checkpoint, *arguments):
        if checkpoint.round == 4:
            raise KeyboardInterrupt
        write(checkpoint, *arguments)

    settings |= {"engine.state_mb": 0, "output.checkpoint_seconds": 0}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "write", fail_in_round_4)
        toys.run(tmp_path / "cut", settings)
    toys.assert_same(whole, toys.run(tmp_path / "cut", settings, resume=True))


def test_centralised_training_is_one_client_scored_as_many(tmp_path):
    settings = SKEWED | {"eval.clients": True, "client.batch_size": 8}
    pooled = toys.run(tmp_path / "pooled", settings, {"strategy.name": "centralised", "barrier.every": 1})
    single = toys.run(tmp_path / "single", settings, {"partition.name": "shared", "partition.clients": 1})
    assert pooled.model_path.read_bytes() == single.model_path.read_bytes()
    federated = toys.run(tmp_path / "federated", settings)
    assert pooled.metrics[-1]["by_client"]["examples"] == federated.metrics[-1]["by_client"]["examples"]


def test_names_and_patterns():
    model, inputs = toys.Awkward(3), torch.zeros(2, 1, 6, 6)
    assert kept_names(["first.weight", "FedPer"], model, inputs) == [
        "first.weight",
        "second.weight",
        "head.weight",
        "head.bias",
    ]
    for pattern, message in ("fedbn", "the model has none"), ("*bn*", "keep_local: '\\*bn\\*' matches no"):
        with pytest.raises(InputError, match=message):
            kept_names([pattern], model, inputs)
    spellings = [{"strategy.name": "FedBN"}, {"strategy.name": "fedavg", "strategy.keep_local": "fedbn"}]
    assert len({fedalign.comparison.plan.cell_name(toys.config(one)) for one in spellings}) == 1
