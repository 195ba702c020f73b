"""The server's work in each round: run the strategy's round (`strategies/round.py`), score the model, reset it."""

import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message

from fedalign.clients import messages
from fedalign.clients.messages import State, decode, encode
from fedalign.clients.uploads.packing import FREE_ONLY
from fedalign.errors import DivergedError, InputError, RunError
from fedalign.fusion import has_batchnorm
from fedalign.models.backbone import weights_fingerprint
from fedalign.runs.checkpoint import Checkpoint
from fedalign.runs.experiment import Experiment, trainable
from fedalign.seeding import seeded_globals
from fedalign.simulation import scoring
from fedalign.simulation.averaging_error import AveragingError
from fedalign.simulation.barriers import FusionEvaluator
from fedalign.simulation.checks.settings import check_experiment, check_size
from fedalign.simulation.client_hardware import ClientHardware
from fedalign.simulation.exchange import Exchange, Job
from fedalign.simulation.moving_average import MovingAverage
from fedalign.strategies.assembly import build_strategy
from fedalign.strategies.client_store import Stateful
from fedalign.strategies.lora import never_trained
from fedalign.strategies.privacy.checks import check_extension, check_privacy
from fedalign.strategies.sent import check_obeyed, named_entries, read_back
from fedalign.strategies.updates import Round, Update
from fedalign.training.schedules import Schedule
from fedalign.training.workload import COUNTS
from fedalign.util.imports import _client_mods

if TYPE_CHECKING:
    from fedalign.resets import Resets


class Server:
    """Everything that a run's next round depends on. Making one also checks the experiment.

    With `resumes`, the first round is already played, so what only that round would misread is let through.
    """

    def __init__(self, experiment: Experiment, *, resumes: bool = False) -> None:
        self.experiment, self.config = experiment, experiment.config
        check_size(experiment)
        model = experiment.seeded_model()
        check_experiment(experiment, model)
        _client_mods(self.config.client.mods, self.config.client.mod_args)
        if not resumes:
            _check_independent_starts(experiment)
        self.parameter_count = sum(weight.numel() for weight in model.parameters())
        self.backbone = experiment.backbone(model)
        if self.backbone.tensors:
            experiment.entries["backbone"] = self.backbone.digest
        self._batchnorm = has_batchnorm(model)
        sizes = experiment.federation.client_sizes(0).tolist()
        example = model, experiment.example_inputs()
        self.strategy = build_strategy(self.config, list(trainable(model)), sizes, example, self.backbone.tensors)
        self.strategy.flower.check_usual_keys()
        self._tied = self.strategy._tied
        self._named_entries = {key for half in self.strategy.server_halves for key in named_entries(half.method)}
        self.schedule = Schedule(self.config.client, self.config.rounds)
        self.client_hardware = ClientHardware(self.config)
        self.average = None if self.config.eval.ema is None else MovingAverage(self.config.eval.ema)
        # A part that edits tensors in place must get records that hold copies.
        needs = self.strategy.needs, self.strategy.aggregator.needs
        self._keeps_tensors = not any(need.cpu or need.edits_model for need in needs) and not any(
            half.method.needs.cpu for half in self.strategy.server_halves
        )
        self._pack: Callable[[State], ArrayRecord] = encode
        self._device = torch.device("cpu")
        self._initial: ArrayRecord
        self._start_from(self._retied(experiment.initial_state(model, self.backbone)))
        if self.config.privacy.is_on:
            check_privacy(experiment, self.strategy, self._resets)
        self.finished_rounds = 0
        self._arrays = self._scored = self._initial

    @property
    def model(self) -> State:
        """The global model that the last round's metrics describe, from before any reset."""
        return self.backbone.whole(decode(self._scored))

    def checkpoint(self) -> Checkpoint:
        parts = {"model": decode(self._arrays), "initial": decode(self._initial)}
        for owner, part in self._stateful().items():
            parts |= {f"{owner}/{key}": tensors for key, tensors in part.memory.checkpoint().items()}
        parts |= {"ema": self.average.state} if self.average else {}
        if self.backbone.tensors:
            parts["backbone"] = {"digest": torch.tensor(list(self.backbone.digest.encode()), dtype=torch.uint8)}
        return Checkpoint(self.finished_rounds, parts | {"resets": self._resets.state_dict() if self._resets else {}})

    def checkpoint_written(self) -> None:
        for part in self._stateful().values():
            part.memory.checkpoint_written()

    def check_resume(self, folder: Path, last: dict[str, Any]) -> None:
        """Let the strategy's parts refuse to carry on the run in `folder`, whose latest line of metrics is `last`."""
        if self.config.privacy.is_on:
            check_extension(folder, self.config, last)

    def start(self, folder: Path, checkpoint: Checkpoint | None) -> None:
        """Keep the clients' state in `folder` once it is large, and carry on from `checkpoint` if there is one."""
        for owner, part in self._stateful().items():
            part.memory.spill_to(folder / owner, self.config.engine.state_mb * 1e6)
            if checkpoint is None:
                part.memory.restore({})
        if checkpoint:
            self.restore(checkpoint)

    def restore(self, checkpoint: Checkpoint) -> None:
        names, checkpoint = list(self._initial), checkpoint.without_backbone(self.backbone)
        self._start_from(checkpoint.model("initial", names))
        self._arrays = self._scored = encode(checkpoint.model("model", names))
        for owner, part in self._stateful().items():
            part.memory.restore(checkpoint.under(owner))
        if self.average:
            self.average.state = checkpoint.model("ema", names)
        self._pack, self._device = encode, torch.device("cpu")
        if self._resets:
            self._resets.load_state_dict(checkpoint.parts.get("resets", {}))
        self.finished_rounds = checkpoint.round

    def play_round(self, exchange: Exchange, on_update: Callable[[Update], None]) -> dict[str, Any]:
        """Run the next round, and return its line of metrics."""
        self._settle(exchange)
        # A user's strategy, mask or server hook may draw from the global generators.
        with seeded_globals(self.config.seed, "server", self.finished_rounds + 1, device=self._device):
            return self._play(exchange, on_update)

    def _play(self, exchange: Exchange, on_update: Callable[[Update], None]) -> dict[str, Any]:
        began, number = time.perf_counter(), self.finished_rounds + 1
        config, federation, kept = self.config, self.experiment.federation, self.strategy.kept
        task, ends_task = federation.task_of(number), federation.ends_task(number)
        line, activations, evaluator = self._train(exchange, number, on_update)
        line |= self._evaluate(exchange, number)
        if config.stream.name != "none":
            line |= {"task": task, "task_end": ends_task}
        if self.average:
            self.average.add(decode(self._arrays), number)
        if number == config.rounds or ends_task or _due(number, config.eval.every):
            line |= scoring.score_round(exchange, self.experiment, self._arrays, number)
            # With a validation split the test set decides nothing, so that it cannot steer tuning.
            split = "validation" if "validation_loss" in line else "test"
            if not math.isfinite(line.get("validation_loss", line["loss"])):
                raise DivergedError(f"the {split} loss is not finite in round {number}; try a lower client.lr")
            if config.eval.clients or kept.names:
                kept_of = (lambda client: self._pack(kept.of(client))) if kept.names else None
                line |= scoring.score_clients(exchange, self.experiment, self._arrays, number, kept_of)
            if self.average:
                scores = scoring.score_round(exchange, self.experiment, self._pack(self.average.state), number)
                line |= {f"ema_{key}": value for key, value in scores.items()}
        if evaluator and line["clients"]:
            line["barrier"] = evaluator.measure(exchange, self._arrays, batchnorm=self._batchnorm)
        if _due(number, config.diagnostics.every):
            [line["diagnostics"]] = exchange.measure([Job({"kind": "diagnose", "task": task}, self._arrays)])
        self._scored = self._arrays
        line |= self._reset(exchange, number, activations, line.get("loss"))
        self.finished_rounds = number
        return {"round": number, "seconds": round(time.perf_counter() - began, 4), **line}

    def _stateful(self) -> dict[str, Stateful]:
        halves = {half.slot: half for half in self.strategy.server_halves}
        privacy = {"privacy": self.strategy._privacy} if self.strategy._privacy else {}
        return {"aggregator": self.strategy.aggregator, "kept": self.strategy.kept, **halves, **privacy}

    def _settle(self, exchange: Exchange) -> None:
        """Keep the model and the server's state where the clients train, as tensors, if every part allows that."""
        if self._keeps_tensors and (self._pack, self._device) != (exchange.pack, exchange.device):
            self._pack, self._device = exchange.pack, exchange.device
            self._arrays, self._initial = self._packed(decode(self._arrays)), self._packed(decode(self._initial))
            for part in self._stateful().values():
                part.memory.update({key: _moved(one, self._device) for key, one in part.memory.in_memory.items()})

    def _packed(self, state: State) -> ArrayRecord:
        return self._pack(_moved(state, self._device))

    def _start_from(self, initial: State) -> None:
        self._initial = self._packed(initial)
        initial = _moved(initial, "cpu", copy=True)
        self._fixed = self.strategy.fixed_entries(initial) | never_trained(self.strategy.server_halves, initial)
        self._resets: Resets | None = None
        if self.config.reset.chosen:
            from fedalign import resets

            experiment, config = self.experiment, self.config
            # A client that drops out is as absent as one that is not sampled.
            present = config.strategy.fraction * (1 - config.strategy.dropout)
            present = 1.0 if config.strategy.name == "centralised" else present
            inputs = experiment.example_inputs()
            self._resets = resets.Resets(
                config.reset,
                experiment.make_model,
                inputs,
                self.backbone.whole(initial),
                seed=config.seed,
                fraction=present,
                has_tasks=config.stream.name != "none",
            )

    def _train(
        self, exchange: Exchange, number: int, on_update: Callable[[Update], None]
    ) -> tuple[dict[str, Any], State, FusionEvaluator | None]:
        config, strategy, federation = self.config, self.strategy, self.experiment.federation
        task, activations, evaluator = federation.task_of(number), State(), None
        scored = bool(config.barrier.every) and (number == config.rounds or _due(number, config.barrier.every))
        counted = bool(self._resets and self._resets.needs_activations(number, federation.ends_task(number)))

        def observe(update: Update) -> None:
            for key, sums in update.extras.get(messages.ACTIVATIONS, {}).items():
                activations[key] = activations.get(key, 0) + sums.double()
            if evaluator:
                evaluator.add(update)
            on_update(update)

        strategy.nodes, strategy.client_sizes = exchange.nodes, federation.client_sizes(task).tolist()
        entries: dict[str, Any] = {
            **self.experiment.entries,
            "lr": self.schedule(number),
            "score": scored,
            "count-activations": counted,
            FREE_ONLY: not strategy._needs_whole_arrays,
        }
        tasks = strategy.configure_train(number, self._arrays, ConfigRecord(dict(entries)), exchange.grid)
        # An override may be a generator, which has done nothing yet.
        edited = list(tasks) if strategy._edits_messages else None
        current, read = strategy.round, self._named_entries | set(entries)
        must_call = f"{config.strategy.name} must call FedAvg's configure_train and aggregate_train"
        if current.number != number:
            raise RunError(must_call)
        if edited is not None:
            read_back(current, tasks := edited, type(strategy).__name__, has_mods=bool(config.client.mods))
        if number == 1:
            # The run's first weights are those that the strategy prepared.
            self._start_from(current.start)
        evaluator = FusionEvaluator(config, current, task) if scored and current.cohort else None
        averaging = AveragingError(current)
        current._listeners += [observe, averaging.add]
        replies = self.client_hardware.watch(self._send(exchange, self._with_initial(tasks), read))
        arrays, metrics = strategy.aggregate_train(number, replies)
        if arrays is None or metrics is None or (current.cohort and not (current.accepted or current.rejected)):
            raise RunError(must_call)
        check_obeyed(current, read)
        # A subclass may have made a record of its own.
        is_ready = messages._packer_of(arrays) is self._pack and not self._tied
        self._arrays = arrays if is_ready else self._packed(self._retied(decode(arrays)))
        line: dict[str, Any] = {"clients": current.accepted, **_workloads(current, entries["lr"])}
        line |= {key: value for key, value in metrics.items() if not key.startswith("own_")}
        line |= {"update_norm": current.update_norm(decode(self._arrays))}
        line |= strategy._privacy.metrics(current) if strategy._privacy else {}
        line |= averaging.measure(decode(self._arrays))
        line |= {"bytes_down": current.bytes_down, "bytes_up": current.bytes_up}
        if config.strategy.name == "centralised":
            line |= {"bytes_down": 0, "bytes_up": 0}
        rejected = [{"client": client, "reason": reason} for client, reason in current.rejected.items()]
        attackers = sorted(strategy._attack.clients.intersection(current.cohort)) if strategy._attack else []
        listed = {"dropped": current.dropped, "rejected": rejected, "attackers": attackers}
        line |= {key: clients for key, clients in listed.items() if clients}
        return line, activations, evaluator

    def _evaluate(self, exchange: Exchange, number: int) -> dict[str, Any]:
        """Flower's federated evaluation, if the strategy asks any client for it."""
        config = ConfigRecord({**self.experiment.entries})
        tasks = list(self.strategy.configure_evaluate(number, self._arrays, config, exchange.grid))
        metrics = self.strategy.aggregate_evaluate(number, list(self._send(exchange, tasks, set()))) if tasks else None
        return {"evaluate": dict(metrics)} if metrics else {}

    def _send(self, exchange: Exchange, tasks: Iterable[Message], read: set[str]) -> Iterator[Message]:
        """The replies to `tasks`. `read` gains the entries that the clients' methods and mods looked up."""
        for reply in exchange.send(tasks, self.config.strategy.timeout):
            content: Any = reply.content if reply.has_content() else {}
            if messages._READ in content:
                read.update(content.pop(messages._READ)["keys"])
            if self.strategy.needs.cpu:
                content.update({key: messages.encoded(one) for key, one in messages.array_records(content).items()})
            yield reply

    def _with_initial(self, tasks: Iterable[Message]) -> Iterator[Message]:
        needed = any(half.method.needs_initial_weights for half in self.strategy.local_methods)
        for task in tasks:
            if needed:
                task.content[messages.INITIAL] = self._initial
            yield task

    def _reset(self, exchange: Exchange, number: int, activations: State, loss: float | None) -> dict[str, Any]:
        if self._resets is None:
            return {}
        federation = self.experiment.federation
        state, activations = _moved(decode(self._arrays), "cpu", copy=True), _moved(activations, "cpu")
        state, kept, ends_task = self.backbone.whole(state), self.strategy.kept, federation.ends_task(number)
        outcome = self._resets.apply(
            number, state, activations or None, ends_task=ends_task, protected=self._fixed or None, tracked=kept.names
        )
        if outcome is None:
            return {}
        cleared = _moved(outcome.cleared, self._device)
        for part in (self.strategy.aggregator, *self.strategy.server_halves):
            part.forget(cleared)
        kept.follow_reset(state, outcome.state, outcome.retained)
        # A copy, since a reset of the user's may keep these tensors.
        self._arrays = self._pack(self._retied(_moved(self.backbone.without(outcome.state), self._device, copy=True)))
        reset: dict[str, Any] = {"details": outcome.details}
        if loss is not None and _same(self._arrays, self._scored):
            reset["loss_jump"] = 0.0
        elif loss is not None:
            splits = [("test", federation.task_of(number))]
            [(after, _)] = scoring.score_splits(exchange, self.experiment, self._arrays, splits)
            reset["loss_jump"] = after - loss
        return {"units_reset": outcome.units_reset, "reset": reset}

    def _retied(self, state: State) -> State:
        return state | {alias: state[name] for alias, name in self._tied.items()}


def _check_independent_starts(experiment: Experiment) -> None:
    if not experiment.config.client.independent_init:
        return
    first, second = (experiment.initial_state(experiment.seeded_model("client", client)) for client in (0, 1))
    if weights_fingerprint(first) != weights_fingerprint(second):
        return
    if experiment.config.model.init:
        raise InputError(
            "client.independent_init has each client draw its own first weights, but model.init gives all of them; "
            "set only one of the two"
        )
    # Not an error, since released versions ran such a config.
    warnings.warn(
        "client.independent_init does nothing: the model has the same weights under every seed, "
        "as when they are all loaded or its factory sets a seed of its own",
        stacklevel=1,
    )


def _workloads(current: Round, scheduled: float) -> dict[str, Any]:
    """The line's entries for the accepted clients' learning rates, and for their steps if any were chosen for them."""
    sent = {client: current._sent[client] for client in sorted(current._sent) if client not in current.rejected}
    rates = [[client, entries["lr"]] for client, entries in sent.items()]
    if len(distinct := {lr for _, lr in rates} or {current.config.get("lr", scheduled)}) == 1:
        line: dict[str, Any] = {"lr": distinct.pop()}
    else:
        line = {"lr": fmean(lr for _, lr in rates), "lr_by_client": rates}
    if any(not entries.keys().isdisjoint(COUNTS) for entries in sent.values()):
        line["steps_by_client"] = [[client, current._workload(client).steps] for client in sent]
    return line


def _due(number: int, every: int) -> bool:
    return every > 0 and number % every == 0


def _same(first: ArrayRecord, second: ArrayRecord) -> bool:
    return all(map(torch.equal, decode(first).values(), decode(second).values()))


def _moved(state: State, device: torch.device | str, *, copy: bool = False) -> State:
    return {name: tensor.detach().to(device, copy=copy) for name, tensor in state.items()}
