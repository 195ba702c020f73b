"""What a strategy sends is obeyed or refused, and is counted as it was sent."""

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message
from flwr.serverapp import strategy as flower

from fedalign.errors import InputError, RunError
from fedalign.methods import LocalMethod, Outputs
from fedalign.strategies import FedAvg
from tests import toys
from tests.engines.test_nodes import Nodes, run_on
from tests.strategies.test_decisions import using
from tests.strategies.test_masked import initial

MODS = "flwr.clientapp.mod"


class Sends(FedAvg):
    def __init__(self, entries, **options):
        self.entries = entries
        super().__init__(**options)

    def configure_train(self, server_round, arrays, config, grid):
        config.update(self.entries)
        return super().configure_train(server_round, arrays, config, grid)


class FlowerSends(flower.FedAvg):
    def __init__(self, entries):
        self.entries = entries
        super().__init__()

    def configure_train(self, server_round, arrays, config, grid):
        return super().configure_train(server_round, arrays, ConfigRecord(self.entries), grid)


@pytest.mark.parametrize(
    ("entries", "settings", "common"),
    [
        ({"steps": 2}, {"client.steps": 2}, {}),
        ({"epochs": 2}, {"client.epochs": 2}, {}),
        ({"local-epochs": 2, "batch-size": 16}, {"client.epochs": 2, "client.batch_size": 16}, {}),
        ({"proximal-mu": 0.5}, {"local.name": ["scaffold", "fedprox"], "local.fedprox.mu": 0.5}, {"local": "scaffold"}),
    ],
)
def test_an_entry_does_what_its_setting_does(tmp_path, entries, settings, common):
    common = {"rounds": 2, "local.name": common.get("local", "none")}
    sent = toys.run(tmp_path / "sent", common, using(Sends, entries=entries))
    configured = toys.run(tmp_path / "configured", common, settings)
    assert sent.model_path.read_bytes() == configured.model_path.read_bytes()
    wrapped = toys.run(tmp_path / "wrapped", common, using(FlowerSends, entries=entries))
    torch.testing.assert_close(toys.weights(wrapped), toys.weights(configured))


SHADE = "shade"


class Reads(LocalMethod):
    def begin(self, client):
        assert client.config[SHADE] == "dark"
        # Not in the first round, as a method that needs the last one's state would not.
        return {name: client.config["momentum"] * one for name, one in client.state.items()}


@pytest.mark.parametrize("key", ["momentum", "learning_rate", "batch_size", "local_epochs", "clipping_norm", "colour"])
def test_an_entry_that_nothing_reads_is_refused(tmp_path, key):
    with pytest.raises(RunError, match=rf"config\['{key}'\], which nothing reads"):
        toys.run(tmp_path, using(Sends, entries={key: 1}))


def test_an_entry_that_a_method_reads_passes(tmp_path):
    settings = using(Sends, entries={"momentum": 0.5, "shade": "dark"}) | {"local.name": f"{__name__}:Reads"}
    assert toys.run(tmp_path, settings, {"rounds": 1, "engine.workers": 1}).summary["status"] == "completed"


class Repeats(FedAvg):
    def configure_train(self, *arguments):
        tasks = super().configure_train(*arguments)
        return [*tasks, Message(tasks[0].content, tasks[0].metadata.dst_node_id, "train")]


class SendsAnotherModel(flower.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        halved = ArrayRecord({name: Array(array.numpy() / 2) for name, array in arrays.items()})
        return super().configure_train(server_round, halved, config, grid)


class AddsARecord(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        tasks = super().configure_train(server_round, arrays, config, grid)
        tasks[0].content["teacher"] = arrays
        return tasks


class SamplesForItself(flower.FedAvg):
    def __init__(self):
        super().__init__(fraction_train=0.5)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (Repeats, "its own group_id"),
        (SendsAnotherModel, "arrays of its own"),
        (AddsARecord, "adds the record 'teacher'"),
        (SamplesForItself, "sample with strategy.fraction"),
    ],
)
def test_a_message_that_would_be_lost_is_refused(tmp_path, kind, message):
    with pytest.raises(RunError, match=message):
        toys.run(tmp_path, using(kind))


def clipping(noise=0.0, adaptive=False):
    if adaptive:
        return flower.DifferentialPrivacyClientSideAdaptiveClipping(flower.FedAvg(), noise, 4, 0.01, 0.5, 0.2, 1e-9)
    return flower.DifferentialPrivacyClientSideFixedClipping(flower.FedAvg(), noise, 0.01, 4)


CLIPPING = {"strategy.aggregator": f"{__name__}:clipping", "output.keep_clients": True, "rounds": 1}


@pytest.mark.parametrize("kind", ["fixed", "adaptive"])
def test_flowers_mod_clips_each_update_to_its_strategys_bound(tmp_path, kind):
    settings = {"client.mods": f"{MODS}:{kind}clipping_mod", "strategy.aggregator_args.adaptive": kind == "adaptive"}
    clipped = toys.run(tmp_path / "a", CLIPPING, settings, {"engine.lanes": 2})
    free, first = toys.client_weights(toys.run(tmp_path / "b", CLIPPING, {"strategy.aggregator": "mean"})), initial()
    for client, state in toys.client_weights(clipped).items():
        delta, whole = (
            torch.cat([(one[name] - first[name]).flatten() for name in first]) for one in (state, free[client])
        )
        assert whole.norm() > 0.05
        torch.testing.assert_close(delta, 0.01 * whole / whole.norm(), rtol=0, atol=1e-7)
    assert 0 < clipped.metrics[0]["update_norm"] <= 0.01


def keeps_state(message, context, call_next):
    context.state["seen"] = ConfigRecord()
    return call_next(message, context)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        (CLIPPING, InputError, "set client.mods to flwr.clientapp.mod:fixedclipping_mod"),
        (CLIPPING | {"client.mods": f"{MODS}:message_size_mod"}, RunError, "only a Flower client mod clips"),
        (
            CLIPPING | {"client.mods": f"{MODS}:fixedclipping_mod", "strategy.aggregator_args.adaptive": True},
            RunError,
            "refused the replies.*adaptiveclipping_mod",
        ),
        ({"client.mods": f"{MODS}:fixedclipping_mod"}, RunError, "requires the key 'clipping_norm'"),
        ({"client.mods": f"{__name__}:keeps_state"}, RunError, "keeps 'seen' in context.state"),
        ({"client.mods": f"{__name__}:clipping"}, InputError, "is no Flower mod"),
        ({"client.mods": "fixedclipping_mod"}, InputError, "should be import paths"),
        ({"client.mods": f"{MODS}:LocalDpMod"}, InputError, "cannot make LocalDpMod"),
        (
            {"client.mods": f"{MODS}:arrays_size_mod", "client.mod_args.x": 1},
            InputError,
            "mod_args.x is not an argument",
        ),
    ],
)
def test_a_strategy_without_its_mod_and_a_mod_that_cannot_work_are_refused(tmp_path, settings, error, message):
    with pytest.raises(error, match=message):
        toys.run(tmp_path / "run", settings)
    assert (tmp_path / "run").exists() == (error is RunError)


def test_a_mods_noise_repeats_on_any_engine_and_leaves_frozen_weights_alone(tmp_path):
    arguments = {"clipping_norm": 1e-9, "sensitivity": 0.01, "epsilon": 1.0, "delta": 1.25 / np.exp(0.5)}
    settings = {"client.mods": f"{MODS}:LocalDpMod", "client.mod_args": arguments, "strategy.name": "fedpfn"}
    settings |= {"rounds": 1, "partition.name": "iid"}
    result, first = toys.run(tmp_path / "a", settings), initial()
    toys.assert_same(result, toys.run(tmp_path / "b", settings, {"engine.workers": 2}))
    moved = (toys.weights(result)["fc1.weight"] - first["fc1.weight"]).flatten()
    assert (moved == 0).float().mean().item() == pytest.approx(0.4, abs=0.06)
    # The mean of four clients' own draws, each with a deviation of 0.01.
    assert moved[moved != 0].std().item() == pytest.approx(0.005, rel=0.15)


class Talks(LocalMethod):
    def __init__(self, prefix):
        self.prefix = prefix

    def broadcast(self, server):
        return {"fc1.weight": server.weights["fc1.weight"]}

    def end(self, client):
        return Outputs(keep=client.weights, send={f"{self.prefix}head.bias": client.weights["head.bias"]})

    def collect(self, server, reply):
        assert reply.sent[f"{self.prefix}head.bias"].equal(reply.state["head.bias"])


@pytest.mark.parametrize("prefix", ["own/", ""])
def test_what_a_method_sends_arrives_and_counts_even_under_a_kept_local_weights_name(tmp_path, prefix):
    settings, first = {"strategy.name": "local", "local.name": f"{__name__}:Talks", "rounds": 2}, initial()
    line = toys.run(tmp_path, settings, {"local.args.prefix": prefix}).metrics[-1]
    assert line["bytes_down"] == 4 * len(Array(first["fc1.weight"]).data)
    assert line["bytes_up"] == 4 * len(Array(first["head.bias"]).data)


class DecaysOnTheServer(LocalMethod):
    def __init__(self):
        self.strength = 1.0

    def scaled(self, loss):
        return self.strength * loss

    def loss(self, step, loss):
        return self.scaled(loss)

    def finish(self, server, weights):
        self.strength /= 2
        return weights


class KeepsTheFirstModel(LocalMethod):
    def finish(self, server, weights):
        if server.round == 1:
            self.first = weights
        return weights


class CountsTurns(LocalMethod):
    def __init__(self):
        self.turns = {}

    def configure(self, server, task):
        self.turns[task.client] = self.turns.get(task.client, 0) + 1


@pytest.mark.parametrize(
    ("kind", "key"), [("DecaysOnTheServer", "strength"), ("KeepsTheFirstModel", "first"), ("CountsTurns", "turns")]
)
def test_an_attribute_that_clients_or_a_resume_would_miss_is_refused_before_any_checkpoint(tmp_path, kind, key):
    with pytest.raises(RunError, match=rf"changes self\.{key} on the server"):
        toys.run(tmp_path, {"local.name": f"{__name__}:{kind}", "rounds": 1})
    assert not (tmp_path / "checkpoint.safetensors").exists()


@pytest.mark.parametrize("model", ["normalised_convnet", "Awkward"])
def test_the_counts_are_the_sizes_of_the_arrays_on_flowers_wire(tmp_path, model):
    sizes = {"bytes_down": 0, "bytes_up": 0}

    class Weighing(Nodes):
        def send_and_receive(self, messages, *, timeout):
            for message in messages:
                [reply] = super().send_and_receive([message], timeout=timeout)
                for key, one in zip(sizes, (message, reply), strict=True):
                    arrays = [array for record in one.content.array_records.values() for array in record.values()]
                    sizes[key] += sum(len(array.data) for array in arrays) * (one.metadata.message_type == "train")
                yield reply

    settings = {"model.name": f"tests.toys:{model}", "local.name": "scaffold", "rounds": 1}
    settings |= {"reset.name": "redo"} if model != "Awkward" else {}
    [line] = run_on(Weighing([10], lambda *_: None), tmp_path / "a", settings).metrics
    [embedded] = toys.run(tmp_path / "b", settings).metrics
    assert {key: line[key] for key in sizes} == {key: embedded[key] for key in sizes} == sizes


def test_a_tied_weight_counts_once_whoever_reads_the_messages(tmp_path):
    settings = {"model.name": "tests.toys:Awkward", "rounds": 1}
    once = {name: tensor for name, tensor in initial(settings).items() if name != "second.weight"}
    whole = 4 * sum(len(Array(tensor).data) for tensor in once.values())
    frozen = 4 * len(Array(once["conv.bias"]).data)
    plain = toys.run(tmp_path / "plain", settings)
    assert plain.metrics[0]["bytes_up"] == plain.metrics[0]["bytes_down"] == whole - frozen
    with_a_mod = toys.run(tmp_path / "mod", settings, {"client.mods": f"{__name__}:sees_both_names"})
    toys.assert_same(plain, with_a_mod)
    # A subclass that declares no needs is also sent the frozen bias.
    edited = toys.run(tmp_path / "edited", settings, using(Sends, entries={"epochs": 1}))
    assert edited.metrics[0]["bytes_up"] == edited.metrics[0]["bytes_down"] == whole
    assert edited.model_path.read_bytes() == plain.model_path.read_bytes()


def sees_both_names(message, context, call_next):
    reply = call_next(message, context)
    assert list(message.content["arrays"]) == list(reply.content["arrays"])
    assert "second.weight" in reply.content["arrays"]
    return reply
