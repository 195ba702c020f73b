"""Tiny data and models for each task, and the settings that lay them over `toys.BASE`."""

import numpy as np
import torch
from torch import nn

LABELS = ["red", "green", "blue"]
SHAPES = ["ground", "bright", "dark"]


def tagged(count, seed):
    """Rows of five numbers. The first three each decide a label, and the last label is rare."""
    rows = np.random.default_rng(seed).normal(size=(count, 5)).astype(np.float32)
    return rows, (rows[:, :3] > [0, 0.4, 1]).astype(np.int64)


def painted(count, seed, height=8, width=12):
    """Images in which a pixel's brightness tells its class. Every other image has no dark pixels. 255 is void."""
    rng = np.random.default_rng(seed)
    masks = rng.integers(0, 3, (count, height // 4, width // 4)).repeat(4, 1).repeat(4, 2)
    masks[::2] %= 2
    images = np.array([120, 220, 20])[masks] + rng.integers(-10, 10, masks.shape)
    masks[rng.random(masks.shape) < 0.1] = 255
    return images.astype(np.uint8), masks.astype(np.uint8)


def save(path, train, test, **more):
    np.savez(path, x_train=train[0], y_train=train[1], x_test=test[0], y_test=test[1], **more)
    return {"data.name": "npz", "data.root": str(path)}


def multi_label(folder):
    return save(folder / "tags.npz", tagged(96, 0), tagged(40, 1), classes=LABELS) | {"data.task": "multi-label"}


def one_logit(folder):
    splits = [(rows, labels[:, 0]) for rows, labels in (tagged(96, 0), tagged(40, 1))]
    return save(folder / "signs.npz", *splits, classes=["no", "yes"]) | _model("scorer")


def segmentation(folder):
    data = save(folder / "shapes.npz", painted(32, 0), painted(10, 1), classes=SHAPES)
    return data | {"data.task": "segmentation", "data.ignore_label": 255} | _model("UNet")


def _model(name):
    return {"model.name": f"{__name__}:{name}", "model.width": None}


def scorer():
    return nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 1), nn.Flatten(0))


class UNet(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.down, self.bottom = nn.Conv2d(1, 6, 3, padding=1), nn.Conv2d(6, 8, 3, padding=1)
        self.enlarge, self.up = nn.ConvTranspose2d(8, 5, 2, stride=2), nn.Conv2d(11, 7, 3, padding=1)
        self.head = nn.Conv2d(7, num_classes, 1)

    def forward(self, images):
        skip = self.down(images).relu()
        below = self.enlarge(self.bottom(nn.functional.max_pool2d(skip, 2)).relu())
        return self.head(self.up(torch.cat([skip, below], 1)).relu())
