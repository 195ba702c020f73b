"""The Nesterov server, and DiLoCo as it is written with two of PyTorch's optimisers."""

import copy

import torch
from torch.nn.functional import cross_entropy

from fedalign.runs.experiment import Experiment
from tests import toys
from tests.methods.test_kept_optimizer import ADAMW, KEEP, client_batches


def test_diloco_against_a_plain_loop(tmp_path):
    result = toys.run(tmp_path, KEEP, ADAMW, {"strategy.aggregator": "nesterov", "partition.name": "iid"})
    experiment = Experiment(result.config)
    server = experiment.seeded_model()
    workers = [copy.deepcopy(server) for _ in range(4)]
    inner = [torch.optim.AdamW(worker.parameters(), lr=0.01, weight_decay=0.1) for worker in workers]
    outer = torch.optim.SGD(server.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    for number in (1, 2, 3):
        for client, (worker, optimizer) in enumerate(zip(workers, inner, strict=True)):
            worker.load_state_dict(server.state_dict())
            for inputs, labels in client_batches(experiment, number, client):
                optimizer.zero_grad()
                cross_entropy(worker(inputs), labels).backward()
                optimizer.step()
        for name, weight in server.named_parameters():
            weight.grad = (weight - torch.stack([worker.get_parameter(name) for worker in workers]).mean(0)).detach()
        outer.step()
    torch.testing.assert_close(toys.weights(result), dict(server.state_dict()), rtol=1e-4, atol=2e-5)


def test_rate_one_with_no_momentum_is_fedavg(tmp_path):
    neutral = {"strategy.aggregator": "nesterov", "strategy.server_lr": 1, "strategy.server_momentum": 0}
    toys.assert_same(toys.run(tmp_path / "nesterov", neutral), toys.run(tmp_path / "fedavg"))
