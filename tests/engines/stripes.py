"""Images that are large enough for the built-in CNN. `flwr run` bundles no file that is named as a test."""

import torch
from torch.utils.data import TensorDataset

CNN = {"rounds": 2, "data.name": f"{__name__}:stripes", "model.name": "cnn", "model.width": 16}


def stripes():
    generator, labels = torch.Generator().manual_seed(0), torch.arange(60) % 3
    images = torch.randint(128, (60, 3, 21, 20), generator=generator, dtype=torch.uint8)
    images[torch.arange(60), labels, ::2] += 127
    return TensorDataset(images[:48], labels[:48]), TensorDataset(images[48:], labels[48:])
