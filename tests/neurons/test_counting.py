import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedalign.errors import RunError
from fedalign.neurons import ActivationCounter
from tests.neurons.nets import Net, built_in, images


@pytest.mark.parametrize("name", ["mlp", "cnn", "resnet20"])
def test_counting_changes_no_output_gradient_or_statistic(name):
    plain = built_in(name, norm="batch", dropout=0.3, width=16).to(memory_format=torch.channels_last)
    counted, inputs = copy.deepcopy(plain), images()
    counter = ActivationCounter(counted, inputs)
    for training in (True, False, True):
        results = []
        for model, forward in ((plain, plain), (counted, counter)):
            torch.manual_seed(0)
            model.train(training)
            logits = forward(inputs)
            logits.square().sum().backward()
            results.append([logits, *model.state_dict().values(), *(one.grad for one in model.parameters())])
        torch.testing.assert_close(*results, rtol=0, atol=0)
    assert counter.take()["examples"] == 12


def test_sums_agree_with_a_plain_computation_across_a_residual_stream():
    def sites(m, x):
        first = F.relu(m.a(x) - 1)
        return first, F.relu(first + m.b(first) - 0.1)

    torch.manual_seed(0)
    parts = {"a": nn.Conv2d(3, 4, 1), "b": nn.Conv2d(4, 4, 1), "c": nn.Linear(4, 2)}
    model, inputs = Net(lambda m, x: m.c(sites(m, x)[1].mean((2, 3))), **parts), images(140, (3, 2, 2))
    counter = ActivationCounter(model, inputs)
    for batch in inputs.split(3):
        counter(batch)
    sums, values = counter.take(), torch.cat(sites(model, inputs), dim=2).detach().flatten(2)
    assert set(sums) == {"examples", "fired/a", "magnitude/a"} and sums["examples"] == 140
    assert sums["fired/a"].tolist() == (values > 0).any(2).sum(0).tolist() != [140] * 4
    torch.testing.assert_close(sums["magnitude/a"].float(), values.mean(2).sum(0))
    assert not any(tensor.any() for tensor in counter.take().values())


@pytest.mark.parametrize(
    ("activation", "fired", "magnitude"),
    [(nn.ReLU(inplace=True), [1, 1, 0], [2, 2e-8, 0]), (nn.Identity(), [2, 0, 0], [3, 0, 0])],
)
def test_what_counts_as_firing(activation, fired, magnitude):
    model = nn.Sequential(nn.Linear(1, 3, bias=False), activation, nn.Linear(3, 1))
    model[0].weight.data = torch.tensor([[1.0], [1e-8], [0.0]])
    counter = ActivationCounter(model, torch.ones(1, 1))
    counter(torch.tensor([[2.0], [-1.0]]))
    sums = counter.take()
    assert sums["fired/0"].tolist() == fired and sums["magnitude/0"].tolist() == pytest.approx(magnitude)


def test_a_branch_taken_only_in_training_does_not_shift_the_sites():
    def forward(m, x):
        extra = x.relu().sum() if m.training else 0
        return m.b(F.dropout(m.a(x).relu(), 0.9, m.training, inplace=True)) + extra

    model, inputs = Net(forward, a=nn.Linear(3, 3), b=nn.Linear(3, 2)), images(50, (3,))
    counter = ActivationCounter(model, inputs)
    with torch.no_grad():
        counter(inputs)
    assert counter.take()["fired/a"].tolist() == (model.a(inputs) > 0).sum(0).tolist()


def test_a_pass_that_skips_a_site_is_reported():
    model = Net(lambda m, x: m.b(m.a(x).relu() if len(x) < 5 else m.a(x)), a=nn.Linear(3, 3), b=nn.Linear(3, 2))
    with pytest.raises(RunError, match="differs from the one that was traced"):
        ActivationCounter(model, images(2, (3,)))(images(5, (3,)))


def test_units_that_training_never_reaches_are_not_passed_off_as_dead():
    model = Net(lambda m, x: m.b(x if m.training else m.a(x).relu()), a=nn.Linear(3, 3), b=nn.Linear(3, 2))
    with pytest.raises(RunError, match="units of a are not found in training"):
        ActivationCounter(model, images(2, (3,)))(images(5, (3,)))


def test_the_first_step_under_autocast_has_its_gradients():
    model = built_in("mlp")
    counter = ActivationCounter(model, images())
    with torch.autocast("cpu", torch.bfloat16):
        counter(images()).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert counter.take()["fired/fc1"].any()
