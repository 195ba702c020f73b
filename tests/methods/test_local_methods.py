import copy
import inspect

import pytest
import torch
from torch.nn.functional import cross_entropy

from fedalign import methods
from fedalign.errors import InputError, RunError
from fedalign.methods import LocalMethod, Outputs
from fedalign.methods.assembly import configured_methods
from fedalign.runs.checkpoint import read_checkpoint
from tests import toys
from tests.methods.examples import paths
from tests.strategies.plain_loop import plain_federation

NORMED = {"model.norm": "batch", "client.batch_size": 64, "client.epochs": 3}


def shifted(model, server, inputs, labels, counts, free):
    cross_entropy(model(inputs) + 2 * (counts + 1).log(), labels).backward()


def distilled(model, server, inputs, labels, counts, free):
    logits, teacher = model(inputs), copy.deepcopy(server).eval()(inputs).detach().softmax(1)
    divergence = (teacher * (teacher.log() - logits.log_softmax(1))).sum(1).mean()
    (cross_entropy(logits, labels) + divergence).backward()


def sharpness_aware(model, server, inputs, labels, counts, free):
    first = torch.autograd.grad(cross_entropy(model(inputs), labels), list(model.parameters()))
    norm, moved = torch.cat([gradient.flatten() for gradient in first]).norm(), copy.deepcopy(model)
    for weight, gradient in zip(moved.parameters(), first, strict=True):
        weight.data += 0.1 * gradient / norm
    second = torch.autograd.grad(cross_entropy(moved(inputs), labels), list(moved.parameters()))
    for weight, gradient in zip(model.parameters(), second, strict=True):
        weight.grad = gradient


@pytest.mark.parametrize(
    ("settings", "backward"),
    [
        (paths("Shift") | {"local.args.tau": 2, "partition.name": "dirichlet"}, shifted),
        (paths("Shift", then=["scaffold"]) | {"local.args.tau": 2, "strategy.name": "fedpnu"}, shifted),
        (paths("Distil") | NORMED, distilled),
        (paths("Sharpness") | NORMED | {"strategy.name": "fedprox", "local.fedprox.mu": 0.5}, sharpness_aware),
    ],
)
def test_a_users_method_equals_a_plain_loop(tmp_path, settings, backward):
    result = toys.run(tmp_path, settings)
    torch.testing.assert_close(
        toys.weights(result), dict(plain_federation(result.config, backward)), rtol=1e-4, atol=2e-5
    )
    with pytest.raises(AssertionError):
        torch.testing.assert_close(toys.weights(result), dict(plain_federation(result.config)), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "arguments", "built_in"),
    [
        ("FedProx", {"mu": 0.3}, {"local.name": "fedprox", "local.fedprox.mu": 0.3}),
        ("Scaffold", {}, {"local.name": "scaffold"}),
        ("FedDyn", {"alpha": 0.2}, {"local.name": "feddyn", "local.feddyn.alpha": 0.2}),
        ("L2Init", {"layers": "fc1"}, {"local.name": "l2-init", "local.l2_init.layers": "fc1"}),
    ],
)
def test_a_built_in_method_has_no_privilege(tmp_path, monkeypatch, name, arguments, built_in):
    """Its source, copied into a user's file, gives the same bytes."""
    (tmp_path / f"own_{name}.py").write_text(inspect.getsource(inspect.getmodule(getattr(methods, name))))
    monkeypatch.syspath_prepend(tmp_path)
    common = {"strategy.name": "fedpnu", "strategy.fraction": 0.5, "reset.name": "head"}
    own = toys.run(tmp_path / "own", common, {"local.name": f"own_{name}:{name}", "local.args": arguments})
    toys.assert_same(own, toys.run(tmp_path / "ours", common, built_in))


def test_state_on_both_sides_is_checkpointed_and_cleared_by_a_reset(tmp_path):
    settings = (
        toys.DEMANDING
        | paths("Shift", "Remembering", then=["scaffold"])
        | {"reset.name": "head", "strategy.fraction": 0.5}
    )
    first = toys.run(tmp_path / "resumed", settings, {"rounds": 2})
    parts = read_checkpoint(first.path / "checkpoint.safetensors").under("local.1")
    assert len(parts) > 2
    assert all(state["0.weight"].any() and not state["8.weight"].any() for state in parts.values())
    sizes = [sum(row) for row in first.partition()["counts"]]
    assert 4 * min(sizes) <= parts["server"]["seen"] <= 4 * max(sizes)
    resumed = toys.run(tmp_path / "resumed", settings, {"rounds": 4, "engine.workers": 2}, resume=True)
    toys.assert_same(resumed, toys.run(tmp_path / "whole", settings, {"rounds": 4}))


class Doubling(LocalMethod):
    def loss(self, step, loss):
        return 2 * loss


class Squaring(LocalMethod):
    def loss(self, step, loss):
        return loss**2


class Hooking(LocalMethod):
    """Works only through a hook on the model, which written-out gradients would bypass."""

    def begin(self, client):
        self.hook = client.model.head.register_forward_hook(lambda layer, inputs, output: 0 * output)

    def end(self, client):
        self.hook.remove()


def test_methods_apply_in_the_order_listed(tmp_path):
    result = toys.run(tmp_path, {"local.name": [f"{__name__}:Doubling", f"{__name__}:Squaring"], "client.lr": 0.003})

    def backward(model, server, inputs, labels, counts, free):
        ((2 * cross_entropy(model(inputs), labels)) ** 2).backward()

    torch.testing.assert_close(toys.weights(result), dict(plain_federation(result.config, backward)))


def test_a_hook_on_the_built_in_mlp_is_not_bypassed(tmp_path):
    result = toys.run(tmp_path, {"local.name": f"{__name__}:Hooking", "client.weight_decay": 0})
    assert [line["update_norm"] for line in result.metrics] == [0, 0, 0]


class Reordering(LocalMethod):
    def gradients(self, step):
        for name, gradient in step.gradients.items():
            step.weights[name].grad = gradient.contiguous()


def test_a_gradient_in_another_layout_is_read_rightly(tmp_path):
    conv = {"model.name": "resnet20", "model.width": 16, "model.depth": 1, "rounds": 1, "client.steps": 1}
    toys.assert_same(
        toys.run(tmp_path / "a", conv, {"local.name": f"{__name__}:Reordering"}), toys.run(tmp_path / "b", conv)
    )


class Careless(LocalMethod):
    def __init__(self, fault):
        self.fault = fault

    def begin(self, client):
        return client.class_counts if self.fault == "begin" else None

    def logits(self, step, logits):
        return None if self.fault == "logits" else logits

    def gradients(self, step):
        return dict(step.gradients) if self.fault == "gradients" else None

    def end(self, client):
        return {"end": {"loss": 0.5}, "send": Outputs(send=client.weights)}.get(self.fault)

    def finish(self, server, weights):
        return None if self.fault == "finish" else weights


class Misspelt(LocalMethod):
    def gradient(self, step):
        step.gradients.clear()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("begin", "begin must return a dict"),
        ("logits", "must return the logits"),
        ("gradients", "would be lost"),
        ("end", "flat dict of tensors"),
        ("send", "no `collect`"),
        ("finish", "must return the whole model"),
    ],
)
def test_a_hook_whose_result_would_be_lost_fails_the_run(tmp_path, fault, message):
    with pytest.raises(RunError, match=message):
        toys.run(tmp_path, {"local.name": f"{__name__}:Careless", "local.args.fault": fault})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"local.name": "tests.toys:Awkward"}, "not a subclass"),
        ({"local.name": f"{__name__}:Careless"}, "cannot make Careless.*fault"),
        (paths("Shift", "Sharpness") | {"local.args": {"tau": 1, "rho": 1, "tua": 1}}, "local.args.tua is not"),
        ({"local.name": "fedalign.methods:L2", "local.args.layers": "conv"}, "local.args.layers: 'conv' matches no"),
    ],
)
def test_a_method_that_cannot_work_is_refused_before_training(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        toys.run(tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


class Invented(LocalMethod):
    def after_update(self, step):
        pass


class Abbreviated(LocalMethod):
    def gradeints(self, s):
        pass


class Forgetful(LocalMethod):
    def loss(self, loss):
        return loss


class Helped(LocalMethod):
    def scale(self, step):
        return 2

    def loss(self, step, loss):
        return sum(self.scale(step) * loss for _ in range(1))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Misspelt", "has `gradient`, which is no hook; did you mean `gradients`"),
        ("Abbreviated", "did you mean `gradients`"),
        ("Invented", "`after_update`, which is no hook"),
        ("Forgetful", r"loss is a hook, and must take \(self, step, loss\)"),
    ],
)
def test_a_hook_that_would_never_run_is_refused(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        toys.run(tmp_path, {"local.name": f"{__name__}:{name}"})


def test_a_helper_is_not_taken_for_a_hook():
    assert len(configured_methods(toys.config({"local.name": f"{__name__}:Helped"}))) == 1


class Assigning(LocalMethod):
    def __init__(self, what):
        self.what = what

    def begin(self, client):
        if self.what == "steps":
            client.steps = 1
        client.class_counts.zero_()
        assert client.class_counts.sum() == client.examples

    def gradients(self, step):
        step.gradients = {name: 2 * gradient for name, gradient in step.gradients.items()}

    def end(self, client):
        return {"log_counts": torch.zeros(3).log()}


def test_an_assignment_takes_effect_or_is_named(tmp_path):
    def run(what):
        return toys.run(tmp_path / what, {"local.name": f"{__name__}:Assigning", "local.args.what": what})

    doubled = toys.run(tmp_path / "doubled", {"local.name": f"{__name__}:Doubling"})
    toys.assert_same(run("gradients"), doubled)
    with pytest.raises(RunError, match="cannot assign to field 'steps'"):
        run("steps")


class Noisy(LocalMethod):
    def finish(self, server, weights):
        return {name: weight + 0.01 * torch.randn_like(weight) for name, weight in weights.items()}


def test_draws_on_the_server_repeat_and_survive_a_resume(tmp_path):
    settings = {"local.name": f"{__name__}:Noisy"}
    toys.run(tmp_path / "a", settings, {"rounds": 1})
    torch.rand(1)
    resumed = toys.run(tmp_path / "a", settings, {"engine.workers": 2}, resume=True)
    toys.assert_same(resumed, toys.run(tmp_path / "b", settings))
