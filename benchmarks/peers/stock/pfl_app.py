"""FedAvg in Apple's pfl."""

import functools
import os
import time

import numpy as np
import torch
from pfl.aggregate.base import get_num_datapoints_weight_name
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.common_types import Population
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from .task import Job, initial_model, make_optimizer, shuffled_share, training_set, write_result


class WithLoss(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(self.network(images), labels)

    def metrics(self, images: Tensor, labels: Tensor) -> dict[str, Weighted]:
        """pfl always evaluates in its first round. The workloads have no evaluation, so this only counts."""
        return {"examples": Weighted.from_unweighted(len(labels))}


class Clock(TrainingProcessCallback):
    def __init__(self) -> None:
        self.marks: list[float] = []
        self.examples: list[int] = []

    def on_train_begin(self, *, model: PyTorchModel) -> Metrics:
        self.marks.append(time.time())
        return Metrics()

    def after_central_iteration(
        self, aggregate_metrics: Metrics, model: PyTorchModel, *, central_iteration: int
    ) -> tuple[bool, Metrics]:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.marks.append(time.time())
        self.examples.append(round(aggregate_metrics[get_num_datapoints_weight_name(Population.TRAIN)].weighted_value))
        return False, Metrics()


def main(job: Job) -> None:
    np.random.seed(0)  # Every process must draw the same cohorts.
    images, labels = training_set(job.data_file, job.device)
    clock = Clock()

    def client_data(client: int) -> Dataset:
        share = shuffled_share(job, client, warm_up=not clock.examples)
        return Dataset((images[share], labels[share]), user_id=str(client))

    # pfl's "random" sampler draws with replacement, and so could train one client twice in a round.
    clients = FederatedDataset(client_data, get_user_sampler("minimize_reuse", range(job.clients)))
    module = WithLoss(initial_model(job))
    rounds = 1 + job.timed_rounds
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, evaluation_frequency=rounds, train_cohort_size=job.per_round, val_cohort_size=None),
        SimulatedBackend(clients, val_data=None, postprocessors=[WeightByDatapoints()]),
        PyTorchModel(module, functools.partial(make_optimizer, job=job), torch.optim.SGD(module.parameters(), lr=1.0)),
        NNTrainHyperParams(local_batch_size=job.batch_size, local_num_epochs=1, local_learning_rate=job.lr),
        callbacks=[clock],
        send_metrics_to_platform=False,
    )
    if os.environ.get("PFL_WORKER_RANK", "0") == "0":
        write_result(job, module.network.state_dict(), clock.marks, clock.examples)
