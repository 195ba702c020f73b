"""The built-in MLP, CNN, LeNet, VGG-11 and ResNets. The ResNets have a 3×3 stem, for small images."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from fedalign.errors import InputError
from fedalign.models.layers import Layers, Style, Trim

Shape = tuple[int, ...]


def mlp(input_shape: Shape, num_classes: int, style: Style, width: int = 200, depth: int = 2) -> nn.Sequential:
    return nn.Sequential(_dense_layers(math.prod(input_shape), [width] * depth, num_classes, style))


def cnn(input_shape: Shape, num_classes: int, style: Style, width: int = 32) -> nn.Sequential:
    stages = [(width, True), (2 * width, True), (2 * width, False)]
    layers, features = _unpadded_convs("cnn", input_shape, stages, 3, style)
    return nn.Sequential(layers | _dense_layers(features, [2 * width], num_classes, style))


def lenet(input_shape: Shape, num_classes: int, style: Style, width: int = 6) -> nn.Sequential:
    layers, features = _unpadded_convs("lenet", input_shape, [(width, True), (16 * width // 6, True)], 5, style)
    return nn.Sequential(layers | _dense_layers(features, [20 * width, 14 * width], num_classes, style))


def vgg11(input_shape: Shape, num_classes: int, style: Style, width: int = 64) -> nn.Sequential:
    layers, channels = Layers(), input_shape[0]
    for index, scale in enumerate((1, 2, 4, 4, 8, 8, 8, 8), start=1):
        # Rounding up lets images under 32 pixels through all five pools.
        pool = nn.MaxPool2d(2, ceil_mode=True) if index in (1, 2, 4, 6, 8) else None
        layers |= style.conv(index, channels, scale * width, 3, padding=1, pool=pool)
        channels = style.outputs(scale * width)
    return nn.Sequential(layers | style.pooled_head(channels, num_classes))


def _unpadded_convs(
    name: str, input_shape: Shape, stages: Sequence[tuple[int, bool]], kernel: int, style: Style
) -> tuple[Layers, int]:
    layers = Layers()
    channels, *sides = input_shape
    for index, (units, pooled) in enumerate(stages, start=1):
        layers |= style.conv(index, channels, units, kernel, pool=nn.MaxPool2d(2) if pooled else None)
        channels = style.outputs(units)
        sides = [(side - kernel + 1) // (2 if pooled else 1) for side in sides]
    if min(sides) < 1:
        size = "×".join(map(str, input_shape[1:]))
        raise InputError(f"model {name!r} does not fit {size} images: they are too small; set data.resize, or use mlp")
    used = sides
    for _, pooled in reversed(stages):
        used = [side * (2 if pooled else 1) + kernel - 1 for side in used]
    # Pooling an odd side drops its edge, so some pixels never reach the output (two rows and columns
    # of CIFAR in the CNN). Leaving them out is the same function, unless a normalisation sees them.
    if style.norm == "none" and used != list(input_shape[1:]):
        layers = Layers(trim=Trim(*used)) | layers
    return layers, channels * math.prod(sides)


def _dense_layers(features: int, widths: Sequence[int], num_classes: int, style: Style) -> Layers:
    layers = Layers(flatten=nn.Flatten())
    for index, units in enumerate(widths, start=1):
        layers |= style.dense(index, features, units)
        features = style.outputs(units)
    layers["head"] = nn.Linear(features, num_classes)
    return layers


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, units: int, stride: int, style: Style) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            style.conv(1, inputs, units, 3, stride=stride, padding=1)
            | style.conv(2, style.outputs(units), units, 3, padding=1, activate=False)
        )
        projected = stride != 1 or inputs != units
        self.shortcut = nn.Sequential(
            style.conv("", inputs, units, 1, stride=stride, activate=False) if projected else Layers()
        )
        self.act = style.stream_activation()

    def forward(self, inputs: Tensor) -> Tensor:
        return self.act(self.branch(inputs) + self.shortcut(inputs))


def resnet20(input_shape: Shape, num_classes: int, style: Style, width: int = 16, depth: int = 3) -> nn.Sequential:
    return _resnet(input_shape, num_classes, style, width, depth, stages=3)


def resnet18(input_shape: Shape, num_classes: int, style: Style, width: int = 64, depth: int = 2) -> nn.Sequential:
    return _resnet(input_shape, num_classes, style, width, depth, stages=4)


def _resnet(input_shape: Shape, num_classes: int, style: Style, width: int, depth: int, stages: int) -> nn.Sequential:
    layers = style.conv(1, input_shape[0], width, 3, padding=1, activate=False)
    layers["act1"] = style.stream_activation()
    channels = width
    for stage in range(stages):
        units = width * 2**stage
        blocks = [ResidualBlock(channels, units, 2 if stage else 1, style)]
        blocks += [ResidualBlock(units, units, 1, style) for _ in range(depth - 1)]
        layers[f"stage{stage + 1}"] = nn.Sequential(*blocks)
        channels = units
    return nn.Sequential(layers | style.pooled_head(channels, num_classes))
