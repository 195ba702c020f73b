import pytest
import torch
from flwr.app import ConfigRecord, Message, RecordDict
from torch import nn

from fedalign.clients import apply_mask
from fedalign.clients.messages import mask_entries
from fedalign.errors import InputError
from fedalign.masks import Mask
from fedalign.simulation.engines.local import claim_identity
from tests.toys import bits

OPTIMISERS = [
    lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9, weight_decay=0.1),
    lambda weights: torch.optim.AdamW(weights, lr=0.1, weight_decay=0.1),
    lambda weights: torch.optim.Adagrad(weights, lr=0.1, weight_decay=0.1),
]


def message(mask):
    claim_identity()
    return Message(RecordDict({"config": ConfigRecord(mask_entries(mask) if mask else {})}), 2, "train")


def moved_in(steps, model, optimizer):
    before = bits(model.weight).clone()
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(5, 20)).square().mean().backward()
        optimizer.step()
    return bits(model.weight) != before


@pytest.mark.parametrize("make", OPTIMISERS)
def test_exactly_the_unfrozen_weights_move(make):
    model, mask = nn.Linear(20, 10), Mask(3, 0.4)
    frozen = mask.frozen({"weight": model.weight})["weight"]
    model.weight.data[0, frozen[0]] = -0.0
    optimizer = make(model.parameters())
    apply_mask(optimizer, model, message(mask))
    assert torch.equal(moved_in(5, model, optimizer), ~frozen)


@pytest.mark.parametrize("make", OPTIMISERS)
def test_fedpnus_halves_touch_disjoint_weights(make):
    model, mask = nn.Linear(20, 10), Mask(3, 0.4, reverses=True)
    frozen = mask.frozen({"weight": model.weight})["weight"]
    optimizer = make(model.parameters())
    apply_mask(optimizer, model, message(mask), steps=5)
    assert torch.equal(moved_in(3, model, optimizer), ~frozen)
    assert not any(torch.as_tensor(value).any() for state in optimizer.state.values() for value in state.values())
    assert torch.equal(moved_in(2, model, optimizer), frozen)


def test_without_a_mask_everything_trains_and_fedpnu_needs_the_steps():
    model = nn.Linear(20, 10)
    optimizer = OPTIMISERS[0](model.parameters())
    apply_mask(optimizer, model, message(None))
    assert moved_in(1, model, optimizer).all()
    with pytest.raises(InputError, match="steps="):
        apply_mask(optimizer, model, message(Mask(3, 0.4, reverses=True)))
