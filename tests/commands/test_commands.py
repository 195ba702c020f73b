"""The three commands, on a few small models and the embedded Fashion-MNIST sample."""

import json
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

from fedalign.cli import build_app
from fedalign.config import load_config
from fedalign.data import load_data
from fedalign.errors import InputError
from fedalign.fusion import align, average, path_curve, score
from fedalign.models import build_model
from fedalign.neurons import permute, random_permutations, trace
from fedalign.seeding import seeded_globals, torch_rng

CONFIG = """
rounds = 2
data = { name = "fashion-mnist-sample", train_size = 600, test_size = 300 }
model = { name = "mlp", width = 16 }
client = { epochs = 3, lr = 0.03 }
barrier = { points = 3, examples = 200, calibration_examples = 251 }
engine = { device = "cpu" }
output = { report = false }
"""


class Models:
    def __init__(self, folder):
        (folder / "small.toml").write_text(CONFIG)
        self.config = load_config(folder / "small.toml")
        self.data = load_data(self.config.data)
        self.states = [self.train(seed).state_dict() for seed in range(3)]
        inputs = next(self.data.batches("train", 8))[0]
        neurons = trace(self.make(), inputs)
        self.twin = permute(self.states[0], neurons, random_permutations(neurons, torch_rng(0)))
        (folder / "a").mkdir()
        (folder / "a" / "config.toml").write_text(CONFIG)
        safetensors.torch.save_file(self.states[0], folder / "a" / "model.safetensors")
        torch.save({"model": {f"module.{name}": value for name, value in self.states[1].items()}}, folder / "b.pt")
        safetensors.torch.save_file(self.states[2], folder / "c.safetensors")
        torch.save(self.twin, folder / "twin.pt")

    def make(self, seed=0):
        with seeded_globals(seed):
            return build_model(self.config.model, self.data.input_shape, 10)

    def train(self, seed):
        model = self.make(seed)
        optimizer = torch.optim.Adam(model.parameters(), 0.005)
        for inputs, labels in list(self.data.batches("train", 100)) * 8:
            optimizer.zero_grad()
            functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        return model

    def accuracy(self, state):
        model = self.make()
        model.load_state_dict(state)
        return score(model, self.data.batches("test", 300)).accuracy


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return folder, Models(folder)


@pytest.fixture
def models(prepared, tmp_path, monkeypatch):
    """A working directory with the inputs, which no test may change."""
    folder, models = prepared
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    for path in folder.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    yield models
    assert {path: path.read_bytes() for path in folder.rglob("*.*")} == before


@pytest.fixture
def fedalign(capsys):
    def run(line):
        build_app()([*line.split(), "--config", "small.toml"], standalone_mode=False)
        return capsys.readouterr()

    return run


def test_barrier_json_equals_the_library_and_writes_nothing(models, fedalign):
    printed = fedalign("barrier a b.pt --json")
    result = json.loads(printed.out)
    curve = path_curve(models.make(), *models.states[:2], models.data.batches("test", 200, limit=200), points=3)
    assert result["curve"] == {"alphas": curve.alphas, "loss": pytest.approx(curve.loss), "accuracy": curve.accuracy}
    assert result["loss_barrier"] == pytest.approx(curve.loss_barrier) and curve.loss_barrier > 0.1
    assert result["accuracy_barrier"] == curve.accuracy_barrier
    assert [model["accuracy"] for model in result["models"]] == list(map(models.accuracy, models.states[:2]))
    assert not result["warnings"] and not Path("runs").exists()
    scored, spare = models.data.batches("test", 200)
    curve = path_curve(models.make(), *models.states[:2], [scored], points=3, calibrate_on=[spare]).calibrated
    assert result["calibrated"]["curve"]["loss"] == pytest.approx(curve.loss, abs=1e-5)
    assert result["pairs"][0]["as_given"]["calibrated"] == result["calibrated"]


def test_barrier_prints_accuracies_first_and_removes_a_planted_barrier(models, fedalign):
    out = fedalign("barrier a twin.pt --align Weight --repair").out
    assert out.index(f"{100 * models.accuracy(models.twin):.2f}%") < out.index("Barriers")
    pair = json.loads(Path("runs/barrier-1/barrier.json").read_text())["pairs"][0]
    assert pair["as_given"]["loss_barrier"] > 0.1
    assert pair["aligned"]["loss_barrier"] == 0 and pair["repaired"]["loss_barrier"] < 1e-4
    assert pair["as_given"]["calibrated"]["loss_barrier"] > 0.1 and pair["aligned"]["calibrated"]["loss_barrier"] == 0
    planted = {name: (models.twin[f"{name}.bias"] != models.states[0][f"{name}.bias"]).sum() for name in ("fc1", "fc2")}
    assert pair["units_moved"]["by_layer"] == {name: int(count) / 16 for name, count in planted.items()}
    assert "Calibrated barriers" in out and re.search(rf"All +{100 * sum(planted.values()) / 32:.1f}%", out)
    assert "barrier-2" in fedalign("barrier a twin.pt").out


def test_the_report_of_three_models(models, fedalign):
    Path("<b>.pt").symlink_to("b.pt")
    printed = fedalign("barrier a <b>.pt c.safetensors --align weight --json --out study --set output.report=true")
    result, page = json.loads(printed.out), Path("study/report.html").read_text(encoding="utf-8")
    assert [pair["models"] for pair in result["pairs"]] == [[0, 1], [0, 2], [1, 2]]
    assert result["loss_barrier"] == pytest.approx(sum(pair["aligned"]["loss_barrier"] for pair in result["pairs"]) / 3)
    for title in ("Loss along the path", "Pairs, as given", "Pairs, aligned", "layer by layer", "The loss plane"):
        assert title in page
    assert "Calibrated loss along the path" in page and "Units moved" in page
    assert "&lt;b&gt;.pt" in page and "<b>.pt" not in page


class Opaque(nn.Module):
    """Its values leave PyTorch, where no trace can follow them."""

    def __init__(self):
        super().__init__()
        self.hidden, self.norm, self.head = nn.Linear(784, 5), nn.BatchNorm1d(5), nn.Linear(5, 10)

    def forward(self, inputs):
        return self.head(torch.tensor(self.norm(self.hidden(inputs.flatten(1))).tolist()))


def test_without_alignment_any_module_works_and_chance_is_noticed(models, fedalign, monkeypatch):
    for module in ("alignment", "repair"):
        monkeypatch.delattr(f"fedalign.fusion.{module}.trace")
    for seed in range(2):
        with seeded_globals(seed):
            state = Opaque().state_dict()
        torch.save(state | {"head.weight": state["head.weight"] * 0}, f"{seed}.pt")
    printed = fedalign(f"fuse 0.pt 1.pt --out mean.pt --set model.name={__name__}:Opaque --set output.report=true")
    assert "0.pt scores 10.0%, near chance" in printed.err
    assert "BatchNorm re-estimated" in printed.out
    assert "There is no loss plane" in Path("mean.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("weights", ["3,1", "3 1", "0.75 --weights 0.25", "[3,1]"])
def test_fuse_takes_weights_in_any_usual_form(models, fedalign, weights):
    printed = fedalign(f"fuse a b.pt --weights {weights} --out new/fused.safetensors")
    expected = {name: 0.75 * value + 0.25 * models.states[1][name] for name, value in models.states[0].items()}
    fused = safetensors.torch.load_file("new/fused.safetensors")
    torch.testing.assert_close(fused, expected)
    assert f"{100 * models.accuracy(fused):.2f}%" in printed.out


def test_fuse_aligns_to_the_first_model(models, fedalign):
    assert "try --align weight" in fedalign("fuse a twin.pt twin.pt --weights 2,1,1 --out plain.pt").err
    assert not fedalign("fuse a twin.pt twin.pt --align weight --out fused.pt").err
    torch.testing.assert_close(torch.load("fused.pt"), dict(models.states[0]), rtol=0, atol=0)


def test_the_soup_is_never_chosen_on_the_test_set(models, fedalign, monkeypatch):
    sizes = set()

    def watched(model, batches, metrics):
        sizes.add((result := score(model, batches, metrics)).examples)
        return result

    monkeypatch.setattr("fedalign.fusion.mixing.score", watched)
    command = "fuse {} b.pt c.safetensors --soup --out soup.pt --set data.validation=100"
    # The config beside this model says that it trained on those examples.
    with pytest.raises(InputError, match="a was made with other data settings"):
        fedalign(command.format("a"))
    torch.save(models.states[0], "a.pt")
    printed = fedalign(command.format("a.pt"))
    assert sizes == {100} and "which the config says that a.pt, b.pt, c.safetensors did not train on" in printed.out
    soup = torch.load("soup.pt")
    assert any(torch.equal(soup["head.bias"], state["head.bias"]) for state in models.states)
    assert models.accuracy(soup) > models.accuracy(average(models.states))
    rows = re.findall(r"(yes|no) +([\d.]+)% +([\d.]+)%", printed.out)
    assert [kept for kept, _, _ in rows] == ["yes", "no", "no"] and rows[0][1] == rows[0][2]
    assert all(float(added) < float(alone) <= float(rows[0][1]) for _, alone, added in rows[1:])


def test_star_learns_and_repeats(models, fedalign):
    printed = fedalign("star a b.pt --held-out c.safetensors --own-loss 1 --set rounds=6 --out star.safetensors")
    assert "Star to held-out models" in printed.out and "model average" in printed.out and not printed.err
    assert models.accuracy(safetensors.torch.load_file("star.safetensors")) > 0.5
    printed = fedalign("star a b.pt --own-loss 1 --set rounds=6 --out again.safetensors --set output.report=true")
    assert "flatters" in printed.err and Path("again.html").exists()
    assert Path("star.safetensors").read_bytes() == Path("again.safetensors").read_bytes()


def test_a_failed_star_is_noticed_and_its_barriers_are_not_pooled_with_regular_ones(models, fedalign):
    options = "--set client.lr=1e-9 --set rounds=1 --set client.epochs=1 --set output.report=true"
    printed = fedalign(f"star a --held-out b.pt --held-out c.safetensors --out star.pt {options}")
    star, (_, first, second) = torch.load("star.pt"), models.states
    assert f"the star scores {100 * models.accuracy(star):.1f}% and its sources" in printed.err

    def barrier(start, end):
        batches = list(models.data.batches("train", 200, limit=200))
        end = align(models.make(), start, end, batches=batches).state
        return path_curve(models.make(), start, end, batches, points=3).loss_barrier

    page = " ".join(re.sub("<[^>]*>", " ", Path("star.html").read_text(encoding="utf-8")).split())
    assert f"Loss barrier, star to held-out models {(barrier(star, first) + barrier(star, second)) / 2:.3f}" in page
    assert f"Loss barrier, between regular models {barrier(first, second):.3f}" in page
    assert "Mean loss barrier" not in page and "Warning: the star scores" in page


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("barrier a", "at least two"),
        ("barrier a missing.pt", "missing.pt: cannot be read"),
        ("barrier a b.pt --align wieght", "did you mean 'weight'"),
        ("barrier a b.pt --set model.width=7", r"'fc1.weight' has shape \(16, 784\), the model's \(7, 784\)"),
        ("barrier a b.pt --set barrier.split=validation", "data.validation"),
        ("barrier a b.pt --out old", "report.html already exists"),
        ("barrier a b.pt --out b.pt", "not a folder"),
        ("fuse a b.pt --out b.pt", "already exists"),
        ("fuse a b.pt --out a/model.safetensors", "already exists"),
        ("fuse a b.pt --out a", "model's file"),
        ("fuse a b.pt --out old/report.pt --set output.report=true", "report.html already exists"),
        ("fuse a b.pt --out x.pt --weights 1,2,3", "2 models need 2 weights"),
        ("fuse a b.pt --out x.pt --weights 1,nan", "finite"),
        ("fuse a b.pt --out x.pt --weights one,two", "should be numbers"),
        ("fuse a b.pt --out x.pt --weights 1,2 --soup", "not both"),
        ("fuse a b.pt --out x.pt --soup", "no model trained on.*data.validation"),
        ("barrier a b.pt --set model.activation=tanh", "a was trained with model.activation = relu, not tanh"),
        ("barrier a b.pt --set stream.name=permuted", "a was trained with stream.name = none, but is read with"),
        ("star a b.pt --out c.safetensors", "already exists"),
        ("star a b.pt --out x.pt --held-out a/model.safetensors", "is not held out"),
        ("star a b.pt --out x.pt --own-loss -1", "--own-loss"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(models, fedalign, line, message):
    Path("old").mkdir()
    Path("old/report.html").write_text("earlier")
    before = set(Path().rglob("*"))
    with pytest.raises(InputError, match=message):
        fedalign(line)
    assert set(Path().rglob("*")) == before and Path("old/report.html").read_text() == "earlier"
