"""The CUDA path. It runs on a simulated card everywhere, and on a real one too where there is one."""

import json
import random

import pytest
import torch
from torch import nn

import fedalign
from fedalign.cli import main
from fedalign.methods import LocalMethod
from fedalign.simulation.server import Server
from fedalign.training import lanes
from tests import texts, toys
from tests.methods.examples import paths
from tests.processes import config_file
from tests.toys import assert_same

CUDA = {"engine.device": "cuda", "engine.workers": "auto", "rounds": 2, "client.epochs": 2}
CONVNET = {"model.name": "tests.toys:normalised_convnet"}
MEASURED = {"barrier.every": 2, "barrier.align": "weight", "barrier.pairs": 1, "barrier.to_global": 1}
CASES = {
    "demanding": toys.DEMANDING | MEASURED | {"data.augment": ["crop", "flip"], "strategy.aggregator": "fedavgm"},
    "adamw": {"client.optimizer": "adamw", "client.lr": 0.003, "client.schedule": "cosine", "client.clip": 0.5}
    | {"strategy.name": "fedpfn", "local.name": ["feddyn", "wasserstein"]},
    "stream": {"stream.name": "permuted", "stream.rounds_per_task": 1, "reset.name": "snr", "reset.every": 2}
    | {"strategy.name": "fedprox", "local.name": "l2-init", "diagnostics.every": 2, "model.dropout": 0.2},
    "methods": CONVNET | paths("Sharpness", "CapturedShift", "Distil", "Remembering") | {"client.epochs": 1},
    "per-client": CONVNET | paths("Slow", "Mixup", "NearGlobalFeatures", "Nova") | {"strategy.name": "fedpnu"},
    "published": CONVNET
    | {"local.name": ["logit-adjust", "centre", "ntd", "sam", "fedacg"], "strategy.name": "fedpfn"}
    | {"eval.ema": 0.5, "client.epochs": 1},
    "gpt": texts.GPT
    | {"data.name": "tests.texts:counting", "data.tokens": True, "model.dropout": 0.1}
    | {"strategy.name": "fedpfn", "local.name": ["logit-adjust", "ntd"], "client.optimizer": "sgd"},
    "lstm": {"model.name": "lstm", "model.width": 8, "model.dropout": 0.1, "partition.name": "iid", "barrier.every": 2}
    | {"data.name": "tests.texts:counting", "data.tokens": True, "local.name": "ntd", "diagnostics.every": 2},
    "lora": {"model.name": "vit", "model.depth": 1, "model.lora_rank": 2, "barrier.every": 3},
    "rolora": {"model.lora_rank": 2, "local.name": "rolora", "rounds": 3},
    "fedrot": {"model.lora_rank": 2, "local.name": "fedrot"},
    "personal": {"strategy.name": "anchored", "client.independent_init": True, "model.dropout": 0.2}
    | {"local.name": "ditto", "client.optimizer": "adam", "client.keep_optimizer": True, "client.epochs": 1}
    | {"strategy.sampler": "power-of-choice", "strategy.fraction": 0.5},
    "late-freeze": CONVNET | {"local.name": f"{__name__}:FreezesLater"},
    "lone-example": CONVNET | {"partition.name": "iid", "client.batch_size": 29, "strategy.aggregator": "median"},
    "pruned": {"model.name": "tests.toys:Awkward", "local.name": "l2", "client.independent_init": True}
    | {"strategy.name": "fedpfn", "strategy.mask_every": 0, "strategy.prune": True, "rounds": 1},
}


def eagerly(*arguments):
    return toys.run(*arguments, {"engine.capture": False, "engine.lanes": 1})


@pytest.mark.parametrize("case", CASES)
def test_captured_lanes_give_an_eager_steps_bytes(tmp_path, card, case):
    captured = toys.run(tmp_path / "captured", CUDA, CASES[case])
    used = captured.summary["hardware"]
    assert (used["device"], used["captured"], used.get("eager_because")) == ("cuda", True, None)
    assert used["lanes"] == captured.metrics[0]["clients"]
    assert_same(captured, eagerly(tmp_path / "eager", CUDA, CASES[case]))
    if card:
        assert card.replays > card.captures > 0
        assert not card.cudnn_rnn_calls
        # Its arithmetic and its draws are the CPU's, but for a learning rate in single precision.
        on_cpu = toys.run(tmp_path / "cpu", CUDA, CASES[case], {"engine.device": "cpu", "engine.workers": 0})
        torch.testing.assert_close(toys.weights(captured), toys.weights(on_cpu), rtol=1e-3, atol=1e-4)


def test_a_run_resumes_on_fewer_lanes_and_in_bfloat16(tmp_path, card):
    settings = CUDA | toys.DEMANDING | {"engine.precision": "bfloat16" if card is None else "float32"}
    toys.run(tmp_path / "resumed", settings, {"rounds": 1})
    resumed = toys.run(tmp_path / "resumed", settings, {"engine.lanes": 1}, resume=True)
    assert resumed.summary["hardware"]["lanes"] == 1
    assert_same(resumed, toys.run(tmp_path / "whole", settings))


def test_lanes_fit_the_free_memory_and_tf32_is_recorded(tmp_path, simulated):
    simulated.free_bytes = 3 * lanes._BATCHES_BYTES
    used = toys.run(tmp_path, CUDA, {"rounds": 1}).summary["hardware"]
    assert (used["lanes"], used["gpus"], used["convolutions"]) == (2, ["Simulated"], "tf32")


def test_every_size_of_short_batch_is_captured_while_memory_lasts(tmp_path, simulated):
    # Fifteen clients of fifteen sizes, each smaller than a batch. A size runs eagerly twice, on any lanes.
    sizes = list(range(1, 16))
    rows = [list(range(sum(sizes[:client]), sum(sizes[: client + 1]))) for client in range(len(sizes))]
    (tmp_path / "split.json").write_text(json.dumps(rows))
    settings = CUDA | {"partition.name": "file", "partition.file": str(tmp_path / "split.json"), "engine.lanes": 2}
    settings |= {"partition.clients": 15, "client.batch_size": 16, "client.epochs": 2, "rounds": 3}
    roomy = toys.run(tmp_path / "roomy", settings)
    # The start-up check has warmed up the two largest.
    assert roomy.summary["hardware"]["eager_share"] == pytest.approx(13 * 2 / (15 * 6), abs=1e-4)
    simulated.held_bytes, captures = 5 * simulated.free_bytes, simulated.captures
    full = toys.run(tmp_path / "full", settings)
    assert (simulated.captures - captures, full.summary["hardware"]["captured"]) == (2, True)
    assert full.summary["hardware"]["eager_share"] > 0.85
    assert_same(roomy, full)


@pytest.mark.cuda
def test_many_unequal_clients_are_captured_and_give_an_eager_steps_bytes(tmp_path):
    settings = CUDA | {"data.name": "fedalign.cli.doctor.checks:images", "partition.clients": 60, "rounds": 4}
    settings |= {"model.name": "cnn", "model.norm": "batch", "client.batch_size": 32, "engine.lanes": 4}
    captured = toys.run(tmp_path / "captured", settings)
    assert captured.summary["hardware"]["eager_share"] < 0.1
    assert_same(captured, eagerly(tmp_path / "eager", settings))


def counted_read_backs(card, monkeypatch):
    """A list that gains, for each round, the number of read-backs and of the values in them."""
    play, counts = Server.play_round, []

    def counted(*arguments):
        before = card.read_backs, card.values_read_back
        line = play(*arguments)
        counts.append((card.read_backs - before[0], card.values_read_back - before[1]))
        return line

    monkeypatch.setattr(Server, "play_round", counted)
    return counts


def test_read_backs_do_not_grow_with_the_clients(tmp_path, simulated, monkeypatch):
    counts = counted_read_backs(simulated, monkeypatch)
    for clients in (2, 6):
        settings = {"partition.clients": clients, "strategy.name": "scaffold", "local.name": "logit-adjust"}
        toys.run(tmp_path / str(clients), CUDA, CONVNET, settings, {"engine.lanes": 2, "client.steps": 2})
    assert counts[1][0] == counts[3][0]


def test_no_step_waits_for_the_card_and_no_weights_leave_it(tmp_path, simulated, monkeypatch):
    counts = counted_read_backs(simulated, monkeypatch)
    for steps in (2, 12):
        result = toys.run(tmp_path / str(steps), CUDA, CONVNET, {"client.steps": steps, "strategy.name": "scaffold"})
    assert counts[1] == counts[3]
    assert counts[1][1] < result.summary["parameters"] / 2


class Misbehaving(nn.Sequential):
    def __init__(self, num_classes, fault):
        super().__init__(nn.Flatten(), nn.Linear(36, num_classes))
        self.fault, self.calls, self.offset = fault, 0, 0
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, images):
        logits = super().forward(images)
        if self.training and self.fault == "read-back":
            return logits / max(1.0, logits.abs().max().item())
        if self.training and self.fault == "host draw":
            return logits * (1 + (random.random() < 0.01))
        if self.training and self.fault == "counter":
            self.calls += 1
        if self.training and self.fault == "rebound buffer":
            self.mean = 0.9 * self.mean + 0.1 * logits.detach().mean()
        return logits


class RebindsItsContext(LocalMethod):
    capturable = True

    def begin(self, client):
        return {"weight": torch.ones(())}

    def loss(self, step, loss):
        step.context["weight"] = 0.9 * step.context["weight"]
        return step.context["weight"] * loss


class KeepsANumber(LocalMethod):
    capturable = True

    def begin(self, client):
        self.weight = 1 + client.id / 10

    def loss(self, step, loss):
        return self.weight * loss


class HidesANumber(LocalMethod):
    capturable = True

    def __init__(self):
        self.hidden = {}

    def begin(self, client):
        self.hidden["weight"] = 1 + client.id / 10

    def loss(self, step, loss):
        return self.hidden["weight"] * loss


class FreezesLater(LocalMethod):
    capturable = True

    def begin(self, client):
        if client.round > 1:
            client.model[1].eval()
            client.model[0].requires_grad_(False)


class HooksLater(LocalMethod):
    capturable = True

    def begin(self, client):
        if client.round > 1:
            client.model.head.register_forward_hook(lambda layer, inputs, output: 2 * output)

    def end(self, client):
        client.model.head._forward_hooks.clear()


def misbehaving(fault):
    return {"model.name": f"{__name__}:Misbehaving", "model.args.fault": fault}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (misbehaving("read-back"), "synchronizing"),
        (misbehaving("host draw"), "random numbers on the host"),
        (misbehaving("counter"), "Python number calls"),
        (misbehaving("rebound buffer"), "mean is assigned"),
        ({"local.name": f"{__name__}:RebindsItsContext"}, "context ['weight'] is assigned"),
        ({"local.name": f"{__name__}:KeepsANumber"}, "KeepsANumber.weight is assigned"),
        ({"local.name": f"{__name__}:HidesANumber"}, "differs from an eager one's"),
        ({"local.name": f"{__name__}:HooksLater"}, "puts a hook on the model"),
        (paths("Shift"), "Shift does not set capturable"),
        ({"client.optimizer": "torch.optim:RMSprop", "client.lr": 1e-3}, "optimiser given by path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_step_that_cannot_be_captured_says_why_once_and_runs_eagerly(tmp_path, caplog, card, settings, reason):
    result = toys.run(tmp_path / "a", CUDA, settings)
    assert reason in result.summary["hardware"]["eager_because"]
    assert result.summary["hardware"]["captured"] is False
    assert [reason in record.message for record in caplog.records] == [True]
    assert_same(result, eagerly(tmp_path / "b", CUDA, settings))


def test_a_capture_that_fails_late_loses_nothing(tmp_path, monkeypatch, simulated):
    end = torch.cuda.CUDAGraph.capture_end

    def run_out_of_memory(graph):
        end(graph)
        if simulated.captures == 4:
            raise torch.OutOfMemoryError("CUDA out of memory")

    def refuse():
        raise RuntimeError("captures_underway.empty() INTERNAL ASSERT FAILED")

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", run_out_of_memory)
    monkeypatch.setattr(torch.cuda, "empty_cache", refuse)
    result = toys.run(tmp_path / "a", CUDA, CONVNET)
    assert result.summary["hardware"]["eager_because"] == "CUDA out of memory"
    assert_same(result, eagerly(tmp_path / "b", CUDA, CONVNET))


class FailsInCapture(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(36, num_classes)

    def forward(self, images):
        if images.is_cuda and torch.cuda.is_current_stream_capturing():
            images.sum().item()
        return nn.functional.dropout(super().forward(images.flatten(1)), 0.2, self.training)


@pytest.mark.cuda
def test_a_capture_that_cuda_refuses_loses_nothing_and_spoils_no_later_run(tmp_path):
    settings = {"model.name": f"{__name__}:FailsInCapture"}
    result = toys.run(tmp_path / "a", CUDA, settings)
    assert result.summary["hardware"]["captured"] is False
    assert_same(result, eagerly(tmp_path / "b", CUDA, settings))
    assert toys.run(tmp_path / "c", CUDA, CONVNET).summary["hardware"]["captured"] is True


class Poisons(LocalMethod):
    capturable = True

    def begin(self, client):
        return {"scale": torch.tensor(float("nan") if client.id == 1 else 1.0)}

    def loss(self, step, loss):
        return step.context["scale"] * loss


def test_a_bad_reply_among_good_ones_is_left_out_as_on_a_cpu(tmp_path, card):
    settings = CUDA | {"local.name": f"{__name__}:Poisons", "strategy.name": "scaffold", "rounds": 1}
    found = toys.run(tmp_path / "gpu", settings)
    assert found.metrics[0]["rejected"] == [{"client": 1, "reason": "its update is not finite"}]
    expected = toys.run(tmp_path / "cpu", settings, {"engine.device": "cpu", "engine.workers": 0})
    torch.testing.assert_close(toys.weights(found), toys.weights(expected), rtol=1e-3, atol=1e-4)
    assert found.metrics[0]["train_loss"] == pytest.approx(expected.metrics[0]["train_loss"], rel=1e-4)


def test_the_file_commands_run_on_the_card(tmp_path, monkeypatch, caplog, card):
    on_cpu = toys.run(tmp_path / "run", CONVNET, {"output.keep_clients": True, "rounds": 1})
    models = [str(on_cpu.path / f"clients/client-{client}.safetensors") for client in range(2)]
    config = str(config_file(tmp_path, CONVNET, {"rounds": 2, "client.batch_size": 30, "client.clip": 1.0}))

    def made(device, command, *options):
        out = tmp_path / f"{command}-{device}"
        with pytest.raises(SystemExit, match=r"^0$"):
            main(
                [command, *models, *options, "--config", config, "--set", f"engine.device={device}", "--out", str(out)]
            )
        return None if out.is_dir() else fedalign.fusion.load_checkpoint(out, toys.normalised_convnet(3))

    made("cuda", "barrier", "--align", "activation", "--repair")
    fuse = "fuse", "--align", "weight", "--repair"
    torch.testing.assert_close(made("cuda", *fuse), made("cpu", *fuse), rtol=1e-3, atol=1e-4)
    star = made("cuda", "star")
    assert not caplog.records
    if card:
        assert card.replays > 8
        torch.testing.assert_close(star, made("cpu", "star"), rtol=1e-3, atol=1e-4)
