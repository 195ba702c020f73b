"""The test scores of a model that ignores its input, which a trained model should beat."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedalign.fusion.scoring import score_logits
from fedalign.runs.experiment import Experiment
from fedalign.training.metrics import Metrics
from fedalign.training.objectives import MultiLabel, Objective

_BATCH_SIZE = 256
# Masks are read through batches, so their classes are counted on a sample.
_SAMPLE = 1_000


def guessing_scores(experiment: Experiment, metrics: Metrics) -> dict[str, Any] | None:
    """The scores of always predicting the classes' shares in the training set, and so its commonest class.

    Where clients are scored, `client_accuracy` is the mean over clients that each guess their own commonest class.
    None where there are no classes, or they change from task to task, or the clients' data is private.
    """
    config, data, federation = experiment.config, experiment.data, experiment.federation
    if data.is_regression or data.predicts_tokens or config.stream.name != "none" or config.privacy.hides_clients:
        return None
    is_multi_label = config.data.task == "multi-label"
    if is_multi_label:
        logits = torch.cat(list(_targets(experiment, "train"))).mean(0).logit(eps=1e-7)
    else:
        counts = sum(one.bincount(minlength=federation.num_classes) for one in _targets(experiment, "train"))
        logits = torch.as_tensor(counts).log()
    batches = ((logits.expand(len(targets), -1), targets) for targets in _targets(experiment, "test"))
    found: dict[str, Any] = {"class": None if is_multi_label else data.classes[int(logits.argmax())]}
    found |= score_logits(MultiLabel() if is_multi_label else Objective(), batches, metrics).figures
    if config.data.has_classes and (config.eval.clients or config.is_personalised):
        guesses = federation.class_counts(0).argmax(1)
        clients = np.flatnonzero(federation.held_out_sizes("test", 0)).tolist()
        shares = [(federation.client_test_examples(client, 0).labels == guesses[client]).mean() for client in clients]
        found |= {"client_accuracy": fmean(shares)} if shares else {}
    return found


def _targets(experiment: Experiment, split: str) -> Iterator[Tensor]:
    """The targets of `split` that count, a batch at a time, with a row for each example or pixel."""
    data = experiment.data
    if experiment.config.data.has_classes:
        yield from torch.tensor(data.examples(split).labels).split(16 * _BATCH_SIZE)
        return
    for _, labels in data.batches(split, data.at_most(_BATCH_SIZE), limit=_SAMPLE if split == "train" else None):
        yield labels if labels.is_floating_point() else labels[labels >= 0]
