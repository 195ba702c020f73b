"""What a client process keeps between messages. It saves time and never carries a result over."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING

import torch
from flwr.app import Context, Message
from torch import nn

from fedalign.clients.training import Batch, Trainer
from fedalign.errors import InputError
from fedalign.experiment import Experiment
from fedalign.hardware import prepare_process, resolve_device
from fedalign.masks import Mask
from fedalign.messages import CONFIG, State
from fedalign.training.dense import DenseBackprop
from fedalign.training.freezing import Freezer

if TYPE_CHECKING:
    from fedalign.neurons import ActivationCounter


class Batches:
    """Batches that can be gone through many times without being held in memory."""

    def __init__(self, make: Callable[[], Iterator[Batch]]) -> None:
        self._make = make

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._make())


class Workbench:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.config = experiment, experiment.config
        self.device = resolve_device(self.config.engine.device)
        prepare_process(self.device)
        self.model = experiment.seeded_model().to(self.device)
        self.channels_last = self._try_channels_last()
        bfloat16 = self.config.engine.precision == "bfloat16"
        plain = self.config.model.name == "mlp" and self.device.type == "cpu" and not bfloat16
        dense = DenseBackprop(self.model) if plain and DenseBackprop.fits(self.model) else None
        self.trainer = Trainer(self.model, self.config.client, bfloat16=bfloat16, dense=dense)
        self._freezer: Freezer | None = None

    def load(self, state: State) -> None:
        live = self.model.state_dict()
        if state.keys() != live.keys():
            raise InputError(f"this node's model {self.config.model.name} differs from the server's")
        for name, tensor in live.items():
            tensor.copy_(state[name])

    def like_weights(self, state: State | None) -> State:
        """`state`'s trainable entries, or zeros, on the weights' device and in their memory layout."""
        return {
            name: torch.empty_like(weight).copy_(state[name].detach()) if state else torch.zeros_like(weight)
            for name, weight in self.trainer.weights.items()
        }

    def freezer(self, mask: Mask) -> Freezer:
        if self._freezer is None or self._freezer.mask != mask:
            self._freezer = Freezer(mask, self.trainer.weights)
        return self._freezer

    @cached_property
    def counter(self) -> "ActivationCounter":
        from fedalign.neurons import ActivationCounter

        return ActivationCounter(self.model, self.experiment.example_inputs(self.device))

    def batches(
        self, split: str, task: int, *, limit: int | None = None, start: int = 0, stop: int | None = None
    ) -> Batches:
        size = 100 if self.device.type == "cpu" else 500
        make = partial(self.experiment.federation.batches, split, task, size, limit=limit, start=start, stop=stop)
        return Batches(partial(make, device=self.device, channels_last=self.channels_last))

    def _try_channels_last(self) -> bool:
        """Convolutions are about half as fast again this way, but a model that calls `view` cannot take it."""
        convs = [module for module in self.model.modules() if isinstance(module, nn.Conv2d)]
        if not convs or (self.device.type == "cpu" and any(map(_crashes_channels_last, convs))):
            return False
        self._lay_out(torch.channels_last)
        inputs = self.experiment.example_inputs(self.device).contiguous(memory_format=torch.channels_last)
        try:
            with torch.no_grad():
                self.model.eval()(inputs)
        except RuntimeError:
            self._lay_out(torch.contiguous_format)
            return False
        return True

    def _lay_out(self, layout: torch.memory_format) -> None:
        for weight in self.model.parameters():
            if weight.dim() == 4:
                weight.data = torch.empty_like(weight, memory_format=layout).copy_(weight.data)


def _crashes_channels_last(conv: nn.Conv2d) -> bool:
    """PyTorch 2.14's CPU kernel for a strided 1×1 convolution corrupts memory with under a vector of channels."""
    return conv.kernel_size == (1, 1) and conv.stride != (1, 1) and conv.in_channels // conv.groups < 16


def workbench_for(message: Message, context: Context) -> Workbench:
    entries = {key: str(value) for key, value in message.content.config_records[CONFIG].items()}
    experiment = Experiment.from_entries(entries, str(context.node_config.get("data-root", "")))
    if experiment.workbench is None:
        experiment.workbench = Workbench(experiment)
    return experiment.workbench
