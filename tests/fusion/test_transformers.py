import pytest
import torch
from torch import nn

from fedalign import fusion
from fedalign.neurons import permute, trace
from fedalign.neurons.permuting import random_permutations
from tests.neurons.sequence_nets import RECURRENT, TRANSFORMERS, Recurrent, build, tokens


def batches_of(model, inputs):
    with torch.no_grad():
        return [(inputs, model(inputs).argmax(1))]


def output(model, state, inputs):
    before = fusion.average([model.state_dict()])
    model.load_state_dict(state)
    with torch.no_grad():
        result = model(inputs)
    model.load_state_dict(before)
    return result


def another(model):
    first = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for parameter in model.parameters():
        nn.init.normal_(parameter, 0, 0.4)
    return first, fusion.average([model.state_dict()])


@pytest.mark.parametrize("name", TRANSFORMERS | RECURRENT)
def test_a_permutation_of_every_group_at_once_is_undone_exactly(name):
    model, inputs, kinds = build(name)
    neurons, state = trace(model, inputs), model.state_dict()
    assert [group.kind for group in neurons.free] == kinds and neurons.notes == []
    for seed in range(3):
        planted = permute(state, neurons, random_permutations(neurons, torch.Generator().manual_seed(seed)))
        torch.testing.assert_close(output(model, planted, inputs), model(inputs), atol=1e-4, rtol=0)
        found = fusion.align(model, state, planted, batches=batches_of(model, inputs))
        torch.testing.assert_close(found.state, dict(state), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["weight", "activation"])
def test_an_lstm_that_was_permuted_by_hand(method):
    model, inputs, _ = build("lstm, last state")
    state, order = model.state_dict(), torch.randperm(9)
    gates, planted = torch.cat([order + 9 * gate for gate in range(4)]), dict(state)
    for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"):
        planted[f"recurrent.{name}_l0"] = state[f"recurrent.{name}_l0"][gates]
    for name in ("recurrent.weight_hh_l0", "head.weight"):
        planted[name] = planted[name][:, order]
    found = fusion.align(model, state, planted, method=method, batches=batches_of(model, inputs))
    torch.testing.assert_close(found.state, dict(state), rtol=0, atol=0)


def test_weights_that_tracing_cannot_see_into_are_named():
    model = Recurrent(nn.LSTM, proj_size=5)
    model.head = nn.Linear(5, 4)
    state, inputs = model.state_dict(), tokens()
    notes = fusion.align(model, state, state, batches=batches_of(model, inputs)).notes
    assert any("recurrent.weight_hh_l0" in note for note in notes)


def rotated_by_hand(state):
    """The pre-norm encoder's stream, turned by a rotation that fixes the all-ones vector, with gains of one."""
    skew, centring = torch.randn(12, 12), torch.eye(12) - 1 / 12
    turn, result = (centring @ (skew - skew.T) @ centring).matrix_exp(), dict(state)
    layers = [f"encoder.layers.{index}." for index in range(2)]
    readers = {"encoder.norm.": "head.weight"}
    for layer in layers:
        readers |= {f"{layer}norm1.": f"{layer}self_attn.in_proj_weight", f"{layer}norm2.": f"{layer}linear1.weight"}
        for name in ("self_attn.out_proj.weight", "self_attn.out_proj.bias", "linear2.weight", "linear2.bias"):
            result[layer + name] = turn @ state[layer + name]
    for norm, reader in readers.items():
        gain = state[f"{norm}weight"]
        result[reader] = (state[reader] * gain) @ turn.T
        result[f"{norm}weight"], result[f"{norm}bias"] = torch.ones(12), turn @ (state[f"{norm}bias"] / gain)
    return result | {name: state[name] @ turn.T for name in ("embedding.weight", "positions")}


def test_a_planted_rotation_is_undone_where_no_permutation_helps():
    model, inputs, _ = build("pre-norm")
    for layer in model.modules():
        if isinstance(layer, nn.LayerNorm):
            nn.init.uniform_(layer.weight, 0.5, 1.5)
    state, neurons, batches = dict(model.state_dict()), trace(model, inputs), batches_of(model, inputs)
    planted = permute(rotated_by_hand(state), neurons, random_permutations(neurons, torch.Generator()))
    torch.testing.assert_close(output(model, planted, inputs), model(inputs), atol=1e-4, rtol=0)
    found = fusion.align(model, state, planted, method="rotation", batches=batches)
    torch.testing.assert_close(found.state, state, atol=1e-3, rtol=0)
    permuted = fusion.align(model, state, planted, batches=batches).state
    assert found.notes == () and (permuted["embedding.weight"] - state["embedding.weight"]).abs().max() > 0.1


@pytest.mark.parametrize(
    ("name", "note"),
    [("pre-norm", None), ("vit", None), ("post-norm", "only permuted"), ("gpt2", "tied"), ("cell", "no residual")],
)
def test_both_methods_keep_the_function_and_learning_lowers_the_midpoints_loss(name, note):
    model, inputs, _ = build(name)
    batches, (reference, other), losses = batches_of(model, inputs), another(model), []
    for method in ("rotation", "learned"):
        found = fusion.align(model, reference, other, method=method, batches=batches, steps=40)
        torch.testing.assert_close(output(model, found.state, inputs), model(inputs), atol=1e-3, rtol=0)
        assert [note in text for text in found.notes] == [True] * bool(note)
        losses.append(fusion.path_curve(model, reference, found.state, batches, points=3).loss[1])
    assert losses[1] < losses[0] or (name == "cell" and losses[1] == losses[0])
