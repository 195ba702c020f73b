"""Models with grouped queries, rotary positions, RMSNorm and SwiGLU. Symmetries are planted without tracing."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from fedalign import fusion
from fedalign.errors import InputError
from fedalign.fusion import alignment
from fedalign.neurons import permute, random_permutations, trace
from tests.fusion.test_transformers import another, batches_of, output
from tests.neurons.sequence_nets import LAYERS, Logits

WIDTH, HEADS, GROUPS, SIDE, HIDDEN, TOKENS = 12, 6, 3, 4, 10, 40


def randomised(model):
    for name, weight in model.named_parameters():
        nn.init.uniform_(weight, 0.5, 1.5) if "norm" in name else nn.init.normal_(weight, 0, 0.3)
    return model.eval(), torch.randint(TOKENS, (8, 5))


def llama(family="Llama", **options):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_key_value_heads": GROUPS, "head_dim": SIDE}
    sizes |= {"intermediate_size": HIDDEN, "vocab_size": TOKENS, "num_hidden_layers": 2, "tie_word_embeddings": False}
    config = getattr(transformers, f"{family}Config")(**sizes | options)
    return randomised(Logits(getattr(transformers, f"{family}ForCausalLM")(config)))


def planted(state, *, rotated):
    """`state` with another order of its stream, groups, heads and MLP; if `rotated`, under the other symmetries too."""

    def basis(size):
        return torch.linalg.qr(torch.randn(size, size)).Q if rotated else torch.eye(size)[torch.randperm(size)]

    def complex_number():
        angles = torch.rand(SIDE // 2) * 6 * rotated
        cos, sin = angles.cos().diag(), angles.sin().diag()
        return torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)])

    def edit(name, change):
        state[name] = change(state[name])

    def read_through(norm, readers):
        gain = state[norm]
        state[norm] = torch.ones(WIDTH) if rotated else stream @ gain
        for name in readers:
            edit(name, lambda weight: (weight * gain if rotated else weight) @ stream.T)

    state, stream, share = dict(state), basis(WIDTH), HEADS // GROUPS
    edit("model.model.embed_tokens.weight", lambda table: table @ stream.T)
    read_through("model.model.norm.weight", ["model.lm_head.weight"])
    for layer in ("model.model.layers.0.", "model.model.layers.1."):
        q, k, v, o = (f"{layer}self_attn.{part}_proj.weight" for part in "qkvo")
        gate, up, down = (f"{layer}mlp.{part}_proj.weight" for part in ("gate", "up", "down"))
        read_through(f"{layer}input_layernorm.weight", [q, k, v])
        read_through(f"{layer}post_attention_layernorm.weight", [gate, up])
        groups = torch.arange(GROUPS).roll(1)
        heads = torch.cat([group * share + torch.randperm(share) for group in groups])
        keys = torch.stack([complex_number() for _ in groups])
        values = torch.stack([basis(SIDE) if rotated else torch.eye(SIDE) for _ in groups])
        state[o] = state[o].T
        for name, order, maps in ((q, heads, keys), (k, groups, keys), (v, groups, values), (o, heads, values)):
            each = maps.repeat_interleave(len(order) // GROUPS, 0)
            state[name] = (each @ state[name].reshape(-1, SIDE, WIDTH)[order]).flatten(0, 1)
        state[o] = stream @ state[o].T
        units, signs = torch.randperm(HIDDEN), torch.randn(HIDDEN).sign() if rotated else torch.ones(HIDDEN)
        state[gate], state[up] = state[gate][units], state[up][units] * signs[:, None]
        state[down] = stream @ state[down][:, units] * signs
    return state


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(("method", "tolerance"), [("weight", 0), ("activation", 0), ("rotation", 1e-3)])
def test_what_was_planted_by_hand_is_undone(method, tolerance, attention):
    model, inputs = llama(attn_implementation=attention)
    state = dict(model.state_dict())
    other = planted(state, rotated=method == "rotation")
    torch.testing.assert_close(output(model, other, inputs), model(inputs), atol=1e-4, rtol=0)
    assert not any(other[name].equal(state[name]) for name in state)
    found = fusion.align(model, state, other, method=method, batches=batches_of(model, inputs))
    torch.testing.assert_close(found.state, state, atol=tolerance, rtol=0)
    assert found.notes == ()


def test_the_stream_is_fitted_to_its_values_and_not_to_embeddings_that_are_never_used():
    model, inputs = llama()
    state, table = dict(model.state_dict()), "model.model.embed_tokens.weight"
    other = planted(state, rotated=True)
    for one in (state, other):
        one[table] = torch.cat([one[table][:30], 30 * torch.randn(TOKENS - 30, WIDTH)])
    found = fusion.align(model, state, other, method="rotation", batches=batches_of(model, inputs % 30)).state
    assert (found[table][:30] - state[table][:30]).norm() < 0.5 * state[table][:30].norm()


class Rotary(nn.Module):
    """One layer of attention, whose queries and keys pass through `turn` on (examples, positions, heads, width)."""

    def __init__(self, turn):
        super().__init__()
        self.turn, self.embedding, self.norm = turn, nn.Embedding(TOKENS, WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, (HEADS + 2 * GROUPS) * SIDE), nn.Linear(HEADS * SIDE, WIDTH)
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, tokens):
        stream, angles = self.embedding(tokens), torch.arange(5.0).view(5, 1, 1) * torch.tensor([1, 0.3])
        q, k, v = self.qkv(self.norm(stream)).unflatten(2, (-1, SIDE)).split([HEADS, GROUPS, GROUPS], dim=2)
        k, v = (one.repeat_interleave(HEADS // GROUPS, dim=2) for one in (self.turn(k, angles), v))
        mixed = scaled_dot_product_attention(*(one.transpose(1, 2) for one in (self.turn(q, angles), k, v)))
        return self.head(stream + self.out(mixed.transpose(1, 2).flatten(2))).mean(1)


def as_complex(x, angles):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(3, (-1, 2))) * (1j * angles).exp()).flatten(3)


def interleaved(x, angles):
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(3)


def partly(x, angles):
    return torch.cat([interleaved(x[..., :2], angles[..., :1]), x[..., 2:]], -1)


def written(turn):
    torch.manual_seed(0)
    return randomised(Rotary(turn))


MODELS = {
    "llama": (llama, ""),
    "biases": (lambda: llama(attention_bias=True, mlp_bias=True), ""),
    "one key": (lambda: llama(num_key_value_heads=1), ""),
    "one key, written out": (lambda: llama(num_key_value_heads=1, attn_implementation="eager"), ""),
    "no groups": (lambda: llama(num_key_value_heads=HEADS), ""),
    "tied": (lambda: llama(tie_word_embeddings=True), "tied to the head"),
    "mistral": (lambda: llama("Mistral", sliding_window=3), ""),
    "qwen3": (lambda: llama("Qwen3"), "between query and key"),
    "complex": (lambda: written(as_complex), ""),
    "interleaved": (lambda: written(interleaved), ""),
    "nothing left unturned": (lambda: written(lambda x, at: torch.cat([interleaved(x, at), x[..., SIDE:]], -1)), ""),
    "partly rotary": (lambda: written(partly), ""),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_group_moves_and_the_outputs_never_change(name):
    make, note = MODELS[name]
    model, inputs = make()
    neurons, batches = trace(model, inputs), batches_of(model, inputs)
    assert [group.kind for group in neurons.free] == LAYERS[: 2 if isinstance(model, Rotary) else 5]
    assert neurons.notes == []
    state = dict(model.state_dict())
    shuffled = permute(state, neurons, random_permutations(neurons, torch.Generator().manual_seed(1)))
    torch.testing.assert_close(fusion.align(model, state, shuffled, batches=batches).state, state, rtol=0, atol=0)

    reference = {key: tensor.clone() for key, tensor in state.items()}
    unseen, other = randomised(model)[1], fusion.average([model.state_dict()])
    losses = []
    for method in ("rotation", "learned"):
        found = fusion.align(model, reference, other, method=method, batches=batches, steps=8)
        torch.testing.assert_close(output(model, found.state, unseen), model(unseen), atol=1e-4, rtol=0)
        assert {note in text for text in found.notes} == ({True} if note else set())
        losses.append(fusion.path_curve(model, reference, found.state, batches, points=3).loss[1])
    assert losses[1] < losses[0]


@pytest.mark.parametrize(
    "turn",
    [
        # Equal for now, so that no trial permutation could tell.
        lambda x, _: x * torch.ones(x.shape[2], 1),
        lambda x, _: x - x.mean(2, keepdim=True),
    ],
)
def test_heads_that_are_told_apart_or_mixed_are_held(turn):
    assert "heads" not in [group.kind for group in trace(*written(turn)).free]


def test_a_head_may_not_leave_its_group():
    model, inputs = written(interleaved)
    with pytest.raises(InputError, match="out of their 3 blocks"):
        permute(model.state_dict(), trace(model, inputs), {"qkv": torch.tensor([0, 2, 1, 3, 4, 5])})


@pytest.mark.parametrize("method", ["learned", "ste", "anneal"])
def test_a_search_shows_its_progress(method, capsys, monkeypatch):
    model, inputs = written(interleaved)
    options = {"method": method, "batches": batches_of(model, inputs), "steps": 2}
    states = another(model)
    monkeypatch.setattr(alignment, "_QUIET_SECONDS", 0)
    fusion.align(model, *states, **options, progress=False)
    assert capsys.readouterr().err == ""
    fusion.align(model, *states, **options)
    assert capsys.readouterr().err.splitlines() == [f"Aligning ({method}): step {step} of 2" for step in (1, 2)]
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    fusion.align(model, *states, **options)
    drawn = capsys.readouterr().err
    assert f"Aligning ({method})" in drawn and "100%" in drawn
