"""A sampler, an update step and a protocol of one's own fit the round, each with its checks, metrics and state."""

from dataclasses import replace

import pytest
import torch

from fedalign.errors import InputError
from fedalign.strategies import FedAvg, Protocol, Sampler, UpdateStep
from tests import toys
from tests.strategies.test_decisions import using
from tests.strategies.test_masked import initial


class InTurn(Sampler):
    def sample(self, state, request):
        return [request.candidates[state.number % len(request.candidates)]]


class Scaling(UpdateStep):
    def __init__(self, factor):
        self.factor = factor

    def check_run(self, experiment, strategy, resets):
        if self.factor <= 0:
            raise InputError("the factor must be positive")

    def process(self, current, updates):
        for update in updates:
            self.memory["seen"] = {"count": self.memory.get("seen", {}).get("count", torch.tensor(0)) + 1}
            yield replace(update, change={name: self.factor * one for name, one in update.change.items()})

    def round_metrics(self, current, model):
        return {"seen": self.memory["seen"]["count"].item()}


class Delayed(Protocol):
    """Admits the first two clients, and applies the one update of each round a round late."""

    def admit(self, state, request):
        return replace(request, candidates=[0, 1])

    def deliver(self, current, updates):
        [update] = updates
        late = self.memory.get("waiting", {name: 0 * one for name, one in update.change.items()})
        self.memory["waiting"] = update.change
        yield replace(update, change=late)


class Assembled(FedAvg):
    def __init__(self, factor=1.0, delays=False, **options):
        options |= {"sampler": InTurn(), "update_steps": [*options["update_steps"], Scaling(factor)]}
        super().__init__(**options | ({"protocol": Delayed()} if delays else {}))


def test_the_parts_decide_who_trains_and_what_is_aggregated(tmp_path):
    result = toys.run(tmp_path, using(Assembled, factor=0.5), {"rounds": 1, "output.keep_clients": True})
    [(client, trained)], first = toys.client_weights(result).items(), initial()
    assert (client, result.metrics[0]["seen"]) == (1, 1)
    torch.testing.assert_close(toys.weights(result), {name: (first[name] + trained[name]) / 2 for name in first})


def test_a_protocols_waiting_updates_and_a_steps_count_survive_a_resume(tmp_path):
    settings = using(Assembled, delays=True) | {"output.keep_clients": True}
    one = toys.run(tmp_path / "parts", settings, {"rounds": 1})
    trained = toys.client_weights(one)[1]
    torch.testing.assert_close(toys.weights(one), dict(initial()), rtol=0, atol=0)
    torch.testing.assert_close(
        toys.weights(toys.run(tmp_path / "parts", settings, {"rounds": 2}, resume=True)), trained
    )
    resumed = toys.run(tmp_path / "parts", settings, resume=True)
    assert [line["seen"] for line in resumed.metrics] == [1, 2, 3]
    assert toys.client_weights(resumed).keys() == {1}
    toys.assert_same(resumed, toys.run(tmp_path / "whole", settings))


class Swallows(FedAvg):
    def __init__(self, **options):
        super().__init__(**options | {"update_steps": []})


class Twice(FedAvg):
    def __init__(self, **options):
        super().__init__(**options | {"update_steps": [Scaling(1), Scaling(2)]})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (using(Assembled, factor=0), "the factor must be positive"),
        (using(Swallows) | {"attack.name": "alie"}, "loses `update_steps`"),
        (using(Twice), "the storage_key 'Scaling'"),
    ],
)
def test_a_strategy_that_cannot_work_is_refused_before_any_folder_is_made(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        toys.run(tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()
