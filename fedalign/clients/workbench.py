"""What a client process keeps between messages. It saves time and never carries a result over."""

from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Message
from torch import nn

from fedalign.clients.attackers import attackers
from fedalign.clients.messages import CONFIG, State, decode, in_model_order, retied
from fedalign.clients.uploads import Packing
from fedalign.data.batching import Passes
from fedalign.errors import InputError
from fedalign.masks import Mask
from fedalign.methods import LocalMethod
from fedalign.methods.assembly import configured_methods, storage_keys, with_proximal_term
from fedalign.runs.experiment import Experiment, tied_names, trainable
from fedalign.training import cpu, hardware, streams
from fedalign.training.foreach import copy_all
from fedalign.training.freezing import Freezer
from fedalign.training.lanes import Lanes
from fedalign.training.objectives import objective_of
from fedalign.training.step import Step
from fedalign.util.imports import client_mods


class Workbench:
    """A model to score with, and lanes to train on, for one `experiment`."""

    def __init__(self, experiment: Experiment, kernels: str | None = None) -> None:
        self.experiment, self.config, engine = experiment, experiment.config, experiment.config.engine
        self.device = hardware.resolve_device(engine.device)
        hardware.prepare_process(self.device, deterministic=engine.deterministic)
        self.model = experiment.seeded_model().to(self.device)
        size = hardware.scoring_batch_size(self.config, experiment.data, self.device, on_cpu=100)
        self.batch_size = experiment.data.at_most(size)
        self.channels_last = self._try_channels_last()
        self.kernels = cpu.kernels_for(self.config, lambda: self.model, experiment.data.input_shape, kernels)
        self.backbone = experiment.backbone(self.model)
        inputs = experiment.example_inputs(self.device)
        self.lanes = Lanes(
            self._new_step, inputs, engine.lanes, deterministic=engine.deterministic, capture=engine.capture
        )
        self._weights, self._names = trainable(self.model), self.model.state_dict().keys()
        self.tied = tied_names(self.model)
        self.configured_methods = configured_methods(
            self.config, (self.model, inputs), make_model=experiment.make_model
        )
        self._methods = lru_cache(1)(self._methods_with)
        self.mods = client_mods(self.config.client.mods, self.config.client.mod_args)
        self.has_accuracy = objective_of(self.model).has_accuracy
        self._frozen_on_cpu = lru_cache(1)(lambda mask: mask.frozen(self._weights))
        self.packing = Packing(self.config, self.model, self._frozen_on_cpu)
        flips, clients = self.config.attack.name == "label-flip", len(experiment.federation.client_sizes(0))
        self.label_flippers = attackers(self.config, clients) if flips else frozenset()
        self.drawn = lru_cache(1)(self._draw)
        """Returns the cached mask and its frozen entries, on the training device."""
        self._received: tuple[ArrayRecord, int, State] | None = None

    def check(self, state: State) -> State:
        """Return `state`, after checking that it has this model's tensors."""
        if state.keys() != self._names and state.keys() != self._names - self.backbone.tensors.keys():
            raise InputError(f"this node's model {self.config.model.name} differs from the server's")
        return state

    def load(self, state: State) -> None:
        """Put `state` into the model that scores."""
        live = self.model.state_dict()
        copy_all([live[name] for name in self.check(state)], list(state.values()))

    def with_aliases(self, model: Mapping[str, Any]) -> dict[str, Any]:
        """Return a `model` that was sent with each tied weight once, under all its names and in the model's order."""
        whole = retied(model, self.tied)
        return {name: whole[name] for name in self._names if name in whole} | whole

    def global_model(self, record: ArrayRecord, number: int) -> State:
        """The model in `record`, laid out for training once for all the clients that share it in round `number`."""
        if self._received is None or self._received[0] is not record or self._received[1] != number:
            # Free the last round's model before making the next.
            self._received = None
            self._received = record, number, self.check(retied(self.like_weights(decode(record)), self.tied))
        return self._received[2]

    def receiver(self) -> Callable[[Any], State]:
        """Return a function that moves a record's tensors to the device, once for all the messages that share it."""
        placed: dict[int, State] = {}

        def received(record: Any) -> State:
            if record is not None and id(record) not in placed:
                placed[id(record)] = self.like_weights(decode(record))
            return placed.get(id(record), {})

        return received

    def like_weights(self, state: State) -> State:
        """Move `state` to the device. A tensor with a weight's name and shape gets that weight's memory layout."""
        placed = {}
        for name, tensor in in_model_order(state, self._weights).items():
            weight = self._weights.get(name, tensor)
            differs = weight.shape == tensor.shape and weight.stride() != tensor.stride()
            placed[name] = (
                torch.empty_like(weight, dtype=tensor.dtype).copy_(tensor) if differs else tensor.to(self.device)
            )
        return placed

    def freezer(self, mask: Mask) -> Freezer:
        """Apply `mask` to the model that scores."""
        return Freezer(mask, self._weights, self.drawn(mask)[1])

    def methods(self, entries: Mapping[str, Any]) -> dict[str, LocalMethod]:
        """The methods for a message with these `entries`, in order, by storage key."""
        return self._methods(entries.get("proximal-mu"))

    def batches(
        self, split: str, task: int, *, limit: int | None = None, start: int = 0, stop: int | None = None
    ) -> Passes:
        """Batches to score on, as `Federation.batches` chooses them."""
        size = self.batch_size
        make = partial(self.experiment.federation.batches, split, task, size, limit=limit, start=start, stop=stop)
        return Passes(partial(make, device=self.device, channels_last=self.channels_last))

    def describe(self) -> dict[str, Any]:
        """Where and how this process has trained."""
        lanes = self.lanes
        used = {"lanes": len(lanes), "captured": lanes.captured, "eager-because": lanes.eager_because}
        return self._hardware | used | {"repeats": lanes.repeats}

    @cached_property
    def _hardware(self) -> dict[str, Any]:
        gpu = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else ""
        convolutions = hardware.convolution_precision(self.device, self.config.engine.precision)
        return {"device": self.device.type, "gpu": gpu, "convolutions": convolutions}

    def _methods_with(self, proximal_mu: float | None) -> dict[str, LocalMethod]:
        methods = self.configured_methods
        if proximal_mu is not None:
            methods = with_proximal_term(methods, proximal_mu)
        keys = storage_keys(self.config)
        return {keys.get(name, name): method for name, method in methods.items()}

    def _new_step(self) -> Step:
        # Scoring swaps a model's tensors about, which a graph must not see.
        if len(self.lanes) or streams.can_capture(self.device):
            model = self.experiment.seeded_model().to(self.device)
            _lay_out(model, torch.channels_last if self.channels_last else torch.contiguous_format)
            self.backbone.share_with(model)
        else:
            model = self.model
        bfloat16 = self.config.engine.precision == "bfloat16"
        backprop = cpu.backprop_for(self.config, model, self.kernels)
        return Step(model, self.config.client, bfloat16=bfloat16, backprop=backprop, kernels=self.kernels)

    def _draw(self, mask: Mask) -> tuple[Mask, State]:
        return mask, {name: frozen.to(self.device) for name, frozen in self._frozen_on_cpu(mask).items()}

    def _try_channels_last(self) -> bool:
        """Switch to channels-last, where convolutions are about 50% faster, unless a `view` in the model forbids it."""
        convs = [module for module in self.model.modules() if isinstance(module, nn.Conv2d)]
        if not convs or (self.device.type == "cpu" and any(map(_crashes_channels_last, convs))):
            return False
        if len(self.experiment.data.input_shape) != 3:
            return False
        _lay_out(self.model, torch.channels_last)
        inputs = self.experiment.example_inputs(self.device).contiguous(memory_format=torch.channels_last)
        try:
            with torch.no_grad():
                self.model.eval()(inputs)
        except RuntimeError:
            _lay_out(self.model, torch.contiguous_format)
            return False
        return True


def _lay_out(model: nn.Module, layout: torch.memory_format) -> None:
    for weight in model.parameters():
        if weight.dim() == 4 and (fresh := torch.empty_like(weight, memory_format=layout)).stride() != weight.stride():
            weight.data = fresh.copy_(weight.data)


def _crashes_channels_last(conv: nn.Conv2d) -> bool:
    """PyTorch 2.14's CPU kernel for a strided 1×1 convolution corrupts memory with under a vector of channels."""
    return conv.kernel_size == (1, 1) and conv.stride != (1, 1) and conv.in_channels // conv.groups < 16


def workbench_for(message: Message, context: Context) -> Workbench:
    """Return this process's workbench for the experiment that `message` names. `context` may give the data's place."""
    entries: Any = message.content[CONFIG]
    experiment = Experiment.from_entries(entries, str(context.node_config.get("data-root", "")))
    if experiment.workbench is None:
        experiment.workbench = Workbench(experiment, entries.get("kernels"))
    if "backbone" in entries and entries["backbone"] != experiment.workbench.backbone.digest:
        raise InputError("the frozen weights of this node's model differ from the server's")
    return experiment.workbench
