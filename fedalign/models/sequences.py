"""Pre-norm transformers for text and for images, and an LSTM."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from fedalign.data.text.tokens import Tokens
from fedalign.errors import InputError
from fedalign.models.feedforward import Shape
from fedalign.models.layers import Style

_FIRST_SPREAD = 0.02
_PATCHES_ACROSS = 8


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, *, causal: bool) -> None:
        super().__init__()
        if width % heads:
            raise InputError(f"model.heads = {heads} should divide model.width = {width}")
        self.heads, self.causal = heads, causal
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, stream: Tensor) -> Tensor:
        query, key, value = self.qkv(stream).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        mixed = scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, mlp_ratio: int, style: Style, *, causal: bool) -> None:
        super().__init__()
        if style.activation == "crelu":
            raise InputError('model.activation = "crelu" cannot apply to a transformer')
        self.norm1, self.attention = nn.LayerNorm(width), Attention(width, heads, causal=causal)
        hidden = mlp_ratio * width
        layers = {"fc1": nn.Linear(width, hidden), "act": style.stream_activation(), "fc2": nn.Linear(hidden, width)}
        self.norm2, self.mlp = nn.LayerNorm(width), nn.Sequential(OrderedDict(layers))
        self.dropout = nn.Dropout(style.dropout)

    def forward(self, stream: Tensor) -> Tensor:
        stream = stream + self.dropout(self.attention(self.norm1(stream)))
        return stream + self.dropout(self.mlp(self.norm2(stream)))


class Transformer(nn.Module):
    """A causal transformer on `tokens`, or with none a ViT, whose `embedding` cuts an image into patches."""

    def __init__(
        self, embedding: nn.Module, positions: int, blocks: list[Block], head: nn.Linear, tokens: Tokens | None
    ) -> None:
        super().__init__()
        self.tokens, self.embedding = tokens, embedding
        self.positions = nn.Parameter(torch.empty(1, positions, head.in_features))
        self.blocks, self.norm, self.head = nn.Sequential(*blocks), nn.LayerNorm(head.in_features), head
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=_FIRST_SPREAD)
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        stream = self.embedding(inputs) if self.tokens else self.embedding(inputs).flatten(2).transpose(1, 2)
        stream = self.norm(self.blocks(stream + self.positions[:, : stream.shape[1]]))
        return self.head(_pooled(stream, inputs, self.tokens))


class Recurrent(nn.Module):
    def __init__(self, tokens: Tokens, outputs: int, width: int, depth: int, dropout: float) -> None:
        super().__init__()
        self.tokens, self.embedding = tokens, nn.Embedding(tokens.vocabulary, width)
        self.lstm = nn.LSTM(width, width, depth, batch_first=True)
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(width, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(inputs))
        return self.head(self.dropout(_pooled(states, inputs, self.tokens)))


def gpt(
    input_shape: Shape,
    num_classes: int,
    style: Style,
    tokens: Tokens,
    width: int = 64,
    depth: int = 2,
    heads: int = 4,
    mlp_ratio: int = 4,
) -> Transformer:
    blocks = [Block(width, heads, mlp_ratio, style, causal=True) for _ in range(depth)]
    embedding = nn.Embedding(tokens.vocabulary, width)
    return Transformer(embedding, input_shape[0], blocks, nn.Linear(width, num_classes), tokens)


def vit(
    input_shape: Shape,
    num_classes: int,
    style: Style,
    width: int = 64,
    depth: int = 4,
    heads: int = 4,
    mlp_ratio: int = 4,
    patch: int | None = None,
) -> Transformer:
    channels, *sides = input_shape
    fitting = [size for size in range(1, min(sides) + 1) if not any(side % size for side in sides)]
    patch = patch or min(fitting, key=lambda size: abs(size - min(sides) / _PATCHES_ACROSS))
    if patch not in fitting:
        raise InputError(f"model.patch = {patch} should divide the images' sides, {sides[0]} and {sides[1]}")
    blocks = [Block(width, heads, mlp_ratio, style, causal=False) for _ in range(depth)]
    embedding, count = nn.Conv2d(channels, width, patch, patch), sides[0] * sides[1] // patch**2
    return Transformer(embedding, count, blocks, nn.Linear(width, num_classes), None)


def lstm(
    input_shape: Shape, num_classes: int, style: Style, tokens: Tokens, width: int = 128, depth: int = 2
) -> Recurrent:
    return Recurrent(tokens, num_classes, width, depth, style.dropout)


def _pooled(states: Tensor, inputs: Tensor, tokens: Tokens | None) -> Tensor:
    """All the states if each position has a target, and otherwise their mean over the positions of real tokens."""
    if tokens and tokens.has_targets:
        return states
    if tokens is None or tokens.pad is None:
        return states.mean(1)
    real = (inputs != tokens.pad).unsqueeze(2).to(states.dtype)
    return (states * real).sum(1) / real.sum(1)
