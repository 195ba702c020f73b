import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from fedalign.config.model import ACTIVATIONS, MODELS, NORMS
from fedalign.errors import InputError, RunError
from fedalign.models import CReLU
from fedalign.neurons import Axis, Watch, check_unchanged, permute, trace
from tests.neurons.nets import Net, built_in, images, scramble, trace_and_check

SMALL = images(3, (3, 6, 6))


def conv(inputs, units, **options):
    return nn.Conv2d(inputs, units, 3, padding=1, **options)


@pytest.mark.parametrize("name", MODELS)
def test_every_built_in_model_permutes_freely(name):
    for norm in NORMS:
        for activation in ACTIVATIONS:
            neurons = trace_and_check(built_in(name, norm=norm, activation=activation, dropout=0.1), images(2))
            assert neurons.groups and not neurons.notes
            assert all(group.post and group.affine for group in neurons.groups)
            assert all(group.can_die for group in neurons.groups) == (activation == "relu")


def test_resnet20_has_twelve_groups():
    assert len(trace(built_in("resnet20", depth=3), images()).free) == 12


@pytest.mark.parametrize(
    ("name", "groups"),
    [("resnet18", 12), ("resnet50", 37), ("vgg11_bn", 10), ("densenet121", 120), ("mobilenet_v2", 25)],
)
def test_torchvision_models(name, groups):
    models = pytest.importorskip("torchvision.models")
    model = models.get_model(name, num_classes=5, **({"init_weights": False} if "vgg" in name else {}))
    if "vgg" in name:  # 120 million dense weights add time and nothing else.
        model.classifier[0], model.classifier[3], model.classifier[6] = (
            nn.Linear(*sizes) for sizes in ((512 * 49, 16), (16, 16), (16, 5))
        )
    neurons = trace_and_check(model, images(2, (3, 32, 32)))
    assert len(neurons.free) == groups and not neurons.notes


def stage(kind, inputs, units):
    """A block, and the channels that it gives."""
    if kind == "residual":
        return Net(lambda m, x: F.relu(x + m.b(F.relu(m.a(x)))), a=conv(inputs, units), b=conv(units, inputs)), inputs
    if kind == "dense":
        return Net(lambda m, x: torch.cat([x, m.a(x).relu()], 1), a=conv(inputs, units)), inputs + units
    if kind == "gate":
        return Net(lambda m, x: x * m.a(x.mean((2, 3), keepdim=True)).sigmoid(), a=conv(inputs, inputs)), inputs
    if kind == "channel-norm":
        return Net(lambda m, x: m.a(x.permute(0, 2, 3, 1)).movedim(-1, 1), a=nn.LayerNorm(inputs)), inputs
    return {
        "conv": (conv(inputs, units), units),
        "grouped": (conv(inputs, units, groups=2), units),
        "depthwise": (conv(inputs, inputs, groups=inputs), inputs),
        "widening": (conv(inputs, 2 * inputs, groups=inputs), 2 * inputs),
        "transposed": (nn.ConvTranspose2d(inputs, units, 1), units),
        "batch": (nn.BatchNorm2d(inputs), inputs),
        "group": (nn.GroupNorm(2, inputs), inputs),
        "pairs": (nn.GroupNorm(inputs // 2, inputs), inputs),
        "layer": (nn.LayerNorm([inputs, 6, 6]), inputs),
        "pool": (nn.MaxPool2d(3, 1, 1), inputs),
        "crelu": (CReLU(), 2 * inputs),
        "prelu": (nn.PReLU(inputs), inputs),
        "shuffle": (nn.ChannelShuffle(2), inputs),
    }[kind]


KINDS = "residual dense gate channel-norm conv grouped depthwise widening transposed batch group pairs layer pool crelu"


@given(
    st.lists(
        st.tuples(st.sampled_from([*KINDS.split(), "prelu", "shuffle"]), st.sampled_from([4, 6, 8])),
        min_size=2,
        max_size=6,
    ),
    st.booleans(),
)
def test_random_architectures(stages, flatten):
    torch.manual_seed(0)
    layers, channels = [conv(3, 8)], 8
    for kind, units in stages:
        layer, channels = stage(kind, channels, units)
        layers.append(layer)
    layers += [nn.AdaptiveAvgPool2d(2 if flatten else 1), nn.Flatten(), nn.Linear(channels * (4 if flatten else 1), 5)]
    neurons = trace_and_check(nn.Sequential(*layers, nn.Tanh(), nn.Linear(5, 3)), SMALL)
    if not {kind for kind, _ in stages} & {"dense", "crelu", "widening", "shuffle"}:
        assert not neurons.notes


@pytest.mark.parametrize(
    ("middle", "features"),
    [
        (lambda m, x: F.relu(x).view(x.size(0), -1), 144),
        (lambda m, x: torch.flatten(F.max_pool2d(x, 2), 1), 36),
        (lambda m, x: x.relu_().reshape(len(x), -1), 144),
        (lambda m, x: x.permute(0, 2, 3, 1).reshape(-1, 144), 144),
        (lambda m, x: x.mean((2, 3)), 4),
        (lambda m, x: torch.where(torch.eye(6, dtype=torch.bool), x, 0).flatten(1), 144),
        (lambda m, x: x.flatten(2).transpose(1, 2).max(dim=1).values, 4),
        (lambda m, x: F.adaptive_avg_pool2d(x, 1).squeeze(), 4),
        (lambda m, x: F.pad(x, (1, 1))[..., 0, 2], 4),
        (lambda m, x: F.dropout(x / 2 - 1, 0.5, training=m.training).sum(dim=[-1, -2]), 4),
    ],
)
def test_functional_forms(middle, features):
    model = Net(lambda m, x: F.log_softmax(m.b(middle(m, m.a(x))), 1), a=conv(3, 4), b=nn.Linear(features, 2))
    assert [group.name for group in trace_and_check(model, SMALL).free] == ["a"]


def test_axes_after_a_concatenation_and_a_flatten():
    model = Net(
        lambda m, x: m.c(torch.cat([x, m.a(x), m.norm(m.b(x))], dim=1).flatten(1)),
        a=conv(3, 2),
        b=conv(3, 4, bias=False),
        norm=nn.BatchNorm2d(4),
        c=nn.Linear(9 * 36, 2),
    )
    group = trace_and_check(model, SMALL)["b"]
    assert [axis.role for axis in group.axes] == ["incoming", "scale", "shift", "mean", "variance", "outgoing"]
    assert group.axes[-1] == Axis("c.weight", 1, "outgoing", 4, offset=5 * 36, block=36)
    assert [(site.weight, site.bias) for site in group.affine] == [("norm.weight", "norm.bias")]


def test_in_place_operations_and_one_relu_used_twice():
    def forward(m, x):
        stream = m.relu(m.a(x))
        branch = m.c(m.relu(m.b(stream)))
        branch += stream
        return m.d(m.relu(branch))

    parts = {"a": nn.Linear(3, 4), "b": nn.Linear(4, 5), "c": nn.Linear(5, 4), "d": nn.Linear(4, 2)}
    model, inputs = Net(forward, relu=nn.ReLU(inplace=True), **parts), images(6, (3,))
    neurons = trace_and_check(model, inputs)
    assert [(group.name, len(group.post)) for group in neurons.free] == [("a", 2), ("b", 1)]
    seen = []
    with Watch(neurons["b"].affine + neurons["b"].post, lambda site, values: seen.append(values.clone())):
        model(inputs)
    expected = model.b(model.a(inputs).relu())
    assert torch.equal(seen[0], expected) and torch.equal(seen[1], expected.relu())


def test_shared_weights_join_groups_and_survive_tracing():
    shared, tied = nn.Linear(4, 4), nn.Linear(4, 4)
    tied.weight = shared.weight
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), shared, nn.ReLU(), shared, nn.ReLU(), tied, nn.Linear(4, 2))
    before = [id(tensor) for tensor in model.state_dict(keep_vars=True).values()]
    assert len(trace_and_check(model, images(4, (3,))).free) == 1
    assert before == [id(tensor) for tensor in model.state_dict(keep_vars=True).values()]


def test_blocks():
    model = nn.Sequential(conv(3, 6), nn.GroupNorm(3, 6), conv(6, 4), conv(4, 8, groups=2), conv(8, 2))
    neurons, state = trace_and_check(model, SMALL), model.state_dict()
    assert [(group.blocks, group.blocks_move) for group in neurons.free] == [(3, True), (2, False), (2, False)]
    check_unchanged(model, state, permute(state, neurons, {"0": torch.tensor([5, 4, 0, 1, 2, 3])}), SMALL)
    for name, order in (("0", [0, 2, 1, 3, 4, 5]), ("2", [2, 3, 0, 1])):
        with pytest.raises(InputError, match="out of their"):
            permute(state, neurons, {name: torch.tensor(order)})
    with pytest.raises(InputError, match="not a permutation"):
        permute(state, neurons, {"2": torch.tensor([0, 0, 2, 3])})


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda m, x: x.cumsum(1), "`cumsum`"),
        (lambda m, x: torch.cat([x[:, 2:], x[:, :2]], 1), "`getitem`"),
        (lambda m, x: x + torch.arange(4), "cannot move"),
        (lambda m, x: torch.where(torch.arange(4) > 1, x, 0), "cannot move"),
        (lambda m, x: x + m.a.weight.flip(0)[0, 0], "a.weight goes into"),
        (lambda m, x: x.view(-1, 2, 2).softmax(2).flatten(1), "`view`"),
    ],
)
def test_only_the_groups_that_touch_an_unknown_operation_are_held(middle, reason):
    model = Net(
        lambda m, x: m.c(m.b(middle(m, m.a(x))).relu()), a=nn.Linear(3, 4), b=nn.Linear(4, 5), c=nn.Linear(5, 2)
    )
    neurons = trace_and_check(model, images(4, (3,)))
    assert [group.name for group in neurons.free] == ["b"]
    assert len(neurons.notes) == 1 and reason in neurons.notes[0]
    with pytest.raises(InputError, match="cannot be permuted"):
        permute(model.state_dict(), neurons, {"a": torch.tensor([1, 0, 2, 3])})


def test_the_trial_catches_what_tracing_cannot_see():
    def forward(m, x):
        hidden = m.a(x)
        with torch._C.DisableTorchFunction():  # as compiled code would
            first = hidden[:, :1].clone()
        return m.b(hidden) + first

    neurons = trace(Net(forward, a=nn.Linear(3, 30), b=nn.Linear(30, 2)), images(4, (3,)))
    assert "trial permutation" in neurons["a"].held


def test_a_model_that_branches_on_values_is_refused_by_name():
    with pytest.raises(InputError, match=r"model Net cannot be traced.*__bool__"):
        trace(Net(lambda m, x: m.a(x) if x.sum() > 0 else -m.a(x), a=nn.Linear(3, 2)), images(4, (3,)))


def test_check_unchanged_notices_forgotten_running_statistics():
    model = scramble(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)))
    state, inputs = model.state_dict(), images(4, (3,))
    permuted = permute(state, trace(model, inputs), {"0": torch.tensor([1, 2, 3, 0])})
    check_unchanged(model, state, permuted, inputs)
    with pytest.raises(RunError, match="changed its outputs"):
        check_unchanged(model, state, permuted | {"1.running_mean": state["1.running_mean"]}, inputs)


def test_tracing_disturbs_nothing():
    model, inputs = built_in("cnn", norm="batch", dropout=0.5), images(1)
    model.norm2.eval()
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    modes, generator = [module.training for module in model.modules()], torch.get_rng_state()
    trace(model, inputs)
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert modes == [module.training for module in model.modules()]
    assert torch.equal(generator, torch.get_rng_state())


def test_tracing_leaves_the_compiler_unimported():
    code = (
        "import sys, torch; from fedalign.neurons import trace;"
        "trace(torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 2)), torch.ones(2, 2));"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_heads_with_a_bias_of_their_own_stay_and_a_mask_stops_nothing():
    transformers = pytest.importorskip("transformers")

    class Masked(transformers.T5EncoderModel):
        def forward(self, ids):
            return super().forward(ids, attention_mask=(ids > 0).long()).last_hidden_state.sum(2)

    model = Masked(transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=6, num_layers=1, num_heads=2))
    neurons = trace(model, torch.tensor([[1, 2, 3], [4, 5, 0]]))
    [heads] = (group for group in neurons.groups if group.kind == "heads")
    assert "a bias of its own to each head" in heads.held
    assert not neurons["encoder.block.0.layer.1.DenseReluDense.wi"].held
