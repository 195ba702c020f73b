"""The normalisation, activation and dropout that every built-in model chooses from."""

import math
from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

Layers = OrderedDict[str, nn.Module]
GROUP_NORM_GROUPS = 2


class CReLU(nn.Module):
    """Concatenated ReLU, an activation that doubles the channels."""

    def forward(self, inputs: Tensor) -> Tensor:
        """Concatenate relu(`inputs`) and relu(−`inputs`) along dimension 1."""
        return torch.cat([torch.relu(inputs), torch.relu(-inputs)], dim=1)


class Trim(nn.Module):
    """Keep an image's first rows and columns."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.height, self.width = height, width

    def forward(self, images: Tensor) -> Tensor:
        return images[:, :, : self.height, : self.width]


_ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "leaky-relu": nn.LeakyReLU,
    "tanh": nn.Tanh,
    "identity": nn.Identity,
    "crelu": CReLU,
}


@dataclass(frozen=True)
class Style:
    """Makes layers with one choice of normalisation, activation and dropout."""

    norm: str = "none"
    activation: str = "relu"
    dropout: float = 0.0

    def outputs(self, units: int) -> int:
        """The number of values that the activation makes from that many `units`."""
        return 2 * units if self.activation == "crelu" else units

    def normalization(self, units: int, *, spatial: bool) -> nn.Module:
        if self.norm == "batch":
            return nn.BatchNorm2d(units) if spatial else nn.BatchNorm1d(units)
        if self.norm == "group":
            return nn.GroupNorm(math.gcd(GROUP_NORM_GROUPS, units), units)
        return nn.GroupNorm(1, units) if spatial else nn.LayerNorm(units)

    def conv(
        self,
        index: int | str,
        inputs: int,
        units: int,
        kernel: int,
        *,
        stride: int = 1,
        padding: int = 0,
        pool: nn.Module | None = None,
        activate: bool = True,
    ) -> Layers:
        conv = nn.Conv2d(inputs, units, kernel, stride, padding, bias=self.norm != "batch")
        layers = Layers({f"conv{index}": conv})
        if self.norm != "none":
            layers[f"norm{index}"] = self.normalization(units, spatial=True)
        if pool is not None:
            layers[f"pool{index}"] = pool
        # A rising activation commutes with max pooling, and after it has a quarter of the work.
        if activate:
            layers[f"act{index}"] = _ACTIVATIONS[self.activation]()
        if pool is not None and self.activation == "crelu":
            layers.move_to_end(f"pool{index}")
        return layers

    def dense(self, index: int, inputs: int, units: int) -> Layers:
        layers = Layers({f"fc{index}": nn.Linear(inputs, units)})
        if self.norm != "none":
            layers[f"fc_norm{index}"] = self.normalization(units, spatial=False)
        layers[f"fc_act{index}"] = _ACTIVATIONS[self.activation]()
        if self.dropout:
            layers[f"dropout{index}"] = nn.Dropout(self.dropout)
        return layers

    def pooled_head(self, inputs: int, num_classes: int) -> Layers:
        layers = Layers(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
        if self.dropout:
            layers["dropout"] = nn.Dropout(self.dropout)
        layers["head"] = nn.Linear(inputs, num_classes)
        return layers

    def stream_activation(self) -> nn.Module:
        """The activation of a residual stream. The stream keeps its width, so CReLU stays inside the blocks."""
        return nn.ReLU() if self.activation == "crelu" else _ACTIVATIONS[self.activation]()
