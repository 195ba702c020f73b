"""`LocalMethod`, and what its hooks are given outside a step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fedalign.config.training import ClientSettings
from fedalign.training.needs import Needs, Part
from fedalign.training.optimizers import LocalOptimizer
from fedalign.training.schedules import workload
from fedalign.training.step import Step

State = dict[str, Tensor]


@dataclass(frozen=True)
class ClientContext:
    """One client in one round, as the hooks outside a step see it. Tensors are on the training device."""

    id: int
    round: int
    examples: int
    steps: int
    epoch_steps: int
    """The steps in one pass over the client's examples."""
    lr: float
    config: Mapping[str, Any]
    """The entries that the strategy and the `configure` hooks sent."""
    model: nn.Module
    weights: State
    """The model's live trainable parameters, by name."""
    global_weights: State
    """The model's state as the client received it. Read it only."""
    initial_weights: State
    """The run's first weights, for a method that sets `needs_initial_weights`. Read it only."""
    state: State
    """What this method has kept for this client; empty the first time."""
    received: State
    """What the method's `broadcast` gave."""
    free: State
    """For each masked weight, 1 where it trains in the present phase and 0 where it is frozen."""
    generator: torch.Generator
    """Seeded from the run's seed, the round and the client."""
    optimizer: LocalOptimizer
    """It starts afresh in each phase."""
    batches: Callable[[int], Iterator[tuple[Tensor, Tensor]]]
    """`batches(n)` gives the first n of the client's batches, as (inputs, labels), and goes on past the round's."""
    train_copy: Callable[..., State]
    """`train_copy(weights, steps, lr=None, gradients=None)` trains a model from the state `weights`, and returns its
    state. It has the client's batches and mask, a fresh optimiser, and no hook but the function `gradients(step)`.
    The client's own model is left as it was. Call it from `begin`, `end` or `personalise`."""
    count_classes: Callable[[], Tensor] = field(repr=False)
    context: dict[str, Any] = field(default_factory=dict)
    """What `begin` returned, as the steps have left it."""

    @property
    def class_counts(self) -> Tensor:
        """The client's training examples of each class, in float32: in segmentation its pixels, and in a multi-label
        task each label's positives."""
        return self.count_classes().clone()


@dataclass(frozen=True)
class Outputs:
    """What `end` returns."""

    keep: State | None = None
    """Becomes `client.state` in this client's next round. None leaves that as it is."""
    send: State | None = None
    """Becomes `reply.sent` in the method's `collect`."""


@dataclass(frozen=True)
class ServerContext:
    """One round, as the server half sees it."""

    round: int
    weights: State
    """The trainable parameters that the round started from. Read them only."""
    frozen: State
    """True for the entries that no client trains in this round."""
    state: State
    """The method's tensors on the server, to edit or add to. They are checkpointed."""
    mask_reverses: bool = field(default=False, repr=False)
    """Whether clients train the second half of their steps under the mask's reverse, as in FedPNU."""


class ClientTask:
    """What one sampled client is about to be told, as `configure` sees it. Assign to `steps` or `lr`, or edit `config`.

    Attributes:
        client, examples: The client's number and its training examples, to read.
        config: The entries of its message: numbers, text, bytes, or lists of one of those. It gets them as
            `client.config`, and obeys "steps", "epochs", "batch-size", "lr" and "proximal-mu".
    """

    # A misspelt attribute must raise.
    __slots__ = ("_client", "_examples", "_settings", "config")

    def __init__(self, client: int, examples: int, config: dict[str, Any], settings: ClientSettings) -> None:
        self._client, self._examples, self.config, self._settings = client, examples, config, settings

    @property
    def client(self) -> int:
        return self._client

    @property
    def examples(self) -> int:
        return self._examples

    @property
    def steps(self) -> int:
        """The client's optimiser steps. By default they follow from `client.epochs` or `client.steps`."""
        return workload(self._settings, self._examples, self.plain_config()).steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self.config["steps"] = steps

    @property
    def lr(self) -> float:
        """The client's learning rate. By default it is the schedule's."""
        return self.config["lr"]

    @lr.setter
    def lr(self, lr: float) -> None:
        self.config["lr"] = lr

    def plain_config(self) -> dict[str, Any]:
        """`config`, with NumPy's and PyTorch's values as Python's, which a message can carry."""
        return {key: one.tolist() if hasattr(one, "tolist") else one for key, one in self.config.items()}


@dataclass(frozen=True)
class Reply:
    """An accepted reply, as `collect` sees it."""

    client: int
    examples: float
    share: float
    """The client's share of all clients' examples, sampled or not. For a mean over one round, use `weight`."""
    delta: State
    """The client's trainable parameters less the round's. Read it only."""
    sent: State
    """What the client's `end` sent. Read it only."""
    state: State
    """What is kept for this client, to edit or add to. It is checkpointed."""
    steps: int = 0
    """The optimiser steps that the client took."""
    lr: float = 0.0
    """The client's learning rate."""
    round_examples: Callable[[], float] | None = field(default=None, repr=False)

    @property
    def weight(self) -> float:
        """The client's weight in this round's mean: its share of the accepted replies' examples. These sum to one."""
        return self.examples / self.round_examples() if self.round_examples else 1.0


class LocalMethod(Part):
    """A change to how clients train: a few hooks around the step, and an optional half on the server.

    Override the hooks that you need. Each client gets its own shallow copy of the instance, so an attribute that a hook
    sets lasts for that client's round alone. Whatever must last longer goes through `end`.

    Examples:
        >>> class Shift(LocalMethod):
        ...     def begin(self, client):
        ...         return {"shift": (client.class_counts + 1).log()}
        ...
        ...     def logits(self, step, logits):
        ...         return logits + step.context["shift"]
    """

    capturable = False
    """True runs the method on captured lanes. A step's hooks must then be tensor operations, with no `.item()` and
    no branch on a value, and take all that differs by client or round from `step`."""
    needs_initial_weights = False
    """True has the server send `client.initial_weights`."""
    needs = Needs()
    """A subclass that declares no needs gets `whole_state`, `edits_model` and `features`."""
    _undeclared = Needs(whole_state=True, edits_model=True, features=True)
    sends_updates = False
    """What the method sends under a weight's name only corrects that weight, so it is left out for a local weight."""
    keeps_models = False
    """The method's state is whole models, which zeros would ruin, so a reset leaves that state alone."""

    keeps_local: Sequence[str] = ()
    """Weights that stay with each client, named as in `strategy.keep_local`."""

    def setup(self, model: nn.Module, inputs: Tensor) -> None:
        """Once in each process, server and clients alike. It may look at the `model`, which takes the few `inputs`,
        and keep what it finds on `self`."""

    def begin(self, client: ClientContext) -> Mapping[str, Any] | None:
        """Once a client and round. Returns tensors, or dicts of them, which are copied into `step.context`."""
        return None

    def begin_phase(self, client: ClientContext) -> None:
        """Before the steps under one mask, `client.free`, with a fresh `client.optimizer`. See `end_phase`."""

    def batch(self, step: Step, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Before the forward pass. Returns the inputs and labels to train on. Labels may become class probabilities."""
        return inputs, labels

    def logits(self, step: Step, logits: Tensor) -> Tensor:
        """The logits that the loss is taken on."""
        return logits

    def loss(self, step: Step, loss: Tensor) -> Tensor:
        """The loss that is differentiated."""
        return loss

    def gradients(self, step: Step) -> None:
        """Edit `step.gradients`, before clipping and the optimiser. It runs under `torch.no_grad()`."""

    def end_phase(self, client: ClientContext, steps: int) -> None:
        """After `steps` steps under one mask, `client.free`: twice a round under FedPNU, and otherwise once."""

    def end(self, client: ClientContext) -> Outputs | State | None:
        """After the last step. Returns tensors to keep for this client, or `Outputs` to keep and to send."""
        return None

    def personalise(self, client: ClientContext) -> State:
        """Before a client is scored. Returns the state of the model that it would use, and the run is judged by those
        models. `client.lr` is the rate before any schedule, and `client.received` and `initial_weights` are empty."""
        return client.global_weights

    def frozen_weights(self, server_round: int | None) -> Sequence[str]:
        """On the server: the weights to freeze whole in `server_round`. For None, the weights that never train."""
        return ()

    def prepare(self, server: ServerContext, weights: State) -> State:
        """On the server, as a round starts. Returns the model that the clients start from, given the global one."""
        return weights

    def configure(self, server: ServerContext, task: ClientTask) -> None:
        """On the server, after `prepare`, for each sampled client. Edit `task.steps`, `task.lr` or `task.config`."""

    def broadcast(self, server: ServerContext) -> State | None:
        """On the server, after `configure`. Returns the tensors that every client gets as `client.received`."""
        return None

    def collect(self, server: ServerContext, reply: Reply) -> None:
        """On the server, for each accepted reply, in a fixed order."""

    def finish(self, server: ServerContext, weights: State) -> State:
        """On the server, after aggregation. Returns the next global model, given the aggregator's."""
        return weights

    def overrides(self, hook: str) -> bool:
        """Whether this method overrides the hook called `hook`."""
        found = getattr(self, hook)
        return callable(found) and getattr(found, "__func__", None) is not getattr(LocalMethod, hook)
