"""Small transformers and recurrent nets, each with a batch of inputs and the kinds of group that it should have."""

import pytest
import torch
from torch import nn

WIDTH, HEADS, TOKENS = 12, 3, 11
LAYERS = ["stream", "heads", "units", "heads", "units"]


def tokens():
    return torch.randint(TOKENS, (8, 5))


class Encoder(nn.Module):
    def __init__(self, norm_first, batch_first=True):
        super().__init__()
        self.batch_first = batch_first
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.positions = nn.Parameter(torch.randn(1, 7, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 20, 0, batch_first=batch_first, norm_first=norm_first)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, x):
        x = self.embedding(x) + self.positions[:, : x.shape[1]]
        x = self.encoder(x) if self.batch_first else self.encoder(x.transpose(0, 1)).transpose(0, 1)
        return self.head(x.mean(1))


class Recurrent(nn.Module):
    def __init__(self, kind, last_state=False, **options):
        super().__init__()
        self.last_state = last_state
        self.embedding = nn.Embedding(TOKENS, 6)
        self.recurrent = kind(6, 9, **{"batch_first": True} | options)
        self.head = nn.Linear(9 * (1 + self.recurrent.bidirectional), 4)

    def forward(self, x):
        x = self.embedding(x)
        outputs, state = self.recurrent(x if self.recurrent.batch_first else x.transpose(0, 1))
        if not self.last_state:
            return self.head(outputs[:, -1] if self.recurrent.batch_first else outputs[-1])
        hidden = state[0] if isinstance(state, tuple) else state
        return self.head(torch.cat([hidden[-2], hidden[-1]], 1) if self.recurrent.bidirectional else hidden[-1])


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(3, 9), nn.Linear(9, 4)

    def forward(self, x):
        state = None
        for step in range(x.shape[1]):
            state = self.cell(x[:, step], state)
        return self.head(state[0])


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).logits[:, -1]


def vit(fused):
    model = pytest.importorskip("timm.models.vision_transformer").VisionTransformer(
        8, 4, num_classes=4, embed_dim=WIDTH, depth=2, num_heads=HEADS
    )
    for block in model.blocks:
        block.attn.fused_attn = fused
    return model


def gpt2(attention):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": TOKENS, "n_positions": 7, "n_embd": WIDTH, "n_layer": 2, "n_head": HEADS}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, attn_implementation=attention)
    return Logits(transformers.GPT2LMHeadModel(config))


TRANSFORMERS = {
    "pre-norm": lambda: (Encoder(True), tokens(), LAYERS),
    "post-norm": lambda: (Encoder(False), tokens(), LAYERS),
    "positions first": lambda: (Encoder(True, batch_first=False), tokens(), LAYERS),
    "vit": lambda: (vit(True), torch.randn(8, 3, 8, 8), LAYERS),
    "vit, written out": lambda: (vit(False), torch.randn(8, 3, 8, 8), LAYERS),
    "gpt2": lambda: (gpt2("sdpa"), tokens(), LAYERS),
    "gpt2, written out": lambda: (gpt2("eager"), tokens(), LAYERS),
}
RECURRENT = {
    "lstm": lambda: (Recurrent(nn.LSTM, num_layers=2), tokens(), ["stream", *["recurrent"] * 2]),
    "lstm, last state": lambda: (Recurrent(nn.LSTM, True), tokens(), ["stream", "recurrent"]),
    "gru, both ways": lambda: (
        Recurrent(nn.GRU, True, num_layers=2, bidirectional=True),
        tokens(),
        ["stream", *["recurrent"] * 4],
    ),
    "rnn, time first": lambda: (Recurrent(nn.RNN, batch_first=False, bias=False), tokens(), ["stream", "recurrent"]),
    "cell": lambda: (Unrolled(), torch.randn(8, 5, 3), ["recurrent"]),
}


def build(name):
    """A model whose every weight is random, so that no gain of one or bias of zero hides a mistake."""
    torch.manual_seed(0)
    model, inputs, kinds = (TRANSFORMERS | RECURRENT)[name]()
    for parameter in model.parameters():
        nn.init.normal_(parameter, 0, 0.4)
    return model.eval(), inputs, kinds
