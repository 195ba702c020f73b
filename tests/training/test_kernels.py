"""The choice of GPU kernels: results repeat, a run that cannot says so, and recurrent models keep clear of cuDNN."""

import copy

import pytest
import torch
from torch import nn

from fedalign import fusion
from fedalign.config.plasticity import DiagnosticsSettings
from fedalign.diagnostics import diagnose
from fedalign.methods import LocalMethod
from fedalign.seeding import seeded_globals
from fedalign.training.graphs import disagreement
from tests import texts, toys
from tests.training.test_captured import CUDA, eagerly


def switches():
    cudnn, cuda = torch.backends.cudnn, torch.backends.cuda
    deterministic = torch.are_deterministic_algorithms_enabled(), cudnn.deterministic, not cuda.flash_sdp_enabled()
    return deterministic, cudnn.benchmark, torch.utils.deterministic.fill_uninitialized_memory


class Notes(LocalMethod):
    capturable = True
    seen = None

    def begin(self, client):
        self.seen.append(switches())


@pytest.mark.parametrize("deterministic", [True, False])
def test_kernels_are_timed_only_at_the_start_and_the_callers_choices_return(tmp_path, card, monkeypatch, deterministic):
    monkeypatch.setattr(Notes, "seen", [])
    before = switches()
    settings = {"local.name": f"{__name__}:Notes", "engine.deterministic": deterministic, "rounds": 1}
    assert toys.run(tmp_path, CUDA, settings).summary["hardware"]["captured"] is True
    assert set(Notes.seen[:-4]) == {((deterministic,) * 3, not deterministic, False)}
    assert set(Notes.seen[-4:]) == {((deterministic,) * 3, False, False)}
    assert switches() == before


def test_equal_bits_are_demanded_only_of_a_step_that_repeats():
    one, near, far = (torch.tensor([value]) for value in (1.0, 1.000001, 1.1))
    assert disagreement([one, near], [one, one], [one, one], exact=True)
    # The first tensor shows that the step does not repeat, so the second matched by chance.
    assert not disagreement([one, near], [one, one], [near, one], exact=True)
    assert disagreement([one, far], [one, one], [near, one], exact=True)


class Drifts(LocalMethod):
    capturable = True
    clients = 0

    def begin(self, client):
        Drifts.clients += 1
        return {"scale": torch.tensor(1 + 1e-4 * (Drifts.clients % 2))}

    def loss(self, step, loss):
        return step.context["scale"] * loss


def test_a_run_that_will_not_repeat_says_so_once(tmp_path, caplog, card):
    used = toys.run(tmp_path, CUDA, {"local.name": f"{__name__}:Drifts"}).summary["hardware"]
    assert (used["repeats"], used["captured"]) == (False, True)
    assert ["will not repeat" in record.message for record in caplog.records] == [True]


class Recurrent(nn.Module):
    """As users write one: with dropout between its layers, and flattened in each pass."""

    def __init__(self, num_classes):
        super().__init__()
        self.embedding, self.head = nn.Embedding(num_classes, 8), nn.Linear(8, num_classes)
        self.lstm = nn.LSTM(8, 8, 2, batch_first=True, dropout=0.3)

    def forward(self, tokens):
        self.lstm.flatten_parameters()
        return self.head(self.lstm(self.embedding(tokens))[0])


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("model", ["gpt", "lstm", f"{__name__}:Recurrent"])
def test_text_in_large_batches_repeats_on_any_lanes(tmp_path, model, precision):
    settings = CUDA | {"data.name": "fedalign.cli.doctor.checks:text", "data.tokens": True, "data.train_size": 1_000}
    settings |= {"model.name": model, "client.batch_size": 64, "client.epochs": 1, "engine.precision": precision}
    captured = toys.run(tmp_path / "captured", settings)
    used = captured.summary["hardware"]
    assert (used["lanes"], used.get("eager_because"), used.get("repeats")) == (4, None, None)
    toys.assert_same(captured, eagerly(tmp_path / "eager", settings))


def test_the_librarys_functions_leave_an_lstm_whole(card):
    with seeded_globals(0, "models"):
        model, *others = (Recurrent(7).to("cuda") for _ in range(3))
    before, sources = copy.deepcopy(model.state_dict()), [other.state_dict() for other in others]
    inputs, labels = (part[:16].contiguous().to("cuda") for part in texts.counting()[0].tensors)
    batches = [(inputs, labels)] * 4
    fusion.train_star(model, sources, batches, torch.optim.SGD(model.parameters(), lr=0), epochs=2)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert diagnose(model, inputs, labels, DiagnosticsSettings())["gradient_norm"] > 0
    for method in ("ste", "learned"):
        aligned = fusion.align(model, *sources, method=method, batches=batches[:1], steps=2).state
        model.load_state_dict(aligned)
        assert fusion.score(model, batches).loss == pytest.approx(fusion.score(others[1], batches).loss, rel=1e-4)
    assert torch.backends.cudnn.enabled
    assert not card or not card.cudnn_rnn_calls
