"""A lane: a model, its step and a stream, which train one client at a time."""

import copy
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from fedalign.errors import RunError
from fedalign.masks import Mask
from fedalign.neurons import ActivationCounter
from fedalign.seeding import derive_seed
from fedalign.training.foreach import contiguous_copies, copy_all
from fedalign.training.freezing import Freezer
from fedalign.training.graphs import CaptureError, Graphs
from fedalign.training.hooks import ClientContext, LocalMethod, Outputs, State
from fedalign.training.objectives import Tally
from fedalign.training.step import Step
from fedalign.training.streams import LaneStream


@dataclass(frozen=True)
class MethodTask:
    """A local method, with what the server sent for it."""

    method: LocalMethod
    state: State = field(default_factory=dict)
    received: State = field(default_factory=dict)


@dataclass(frozen=True)
class LaneTask:
    """One client's training in one round. Nothing in it is changed, so it can be run again."""

    seed: int
    round: int
    client: int
    examples: int
    weights: State
    batches: Callable[[int], Iterator[tuple[Tensor, Tensor]]]
    """Gives the first n batches."""
    class_counts: Callable[[], Tensor]
    steps: int
    lr: float
    epoch_steps: int = 1
    mask: Mask | None = None
    frozen: State = field(default_factory=dict)
    """What `mask` freezes."""
    methods: Sequence[MethodTask] = ()
    initial_weights: State = field(default_factory=dict)
    count_activations: bool = False
    config: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class LaneResult:
    """A task's results, on the lane's device."""

    weights: State
    tally: Tally
    activations: State
    outputs: list[Outputs]
    """For each of the task's methods."""
    eager_steps: int = 0
    """On a device that can capture, the steps that did not run as a graph."""


class Lane:
    """Trains one client at a time with `step`, on `stream`.

    A graph replays addresses, so whatever differs by client, round or step is copied into tensors that never move.
    """

    def __init__(self, step: Step, stream: LaneStream, example_inputs: Tensor, *, is_first: bool) -> None:
        self._is_first = is_first
        self.step, self.stream, self._example_inputs = step, stream, example_inputs
        self.graphs = Graphs(stream, step.model, [step.generator])
        self._state = step.model.state_dict()
        self._places = _places(step.model)
        self._addresses: list[int] = []
        self._lr: float | None = None
        # Non-persistent buffers are not loaded with the weights, and one client's values must not reach the next.
        self._unsaved = {name: one.clone() for name, one in step.model.named_buffers() if name not in self._state}
        self._counter: ActivationCounter | None = None
        self._originals: list[LocalMethod] = []
        self._methods: list[LocalMethod] = []
        self._contexts: list[dict[str, Any]] = []

    def train(self, task: LaneTask) -> Generator[None, None, LaneResult]:
        """Train a client, pausing after each step. Run it under `torch.no_grad()`, with the stream selected."""
        step = self.step
        self._load(task)
        methods = self._begin(task)
        batches, tally, eager_before = task.batches(task.steps), Tally(step.objective), self.graphs.eager_steps
        for phase, steps in enumerate(step.phases(task.steps)):
            variant = phase, task.count_activations
            for method, client in methods:
                if method.overrides("begin_phase"):
                    self._outside_step(method, "begin_phase", replace(client, free=step.free, train_copy=_no_copy))
            if step.may_edit_model:
                self.graphs.follow_model(variant)
            for inputs, labels in islice(batches, steps):
                step.note(tally, self.graphs.run(variant, step.take, inputs, labels, draws=step.draws), labels)
                yield
            for method, client in methods:
                if method.overrides("end_phase"):
                    self._outside_step(method, "end_phase", replace(client, free=step.free, train_copy=_no_copy), steps)
        tally.reduce()
        outputs = [_as_outputs(method, self._outside_step(method, "end", client)) for method, client in methods]
        state = self._live_state(task)
        if self.graphs.enabled:
            self._check_unmoved(state, methods)
        self._state = state
        activations = step.counter.take_on_device() if step.counter else {}
        return LaneResult(_snapshot(state), tally, activations, outputs, self.graphs.eager_steps - eager_before)

    def personalise(self, task: LaneTask) -> State:
        """The model that the one method of `task` gives its client to use. Run it as `train` is run."""
        [sent] = task.methods
        self._load(task)
        self._receive(task)
        own = self._outside_step(copy.copy(sent.method), "personalise", self._client(task, sent))
        if not isinstance(own, Mapping) or own.keys() != self._state.keys():
            raise TypeError(f"{type(sent.method).__name__}.personalise must return a whole model, as global_weights is")
        return _snapshot(dict(own))

    @torch.no_grad()
    def _train_copy(
        self,
        task: LaneTask,
        weights: State,
        steps: int,
        lr: float | None = None,
        gradients: Callable[[Step], None] | None = None,
    ) -> State:
        """`ClientContext.train_copy`. It borrows the lane's model and optimiser, and its steps are never captured."""
        step, live, hook = self.step, self._live_state(task), LocalMethod()
        borrowed = [*live.values(), step.lr, step.index]
        before, counter, step.counter = contiguous_copies(borrowed), step.counter, None
        copy_all(list(live.values()), [weights[name] for name in live])
        step.lr.fill_(task.lr if lr is None else lr)
        vars(hook).update({"gradients": gradients} if gradients else {})
        step.attach([(hook, {})])
        self.stream.seed(derive_seed(task.seed, "dropout", task.round, task.client))
        self.stream.take_generators()
        batches = task.batches(steps)
        for length in step.phases(steps):
            for inputs, labels in islice(batches, length):
                step.take(inputs, labels)
        trained = _snapshot(self._live_state(task))
        copy_all([*self._live_state(task).values(), *borrowed[-2:]], before)
        step.counter = counter
        return trained

    def _live_state(self, task: LaneTask) -> State:
        """The model's live tensors, without any frozen backbone that `task` leaves out."""
        if self._places is None or any(sent.method.needs.edits_model for sent in task.methods):
            return {name: tensor for name, tensor in self.step.model.state_dict().items() if name in task.weights}
        return {name: table[key] for name, table, key in self._places if name in task.weights}

    def _load(self, task: LaneTask) -> None:
        step = self.step
        self.stream.seed(derive_seed(task.seed, "dropout", task.round, task.client))
        if not self.graphs.enabled or len(self._state) != len(task.weights):
            self._state = self._live_state(task)
        if self.graphs.enabled:
            self._addresses = [tensor.data_ptr() for tensor in self._state.values()]
        copy_all(list(self._state.values()), [task.weights[name] for name in self._state])
        for name, first in self._unsaved.items():
            if (buffer := step.model.get_buffer(name)).shape == first.shape:
                buffer.copy_(first)
        if not step.model.training or step.may_edit_model:
            step.model.train()
        # A method may have changed the last client's rate in place.
        if task.lr != self._lr or task.methods:
            step.lr.fill_(task.lr)
        self._lr = None if task.methods else task.lr
        if task.count_activations and self._counter is None:
            self._counter = ActivationCounter(step.model, self._example_inputs)
        step.counter = self._counter if task.count_activations else None
        if task.frozen.keys() != step.free.keys():
            self.graphs.clear()
            step.freezer = Freezer(task.mask, step.weights, task.frozen) if task.mask and task.frozen else None
        elif step.freezer and task.mask and step.freezer.mask is not task.mask:
            step.freezer.load(task.mask, task.frozen)

    def _receive(self, task: LaneTask) -> None:
        """Set what only local methods read."""
        step = self.step
        if step.global_weights.keys() == self._state.keys():
            copy_all([step.global_weights[name] for name in self._state], list(self._state.values()))
        else:
            step.global_weights = self._copy_into({}, self._state)
        step.index.zero_()
        step.generator.manual_seed(derive_seed(task.seed, "local methods", task.round, task.client))
        for weight in step.weights.values():
            weight.requires_grad_()

    def _begin(self, task: LaneTask) -> list[tuple[LocalMethod, ClientContext]]:
        step, methods = self.step, []
        if task.methods:
            self._receive(task)
        if list(map(id, self._originals)) != [id(sent.method) for sent in task.methods]:
            self._originals, self._contexts = [sent.method for sent in task.methods], [{} for _ in task.methods]
            # Clients in flight together must not share a list, a tensor or a module that a method holds.
            self._methods = self._originals if self._is_first else copy.deepcopy(self._originals)
            self.graphs.clear()
        for index, sent in enumerate(task.methods):
            method, client = copy.copy(self._methods[index]), self._client(task, sent)
            context = self._outside_step(method, "begin", client)
            if not isinstance(context, Mapping | None):
                raise TypeError(f"{type(method).__name__}.begin must return a dict of tensors, or nothing")
            self._contexts[index] = self._copy_into(self._contexts[index], context or {})
            client.context.update(_map(lambda tensor: tensor, self._contexts[index]))
            methods.append((method, client))
        step.attach([(method, client.context) for method, client in methods])
        return methods

    def _client(self, task: LaneTask, sent: MethodTask) -> ClientContext:
        step = self.step
        return ClientContext(
            id=task.client,
            round=task.round,
            examples=task.examples,
            steps=task.steps,
            epoch_steps=task.epoch_steps,
            lr=task.lr,
            config=task.config,
            model=step.model,
            weights=step.weights,
            global_weights=step.global_weights,
            initial_weights=task.initial_weights,
            state=_map(torch.clone, sent.state),
            received=_map(torch.clone, sent.received),
            free=step.freezer.unfrozen if step.freezer else {},
            generator=step.generator,
            optimizer=step.optimizer,
            batches=task.batches,
            train_copy=partial(self._train_copy, task),
            count_classes=task.class_counts,
        )

    def _outside_step(self, method: LocalMethod, hook: str, *arguments: Any) -> Any:
        if not method.overrides(hook):
            return None
        self.stream.take_generators()
        with torch.enable_grad():
            result = getattr(method, hook)(*arguments)
        for weight in self.step.weights.values():
            weight.grad = None
        return result

    def _copy_into(self, owned: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """Copy `given` into the lane's `owned` tensors, or into new tensors if the shapes differ. Returns those."""
        given = _map(lambda value: torch.as_tensor(value).detach(), given)
        old, new = _leaves(owned), _leaves(given)
        if _forms(old) != _forms(new):
            self.graphs.clear()
            return _map(lambda tensor: tensor.to(self.step.device, copy=True), given)
        copy_all(list(old.values()), list(new.values()))
        return owned

    def _check_unmoved(self, state: State, methods: list[tuple[LocalMethod, ClientContext]]) -> None:
        """Raise if a tensor or attribute was assigned, not edited in place: a graph would keep its first value."""
        addresses = zip(state.items(), self._addresses, strict=True)
        rebound = [name for (name, tensor), address in addresses if tensor.data_ptr() != address]
        for (method, client), original, owned in zip(methods, self._methods, self._contexts, strict=True):
            now, before, name = _leaves(client.context), vars(original), type(method).__name__
            rebound += [f"{name}'s context {key}" for key, one in _leaves(owned).items() if now.get(key) is not one]
            rebound += [f"{name}.{key}" for key, value in vars(method).items() if before.get(key) is not value]
        if rebound:
            raise CaptureError(f"{rebound[0]} is assigned during training, where a graph needs an edit in place")


def _no_copy(*_: Any, **__: Any) -> State:
    raise RunError("client.train_copy would disturb the optimiser and the mask of a phase; call it in `begin` or `end`")


def _as_outputs(method: LocalMethod, result: Any) -> Outputs:
    outputs = result if isinstance(result, Outputs) else Outputs(keep=result)
    for tensors in (outputs.keep or {}, outputs.send or {}) if isinstance(outputs.keep, Mapping | None) else [result]:
        if not isinstance(tensors, Mapping) or not all(isinstance(one, Tensor) for one in tensors.values()):
            raise TypeError(f"{type(method).__name__}.end must return a flat dict of tensors, or Outputs of two such")
    if outputs.send and not method.overrides("collect"):
        raise TypeError(f"{type(method).__name__}.end sends tensors, but it has no `collect` to receive them")
    return Outputs(*(tensors if tensors is None else _snapshot(tensors) for tensors in (outputs.keep, outputs.send)))


def _snapshot(state: State) -> State:
    return dict(zip(state, contiguous_copies(list(state.values())), strict=True))


def _places(model: nn.Module) -> list[tuple[str, Mapping[str, Any], str]] | None:
    """Each name in `model.state_dict()`, with the dict and key that hold it. These are much faster to read.

    None if the model computes any entry of its state, or holds TorchScript, which keeps its tensors in no dict.
    """
    places: dict[str, tuple[Mapping[str, Any], str]] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, torch.jit.ScriptModule):
            return None
        for table in (module._parameters, module._buffers):
            places |= {f"{prefix}.{key}".lstrip("."): (table, key) for key in table}
    state = model.state_dict(keep_vars=True)
    if any(name not in places or places[name][0][places[name][1]] is not one for name, one in state.items()):
        return None
    return [(name, *places[name]) for name in state]


def _map(function: Callable[[Any], Tensor], tree: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _map(function, one) if isinstance(one, Mapping) else function(one) for key, one in tree.items()}


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> State:
    leaves: State = {}
    for key, one in tree.items():
        leaves |= _leaves(one, f"{prefix}[{key!r}]") if isinstance(one, Mapping) else {f"{prefix}[{key!r}]": one}
    return leaves


def _forms(tensors: State) -> list[Any]:
    return [(key, tensor.shape, tensor.dtype, tensor.stride()) for key, tensor in tensors.items()]
