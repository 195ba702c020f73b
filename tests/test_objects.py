"""`fedalign.run` and `fedalign.compare` take a model, Datasets and methods as objects."""

import os
import sys
import threading
from argparse import Namespace
from collections import deque
from functools import cache, partial
from pathlib import Path
from types import ModuleType

import pytest
import torch
from flwr.clientapp.mod import adaptiveclipping_mod
from flwr.serverapp import strategy
from torch import nn
from torch.utils.data import TensorDataset

import fedalign
from fedalign.comparison import schedule
from fedalign.methods import FedNova, LocalMethod, LogitAdjust, NotTrueDistillation
from fedalign.runs.object_digests import UNREADABLE, Dependencies, digest_of
from fedalign.simulation.object_paths import take_objects
from tests import toys

SETTINGS = {key: value for key, value in toys.BASE.items() if not key.startswith(("data.", "model."))}
ALONE = SETTINGS | {"partition.name": "iid", "partition.clients": 1, "partition.alpha": 0.5}
WIDTH = {"now": 1}


class Scaled(LocalMethod):
    def __init__(self, factor):
        self.factor = factor

    def logits(self, step, logits):
        return self.factor * logits


class Slotted:
    __slots__ = ("mu",)

    def __init__(self, mu):
        self.mu = mu


def module_with(mu):
    module = ModuleType("settings")
    module.mu = mu
    return module


def signals(*shape):
    generator = torch.Generator().manual_seed(0)
    inputs = 100 + 7 * torch.randn(36, *shape, generator=generator)
    labels = (inputs.reshape(36, -1)[:, 0] > 100).long()
    return TensorDataset(inputs[:24], labels[:24]), TensorDataset(inputs[24:], labels[24:])


def linear(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(36, num_classes))


def of_global_width():
    return nn.Sequential(nn.Flatten(), nn.Linear(36, WIDTH["now"]), nn.Linear(WIDTH["now"], 3))


class Shaped(nn.Linear):
    def __init__(self, shape):
        super().__init__(shape.numel(), 2)
        self.shape = shape

    def forward(self, inputs):
        assert inputs.shape[1:] == self.shape
        return super().forward(inputs.flatten(1) / 100)


class WithLambda(nn.Linear):
    def __init__(self):
        super().__init__(36, 3)
        self.scaled = lambda inputs: inputs * self.weight[0]


@pytest.mark.parametrize("shape", [(5,), (2, 7), (3, 6, 5), (6, 5, 3), (2, 3, 4, 2)])
def test_a_module_trains_on_a_datasets_own_tensors_as_in_a_plain_loop(tmp_path, shape):
    train, test = signals(*shape)
    model = Shaped(torch.Size(shape))
    before = model.weight.detach().clone()
    plain = {"client.batch_size": 24, "client.lr": 0.1, "client.momentum": 0, "client.weight_decay": 0}
    run = fedalign.run(ALONE, plain | {"client.lr_decay": 1}, model=model, data=(train, test), out=tmp_path)
    assert torch.equal(model.weight, before)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(train.tensors[0]), train.tensors[1]).backward()
        optimizer.step()
    torch.testing.assert_close(run.model().state_dict(), model.state_dict())
    torch.testing.assert_close(run.predict(test.tensors[0]), model(test.tensors[0]))
    with pytest.raises(fedalign.InputError, match="the inputs alone"):
        run.predict(test)
    loss = nn.functional.cross_entropy(model(test.tensors[0]), test.tensors[1])
    assert run.metrics[-1]["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_objects_give_the_bytes_of_their_import_paths_with_or_without_workers(tmp_path):
    by_path = {"model.name": f"{__name__}:linear", "local.name": ["logit-adjust", f"{__name__}:Scaled"]}
    expected = fedalign.run(
        SETTINGS, by_path | {"data.name": "tests.toys:blobs", "local.args.factor": 3}, out=tmp_path / "paths"
    )

    class Local(Scaled):
        pass

    objects = {"model": lambda num_classes: linear(num_classes), "data": toys.blobs(), "methods": [Local(3)]}
    for name, workers in (("alone", 0), ("forked", 2)):
        run = fedalign.run(
            SETTINGS, {"local.name": "logit-adjust", "engine.workers": workers}, **objects, out=tmp_path / name
        )
        toys.assert_same(run, expected)


def test_numpy_rows_train_as_tensors_do(tmp_path):
    tensors = signals(5)
    rows = tuple([(row.numpy(), int(label)) for row, label in dataset] for dataset in tensors)
    runs = [
        fedalign.run(ALONE, {"client.lr": 1e-4}, model=lambda: nn.Linear(5, 2), data=data, out=tmp_path / name)
        for name, data in (("rows", rows), ("tensors", tensors))
    ]
    toys.assert_same(*runs)


def test_a_resume_needs_the_same_objects(tmp_path):
    objects = {"model": linear, "data": toys.blobs()}
    whole = fedalign.run(SETTINGS, **objects, methods=[Scaled(2)], out=tmp_path / "whole")
    part = fedalign.run(SETTINGS, {"rounds": 1}, **objects, methods=[Scaled(2)], out=tmp_path / "part").path
    for changes, message in [
        ({"methods": []}, "Scaled was given as a Python object.*the same objects again"),
        ({"methods": [Scaled(3)]}, "the object Scaled has changed"),
        ({"methods": [Scaled(2)], "data": toys.blobs()[::-1]}, "the data or the split file has changed"),
    ]:
        with pytest.raises(fedalign.InputError, match=message):
            fedalign.run(part, {"rounds": 3}, **objects | changes, resume=True)
    toys.assert_same(fedalign.run(part, {"rounds": 3}, **objects, methods=[Scaled(2)], resume=True), whole)


@pytest.mark.parametrize(
    ("overrides", "objects", "message"),
    [
        ({"engine.name": "flower"}, {}, "engine.name = flower may train on other machines.*cannot carry data, linear"),
        ({"client.independent_init": True}, {"model": linear(3)}, "draws fresh weights, so give a function"),
        ({"model.name": "mlp"}, {}, "model.name is set twice"),
        (
            {},
            {"data": toys.blobs()[0]},
            r"data.name should be a pair of Datasets, \(train, test\), not a TensorDataset",
        ),
        ({}, {"data": [one.tensors for one in signals(36)]}, "put tensors in a TensorDataset"),
        ({}, {"data": [*map(torch.utils.data.DataLoader, signals(36))]}, "give each DataLoader's .dataset"),
        ({"model.name": "vit"}, {"model": None, "data": signals(8, 8)}, r"needs .* images, not the shape \(8, 8\)"),
        ({}, {"model": nn.Embedding(256, 3)}, "For token ids, set data.tokens"),
        ({"data.task": "regression"}, {"methods": [LogitAdjust]}, "LogitAdjust needs classes"),
        ({"data.task": "regression"}, {"methods": [NotTrueDistillation()]}, "NotTrueDistillation needs classes"),
        ({}, {"model": WithLambda()}, "function 'scaled' would call the original's layers"),
        ({}, {"methods": [object()]}, "local.name should be a LocalMethod"),
        ({}, {"methods": [Scaled(threading.Lock())]}, "each process needs its own copy of Scaled"),
        ({"data.augment": ["flip"]}, {"data": signals(36)}, r"data.augment is for images.*shape \(36,\)"),
        ({}, {"data": (signals(4, 9)[0], signals(9, 4)[1])}, r"test\), example 0 should be a tensor of shape \(4, 9\)"),
    ],
)
def test_objects_that_cannot_work_are_refused_by_name(tmp_path, overrides, objects, message):
    with pytest.raises(fedalign.InputError, match=message):
        fedalign.run(SETTINGS, overrides, **{"model": linear, "data": toys.blobs()} | objects, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_worker_that_cannot_be_sent_an_object_says_why(tmp_path, monkeypatch):
    lock = threading.Lock()
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(fedalign.InputError, match=r"a worker process cannot be sent .*model.*lock"):
        fedalign.run(
            SETTINGS, {"engine.workers": 1}, model=lambda: lock and linear(3), data=toys.blobs(), out=tmp_path / "run"
        )


def test_a_comparison_varies_objects(tmp_path, monkeypatch, undrawn):
    # As on a GPU, where no worker is forked.
    monkeypatch.setattr(schedule, "_can_fork", lambda has_gpu: False)
    objects = {"model": lambda num_classes: linear(num_classes), "data": toys.blobs()}
    result = fedalign.compare(
        SETTINGS, vary={"local.name": ["none", Scaled(3)]}, seeds=1, **objects, out=tmp_path / "c"
    )
    assert [arm.row.arm for arm in result.arms] == ["local=none", "Scaled"]
    assert result.arms[0].runs[0].predict(toys.blobs()[1].tensors[0]).shape == (60, 3)
    toys.assert_same(result.arms[1].runs[0], fedalign.run(SETTINGS, **objects, methods=Scaled(3), out=tmp_path / "r"))


@pytest.mark.parametrize("model", [of_global_width, f"{__name__}:of_global_width"])
def test_a_comparison_knows_a_model_by_its_first_weights(tmp_path, monkeypatch, undrawn, model):
    def parameters():
        result = fedalign.compare(
            SETTINGS, {"model.name": model, "data.name": "tests.toys:blobs"}, seeds=1, out=tmp_path
        )
        return result.arms[0].runs[0].summary["parameters"], (tmp_path / "outdated").exists()

    assert parameters() == parameters() == (43, False)
    monkeypatch.setitem(WIDTH, "now", 64)
    assert parameters() == (2563, True)


def test_a_digest_follows_code_constants_and_attributes_but_not_comments_or_logs():
    def made(source, **constants):
        names = {"__name__": "__main__", "LocalMethod": LocalMethod, "MU": 1, "log": []} | constants
        helper = "def scaled(x): return MU * x\n"
        exec(f"{helper}class M(LocalMethod):\n  def logits(self, step, x):\n    log.append(1)\n    {source}", names)
        return names["M"]()

    first, tagged = made("return scaled(x)"), made("return scaled(x)")
    tagged.table = torch.ones(2)
    assert digest_of(first) == digest_of(made("return scaled( x )  # a note", log=[1]))
    others = [first, tagged, made("return scaled(x) + 1"), made("return scaled(x)", MU=2)]
    assert len(set(map(digest_of, others))) == 4


def test_the_front_door_lists_what_it_offers():
    assert {"run", "compare", "Config", "Run", "InputError", "RunError", "fusion"} <= set(dir(fedalign))
    assert all(hasattr(fedalign, name) for name in dir(fedalign))


@pytest.mark.parametrize("given", [lambda module: module, lambda module: lambda: module], ids=["module", "factory"])
def test_a_reset_draws_new_weights_for_a_ready_module(tmp_path, given):
    module = linear(3)
    nn.init.normal_(module[1].weight, std=5)
    settings = {"rounds": 2, "reset.name": "head", "client.lr": 1e-9}
    run = fedalign.run(SETTINGS, settings, model=given(module), data=toys.blobs(), out=tmp_path)
    # nn.Linear's own rule is uniform within 1 / sqrt(inputs).
    assert 0.1 < run.model()[1].weight.abs().max() < 1 / 6 + 1e-6


def test_independent_starts_that_are_all_the_same_are_refused(tmp_path):
    module, settings = linear(3), {"rounds": 1, "client.independent_init": True}
    with pytest.raises(fedalign.InputError, match="the same weights under every seed"):
        fedalign.run(SETTINGS, settings, model=lambda: module, data=toys.blobs(), out=tmp_path)


def test_a_factory_that_reuses_a_layer_leaves_it_as_it_was(tmp_path):
    backbone = nn.Linear(5, 4)
    before = backbone.weight.detach().clone()
    objects = {"model": lambda num_classes: nn.Sequential(backbone, nn.LazyLinear(num_classes)), "data": signals(5)}
    first, second = (fedalign.run(SETTINGS, {"client.lr": 1e-5}, **objects, out=tmp_path / name) for name in "ab")
    toys.assert_same(first, second)
    assert torch.equal(backbone.weight, before) and not torch.equal(first.model()[0].weight, before)


@pytest.mark.parametrize(
    ("line", "holding", "counts"),
    [
        ("return x * held['mu']", lambda mu: {"mu": mu}, True),
        ("x[0] = held[step.index]", lambda mu: [mu], True),
        ("return x * held.mu", lambda mu: Namespace(mu=mu), True),
        ("return x * held", torch.tensor, True),
        ("return x * held.factor", Scaled, True),
        ("return x * held.mu", Slotted, True),
        ("return x * held.mu", module_with, True),
        ("return x * held()", lambda mu: cache(lambda: mu), True),
        ("return x * held[0]", lambda mu: deque([mu]), True),
        ("held.calls += 1; return x * held.mu", lambda mu: Namespace(calls=0, mu=mu), True),
        ("return held.add(x)", torch.tensor, True),
        ("return held['api_key']", lambda mu: {"api_key": f"made-up-{mu}"}, False),
        ("held['losses'].append(x)", lambda mu: {"losses": [mu]}, False),
        ("held.calls += 1", lambda mu: Namespace(calls=mu), False),
        ("return step.held", lambda mu: mu, False),
    ],
)
def test_a_digest_follows_the_settings_that_a_script_keeps_in_containers(line, holding, counts):
    def digest(mu):
        names = {"__name__": "__main__", "held": holding(mu)}
        exec(f"def hook(step, x):\n  {line}", names)
        return digest_of(names["hook"])

    assert digest(1) == digest(1)
    assert (digest(1) != digest(2)) == counts


def test_an_object_depends_on_the_files_and_variables_that_it_reads_and_not_on_its_log(tmp_path, monkeypatch):
    def hook():
        Path("log.txt").write_text("called")
        return Path("priors", "mu.txt").read_text(), os.environ.get("OWN_MU")

    monkeypatch.chdir(tmp_path)
    Path("priors").mkdir()
    found = []
    for text, variable in (("1", "1"), ("2", "1"), ("2", "2")):
        Path("priors/mu.txt").write_text(text)
        monkeypatch.setenv("OWN_MU", variable)
        hook()
        found.append(Dependencies(hook).outside_inputs())
    assert sorted(found[0]) == ["the environment variable OWN_MU", "the file priors/mu.txt"]
    assert len({tuple(inputs.values()) for inputs in found}) == 3


def test_an_object_that_cannot_be_inspected_is_neither_resumed_nor_reused(tmp_path, undrawn):
    factors = (1 for _ in range(9))

    class Drawn(LocalMethod):
        def configure(self, server, task):
            task.steps = 1 if factors else 2

    assert Dependencies(Drawn).outside_inputs() == {"a generator that the code reads": UNREADABLE}
    options = {"model": linear, "data": toys.blobs(), "methods": [Drawn], "out": tmp_path / "c"}
    cell = fedalign.compare(SETTINGS, {"rounds": 1}, seeds=1, **options).arms[0].runs[0].path
    with pytest.raises(fedalign.InputError, match="a generator that the code reads cannot be inspected"):
        fedalign.run(SETTINGS, **options | {"out": cell}, resume=True)
    fedalign.compare(SETTINGS, {"rounds": 1}, seeds=1, **options)
    assert len(list(tmp_path.glob("c/outdated/*"))) == 1


def test_float_tensors_are_normalised_only_if_the_config_says_so(tmp_path):
    (file := tmp_path / "mine.toml").write_text("[data]\nnormalize = true")
    asking = [file, {"data": {"normalize": True}}, {"data.mean": [100]}, fedalign.load_config({"data.normalize": True})]
    for at, config in enumerate([*asking, {}, "quickstart", fedalign.load_config({})]):
        taken = take_objects(config, {}, data=signals(1, 6, 6))
        assert fedalign.load_config(taken.config, taken.overrides).data.normalize == (at < len(asking))
    taken = take_objects({}, {})
    taken.grid({"data.name": [signals(5), signals(6)]})
    assert taken.overrides == {"data.normalize": False}
    with pytest.raises(fedalign.InputError, match="plain tensors beside other data"):
        take_objects({}, {}).grid({"data.name": [signals(5), "mnist"]})


def test_a_regression_on_tensors_can_standardise_its_labels(tmp_path):
    inputs = torch.randn(36, 5, generator=torch.Generator().manual_seed(0))
    costs = 1000 + 50 * inputs[:, :1]
    data = TensorDataset(inputs[:24], costs[:24]), TensorDataset(inputs[24:], costs[24:])
    settings = {"data.task": "regression", "data.normalize": True}
    run = fedalign.run(SETTINGS, settings, model=nn.Linear(5, 1), data=data, out=tmp_path)
    expected = run.model()(inputs[24:]) * costs[:24].std(correction=0) + costs[:24].mean()
    torch.testing.assert_close(run.predict(inputs[24:]).float(), expected)
    assert run.metrics[-1]["rmse"] == pytest.approx((expected - costs[24:]).square().mean().sqrt().item(), rel=1e-4)


@pytest.mark.parametrize(
    ("objects", "vary"),
    [({"methods": [Scaled(2)]}, "local.name=none,sam"), ({"model": linear}, {"model.name": ["mlp"]})],
)
def test_an_object_that_a_grid_would_replace_is_refused(tmp_path, objects, vary):
    with pytest.raises(fedalign.InputError, match=f"{next(iter(objects))}= would be lost"):
        fedalign.compare(SETTINGS, vary=vary, **objects, out=tmp_path)


def test_a_model_may_fold_its_rows_into_images(tmp_path):
    model = nn.Sequential(nn.Unflatten(1, (1, 3, 3)), nn.Conv2d(1, 2, 3), nn.Flatten())
    train, test = signals(9)
    run = fedalign.run(SETTINGS, {"client.lr": 1e-5}, model=model, data=(train, test), out=tmp_path)
    loss = nn.functional.cross_entropy(run.model()(test.tensors[0]), test.tensors[1])
    assert run.metrics[-1]["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_fednova_as_an_object_knows_the_clients_momentum(tmp_path):
    by_name, by_object = (
        fedalign.run(toys.BASE, {"client.momentum": 0.9}, methods=[method], out=tmp_path / str(at))
        for at, method in enumerate(["fednova", FedNova()])
    )
    toys.assert_same(by_name, by_object)


def test_an_optimisers_bound_argument_is_not_replaced_in_silence(tmp_path):
    settings = {"client.optimizer": partial(torch.optim.SGD, momentum=0.5), "client.momentum": 0.8, "rounds": 1}
    with pytest.raises(
        fedalign.InputError, match=r"client\.momentum = 0\.8 would replace the optimiser's momentum=0\.5"
    ):
        fedalign.run(toys.BASE, settings, out=tmp_path)


@pytest.mark.parametrize(("side", "mods"), [("Client", [adaptiveclipping_mod]), ("Server", [])])
def test_flowers_adaptive_clipping_resumes_at_the_norm_that_it_had_reached(tmp_path, side, mods):
    kind = getattr(strategy, f"DifferentialPrivacy{side}SideAdaptiveClipping")
    settings = toys.BASE | {"client.mods": mods}
    settings["strategy.aggregator"] = lambda: kind(strategy.FedAvg(), 0.1, 4, clipped_count_stddev=0.2)
    whole = fedalign.run(settings, out=tmp_path / "whole")
    fedalign.run(settings, {"rounds": 2}, out=tmp_path / "part")
    toys.assert_same(fedalign.run(settings, out=tmp_path / "part", resume=True), whole)


def test_a_module_may_have_lazy_layers(tmp_path):
    by_module, by_factory = (
        fedalign.run(SETTINGS, model=model, data=toys.blobs(), out=tmp_path / str(at))
        for at, model in enumerate([nn.Sequential(nn.Flatten(), nn.LazyLinear(3)), lambda: linear(3)])
    )
    toys.assert_same(by_module, by_factory)
