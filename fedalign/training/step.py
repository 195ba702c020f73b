"""The step of local training. It is tensor operations alone, so it runs eagerly or as a captured graph."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedalign.config.training import ClientSettings
from fedalign.errors import RunError
from fedalign.neurons.counting import ActivationCounter
from fedalign.neurons.permuting import call_with
from fedalign.neurons.watching import in_mode
from fedalign.training.cpu.backprop import Backprop
from fedalign.training.cpu.stages import has_global_hooks, has_hooks, using, with_rectified
from fedalign.training.freezing import Freezer
from fedalign.training.objectives import Tally, objective_of
from fedalign.training.optimizers import LocalOptimizer

STEP_HOOKS = ("batch", "logits", "loss", "gradients")


class Step:
    """One model's training step, and what a local method's hooks see of it.

    Attributes:
        inputs, labels: The batch, as the `batch` hooks have left it.
        logits: The model's own logits for it, before any method changes them.
        features: The classifier's input in that forward pass.
        model, weights: The module, and its live trainable parameters by name.
        gradients: The gradient of each weight that has one, by name. Edit one in place, or assign another.
        global_weights: The model's state as the client received it. Read it only.
        context: What the method's `begin` returned. Edit a tensor in place to carry it to the next step.
        free: For each masked weight, 1 where it trains now and 0 where it is frozen.
        lr, index: Scalar tensors: the learning rate, and the steps that this client has taken in the round.
        generator: A generator on the model's device, seeded from the run's seed, the round and the client.
    """

    inputs: Tensor
    labels: Tensor
    logits: Tensor

    def __init__(
        self,
        model: nn.Module,
        settings: ClientSettings,
        *,
        bfloat16: bool = False,
        backprop: Backprop | None = None,
        kernels: str = "pytorch",
    ) -> None:
        self.model, self.objective = model, objective_of(model)
        self.weights: dict[str, Tensor] = {name: one for name, one in model.named_parameters() if one.requires_grad}
        self._gradients, self._running = _Gradients(self.weights), 0
        self.device = next(iter(self.weights.values())).device
        # The fused optimisers read a CPU's rate in double precision, and an accelerator's in single.
        self.lr = torch.zeros((), dtype=torch.float64 if self.device.type == "cpu" else None, device=self.device)
        self.index = torch.zeros((), dtype=torch.int64, device=self.device)
        self.global_weights: dict[str, Tensor] = {}
        self.context: dict[str, Any] = {}
        self.optimizer = LocalOptimizer(list(self.weights.values()), settings)
        self.freezer: Freezer | None = None
        self.counter: ActivationCounter | None = None
        self._clip, self._bfloat16, self._backprop, self._kernels = settings.clip, bfloat16, backprop, kernels
        self._tap = _FeatureTap(model)
        self.may_edit_model = False
        """Whether any method so far may have changed the module, so that nothing about it can be taken for granted."""
        self.attach([])

    @cached_property
    def generator(self) -> torch.Generator:
        return torch.Generator(self.device)

    @property
    def gradients(self) -> MutableMapping[str, Tensor]:
        return self._gradients

    @gradients.setter
    def gradients(self, gradients: Mapping[str, Tensor]) -> None:
        given = dict(gradients)
        self._gradients.clear()
        self._gradients.update(given)

    @property
    def free(self) -> dict[str, Tensor]:
        return self.freezer.free if self.freezer else {}

    @property
    def features(self) -> Tensor:
        if not self._taps:
            raise RunError("a method that declares its needs and reads step.features must set Needs(features=True)")
        if not self._has_run:
            raise RunError("step.features comes from the forward pass, which follows the `batch` hooks")
        return self._tap.features(self.logits)

    def forward(
        self,
        inputs: Tensor | None = None,
        *,
        weights: dict[str, Tensor] | None = None,
        training: bool = True,
        features: bool = False,
    ) -> Tensor:
        """The logits of a further forward pass, which moves no BatchNorm statistics and counts no activations.

        Args:
            inputs: By default the batch's.
            weights: Tensors to use in place of the model's own, such as `step.global_weights`.
            training: False gives evaluation mode, with no dropout and with running statistics.
            features: Return the classifier's input instead.
        """
        tap = _FeatureTap(self.model) if features else None
        with tap.catching() if tap else nullcontext():
            logits = self.objective.logits(self._output(self.inputs if inputs is None else inputs, weights, training))
        return tap.features(logits) if tap else logits

    def _output(self, inputs: Tensor, weights: dict[str, Tensor] | None = None, training: bool = True) -> Any:
        state = dict(weights or {})
        if unknown := state.keys() - self.model.state_dict().keys():
            raise KeyError(f"the model has no tensor {min(unknown)!r}")
        if training:
            state |= {name: state.get(name, buffer).clone() for name, buffer in self.model.named_buffers()}
        mode = nullcontext() if training else in_mode(self.model, training=False)
        alone = _lone_example(self.model) if len(inputs) == 1 else nullcontext()
        with mode, self._precision(), alone, using(self._kernels, self.model):
            return call_with(self.model, state, inputs)

    def compute_gradients(self) -> dict[str, Tensor]:
        """For a `gradients` hook: compute the gradients on this batch again, at the weights as they are now.

        They are the whole loss's gradients, after the `gradients` hooks of the methods listed earlier.
        """
        weights = {name: weight for name, weight in self.weights.items() if weight.requires_grad}
        own_logits, own_gradients, running = self.logits, [weight.grad for weight in weights.values()], self._running
        own_features = self._tap.caught
        with torch.enable_grad():
            with self._catching():
                output = self._output(self.inputs)
            loss = self._loss(output)
            found = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
        self.gradients = {name: one for name, one in zip(weights, found, strict=True) if one is not None}
        self._edit_gradients(running)
        edited, self.logits, self._running = dict(self.gradients), own_logits, running
        self._tap.caught = own_features
        for weight, gradient in zip(weights.values(), own_gradients, strict=True):
            weight.grad = gradient
        return edited

    def attach(self, methods: Sequence[tuple[Any, dict[str, Any]]]) -> None:
        """Put these local methods, each with its context, around the steps to come."""
        self._hooks = {
            hook: [(getattr(method, hook), context) for method, context in methods if method.overrides(hook)]
            for hook in STEP_HOOKS
        }
        self._has_hooks = any(self._hooks.values())
        self._taps, self._has_run = self._has_hooks and any(method.needs.features for method, _ in methods), False
        self.may_edit_model |= any(method.needs.edits_model for method, _ in methods)
        needs_autograd = self.may_edit_model or self._taps or any(self._hooks[hook] for hook in STEP_HOOKS[:-1])
        self._written_out = None if needs_autograd else self._backprop
        self._runs_plugins = bool(methods) or not self.optimizer.is_built_in
        self.draws = self._written_out is None or self._runs_plugins

    def phases(self, steps: int) -> Iterator[int]:
        """Yield the length of each phase between mask reversals, after clearing the optimiser and setting the mask."""
        switch = self.freezer.switch_step(steps) if self.freezer else None
        for phase, length in enumerate([switch, steps - switch] if switch else [steps]):
            self.optimizer.clear()
            if self.freezer:
                self.freezer.hold(reverse=phase == 1)
            yield length

    def note(self, tally: Tally, outputs: Sequence[Tensor], labels: Tensor) -> None:
        """Add the `outputs` of `take` to `tally` and to the counter. This part of a step is never captured."""
        logits, *activations = outputs
        if self._hooks["batch"]:
            labels = activations.pop()
        tally.add(logits, labels)
        if self.counter:
            self.counter.add(activations, len(labels))

    def take(self, inputs: Tensor, labels: Tensor) -> list[Tensor]:
        """Train on one batch, under `torch.no_grad()`.

        Returns the logits, what any counter saw, and the labels if a hook may have changed them.
        """
        self.inputs, self.labels = inputs, labels
        edited = self._edit_batch() if self._hooks["batch"] else []
        activations = self._backpropagate()
        if self._has_hooks:
            self._edit_gradients()
            self.index.add_(1)
        if self.freezer and (self._clip or not self.optimizer.is_built_in):
            self.freezer.hide_gradients()
        if self._clip:
            nn.utils.clip_grad_norm_(self.weights.values(), self._clip)
        self.optimizer.step(self.lr)
        if self.freezer:
            self.freezer.restore()
        for weight in self.weights.values():
            weight.grad = None
        return [self.logits, *activations, *edited]

    def _edit_batch(self) -> list[Tensor]:
        """Run the `batch` hooks. Returns the labels for the metrics, with class probabilities as the top class."""
        has_classes, self._has_run = not self.labels.is_floating_point(), False
        for hook, context in self._hooks["batch"]:
            match self._call(hook, context, self.inputs, self.labels):
                case (Tensor() as inputs, Tensor() as labels) if len(inputs) == len(labels):
                    self.inputs, self.labels = inputs, labels
                case _:
                    raise TypeError(f"{hook.__qualname__} must return the inputs and as many labels, as two tensors")
        # A hook that looks for adversarial inputs may have run a backward pass.
        self._gradients.clear()
        classes = 1 if self.labels.ndim == 4 else -1
        return [self.labels.argmax(classes) if has_classes and self.labels.is_floating_point() else self.labels]

    def _backpropagate(self) -> list[Tensor]:
        # A method or an optimiser may hook or freeze a weight at any step, whatever it has declared.
        if self._written_out and (not self._runs_plugins or self._written_out.still_fits()):
            self.logits, rectified = self._written_out(self.inputs, self.labels)
            return self._counted(rectified)
        with torch.enable_grad():
            alone = _lone_example(self.model) if len(self.labels) == 1 else nullcontext()
            with self._precision(), alone, self._catching():
                output, activations = self._observe()
            self._loss(output).backward()
        self.logits = self.logits.detach()
        if self._tap.caught is not None:
            self._tap.caught = self._tap.caught.detach()
        return activations

    def _observe(self) -> tuple[Any, list[Tensor]]:
        """The model's output for the batch, and the activations that any counter wants."""
        counter = self.counter
        if self._kernels == "pytorch" or has_hooks(self.model) or has_global_hooks():
            return counter.observe(self.inputs) if counter else (self.model(self.inputs), [])
        output, rectified = with_rectified(self.model, self.inputs)
        return output, self._counted(rectified)

    def _counted(self, rectified: Sequence[Tensor]) -> list[Tensor]:
        """The activations that any counter wants, from each ReLU's output."""
        if not self.counter:
            return []
        per_unit = [one.detach().mean((2, 3)) if one.ndim == 4 else one.detach() for one in rectified]
        return self.counter.observe_rectified(per_unit)

    def _catching(self) -> AbstractContextManager[None]:
        self._has_run = True
        return self._tap.catching() if self._taps else nullcontext()

    def _loss(self, output: Any) -> Tensor:
        self.logits = logits = self.objective.logits(output)
        # A hook may edit its argument in place, and the reported loss is the model's own.
        logits = self._through("logits", logits.clone()) if self._hooks["logits"] else logits
        loss, auxiliary = self.objective.loss(logits, self.labels), self.objective.auxiliary_loss(output, self.labels)
        return self._through("loss", loss if auxiliary is None else loss + auxiliary)

    def _through(self, name: str, value: Tensor) -> Tensor:
        for hook, context in self._hooks[name]:
            value = self._call(hook, context, value)
            if not isinstance(value, Tensor):
                raise TypeError(f"{hook.__qualname__} must return the {name}, not {type(value).__name__}")
        return value

    def _edit_gradients(self, count: int | None = None) -> None:
        for index, (hook, context) in enumerate(self._hooks["gradients"][:count]):
            self._running = index
            if self._call(hook, context) is not None:
                raise TypeError(f"{hook.__qualname__} returned a value, which would be lost; edit step.gradients")
        for weight in self.weights.values():
            # The fused optimisers take a gradient to be laid out as its weight is.
            if weight.grad is not None and weight.grad.stride() != weight.stride():
                weight.grad = torch.empty_like(weight).copy_(weight.grad)

    def _call(self, hook: Callable[..., Any], context: dict[str, Any], *arguments: Tensor) -> Any:
        outer, self.context = self.context, context
        result = hook(self, *arguments)
        self.context = outer
        return result

    def _precision(self) -> AbstractContextManager[Any]:
        if not self._bfloat16:
            return nullcontext()
        # A graph would replay the cached casts of the weights that it was captured with.
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=self.device.type == "cpu")


class _Gradients(MutableMapping[str, Tensor]):
    """A live view of the weights' `grad`."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        self._weights = weights

    def __getitem__(self, name: str) -> Tensor:
        if (gradient := self._weights[name].grad) is None:
            raise KeyError(name)
        return gradient

    def __setitem__(self, name: str, gradient: Tensor) -> None:
        # A copy, since later hooks edit it in place and it may be a tensor of the method's own.
        if gradient is not self._weights[name].grad:
            self._weights[name].grad = torch.empty_like(self._weights[name]).copy_(gradient)

    def __delitem__(self, name: str) -> None:
        self._weights[name].grad = None

    def __iter__(self) -> Iterator[str]:
        return iter([name for name, weight in self._weights.items() if weight.grad is not None])

    def __len__(self) -> int:
        return sum(weight.grad is not None for weight in self._weights.values())


@contextmanager
def _lone_example(model: nn.Module) -> Iterator[None]:
    """Let a BatchNorm layer that sees one value per channel, and so no variance, use its running statistics."""
    layers = [module for module in model.modules() if isinstance(module, _BatchNorm) and module.training]

    def choose_mode(layer: nn.Module, inputs: Any) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    hooks = [layer.register_forward_pre_hook(choose_mode) for layer in layers]
    try:
        yield
    finally:
        for layer, hook in zip(layers, hooks, strict=True):
            hook.remove()
            layer.training = True


class _FeatureTap:
    """Keeps the input of `model`'s classifier: the last linear or convolution layer to run."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd)]
        if type(model) is nn.Sequential and isinstance(model[-1], nn.Linear):
            # A hook on an earlier layer would take that layer off the C kernels.
            self._layers = [model[-1]]
        self._last: Any = None
        self.caught: Tensor | None = None

    @contextmanager
    def catching(self) -> Iterator[None]:
        """The context for one forward pass. It leaves no hook on the model."""
        self.caught = None
        hooks = [layer.register_forward_pre_hook(self._catch) for layer in self._layers]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        if self._last is not None:
            # A hook on every layer would slow every later pass.
            self._layers = [layer for layer in self._layers if _output_count(layer) == _output_count(self._last)]

    def features(self, logits: Tensor) -> Tensor:
        """The classifier's input, in float32 or wider. Raises RunError if that layer cannot have made `logits`."""
        classes = logits.shape[1 if logits.ndim == 4 else -1] if logits.ndim > 1 else 1
        # One logit may stand for two classes.
        if self.caught is None or _output_count(self._last) not in (classes, 1 if classes == 2 else classes):
            raise RunError(
                "step.features is the input of the last linear or convolution layer to run, and this model's "
                f"{classes} logits do not come from such a layer"
            )
        return self.caught if self.caught.element_size() >= 4 else self.caught.float()

    def _catch(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._last, self.caught = layer, inputs[0] if inputs else None


def _output_count(layer: Any) -> int:
    return layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
