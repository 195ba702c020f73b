"""The one round loop's body: train, aggregate, measure, reset."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from flwr.app import ArrayRecord, ConfigRecord, Message

from fedalign import messages
from fedalign.errors import DivergedError, RunError
from fedalign.experiment import Experiment, tied_names, trainable
from fedalign.fusion import has_batchnorm
from fedalign.messages import State, decode, encode
from fedalign.runs.checkpoint import Checkpoint
from fedalign.server import accuracy, checks
from fedalign.server.barriers import FusionEvaluator
from fedalign.server.exchange import Exchange, Job
from fedalign.strategies.assembly import build_strategy
from fedalign.strategies.masked import FedPFN
from fedalign.strategies.updates import Update

if TYPE_CHECKING:
    from fedalign.resets import Resets


class Server:
    """Everything that a run's next round depends on. Making one also checks the experiment."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.config = experiment, experiment.config
        checks.check_size(experiment)
        model = experiment.seeded_model()
        checks.check_experiment(experiment, model)
        self.parameter_count = sum(weight.numel() for weight in model.parameters())
        self._tied, self._batchnorm = tied_names(model), has_batchnorm(model)
        sizes = experiment.federation.client_sizes(0).tolist()
        self.strategy = build_strategy(self.config, list(trainable(model)), sizes)
        self._start_from(self._retied(self.strategy.prepare(experiment.initial_state(model))))
        self.finished_rounds = 0
        self._arrays = self._scored = self._initial

    @property
    def model(self) -> State:
        """The global model that the last round's metrics describe, from before any reset."""
        return decode(self._scored)

    def checkpoint(self) -> Checkpoint:
        parts = {"model": decode(self._arrays), "initial": decode(self._initial)}
        parts |= {f"aggregator/{key}": tensors for key, tensors in self.strategy.aggregator.memory.items()}
        parts |= {f"correction/{key}": tensors for key, tensors in self.strategy.correction.memory.items()}
        return Checkpoint(self.finished_rounds, parts | {"resets": self._resets.state_dict() if self._resets else {}})

    def restore(self, checkpoint: Checkpoint) -> None:
        names = list(self._initial)
        self._start_from(checkpoint.model("initial", names))
        self._arrays = self._scored = encode(checkpoint.model("model", names))
        self.strategy.aggregator.memory.update(checkpoint.under("aggregator"))
        self.strategy.correction.memory.update(checkpoint.under("correction"))
        if self._resets:
            self._resets.load_state_dict(checkpoint.parts.get("resets", {}))
        self.finished_rounds = checkpoint.round

    def play_round(self, exchange: Exchange, on_update: Callable[[Update], None]) -> dict[str, Any]:
        """Run the next round, and return its line of metrics."""
        began, number = time.perf_counter(), self.finished_rounds + 1
        config, federation = self.config, self.experiment.federation
        task, ends_task = federation.task_of(number), federation.ends_task(number)
        line, activations, evaluator = self._train(exchange, number, on_update)
        if config.stream.name != "none":
            line |= {"task": task, "task_end": ends_task}
        if number == config.rounds or ends_task or _due(number, config.eval.every):
            line |= accuracy.score_round(exchange, self.experiment, self._arrays, number)
            # With a validation split the test set decides nothing, so that it cannot steer tuning.
            split = "validation" if "validation_loss" in line else "test"
            if not math.isfinite(line.get("validation_loss", line["loss"])):
                raise DivergedError(f"the {split} loss is not finite in round {number}; try a lower client.lr")
        if evaluator:
            line["barrier"] = evaluator.measure(exchange, self._arrays, batchnorm=self._batchnorm)
        if _due(number, config.diagnostics.every):
            [line["diagnostics"]] = exchange.measure([Job({"kind": "diagnose", "task": task}, self._arrays)])
        self._scored = self._arrays
        line |= self._reset(exchange, number, activations, line.get("loss"))
        self.finished_rounds = number
        return {"round": number, "seconds": round(time.perf_counter() - began, 4), **line}

    def _start_from(self, initial: State) -> None:
        self._initial = encode(initial)
        self._fixed = self.strategy.fixed_entries(initial) if isinstance(self.strategy, FedPFN) else {}
        self._resets: Resets | None = None
        if self.config.reset.chosen:
            from fedalign import resets

            experiment, config = self.experiment, self.config
            # A client that drops out is as absent as one that is not sampled.
            present = config.strategy.fraction * (1 - config.strategy.dropout)
            inputs = experiment.example_inputs()
            self._resets = resets.Resets(
                config.reset,
                experiment.make_model,
                inputs,
                initial,
                seed=config.seed,
                fraction=present,
                has_tasks=config.stream.name != "none",
            )

    def _train(
        self, exchange: Exchange, number: int, on_update: Callable[[Update], None]
    ) -> tuple[dict[str, Any], State, FusionEvaluator | None]:
        config, strategy, federation = self.config, self.strategy, self.experiment.federation
        task, lr = federation.task_of(number), config.client.lr * config.client.lr_decay ** (number - 1)
        scored = bool(config.barrier.every) and (number == config.rounds or _due(number, config.barrier.every))
        counted = bool(self._resets and self._resets.needs_activations(number, federation.ends_task(number)))
        order = ConfigRecord({**self.experiment.entries, "lr": lr, "score": scored, "count-activations": counted})
        strategy.nodes, strategy.client_sizes = exchange.nodes, federation.client_sizes(task).tolist()
        tasks = strategy.configure_train(number, self._arrays, order, exchange.grid)
        current = strategy.round
        if config.client.independent_init and number == 1 and not config.strategy.prune:
            # The clients hold their own initial values, not the server's, so there is nothing to restore.
            current.frozen = {}
        evaluator = FusionEvaluator(config, current, task) if scored else None
        activations: State = {}

        def observe(update: Update) -> None:
            for key, sums in update.extras.get(messages.ACTIVATIONS, {}).items():
                activations[key] = activations.get(key, 0) + sums
            if evaluator:
                evaluator.add(update)
            on_update(update)

        strategy.on_update = observe
        replies = exchange.send(self._with_initial(tasks), config.strategy.timeout)
        arrays, metrics = strategy.aggregate_train(number, replies)
        if arrays is None or metrics is None or current.number != number or not current.accepted:
            raise RunError(f"{config.strategy.name} must call FedAvg's configure_train and aggregate_train")
        self._arrays = encode(self._retied(decode(arrays))) if self._tied else arrays
        line: dict[str, Any] = {"clients": current.accepted, "lr": lr}
        line |= {key: value for key, value in metrics.items() if not key.startswith("own_")}
        line |= {"update_norm": current.update_norm(decode(self._arrays))}
        line |= {"bytes_down": current.bytes_down, "bytes_up": current.bytes_up}
        rejected = [{"client": client, "reason": reason} for client, reason in current.rejected.items()]
        line |= {key: clients for key, clients in (("dropped", current.dropped), ("rejected", rejected)) if clients}
        return line, activations, evaluator

    def _with_initial(self, tasks: Iterable[Message]) -> Iterator[Message]:
        for task in tasks:
            if self.config.client.regularizer in ("l2-init", "wasserstein"):
                task.content[messages.INITIAL] = self._initial
            yield task

    def _reset(self, exchange: Exchange, number: int, activations: State, loss: float | None) -> dict[str, Any]:
        if self._resets is None:
            return {}
        federation = self.experiment.federation
        state = {name: tensor.clone() for name, tensor in decode(self._arrays).items()}
        outcome = self._resets.apply(
            number, state, activations or None, ends_task=federation.ends_task(number), protected=self._fixed or None
        )
        if outcome is None:
            return {}
        self.strategy.aggregator.forget(outcome.cleared)
        self.strategy.correction.forget(outcome.cleared)
        self._arrays = encode(self._retied(outcome.state))
        reset: dict[str, Any] = {"details": outcome.details}
        if loss is not None and _same(self._arrays, self._scored):
            reset["loss_jump"] = 0.0
        elif loss is not None:
            splits = [("test", federation.task_of(number))]
            [(after, _)] = accuracy.score_splits(exchange, self.experiment, self._arrays, splits)
            reset["loss_jump"] = after - loss
        return {"units_reset": outcome.units_reset, "reset": reset}

    def _retied(self, state: State) -> State:
        return state | {alias: state[name] for alias, name in self._tied.items()}


def _due(number: int, every: int) -> bool:
    return every > 0 and number % every == 0


def _same(first: ArrayRecord, second: ArrayRecord) -> bool:
    return all(array.data == second[name].data for name, array in first.items())
