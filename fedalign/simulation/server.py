"""The server's work in each round: have the strategy train (`strategies/round.py`), score the model, and reset it."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from flwr.app import ArrayRecord, Message, MessageType

from fedalign.clients import messages
from fedalign.clients.messages import State, decode, encode, retied
from fedalign.clients.scoring import Measurement
from fedalign.errors import DivergedError, InputError
from fedalign.fusion import has_batchnorm
from fedalign.models.backbone import weights_fingerprint
from fedalign.runs.checkpoint import Checkpoint
from fedalign.runs.experiment import Experiment
from fedalign.runs.summary import closing_length
from fedalign.seeding import seeded_globals
from fedalign.simulation.checks import check_experiment, check_size
from fedalign.simulation.exchange import ClientHardware, Exchange
from fedalign.simulation.metric_checks import checked_metrics
from fedalign.simulation.scoring import Scoring
from fedalign.strategies.assembly import build_strategy
from fedalign.strategies.barriers import FusionEvaluator
from fedalign.strategies.driver import evaluate_round, train_round
from fedalign.strategies.lora import never_trained
from fedalign.strategies.parts import RoundPart
from fedalign.strategies.personal import own_tensors
from fedalign.strategies.updates import Round, Update
from fedalign.training.schedules import Schedule
from fedalign.util.imports import client_mods

if TYPE_CHECKING:
    from fedalign.resets import Resets


class Server:
    """Holds everything that a run's next round depends on. Its constructor also checks the experiment.

    With `resumes`, the first round is already played, so the checks that concern only that round are skipped.
    """

    def __init__(self, experiment: Experiment, *, resumes: bool = False) -> None:
        self.experiment, self.config = experiment, experiment.config
        check_size(experiment)
        model = experiment.seeded_model()
        check_experiment(experiment, model)
        self.metrics = checked_metrics(experiment, model)
        client_mods(self.config.client.mods, self.config.client.mod_args)
        if not resumes:
            _check_independent_starts(experiment)
        self.parameter_count = sum(weight.numel() for weight in model.parameters())
        self.backbone = experiment.backbone(model)
        if self.backbone.tensors:
            experiment.entries["backbone"] = self.backbone.digest
        self._batchnorm = has_batchnorm(model)
        self.strategy = build_strategy(experiment, model, self.backbone.tensors)
        self.schedule = Schedule(self.config.client, self.config.rounds)
        self.client_hardware = ClientHardware(
            self.config, is_recorded=not self.strategy.round_parts.withhold("hardware")
        )
        self.average = None if self.config.eval.ema is None else MovingAverage(self.config.eval.ema)
        # A part that edits tensors in place must get records that hold copies.
        needs = self.strategy.needs, self.strategy.aggregator.needs
        self._keeps_tensors = not any(need.cpu or need.edits_model for need in needs) and not any(
            half.method.needs.cpu for half in self.strategy.local_methods
        )
        self._pack: Callable[[State], ArrayRecord] = encode
        self._device = torch.device("cpu")
        self._initial: ArrayRecord
        self._start_from(self._retied(experiment.initial_state(model, self.backbone)))
        for part in self.strategy.round_parts:
            part.check_run(experiment, self.strategy, self._resets)
        self.finished_rounds = 0
        self._arrays = self._scored = self._initial
        self._unmeasured: FusionEvaluator | None = None

    @property
    def model(self) -> State:
        """The global model that the last round's metrics describe, from before any reset."""
        return self.backbone.whole(decode(self._scored))

    def judged_model(self) -> State:
        """A copy of the weights whose validation score judges the last round, without any backbone."""
        return _moved(self.average.state if self.average else decode(self._scored), self._device, copy=True)

    def checkpoint(self) -> Checkpoint:
        """Return everything that a resume needs."""
        parts = {"model": decode(self._arrays), "initial": decode(self._initial)}
        for owner, part in self._stateful().items():
            parts |= {f"{owner}/{key}": tensors for key, tensors in part.memory.checkpoint().items()}
        parts |= {"ema": self.average.state} if self.average else {}
        if self.backbone.tensors:
            parts["backbone"] = {"digest": torch.tensor(list(self.backbone.digest.encode()), dtype=torch.uint8)}
        return Checkpoint(self.finished_rounds, parts | {"resets": self._resets.state_dict() if self._resets else {}})

    def checkpoint_written(self) -> None:
        """Let the parts remove the files that only the previous checkpoint needed."""
        for part in self._stateful().values():
            part.memory.checkpoint_written()

    def check_resume(self, folder: Path, last: dict[str, Any]) -> None:
        """Let the strategy's parts refuse to carry on the run in `folder`, whose latest line of metrics is `last`."""
        for part in self.strategy.round_parts:
            part.check_resume(folder, last)

    def start(self, folder: Path, checkpoint: Checkpoint | None) -> None:
        """Keep the clients' state in `folder` once it is large, and carry on from `checkpoint` if there is one."""
        for owner, part in self._stateful().items():
            part.memory.spill_to(folder / owner, self.config.engine.state_mb * 1e6)
            if checkpoint is None:
                part.memory.restore({})
        if checkpoint:
            self._restore(checkpoint)

    def _restore(self, checkpoint: Checkpoint) -> None:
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

    def play_round(
        self, exchange: Exchange, on_update: Callable[[Update], None], may_end: bool = False
    ) -> dict[str, Any]:
        """Run the next round, and return its line of metrics. With `may_end`, `end_early` can measure its barrier."""
        self._move_to_clients_device(exchange)
        # A user's strategy, mask or server hook may draw from the global generators.
        with seeded_globals(self.config.seed, "server", self.finished_rounds + 1, device=self._device):
            return self._play(exchange, on_update, may_end)

    def end_early(self, exchange: Exchange, line: dict[str, Any]) -> dict[str, Any]:
        """`line`, of the round just played, with what is measured only in a run's last round."""
        withhold, federation = self.strategy.round_parts.withhold, self.experiment.federation
        has_tables = self.config.eval.clients or self.config.is_personalised or federation.unseen_clients(0)[0]
        # A reset has changed the clients' own layers since, and those cannot be scored with the earlier model.
        is_gone = self.config.is_personalised and "reset" in line
        found = {}
        if (has_tables or not line.keys() & {"loss", "validation_loss"}) and not (withhold("loss") or is_gone):
            found = self._score(exchange, line["round"], self._scored, is_last=True)
        if self._unmeasured:
            found["barrier"] = self._unmeasured.measure(exchange, self._scored, batchnorm=self._batchnorm)
        return line | {key: value for key, value in found.items() if not withhold(key)}

    def _play(self, exchange: Exchange, on_update: Callable[[Update], None], may_end: bool) -> dict[str, Any]:
        began, number, self._unmeasured = time.perf_counter(), self.finished_rounds + 1, None
        config, federation, withhold = self.config, self.experiment.federation, self.strategy.round_parts.withhold
        task, ends_task, is_last = federation.task_of(number), federation.ends_task(number), number == config.rounds
        is_barrier_due = is_last or _due(number, config.barrier.every)
        has_barrier = config.barrier.every > 0 and (is_barrier_due or may_end) and not withhold("barrier")
        line, activations, evaluator = self._train(exchange, number, on_update, has_barrier)
        if config.stream.name != "none":
            line |= {"task": task, "task_end": ends_task}
        if self.average:
            self.average.add(decode(self._arrays), number)
        if (is_last or ends_task or self._is_scoring_due(number)) and not withhold("loss"):
            scores = self._score(exchange, number, self._arrays, is_last=is_last)
            if taken := scores.keys() & line.keys():
                raise InputError(f"eval.metrics: the run logs {min(taken)!r} itself; give the metric another name")
            line |= scores
        if evaluator and line["clients"]:
            if is_barrier_due:
                line["barrier"] = evaluator.measure(exchange, self._arrays, batchnorm=self._batchnorm)
            else:
                self._unmeasured = evaluator
        if _due(number, config.diagnostics.every):
            [line["diagnostics"]] = exchange.measure([Measurement({"kind": "diagnose", "task": task}, self._arrays)])
        self._scored = self._arrays
        line |= self._reset(exchange, number, activations, line.get("loss"))
        self.finished_rounds = number
        line = {"round": number, "seconds": round(time.perf_counter() - began, 4), **line}
        return {key: value for key, value in line.items() if not withhold(key)}

    def _train(
        self, exchange: Exchange, number: int, on_update: Callable[[Update], None], has_barrier: bool
    ) -> tuple[dict[str, Any], State, FusionEvaluator | None]:
        """Have the strategy play round `number`. Returns its line, and what a reset and a barrier need of it."""
        strategy, federation, entries = self.strategy, self.experiment.federation, self.experiment.entries
        task, activations, evaluator = federation.task_of(number), State(), None

        def count_activations(update: Update) -> None:
            for key, sums in update.extras.get(messages.ACTIVATIONS, {}).items():
                activations[key] = activations.get(key, 0) + sums.double()

        def on_start(current: Round) -> None:
            nonlocal evaluator
            if number == 1:
                # The run's first weights are those that the strategy prepared.
                self._start_from(current.start)
            current.listeners += [count_activations, on_update]
            if has_barrier and current.cohort:
                evaluator = FusionEvaluator(self.config, current, task)
                current.listeners.append(evaluator.add)

        def send(tasks: Iterable[Message]) -> Iterator[Message]:
            return self.client_hardware.watch(exchange.send(self._with_initial(tasks), self.config.strategy.timeout))

        strategy.nodes, strategy.client_sizes = exchange.nodes, federation.client_sizes(task).tolist()
        counted = bool(self._resets and self._resets.needs_activations(number, federation.ends_task(number)))
        asked = {**entries, "lr": self.schedule(number), "score": has_barrier, "count-activations": counted}
        model, line = train_round(strategy, number, self._arrays, asked, exchange.grid, send, on_start)
        self._arrays = self._packed(model)
        line |= evaluate_round(strategy, number, self._arrays, entries, exchange.grid, send)
        return line, activations, evaluator

    def _is_scoring_due(self, number: int) -> bool:
        config = self.config
        if config.eval.for_tuning and not config.eval.patience:
            return config.stream.name == "none" and number > config.rounds - closing_length(config.rounds)
        return _due(number, config.eval.every)

    def _score(self, exchange: Exchange, number: int, arrays: ArrayRecord, *, is_last: bool) -> dict[str, Any]:
        line = self._scoring(exchange, number, arrays).line(is_last=is_last)
        # With a validation split the test set decides nothing, so that it cannot steer tuning.
        split, key = ("validation", "validation_loss") if "validation_loss" in line else ("test", "loss")
        if not math.isfinite(line[key]):
            raise DivergedError(f"the {split} loss is not finite in round {number}; try a lower client.lr")
        if self.average:
            scores = self._scoring(exchange, number, self._pack(self.average.state)).line(is_last=is_last)
            line |= {f"ema_{key}": value for key, value in scores.items()}
        return line

    def _scoring(self, exchange: Exchange, number: int, arrays: ArrayRecord) -> Scoring:
        protocol, latest = self.strategy.protocol, (State(), arrays)

        def kept(client: int) -> ArrayRecord:
            return self._pack(own_tensors(self.strategy.round_parts, client))

        def node_model(client: int) -> ArrayRecord:
            nonlocal latest
            if (model := protocol.model_of(client)) is not latest[0]:
                latest = model, self._packed(model)
            return latest[1]

        own = kept if self.config.is_personalised else None, node_model if protocol.has_own_models else None
        return Scoring(exchange, self.experiment, number, arrays, *own)

    def _stateful(self) -> dict[str, RoundPart]:
        return {part.storage_key: part for part in self.strategy.round_parts}

    def _move_to_clients_device(self, exchange: Exchange) -> None:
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
        self._fixed = self.strategy.fixed_entries(initial) | never_trained(self.strategy.local_methods, initial)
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

    def _with_initial(self, tasks: Iterable[Message]) -> Iterator[Message]:
        needed = any(half.method.needs_initial_weights for half in self.strategy.local_methods)
        for task in tasks:
            if needed and task.metadata.message_type == MessageType.TRAIN:
                task.content[messages.INITIAL] = self._initial
            yield task

    def _reset(self, exchange: Exchange, number: int, activations: State, loss: float | None) -> dict[str, Any]:
        if self._resets is None:
            return {}
        federation = self.experiment.federation
        state, activations = _moved(decode(self._arrays), "cpu", copy=True), _moved(activations, "cpu")
        state, kept, ends_task = self.backbone.whole(state), self.strategy.kept, federation.ends_task(number)
        # Under independent sampling, a round without clients must go on as any other does.
        trained = self.strategy.round.accepted > 0 or self.strategy.sampler.is_independent
        outcome = self._resets.apply(
            number,
            state,
            activations or None,
            ends_task=ends_task,
            protected=self._fixed or None,
            tracked=kept.names,
            trained=trained,
        )
        if outcome is None:
            return {}
        cleared = _moved(outcome.cleared, self._device)
        for part in (self.strategy.protocol, self.strategy.aggregator, *self.strategy.local_methods):
            part.forget(cleared)
        kept.follow_reset(state, outcome.state, outcome.retained)
        # A copy, since a reset of the user's may keep these tensors.
        self._arrays = self._pack(self._retied(_moved(self.backbone.without(outcome.state), self._device, copy=True)))
        reset: dict[str, Any] = {"details": outcome.details}
        if loss is not None and _same(self._arrays, self._scored):
            reset["loss_jump"] = 0.0
        elif loss is not None:
            reset["loss_jump"] = self._scoring(exchange, number, self._arrays).loss() - loss
        return {"units_reset": outcome.units_reset, "reset": reset}

    def _retied(self, state: State) -> State:
        return retied(state, self.strategy.client_setup.tied)


class MovingAverage:
    """The mean of the rounds' models so far, in which a model that is k rounds old has the weight `decay`ᵏ.

    It is scored and saved, and training never sees it. The initial weights are no part of it.
    Integer buffers are the latest model's.
    """

    def __init__(self, decay: float) -> None:
        self._decay = decay
        self.state: State = {}

    def add(self, model: State, server_round: int) -> None:
        """Take in the `model` of `server_round`, which counts from 1."""
        share, state = (1 - self._decay) / (1 - self._decay**server_round), {}
        for name, latest in model.items():
            before = self.state.get(name, latest).to(latest.device)
            # A constant buffer may hold −inf, which no difference survives.
            mixed = (
                torch.where(before == latest, latest, before.lerp(latest, share))
                if latest.is_floating_point()
                else latest
            )
            state[name] = mixed.clone()
        self.state = state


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
    raise InputError(
        "client.independent_init has each client draw its own first weights, but the model has the same weights under "
        "every seed, as when they are all loaded, or its factory returns one module or sets a seed of its own"
    )


def _due(number: int, every: int) -> bool:
    return every > 0 and number % every == 0


def _same(first: ArrayRecord, second: ArrayRecord) -> bool:
    return all(map(torch.equal, decode(first).values(), decode(second).values()))


def _moved(state: State, device: torch.device | str, *, copy: bool = False) -> State:
    return {name: tensor.detach().to(device, copy=copy) for name, tensor in state.items()}
