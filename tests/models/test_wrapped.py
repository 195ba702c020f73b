"""A wrapper around a model changes nothing that it computes, so a run must end with the plain model's weights."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests import toys


def plain(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.ReLU(), nn.Linear(8, num_classes))


def scripted(num_classes):
    return torch.jit.script(plain(num_classes))


def parallel(num_classes):
    return nn.DataParallel(plain(num_classes))


class Checkpointed(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.layers = plain(num_classes)

    def forward(self, images):
        return checkpoint(self.layers[2:], self.layers[:2](images), use_reentrant=True)


class EditsItsInputs(Checkpointed):
    def forward(self, images):
        return self.layers(images.mul_(2) / 2)


class ListsItsWeights(Checkpointed):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.listed = list(self.parameters())

    def forward(self, images):
        hidden = nn.functional.linear(images.flatten(1), *self.listed[:2]).relu()
        return nn.functional.linear(hidden, *self.listed[2:])


@pytest.mark.skipif(torch.cuda.is_available(), reason="DataParallel would move the model to a GPU")
@pytest.mark.filterwarnings("ignore:None of the inputs", "ignore::DeprecationWarning", "error:these weights get no")
@pytest.mark.parametrize("name", ["scripted", "parallel", "Checkpointed", "EditsItsInputs", "ListsItsWeights"])
def test_a_wrapped_model_trains_as_the_plain_one(tmp_path, name):
    expected, found = (
        toys.run(tmp_path / one, {"model.name": f"{__name__}:{one}", "model.width": None, "rounds": 1}).model()
        for one in ("plain", name)
    )
    torch.testing.assert_close(list(found.parameters()), list(expected.parameters()))
