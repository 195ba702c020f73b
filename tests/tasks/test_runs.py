"""Whole runs in each task, against plain PyTorch."""

import csv

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

import fedalign
from fedalign.cli import main
from fedalign.errors import InputError
from fedalign.training import MultiLabel, Objective, Segmentation
from tests import toys
from tests.tasks import samples


def _pixels(outputs, masks):
    return cross_entropy(outputs, masks), (outputs.argmax(1) == masks)[masks != -100]


def _signs(outputs, labels):
    return binary_cross_entropy_with_logits(outputs, labels.float()), (outputs > 0) == labels.bool()


TASKS = {"multi_label": _signs, "one_logit": _signs, "segmentation": _pixels}
"""For each sample, PyTorch's loss and the right answers, from the model's own outputs."""
each_task = pytest.mark.parametrize("task", TASKS)


def settings(task, folder):
    return getattr(samples, task)(folder)


def whole(run, split):
    return next(fedalign.load_federation(run.path).data.batches(split, 1_000))


def command(*words):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, words)))
    return stop.value.code


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A FedPFN run of each task, with barriers, matching and diagnostics."""
    folder, changes = tmp_path_factory.mktemp("tasks"), {"strategy.name": "fedpfn", "client.lr": 0.1, "rounds": 4}
    changes |= {"barrier.every": 4, "barrier.pairs": 1, "barrier.to_global": 1, "barrier.align": "activation"}
    changes |= {"client.epochs": 3, "diagnostics.every": 4, "eval.clients": True, "output.keep_clients": True}
    return {task: toys.run(folder / task, settings(task, folder), changes) for task in TASKS}


@each_task
def test_training_is_gradient_descent_on_pytorch_s_loss(tmp_path, task):
    changes = {"client.batch_size": 200, "client.momentum": 0, "client.weight_decay": 0, "partition.clients": 1}
    first, second = (toys.run(tmp_path / str(n), settings(task, tmp_path), changes, {"rounds": n}) for n in (1, 2))
    model, (inputs, labels) = first.model(), whole(first, "train")
    loss, _ = TASKS[task](model(inputs), labels)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=first.config.client.lr).step()
    torch.testing.assert_close(toys.weights(second), dict(model.state_dict()))
    assert second.metrics[-1]["train_loss"] == pytest.approx(loss.item(), rel=1e-5)


@each_task
def test_scores_and_barriers_are_those_of_the_targets(trained, task):
    run = trained[task]
    last, model, (inputs, labels) = run.metrics[-1], run.model(), whole(run, "test")
    loss, right = TASKS[task](model(inputs), labels)
    assert [last["loss"], last["accuracy"]] == pytest.approx([loss.item(), right.float().mean().item()], rel=1e-5)
    assert last["accuracy"] > 0.75 and last["diagnostics"]["feature_rank"] > 1
    barrier, shown = last["barrier"], slice(run.config.barrier.examples)
    assert barrier["global_model"]["loss"] == pytest.approx(TASKS[task](model(inputs[shown]), labels[shown])[0].item())
    assert np.isfinite([barrier["pairs"]["loss"], barrier["aligned"]["loss"]]).all()
    assert (barrier["calibrated"] is not None) == (task == "one_logit")


@pytest.mark.parametrize("method", ["weight", "activation"])
def test_matching_undoes_a_permutation_across_a_skip_connection(trained, method):
    run = trained["segmentation"]
    model, state, batch = run.model(), toys.weights(run), whole(run, "train")
    skip, below = torch.arange(6).roll(1), torch.arange(5).roll(2)
    moved = state | {name: state[name][skip] for name in ("down.weight", "down.bias")}
    moved |= {"bottom.weight": state["bottom.weight"][:, skip], "enlarge.weight": state["enlarge.weight"][:, below]}
    moved |= {"enlarge.bias": state["enlarge.bias"][below]}
    moved |= {"up.weight": state["up.weight"][:, torch.cat([skip, 6 + below])]}
    torch.testing.assert_close(torch.func.functional_call(model, moved, batch[0]), model(batch[0]))
    aligned = fedalign.fusion.align(model, state, moved, method=method, batches=[batch], progress=False)
    torch.testing.assert_close(dict(aligned.state), state)


@each_task
def test_an_ensemble_is_the_mean_of_its_members_probabilities(trained, task):
    run = trained[task]
    model, states, (inputs, labels) = run.model(), list(toys.client_weights(run).values()), whole(run, "test")
    outputs = torch.stack([torch.func.functional_call(model, state, inputs) for state in states]).double()
    mean = outputs.softmax(2).mean(0).log() if task == "segmentation" else outputs.sigmoid().mean(0).logit()
    loss, right = TASKS[task](mean.float(), labels)
    found = fedalign.fusion.ensemble(model, states, [(inputs, labels)])
    assert [found.loss, found.accuracy] == pytest.approx([loss.item(), right.float().mean().item()], rel=1e-4)


@each_task
def test_fuse_and_export_keep_the_task(trained, tmp_path, task, undrawn):
    run, fused = trained[task], tmp_path / "fused.safetensors"
    clients = sorted((run.path / "clients").glob("client-*.safetensors"))[:2]
    assert command("fuse", *clients, "--config", run.path, "--out", fused) == 0
    assert command("export", fused, "--out", tmp_path / "export") == 0
    assert load_file(tmp_path / "export/model.safetensors").keys() == toys.weights(run).keys()


@pytest.mark.parametrize("task", ["one_logit", "segmentation"])
def test_lora_trains_its_adapters_and_the_head(trained, tmp_path, task):
    pytest.importorskip("peft")
    layer = {"one_logit": "0", "segmentation": "bottom"}[task]
    changes = {"model.init": str(trained[task].path), "model.lora_rank": 2, "model.lora_layers": layer, "rounds": 1}
    run = toys.run(tmp_path / "run", settings(task, tmp_path), changes, {"strategy.name": "fedpfn"})
    before = toys.weights(trained[task])
    after = {name.replace(".base_layer", ""): tensor for name, tensor in run.model().state_dict().items()}
    changed = {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"2" if task == "one_logit" else "head"}
    assert any(tensor.any() for name, tensor in after.items() if "lora_B" in name)
    assert command("export", run.path, "--out", tmp_path / "export", "--merge") == 0


@pytest.mark.parametrize("task", ["multi_label", "segmentation"])
def test_a_private_run(tmp_path, task):
    pytest.importorskip("dp_accounting")
    changes = {"privacy.noise_multiplier": 1.0, "data.normalize": False, "partition.name": "iid", "rounds": 1}
    assert toys.run(tmp_path / "run", settings(task, tmp_path), changes).metrics[-1]["epsilon"] > 0


def test_captured_lanes_segment_as_plain_steps_do(tmp_path, card):
    changes = samples.segmentation(tmp_path) | {"engine.device": "cuda", "partition.name": "iid", "rounds": 2}
    changes |= {"data.augment": ["crop", "flip"], "partition.clients": 2}
    plain = toys.run(tmp_path / "plain", changes, {"engine.lanes": 1, "engine.capture": False})
    toys.assert_same(plain, toys.run(tmp_path / "lanes", changes, {"engine.lanes": 2}))


def test_a_client_whose_pixels_are_all_ignored_learns_nothing_and_breaks_nothing(tmp_path):
    images, masks = samples.painted(4, 0)
    masks[0] = 255
    source = samples.save(tmp_path / "void.npz", (images, masks), (images, masks))
    changes = {"partition.name": "iid", "partition.alpha": 0.5, "eval.clients": True, "client.batch_size": 1}
    last = toys.run(tmp_path / "run", samples.segmentation(tmp_path), source, changes).metrics[-1]
    assert np.isfinite([last["loss"], last["train_loss"], last["dice"]]).all()


@pytest.mark.parametrize("task", ["multi_label", "one_logit"])
def test_predict_writes_each_label_s_probability(trained, tmp_path, task):
    run, (rows, _) = trained[task], samples.tagged(40, 1)
    np.save(tmp_path / "new.npy", rows)
    assert command("predict", run.path, tmp_path / "new.npy", "--probabilities", "--out", tmp_path / "out.csv") == 0
    written = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    order = fedalign.load_federation(run.path).data.examples("test").rows.argsort()
    expected = run.model()(whole(run, "test")[0][order]).sigmoid().reshape(40, -1).detach().numpy()
    names = samples.LABELS if task == "multi_label" else ["yes"]
    assert np.allclose([[float(row[f"p({name})"]) for name in names] for row in written], expected, atol=1e-5)
    said = ["; ".join(np.array(names)[row > 0.5]) or ("no" if task == "one_logit" else "") for row in expected]
    assert [row["prediction"] for row in written] == said


def test_predict_writes_masks_with_the_training_values_and_each_file_s_size(tmp_path, capsys):
    splits = [(images, np.where(images > 170, 255, 0)) for images, _ in (samples.painted(32, 0), samples.painted(4, 1))]
    changes = samples.segmentation(tmp_path) | samples.save(tmp_path / "white.npz", *splits)
    changes |= {"data.ignore_label": None, "model.args": {"num_classes": 1}, "client.lr": 0.2, "client.epochs": 5}
    run, (images, masks) = toys.run(tmp_path / "run", changes), splits[1]
    (tmp_path / "new/more").mkdir(parents=True)
    Image.fromarray(images[0]).save(tmp_path / "new/a.bmp")
    Image.fromarray(images[1].repeat(2, 0).repeat(2, 1)).save(tmp_path / "new/more/b.png")
    assert command("predict", run.path, tmp_path / "new", "--out", tmp_path / "masks") == 0
    assert np.array_equal(Image.open(tmp_path / "masks/a.png"), 255 * run.predict(images[:1])[0].argmax(0))
    large = np.array(Image.open(tmp_path / "masks/more/b.png"))
    assert np.array_equal(large, 255 * run.predict(tmp_path / "new/more")[0].argmax(0))
    assert (large[::2, ::2] == masks[1]).mean() > 0.9
    with pytest.raises(InputError, match="cannot segment index 0, of 7×12 pixels; it trained on 8×12"):
        run.predict(images[:, :7])
    Image.fromarray(images[0]).save(tmp_path / "new/a.png")
    assert command("predict", run.path, tmp_path / "new", "--out", tmp_path / "twice") != 0
    assert "would both have the mask a.png" in capsys.readouterr().err and not (tmp_path / "twice").exists()


def test_torchvision_s_outputs_and_smaller_logits_are_understood():
    out, aux, masks = torch.randn(2, 3, 4, 4), torch.randn(2, 3, 4, 4), torch.randint(3, (2, 4, 4))
    objective = Segmentation()
    assert objective.logits({"out": out, "aux": aux}) is out
    torch.testing.assert_close(
        objective.auxiliary_loss({"out": out, "aux": aux}, masks), 0.3 * cross_entropy(aux, masks)
    )
    objective.size = (8, 8)
    assert objective.logits({"logits": out}).shape == (2, 3, 8, 8)


class Weighted(MultiLabel):
    def loss(self, logits, labels, reduction="mean"):
        return 2 * super().loss(logits, labels, reduction)


def test_a_model_must_suit_the_task(tmp_path):
    def run(changes, model=None):
        config = toys.config(changes, {"rounds": 1, "model.width": None})
        return fedalign.run(config, model=model, out=tmp_path / "run")

    masks, labels, model = samples.segmentation(tmp_path), samples.multi_label(tmp_path), nn.Linear(5, 3)
    with pytest.raises(InputError, match='"cnn" gives no logits for each pixel'):
        run(masks | {"model.name": "cnn"})
    with pytest.raises(InputError, match=r"gives \(2, 3, 6, 10\) for 2 images; 3 classes need \(2, 3, 8, 12\)"):
        run(masks, nn.Conv2d(1, 3, 3))
    with pytest.raises(InputError, match=r"barrier.calibration_split needs one class for each example"):
        run(labels | {"barrier.every": 1, "barrier.calibration_split": "test"})
    model.objective = Objective()
    with pytest.raises(InputError, match=r"derives from fedalign.training.MultiLabel"):
        run(labels, model)
    model.objective = Weighted()
    result, (rows, targets) = run(labels, model), samples.tagged(40, 1)
    plain = binary_cross_entropy_with_logits(result.predict(rows), torch.tensor(targets).float())
    assert result.metrics[-1]["loss"] == pytest.approx(2 * plain.item(), rel=1e-5)


@pytest.mark.parametrize("task", ["one_logit", "segmentation"])
def test_moon_finds_the_features_that_the_head_reads(tmp_path, task):
    changes = settings(task, tmp_path) | {"rounds": 2, "partition.clients": 2}
    plain, moon = (toys.run(tmp_path / name, changes, {"local.name": name}) for name in ("none", "moon"))
    assert plain.model_path.read_bytes() != moon.model_path.read_bytes()
