"""The model and the data: points around four corners, which need no download."""

import torch
from torch import nn
from torch.utils.data import DataLoader

CORNERS = torch.tensor([[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0], [-1.0, -1.0]])


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))


def load_data(partition: int | None = None) -> DataLoader:
    """A client's examples, most of them of one class, or with no `partition` the test examples."""
    generator = torch.Generator().manual_seed(0 if partition is None else 1 + partition)
    shares = torch.ones(4) if partition is None else 1 + 5 * torch.eye(4)[partition % 4]
    labels = torch.multinomial(shares, 256, replacement=True, generator=generator)
    points = CORNERS[labels] + 0.5 * torch.randn(256, 2, generator=generator)
    examples = [{"point": point, "label": label} for point, label in zip(points, labels, strict=True)]
    return DataLoader(examples, batch_size=32, shuffle=partition is not None, generator=generator)
