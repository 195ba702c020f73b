"""The files that every tool starts from, and the check that it trained."""

from collections.abc import Iterable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.peers.stock.task import make_model
from benchmarks.processes import ToolError
from fedalign.config.data import DataSettings
from fedalign.data import load_data

TEST_EXAMPLES = 500


class Fixture:
    def __init__(self, folder: Path, examples: int, models: Iterable[str], *, tuned_peers: bool) -> None:
        self.folder, self.tuned_peers = folder, tuned_peers
        # This also fills fedalign's cache, so no tool decodes data while it is timed.
        data = load_data(DataSettings(name="cifar10", train_size=examples))
        self.root = data.root
        self.data_file = folder / "train.pt"
        images, labels = next(data.batches("train", examples))
        order = torch.randperm(examples, generator=torch.Generator().manual_seed(0))
        torch.save((images[order].contiguous(), labels[order]), self.data_file)
        self._test = next(data.batches("test", TEST_EXAMPLES, limit=TEST_EXAMPLES))
        self._initial_loss = {}
        for name in models:
            state = _initial_state(name)
            torch.save(state, self.initial_file(name))
            self._initial_loss[name] = self._score(name, state)[0]

    def initial_file(self, model: str) -> Path:
        return self.folder / f"{model}.pt"

    def check_trained(self, model: str, file: Path) -> dict[str, float]:
        """Score a tool's final weights in the stock model, which also shows that the architectures agree."""
        is_safetensors = file.suffix == ".safetensors"
        state = safetensors.torch.load_file(file) if is_safetensors else torch.load(file, weights_only=True)
        (loss, accuracy), initial = self._score(model, state), self._initial_loss[model]
        if not loss < initial:
            raise ToolError(f"it did not learn: the test loss went from {initial:.3f} to {loss:.3f}")
        return {"initial_loss": initial, "loss": loss, "accuracy": accuracy}

    @torch.no_grad()
    def _score(self, name: str, state: dict[str, Tensor]) -> tuple[float, float]:
        model = make_model(name)
        model.load_state_dict(state)
        images, labels = self._test
        logits = model(images)
        return cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).float().mean().item()


def flops_per_example(model: str) -> int:
    """Of the convolutions and matrix products in one forward and backward pass."""
    with FlopCounterMode(display=False) as counter:
        make_model(model)(torch.zeros(2, 3, 32, 32)).sum().backward()
    return counter.get_total_flops() // 2


def _initial_state(name: str) -> dict[str, Tensor]:
    """He initialisation, as from PyTorch's default a few short rounds barely move the loss.

    The head is zero, so the loss starts at chance and only real learning lowers it.
    """
    torch.manual_seed(0)
    model = make_model(name)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
    for parameter in model.head.parameters():
        nn.init.zeros_(parameter)
    return model.state_dict()
