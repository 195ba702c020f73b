import tomllib

import pytest
import torch

from fedalign.config import dump_config, load_config
from fedalign.errors import InputError
from fedalign.training.optimizers import LocalOptimizer
from tests import toys
from tests.strategies.plain_loop import plain_federation

STEP_LR = {"client.schedule": "torch.optim.lr_scheduler:StepLR", "client.schedule_args": {"step_size": 2, "gamma": 0.5}}


def inverse(number, rounds, power=1):
    return number**-power


def linear(number, rounds):
    return 1 - number / rounds - 0.1


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"client.schedule": "cosine", "rounds": 3}, [0.05, 0.0375, 0.0125]),
        ({"client.schedule": "cosine", "client.warmup_rounds": 1}, [0.025, 0.05, 0.0375, 0.0125]),
        ({"client.lr_decay": 0.5, "client.warmup_rounds": 4, "rounds": 6}, [0.01, 0.02, 0.03, 0.04, 0.05, 0.025]),
        (STEP_LR, [0.05, 0.05, 0.025, 0.025]),
        ({"client.schedule": f"{__name__}:inverse", "client.schedule_args.power": 2, "rounds": 2}, [0.05, 0.0125]),
    ],
)
def test_clients_train_at_the_rates_worked_out_on_paper(tmp_path, settings, rates):
    result = toys.run(tmp_path, {"rounds": 4, "client.lr": 0.05}, settings)
    assert [line["lr"] for line in result.metrics] == pytest.approx(rates)
    expected = plain_federation(result.config, rate=lambda number: rates[number - 1])
    torch.testing.assert_close(toys.weights(result), dict(expected), rtol=1e-4, atol=2e-5)


def test_a_run_extends_unless_its_length_shaped_its_rates(tmp_path):
    toys.run(tmp_path / "a", STEP_LR)
    extended = toys.run(tmp_path / "a", STEP_LR, {"rounds": 5}, resume=True)
    toys.assert_same(extended, toys.run(tmp_path / "b", STEP_LR, {"rounds": 5}))
    toys.run(tmp_path / "c", {"client.schedule": "cosine"})
    with pytest.raises(InputError, match="spread over 3 rounds"):
        toys.run(tmp_path / "c", {"client.schedule": "cosine", "rounds": 5}, resume=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"client.schedule": "torch.optim.lr_scheduler:StepLR"}, "cannot make StepLR.*step_size"),
        ({"client.schedule": "torch.optim.lr_scheduler:ReduceLROnPlateau"}, "round 2, failed.*metrics"),
        ({"client.schedule": f"{__name__}:linear", "rounds": 2}, "gives the learning rate -"),
        ({"client.optimizer": "torch.optim:RMSprop", "client.optimizer_args.betas": 1}, "cannot make RMSprop.*betas"),
        ({"client.optimizer": "torch.optim:SGD", "client.optimizer_args.lr": 1}, "set client.lr"),
        ({"client.optimizer": "tests.toys:blobs"}, "client.optimizer: cannot make blobs"),
        ({"client.optimizer": "torch.optim:Adagrad", "client.momentum": 0.5}, "client.momentum = 0.5 would do nothing"),
        ({"client.optimizer": f"{__name__}:first_layer_fixed", "client.momentum": 0.9}, "optimizer_args.momentum"),
        ({"client.optimizer": f"{__name__}:Gentle"}, r"its own lr=1\.0.*set client.lr"),
    ],
)
def test_a_schedule_or_optimiser_that_cannot_work_is_refused_before_training(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        toys.run(tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"client.optimizer_args.nesterov": True}, "client.optimizer_args.nesterov does nothing"),
        ({"local.args.tau": 2}, "local.args.tau does nothing"),
    ],
)
def test_an_argument_that_nothing_takes_is_named(tmp_path, settings, message):
    with pytest.warns(UserWarning, match=message):
        toys.run(tmp_path, settings, {"rounds": 1})


class Assigning(torch.optim.Optimizer):
    """Plain SGD in the old style, which moves each weight to new memory."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data = weight.data - group["lr"] * weight.grad


def test_a_mask_holds_under_an_optimiser_that_moves_the_weights(tmp_path):
    plain = {"strategy.name": "fedpnu", "client.lr": 0.03, "client.momentum": 0, "client.weight_decay": 0}
    theirs = toys.run(tmp_path / "a", plain, {"client.optimizer": f"{__name__}:Assigning"})
    torch.testing.assert_close(toys.weights(theirs), toys.weights(toys.run(tmp_path / "b", plain)))


class PassesOn(torch.optim.SGD):
    def __init__(self, params, **options):
        super().__init__(params, **options)


class Gentle(torch.optim.Adadelta):
    pass


def first_layer_fixed(params, **options):
    return torch.optim.SGD([{"params": params[:2], "lr": 0.0}, {"params": params[2:]}], **options)


def test_a_subclass_gets_the_options_of_its_base(tmp_path):
    options = {"client.lr": 0.03, "client.momentum": 0.5, "client.weight_decay": 0.1}
    theirs = toys.run(tmp_path / "a", options, {"client.optimizer": f"{__name__}:PassesOn"})
    ours = toys.run(tmp_path / "b", options)
    torch.testing.assert_close(toys.weights(theirs), toys.weights(ours))


def test_a_group_keeps_its_own_multiple_of_the_rate(tmp_path):
    settings = {"client.optimizer": f"{__name__}:first_layer_fixed", "client.lr_decay": 0.5, "client.weight_decay": 0}
    first, last = (toys.weights(toys.run(tmp_path / str(n), settings, {"rounds": n})) for n in (1, 2))
    assert [name for name in first if torch.equal(first[name], last[name])] == ["fc1.bias", "fc1.weight"]


@pytest.mark.parametrize(
    ("optimizer", "lr", "decay"),
    [
        ("sgd", 0.03, 5e-4),
        ("adam", 1e-3, 0),
        ("adamw", 1e-3, 5e-4),
        ("torch.optim:Adam", 1e-3, 0),
        ("torch.optim:RMSprop", 1e-2, 0),
        ("torch.optim:Adadelta", 1, 0),
        ("never.imported:Optimizer", 1e-3, 0),
    ],
)
def test_the_default_rate_and_decay_follow_the_optimiser(optimizer, lr, decay):
    for first in ("sgd", "adam"):
        loaded = load_config(load_config({"client.optimizer": first}), {"seed": 1})
        config = load_config(loaded, {"client.optimizer": optimizer})
        saved = tomllib.loads(dump_config(config))["client"]
        assert (config.client.lr, config.client.weight_decay) == (saved["lr"], saved["weight_decay"]) == (lr, decay)
    stated = load_config(load_config({"client.lr": 0.03, "client.weight_decay": 5e-4}), {"client.optimizer": optimizer})
    assert (stated.client.lr, stated.client.weight_decay) == (0.03, 5e-4)


@pytest.mark.parametrize(("optimizer", "kind"), [("adam", "Adam"), ("torch.optim:RMSprop", "RMSprop")])
def test_with_no_settings_an_optimiser_steps_as_pytorchs_default_one(optimizer, kind):
    # The second entry has no gradient, as the embedding of an unseen word has none.
    ours, theirs = (torch.tensor([1.0, 0.05], requires_grad=True) for _ in range(2))
    settings = load_config({"client.optimizer": optimizer}).client
    local, plain = LocalOptimizer([ours], settings), getattr(torch.optim, kind)([theirs])
    local.clear()
    for gradient in (0.3, -0.1, 0.2):
        ours.grad, theirs.grad = (torch.tensor([gradient, 0.0]) for _ in range(2))
        with torch.no_grad():
            local.step(settings.lr)
        plain.step()
    torch.testing.assert_close(ours, theirs)
    assert ours[1] == 0.05
