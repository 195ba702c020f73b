import pytest
import torch
from torch import nn

from fedalign.config.model import ACTIVATIONS, MODELS, NORMS, ModelSettings
from fedalign.errors import InputError
from fedalign.models import build_model


def build(name, shape=(3, 32, 32), classes=10, **settings):
    return build_model(ModelSettings(name=name, **settings), shape, classes)


@pytest.mark.parametrize(
    ("name", "count"),
    [("cnn", 122_570), ("lenet", 62_006), ("resnet20", 272_474), ("resnet18", 11_173_962), ("mlp", 656_810)],
)
def test_parameter_counts_are_the_published_ones(name, count):
    with torch.device("meta"):
        assert sum(weight.numel() for weight in build(name).parameters()) == count


@pytest.mark.parametrize("name", MODELS)
def test_models_take_any_size_norm_and_activation(name):
    shapes = [(1, 28, 28), (3, 64, 64), (3, 21, 34)]
    for index, activation in enumerate(ACTIVATIONS):
        shape = shapes[index % 3]
        model = build(name, shape, 7, width=3, norm=NORMS[index % 4], activation=activation, dropout=0.1)
        assert model(torch.randn(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28), (3, 25, 39)])
def test_the_cnn_is_the_usual_one_despite_trimming_and_early_pooling(shape):
    model = build("cnn", shape)
    relu, pool = nn.ReLU(), nn.MaxPool2d(2)
    usual = nn.Sequential(
        model.conv1, relu, pool, model.conv2, relu, pool, model.conv3, relu, nn.Flatten(), model.fc1, relu, model.head
    )
    images = torch.randn(4, *shape)
    torch.testing.assert_close(model(images), usual(images))


def test_a_factory_gets_only_the_arguments_that_it_accepts():
    assert build("torchvision.models:resnet18", classes=7).fc.out_features == 7


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("cnn", (3, 8, 8), "does not fit 8×8 images"),
        ("tests.toys:normalised_convnet", (3, 6, 6), "does not fit 3×6×6 images"),
        ("tests.toys:blobs", (1, 6, 6), "not a torch.nn.Module"),
        ("tests.toys:missing", (1, 6, 6), "has no 'missing'"),
        ("no_such_module:net", (1, 6, 6), "cannot import 'no_such_module'"),
    ],
)
def test_a_model_that_cannot_work_is_refused(name, shape, message):
    with pytest.raises(InputError, match=message):
        build(name, shape)
