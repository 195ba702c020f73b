"""A small U-Net, and the cell membranes of the ISBI 2012 challenge as Datasets for it.

The data is 30 electron-microscope sections of a fruit fly larva's nerve cord (Cardona et al., PLoS Biology 2010;
Arganda-Carreras et al., Frontiers in Neuroanatomy 2015). It is not part of fedalign. To get it as PNG files:

    git clone https://github.com/zhixuhao/unet isbi
"""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

TILE = 64


class Tiles(torch.utils.data.Dataset):
    """The sections whose images are in `files`, cut into (image, mask) tiles."""

    classes = ("cell", "membrane")

    def __init__(self, files: list[Path]) -> None:
        self.tiles = []
        for file in files:
            image = np.asarray(Image.open(file))
            # Membranes are black in the labels.
            mask = np.asarray(Image.open(file.parent.parent / "label" / file.name)) < 128
            for top in range(0, image.shape[0] - TILE + 1, TILE):
                for left in range(0, image.shape[1] - TILE + 1, TILE):
                    window = np.s_[top : top + TILE, left : left + TILE]
                    self.tiles.append((image[window], mask[window]))

    def __len__(self) -> int:
        return len(self.tiles)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.tiles[index]


def datasets(root: str) -> tuple[Tiles, Tiles]:
    """Training and test tiles. Neighbouring sections look alike, so the test set is the last fifth of the stack."""
    files = sorted(Path(root, "image").glob("*.png"), key=lambda file: int(file.stem))
    if not files:
        raise FileNotFoundError(f"{root} holds no image/*.png; see the top of membranes.py for the data")
    cut = len(files) * 4 // 5
    return Tiles(files[:cut]), Tiles(files[cut:])


def block(inputs: int, outputs: int) -> nn.Sequential:
    layers = []
    for width in (inputs, outputs):
        layers += [nn.Conv2d(width, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """A U-Net (Ronneberger et al., arXiv 1505.04597) of three levels, with padding and BatchNorm."""

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, width: int = 8) -> None:
        super().__init__()
        self.down = nn.ModuleList([block(input_shape[0], width), block(width, 2 * width)])
        self.bottom = block(2 * width, 4 * width)
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(2 * size, size, 2, stride=2) for size in (2 * width, width))
        self.up = nn.ModuleList(block(2 * size, size) for size in (2 * width, width))
        self.head = nn.Conv2d(width, num_classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        features, skips = images, []
        for down in self.down:
            skips.append(down(features))
            features = nn.functional.max_pool2d(skips[-1], 2)
        features = self.bottom(features)
        for enlarge, up in zip(self.enlarge, self.up, strict=True):
            features = up(torch.cat([skips.pop(), enlarge(features)], dim=1))
        return self.head(features)
