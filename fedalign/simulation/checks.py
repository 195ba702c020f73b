"""Refuse, before any training, a run whose settings do not fit together or do not fit in memory."""

import torch
from torch import Tensor, nn

from fedalign.config import Config
from fedalign.config.model import BUILT_IN_MODELS
from fedalign.errors import InputError
from fedalign.fusion.calibration import check_barrier_splits
from fedalign.models.backbone import Backbone
from fedalign.models.head import LAYERS
from fedalign.runs.experiment import Experiment, trainable
from fedalign.simulation.model_checks import check_images, check_model
from fedalign.strategies.fedavg import cohort_size
from fedalign.training.hardware import resolve_device, worker_count
from fedalign.training.needs import declared_needs, parts_of
from fedalign.training.optimizers import build_optimizer
from fedalign.training.schedules import Schedule
from fedalign.util.cgroups import memory_bytes
from fedalign.util.imports import require

# A worker holds weights, gradients, momentum, masks and messages; the server, sums and waiting replies.
_COPIES_PER_WORKER, _SERVER_COPIES = 8, 10
# The logits, their log-softmax, and a gradient.
_COPIES_OF_LOGITS = 3


def check_size(experiment: Experiment) -> None:
    """Refuse a built-in model that would not fit in memory, judging by its shapes before its weights are made."""
    if experiment.config.model.name in BUILT_IN_MODELS:
        if experiment.config.model.lora_rank:
            require("peft", "model.lora_rank")
            # Imported outside the block below, or the tensors that peft makes on import would have no values.
            import peft  # noqa: F401
        with torch.device("meta"):
            _check_memory(experiment, experiment.make_model())


def check_experiment(experiment: Experiment, model: nn.Module) -> None:
    """Raise InputError if `experiment` cannot be run with `model`."""
    config, federation = experiment.config, experiment.federation
    federation.check_rounds(config.rounds)
    _check_memory(experiment, model)
    if not trainable(model):
        raise InputError(f"model {config.model.name!r} has no parameter that requires a gradient")
    for name, tensor in model.state_dict().items():
        if not isinstance(tensor, Tensor) or tensor.is_complex() or "bfloat" in str(tensor.dtype):
            raise InputError(f"model {config.model.name!r}: Flower cannot carry {name}; keep the state in float32")
    cohort = cohort_size(len(federation.client_sizes(0)), config.strategy.fraction)
    if (config.strategy.min_replies or 1) > cohort and config.strategy.name != "centralised":
        raise InputError(f"strategy.min_replies is {config.strategy.min_replies}, but a round has {cohort} clients")
    if config.barrier.every:
        check_barrier_splits(config, lambda split: federation.size(split, 0))
    _check_training(config, model)
    check_images(experiment)
    check_model(experiment, model)
    is_masked = config.strategy.name in ("fedpfn", "fedpnu")
    if config.client.independent_init and is_masked and config.rounds > 1 and config.protocol.name == "sync":
        raise InputError("client.independent_init under a mask is a one-round study; set rounds = 1, or use fedavg")
    for board in ("tensorboard", "wandb"):
        if getattr(config.output, board):
            require(board, f"output.{board}")
    if config.barrier.every and config.barrier.align != "none":
        from fedalign.neurons import trace

        trace(model, experiment.example_inputs())


def _check_training(config: Config, model: nn.Module) -> None:
    client = config.client
    if ":" in client.optimizer:
        build_optimizer(trainable(model).values(), client)
    # A PyTorch scheduler is first stepped for its second round.
    Schedule(client, config.rounds)(min(config.rounds, client.warmup_rounds + 2))


def _check_memory(experiment: Experiment, model: nn.Module) -> None:
    config = experiment.config
    clients = len(experiment.federation.client_sizes(0))
    cohort = cohort_size(clients, config.strategy.fraction)
    # Under Flower's runtimes only the clients need have the config's device.
    device = resolve_device("cpu" if config.engine.device == "cpu" else "auto")
    lanes = min(cohort, config.engine.lanes) if config.engine.lanes != "auto" and device.type == "cpu" else 1
    copies = _SERVER_COPIES + _COPIES_PER_WORKER * max(1, worker_count(config, device)) * lanes
    frozen = sum(tensor.nbytes for tensor in Backbone(config, model).tensors.values())
    size = sum(weight.nbytes for weight in model.parameters())
    size = max(size - frozen, sum(weight.nbytes for weight in trainable(model).values()))
    stateful = len(config.methods.keys() & {"scaffold", "feddyn", "moon", "ditto", "fedrep"}) + bool(
        config.strategy.kept_local
    )
    stateful += config.upload.name == "top-k"
    stateful += {"sync": 0, "gossip": 2}.get(config.protocol.name, 1)
    if config.client.keep_optimizer:
        stateful += 1 if config.client.optimizer == "sgd" else 3
    # Once in memory, and twice more while a checkpoint is written.
    copies += 3 * stateful * min(clients, cohort * config.rounds, int(config.engine.state_mb * 1e6 / max(1, size)))
    needs_all_replies = any(needs.all_replies for needs in map(declared_needs, parts_of(config)) if needs)
    if needs_all_replies and config.protocol.name != "gossip":
        # Each reply, and two more forms of it: its delta, or permuted copies.
        copies += 3 * cohort
    if config.barrier.every:
        copies += min(cohort, 2 * config.barrier.pairs + config.barrier.to_global)
    needed = copies * size + (1 + worker_count(config, device)) * frozen
    if config.strategy.aggregator in ("regmean", "matched-regmean"):
        _check_moments(model, memory_bytes() - needed, cohort)
    if experiment.data.predicts_tokens and device.type == "cpu":
        _check_logits(experiment, memory_bytes() - needed, min(cohort, max(1, worker_count(config, device)) * lanes))
    if needed > memory_bytes():
        raise InputError(
            f"this run needs about {needed / 1e9:,.0f} GB of memory, for {copies:,} copies of a "
            f"{size / 1e6:,.0f} MB model, and it may use {memory_bytes() / 1e9:.0f} GB; "
            "use a smaller model, fewer engine.workers, or a lower engine.state_mb"
        )


def _check_moments(model: nn.Module, room: float, cohort: int) -> None:
    """Refuse RegMean if its moments, which grow with the square of a layer's inputs, need over `room` bytes."""
    layers = [one for one in model.modules() if isinstance(one, LAYERS) and one.weight.requires_grad]
    sizes = [4 * getattr(one, "groups", 1) * one.weight[0].numel() ** 2 for one in layers]
    # The server's sum in float64, every reply's triangle, and the work of solving the largest layer.
    needed = (4 + cohort / 2) * sum(sizes) + 8 * max(sizes, default=0)
    if 0 < room < needed:
        raise InputError(
            f"RegMean's moments need about {needed / 1e9:,.1f} GB of memory, and {room / 1e9:.1f} GB is left; "
            "use a model whose layers have fewer inputs"
        )


def _check_logits(experiment: Experiment, room: float, at_once: int) -> None:
    """Refuse a vocabulary for which the logits of `at_once` batches need over `room` bytes."""
    federation, positions = experiment.federation, experiment.data.batcher.positions
    batch = min(experiment.config.client.batch_size, int(federation.client_sizes(0).max()))
    needed = _COPIES_OF_LOGITS * 4 * batch * positions * federation.num_classes * at_once
    if 0 < room < needed:
        raise InputError(
            f"the logits of {batch:,} sequences of {positions:,} tokens need about {needed / 1e9:,.1f} GB of memory, "
            f"and {room / 1e9:.1f} GB is left; lower client.batch_size, data.context or engine.workers"
        )
