"""Check a model and its inputs on two examples, before a run spends hours on them."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fedalign.config.model import BUILT_IN_MODELS, HUBS
from fedalign.data.batching import IGNORED
from fedalign.errors import InputError
from fedalign.models.origin import origin_of
from fedalign.models.processors import repeats_library
from fedalign.neurons.permuting import call_with, same_outputs
from fedalign.neurons.watching import in_mode
from fedalign.runs.experiment import Experiment, trainable
from fedalign.seeding import seeded_globals, torch_rng
from fedalign.training import objective_of

_LISTED = 4
_T = TypeVar("_T")
# Resizing with a sharp filter overshoots a little.
_LOWEST, _HIGHEST = -0.25, 1.25


def check_model(experiment: Experiment, model: nn.Module) -> None:
    """Refuse a model whose numbers would be wrong, and note weights that may never train. `model` is left as it is."""
    settings, origin = experiment.config.model, origin_of(model)
    if origin.missing and not settings.init:
        raise InputError(
            f"{settings.pretrained} lacks {len(origin.missing)} of the weights of the model's body, which would start "
            f"at random: {_listed(set(origin.missing))}; check model.args, or give whole weights in model.init"
        )
    if origin.is_random and not settings.init:
        raise InputError(
            "model.lora_rank would freeze this model at its random first weights; "
            "give it trained weights in model.init, or use a pretrained model"
        )
    if origin.reads_padding:
        length = origin.input_shape[0]
        warnings.warn(
            f"this model reads its padding in spite of the mask, so its scores hold for {length} positions",
            stacklevel=1,
        )
    if settings.name in BUILT_IN_MODELS:
        return
    inputs, labels = next(iter(experiment.federation.batches("train", 0, 2, stop=2)))
    trial = _Trial(model, inputs, labels)
    if experiment.data.predicts_tokens:
        _check_causal(trial, settings.pretrained if settings.name in HUBS else settings.name)
    _check_gradients(trial)


class _Trial:
    """Runs a model on two examples, with its adapters perturbed, since at first they add nothing."""

    def __init__(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> None:
        device = next(model.parameters()).device
        self.model, self.inputs, self.labels = model, inputs.to(device), labels.to(device)
        self.weights = {
            name: _perturbed(weight).detach().requires_grad_() if ".lora_" in name else weight
            for name, weight in trainable(model).items()
        }

    def _run(self, work: Callable[[], _T], changes: Mapping[str, Tensor], *, training: bool) -> _T:
        """`work()`, while the model holds the trial's weights and copies of its buffers."""
        state = {name: buffer.clone() for name, buffer in self.model.named_buffers()} | self.weights | dict(changes)
        state = {f"model.{name}": tensor for name, tensor in state.items()}
        with seeded_globals(0, "check"), in_mode(self.model, training=training):
            return call_with(_Holder(self.model, work), state, self.inputs)

    @torch.no_grad()
    def scored(self, inputs: Tensor, changes: Mapping[str, Tensor] | None = None) -> Tensor:
        # A copy, since a model may edit its inputs in place.
        output = self._run(lambda: self.model(inputs.clone()), changes or {}, training=False)
        return objective_of(self.model).logits(output)

    @torch.enable_grad()
    def trained(self, *, training: bool) -> tuple[Tensor, set[str]]:
        """The logits on the way that training takes, and the weights that get no gradient."""
        logits = self._run(self._backpropagate, {}, training=training)
        idle = {name for name, weight in self.weights.items() if weight.grad is None}
        for weight in self.weights.values():
            weight.grad = None
        return logits, idle

    def _backpropagate(self) -> Tensor:
        objective, output = objective_of(self.model), self.model(self.inputs.clone())
        logits = objective.logits(output)
        auxiliary = objective.auxiliary_loss(output, self.labels)
        loss = objective.loss(logits, self.labels) + (0 if auxiliary is None else auxiliary)
        if loss.requires_grad:
            loss.backward()
        return logits.detach()


class _Holder(nn.Module):
    """Lets one `call_with` span a backward pass too, in which gradient checkpointing runs the layers again."""

    def __init__(self, model: nn.Module, work: Callable[[], Any]) -> None:
        super().__init__()
        self.model, self._work = model, work

    def forward(self, inputs: Tensor) -> Any:
        return self._work()


def _check_gradients(trial: _Trial) -> None:
    logits, idle = trial.trained(training=False)
    if not same_outputs(logits, trial.scored(trial.inputs)):
        raise InputError(
            "the model gives other logits without gradients than with them, so its scores would not be those of "
            "the model that trains; switch its fast path for inference off"
        )
    # An auxiliary head runs only in training mode.
    idle = idle and idle & trial.trained(training=True)[1]
    if idle == set(trial.weights):
        raise InputError("no weight of the model gets a gradient from its logits")
    layers = {name.partition(".lora_")[0] for name in idle if ".lora_" in name}
    under = {
        name: _perturbed(weight)
        for name, weight in trial.model.named_parameters()
        if name.partition(".base_layer.")[0] in layers
    }
    if under and not same_outputs(logits, trial.scored(trial.inputs, under)):
        raise InputError(
            f"the adapters on {_listed(layers)} would never train, since the model uses those layers without "
            "gradients; leave them out of model.lora_layers"
        )
    if idle:
        warnings.warn(
            f"these weights get no gradient on two examples, and may never train: {_listed(idle)}", stacklevel=1
        )


def _check_causal(trial: _Trial, name: str | None) -> None:
    inputs, labels = trial.inputs, trial.labels
    if inputs.ndim == 3:  # an encoder-decoder, whose decoder is causal by design
        return
    counted = (labels[:, :-1] != IGNORED) & (labels[:, 1:] != IGNORED)
    # Other targets, such as tags, may well depend on what follows.
    if inputs.shape[1] < 2 or not torch.equal(labels[:, :-1][counted], inputs[:, 1:][counted]):
        return
    ids, cut = origin_of(trial.model).ids, 1 + int(counted.nonzero()[:, 1].median()) if counted.any() else 1
    changed = inputs.clone()
    changed[:, cut:] = torch.where(inputs[:, cut:] == ids[0], ids[-1], ids[0])
    before, after = (trial.scored(one)[:, :cut] for one in (inputs, changed))
    # A causal model repeats itself almost to the bit, and an untrained encoder looks ahead only faintly.
    if (before - after).abs().max() > 1e-5 * before.abs().max():
        can_decode = hasattr(getattr(trial.model, "config", None), "is_decoder")
        hint = " For a BERT, set model.args.is_decoder = true." if can_decode else ""
        raise InputError(
            f"model {name!r} sees the tokens that it is to predict, so its perplexity would mean nothing; "
            f"use a causal language model.{hint}"
        )


def _perturbed(weight: Tensor) -> Tensor:
    return weight + 0.1 * torch.randn(weight.shape, generator=torch_rng(0, "check")).to(weight)


def _listed(names: set[str]) -> str:
    return ", ".join(sorted(names)[:_LISTED]) + (f" and {len(names) - _LISTED} more" if len(names) > _LISTED else "")


def check_images(experiment: Experiment) -> None:
    """Refuse images that a pretrained model would not get as it expects, unless the config states their scale."""
    settings, model, data = experiment.config.data, experiment.config.model, experiment.data
    is_stated = not settings.normalize or (settings.mean is not None and settings.std is not None)
    if model.name not in HUBS or not data.batcher.recipe or is_stated:
        return
    stored = data.examples("train").images
    if not stored.are_bytes:
        lowest, highest = stored.on(torch.device("cpu")).aminmax()
        if lowest < _LOWEST or highest > _HIGHEST:
            raise InputError(
                f"{model.pretrained} expects pixels from 0 to 1, and these go from {lowest:.3g} to {highest:.3g}; "
                "set data.mean and data.std on their scale, or data.normalize = false if they are ready for the model"
            )
    if not repeats_library(model):
        raise InputError(
            f"the library of {model.pretrained} does more to an image than resize, crop, scale and reorder it; "
            "set data.mean and data.std to go on without that"
        )
