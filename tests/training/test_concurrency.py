"""Lanes that overlap on a GPU: the waits between streams, and the start-up check of two lanes against one."""

import pytest
import torch
from torch import nn

from fedalign.methods import LocalMethod
from tests import toys
from tests.training.stream_order import RaceError, SimulatedStream
from tests.training.test_captured import CUDA, eagerly


@pytest.mark.parametrize("wait", ["wait_stream", "synchronize"])
def test_the_simulated_gpu_finds_a_missing_wait(simulated, wait):
    home, other = torch.cuda.current_stream(None), torch.cuda.Stream(None)
    torch.cuda.set_stream(other)
    written = torch.ones(2, device="cuda")
    torch.cuda.set_stream(home)
    with pytest.raises(RaceError):
        written + 1
    home.wait_stream(other) if wait == "wait_stream" else other.synchronize()
    assert (written + 1).tolist() == [2, 2]


def test_a_run_whose_streams_do_not_wait_is_a_race(tmp_path, simulated, monkeypatch):
    monkeypatch.setattr(SimulatedStream, "wait_stream", lambda stream, other: None)
    with pytest.raises(RaceError):
        toys.run(tmp_path, CUDA)


class SharesScratchSpace(nn.Linear):
    """Every copy of it keeps a step's result in one tensor for the next step, as a library's global buffer might."""

    scratch = None

    def __init__(self, num_classes):
        super().__init__(36, num_classes)
        self.register_buffer("started", torch.zeros(()), persistent=False)

    def forward(self, images):
        logits = super().forward(images.flatten(1))
        if not self.training or not torch.is_grad_enabled() or images.device.type == "cpu":
            return logits
        shifted = logits * (1 + self.started * self.scratch)
        self.scratch.copy_(logits.detach().mean())
        self.started.fill_(1)
        return shifted


def test_lanes_that_disturb_each_other_are_found_and_take_turns(tmp_path, card, monkeypatch):
    if card:
        # The product must find this one itself, as it has to on a real GPU.
        monkeypatch.setattr(card.order, "is_done", lambda work: True)
    monkeypatch.setattr(SharesScratchSpace, "scratch", torch.zeros((), device="cuda"))
    settings = CUDA | {"model.name": f"{__name__}:SharesScratchSpace", "engine.lanes": 3}
    result = toys.run(tmp_path / "a", settings)
    used = result.summary["hardware"]
    assert (used["lanes"], used["eager_because"]) == (
        1,
        "a client's result beside another differs from its result alone",
    )
    toys.assert_same(result, eagerly(tmp_path / "b", settings))


class FreezesForLaterClients(LocalMethod):
    capturable = True

    def begin(self, client):
        client.model.fc1.requires_grad_(client.id < 2)


def test_a_lane_drops_its_graphs_between_clients_only_once_they_have_run(tmp_path, card):
    settings = CUDA | {"local.name": f"{__name__}:FreezesForLaterClients", "engine.lanes": 2, "rounds": 1}
    settings |= {"partition.name": "iid", "partition.clients": 3}
    result = toys.run(tmp_path / "a", settings)
    assert result.summary["hardware"]["captured"] is True
    assert not card or (card.captures > 2 and not card.dropped_running)
    toys.assert_same(result, eagerly(tmp_path / "b", settings))
