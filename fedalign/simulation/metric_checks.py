"""Refuse, before any training, metrics and a patience that cannot work in a run."""

import numpy as np
from torch import nn

from fedalign.config import Config
from fedalign.errors import InputError
from fedalign.fusion.scoring import evaluating, outputs_of
from fedalign.runs.experiment import Experiment
from fedalign.runs.metrics import METRICS
from fedalign.training import objective_of
from fedalign.training.metric_choices import check_metrics, check_positive_class, configured_metrics
from fedalign.training.metrics import Metrics

# The keys that lie beside a metric's in a line of metrics.jsonl.
_TAKEN = {"round", "examples", "clients", "barrier", "reset", "diagnostics", "alphas", "kind", "calibrated", "class"}
_TAKEN |= {"distance", "method", "sweeps", "seen", "unseen", "by_client", "status", "error", "format", "rounds"}
_TRIED_EXAMPLES = 4


def checked_metrics(experiment: Experiment, model: nn.Module) -> Metrics:
    """The metrics of `experiment`, after trying them on a few outputs of `model`."""
    config, federation = experiment.config, experiment.federation
    _check_patience(config, federation.size("validation", 0))
    classes = federation.class_names(0)
    metrics = configured_metrics(config, experiment.data, model, classes)
    if not metrics.chosen:
        return metrics
    if taken := metrics.chosen.keys() & (_TAKEN | METRICS.keys()):
        raise InputError(f"eval.metrics: a run logs {min(taken)!r} itself; give the metric another name")
    [sample] = federation.batches("train", 0, _TRIED_EXAMPLES, stop=_TRIED_EXAMPLES)
    with evaluating(model):
        [outputs] = outputs_of(model, [sample], metrics)
    check_metrics(metrics, objective_of(model), outputs, max(federation.size(one, 0) for one in ("test", "validation")))
    if config.data.has_classes and not experiment.data.predicts_tokens:
        check_positive_class(config, classes, np.bincount(federation.examples("train", 0).labels, minlength=2).tolist())
    return metrics


def _check_patience(config: Config, validation_size: int) -> None:
    if config.eval.patience is None:
        return
    if not validation_size:
        raise InputError("eval.patience goes by the validation score, never by the test set; set data.validation")
    if not config.eval.every:
        raise InputError("eval.patience counts scorings, and eval.every = 0 scores only the last round")
    if config.stream.name != "none":
        raise InputError("eval.patience cannot compare the scores of different tasks; leave it out, or stream.name")
    if config.privacy.hides_clients:
        raise InputError(
            "eval.patience would stop by the clients' validation examples, which ε does not cover; on public data, "
            "set privacy.public_data = true"
        )
