"""ResNet-20 and ResNet-18, with a 3×3 stem for small images and 1×1 shortcuts."""

from torch import Tensor, nn

from fedalign.models.layers import Layers, Style
from fedalign.models.plain import Shape


class Block(nn.Module):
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
        blocks = [Block(channels, units, 2 if stage else 1, style)]
        blocks += [Block(units, units, 1, style) for _ in range(depth - 1)]
        layers[f"stage{stage + 1}"] = nn.Sequential(*blocks)
        channels = units
    return nn.Sequential(layers | style.pooled_head(channels, num_classes))
