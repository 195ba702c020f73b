"""`fedalign fuse --method`, on small runs that start from one base."""

import gc
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

from fedalign import fusion
from fedalign.cli import build_app
from fedalign.config import dump_config
from fedalign.errors import InputError
from fedalign.models.checkpoints.files import description_with
from fedalign.neurons import permute, random_permutations, trace
from fedalign.runs.experiment import Experiment
from tests import tables, texts, toys
from tests.test_docs import page, succeed  # noqa: F401

SMALL = {"rounds": 1, "data.name": "fashion-mnist-sample", "data.train_size": 500, "data.test_size": 200}
SMALL |= {"data.validation": 100, "partition.clients": 1, "client.batch_size": 50, "client.epochs": 3}
SMALL |= {"barrier.calibration_examples": 200, "data.mean": 0.3, "data.std": 0.35}
HALVES = {"low": [0, 1, 2, 3, 4], "high": [5, 6, 7, 8, 9]}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A base; "a" and "b", which go on from it; "low" and "high", with five classes each; and a stranger."""
    folder = tmp_path_factory.mktemp("runs")
    base = toys.run(folder / "base", SMALL)
    toys.run(folder / "stranger", SMALL, {"seed": 9})
    for seed, name in enumerate("ab", start=1):
        toys.run(folder / name, SMALL, {"seed": seed, "model.init": str(base.path)})
    for name, classes in HALVES.items():
        state = toys.weights(base)
        save_file(state | {key: state[key][classes] for key in ("head.weight", "head.bias")}, folder / f"{name}.start")
        toys.run(folder / name, SMALL, {"data.classes": classes, "model.init": str(folder / f"{name}.start")})
    return folder


@pytest.fixture
def fuse(runs, tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with the inputs, which it may not change. Returns the model and what was printed."""
    before = {path: path.read_bytes() for path in runs.rglob("*.*")}
    for path in runs.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    # As in a wide terminal, each row of a table is one line.
    monkeypatch.setattr("fedalign.report.terminal._LOG_WIDTH", 200)

    def run(line, config="base"):
        Path("out.safetensors").unlink(missing_ok=True)
        build_app()(f"fuse {line} --config {config} --out out.safetensors".split(), standalone_mode=False)
        return load_file("out.safetensors"), capsys.readouterr()

    yield run
    assert {path: path.read_bytes() for path in runs.rglob("*.*")} == before
    assert not list(tmp_path.glob(".*"))


def state(name):
    return load_file(Path(name, "model.safetensors"))


def logits(weights, split="test", **changes):
    experiment = Experiment(toys.config(SMALL, changes))
    inputs, labels = next(experiment.data.batches(split, 1000))
    return torch.func.functional_call(experiment.seeded_model(), weights, inputs), labels


def accuracy(outputs, labels):
    return (outputs.argmax(1) == labels).float().mean().item()


def row(printed, label, table="Comparison"):
    line = re.search(rf"^ *{re.escape(label)}  +(.*)", printed.out[printed.out.index(table) :], re.MULTILINE)
    return line[1].split()


def shown(outputs, labels):
    return [f"{100 * accuracy(outputs, labels):.2f}%", f"{cross_entropy(outputs, labels):.3f}"]


def median(deltas, weights):
    return torch.stack(deltas).median(dim=0).values


@pytest.mark.parametrize(
    ("options", "method", "arguments"),
    [
        ("task-arithmetic --weights 1,-0.5", fusion.task_arithmetic, {"weights": [1, -0.5]}),
        ("TIES", fusion.ties, {}),
        ("dare --density 0.3", fusion.dare, {"density": 0.3}),
        ("dare-ties", fusion.dare, {"elect_signs": True}),
        (f"{__name__}:median", lambda *models, scale: fusion.merge_deltas(median, *models, scale=scale), {}),
    ],
)
def test_with_a_scale_it_is_the_library_and_searches_nothing(fuse, options, method, arguments):
    merged, printed = fuse(f"a b --base base --scale 0.4 --method {options}")
    torch.testing.assert_close(merged, method(state("base"), [state("a"), state("b")], scale=0.4, **arguments))
    assert "Search" not in printed.out and not printed.err


def test_the_search_takes_the_best_on_validation_data_and_reports_it_beside_the_others(fuse):
    merged, printed = fuse("a b --method ties --scale 0.1,1,30 --density 0.1,1 --set output.report=true", config="a")
    base, parents = state("base"), [state("a"), state("b")]
    tried = {(s, d): fusion.ties(base, parents, scale=s, density=d) for d in (0.1, 1) for s in (0.1, 1, 30)}
    scores = {key: logits(one, "validation") for key, one in tried.items()}
    best = max(scores, key=lambda key: (accuracy(*scores[key]), -cross_entropy(*scores[key])))
    torch.testing.assert_close(merged, tried[best])
    searched = re.findall(r"[\d.]+(?=%)", printed.out.partition("Search")[2].partition("Comparison")[0])
    assert searched == [f"{100 * accuracy(*one):.1f}" for one in scores.values()]

    for label, weights in {"1. a": parents[0], "2. b": parents[1], "Base": base}.items():
        assert row(printed, label) == shown(*logits(weights))
    assert row(printed, "Plain mean") == shown(*logits(fusion.average(parents)))
    assert row(printed, "Fused: ties, scale {}, density {}".format(*best)) == shown(*logits(merged))
    (first, labels), (second, _) = map(logits, parents)
    assert row(printed, "Ensemble") == shown(((first.softmax(1) + second.softmax(1)) / 2).log(), labels)
    assert "Validation accuracy by scale" in Path("out.html").read_text(encoding="utf-8")


SEARCH = "a b --base base --method task-arithmetic --scale 0.5,1"


def searched(printed):
    return re.findall(r"[\d.]+(?=%)", printed.out.partition("Search")[2].partition("Comparison")[0])


@pytest.mark.parametrize("validation", [150, 400, 0])
def test_the_search_leaves_out_what_the_runs_trained_on(fuse, validation):
    """The runs trained on the first 400 examples of the sample, in its fixed order."""
    printed = fuse(f"{SEARCH} --set data.validation={validation} --set barrier.examples=100")[1]
    outputs = [fusion.task_arithmetic(state("base"), [state("a"), state("b")], scale=scale) for scale in (0.5, 1)]
    assert searched(printed) == [f"{100 * accuracy(*logits(one, 'validation')):.1f}" for one in outputs]
    assert "on 100 validation examples that no model trained on" in printed.out and "that was tried" in printed.err


def test_training_examples_are_known_by_content_and_through_the_run_that_a_model_started_from(fuse):
    images, labels = np.random.default_rng(0).integers(256, size=(100, 4, 4), dtype=np.uint8), np.arange(100) % 2
    for name, rows in {"first": slice(30), "second": slice(30, 50), "all": slice(None, None, -1)}.items():
        np.savez(name, x_train=images[rows], y_train=labels[rows], x_test=images[:4] // 2, y_test=labels[:4])
    settings = {
        "data.name": "npz",
        "data.normalize": False,
        "barrier.examples": 99,
        "rounds": 1,
        "partition.clients": 1,
    }
    toys.run("start", settings, {"data.root": "first.npz"})
    toys.run("tuned", settings, {"data.root": "second.npz", "model.init": "start"})
    assert "on 50 validation examples" in fuse("tuned tuned --soup --set data.root=all.npz", "tuned")[1].out
    with pytest.raises(InputError, match=r"no model trained on.*data.validation"):
        fuse("tuned tuned --soup", "tuned")
    Path("second.npz").unlink()
    with pytest.raises(InputError, match="tuned trained on is gone or has changed"):
        fuse("tuned tuned --soup --set data.root=all.npz", "tuned")


def test_nothing_is_chosen_on_a_stream_that_reports_its_training_set(fuse):
    toys.run("memorised", {"stream.name": "random-label", "data.validation": 20, "rounds": 1})
    with pytest.raises(InputError, match="scored on its training set"):
        fuse("memorised memorised --soup", "memorised")


def test_deltas_are_taken_after_aligning_to_the_base(fuse):
    experiment = Experiment(toys.config(SMALL))
    neurons = trace(experiment.seeded_model(), experiment.example_inputs())
    torch.save(permute(state("a"), neurons, random_permutations(neurons, torch.Generator().manual_seed(0))), "twin.pt")
    merged, printed = fuse("twin.pt b --base base --method ties --scale 1 --align weight")
    torch.testing.assert_close(merged, fusion.ties(state("base"), [state("a"), state("b")]))
    assert row(printed, "Aligned mean") == shown(*logits(fusion.average([state("a"), state("b")])))


def test_the_base_is_by_default_what_a_run_of_the_config_starts_from(fuse):
    first = Experiment(toys.config(SMALL)).seeded_model().state_dict()
    merged, _ = fuse("base base --method task-arithmetic --scale 1")
    torch.testing.assert_close(merged, {name: 2 * one - first[name] for name, one in state("base").items()})


@pytest.mark.parametrize("method", ["mean", "ties --base base --scale 1", "regmean --ridge 0.1"])
@pytest.mark.parametrize("config", ["base", "high"])
def test_models_of_different_classes_keep_their_rows_of_the_head(fuse, method, config):
    merged, printed = fuse(f"low high --data low --data high --method {method}", config)
    order = ["low", "high"] if config == "base" else ["high", "low"]
    assert description_with(Path("out.safetensors")).classes == [
        name for half in order for name in description_with(Path(half)).classes
    ]
    head = {key: torch.cat([state(half)[key] for half in order]) for key in ("head.weight", "head.bias")}
    parents = [state(half) | head for half in HALVES]
    if method == "regmean --ridge 0.1":
        experiments = [Experiment(toys.config(SMALL, {"data.classes": classes})) for classes in HALVES.values()]
        model = Experiment(toys.config(SMALL)).seeded_model()
        moments = (
            model.load_state_dict(parent) and fusion.input_moments(model, one.data.batches("train", 200, limit=200))
            for parent, one in zip(parents, experiments, strict=True)
        )
        expected = fusion.regmean(parents, moments)
    else:
        expected = fusion.average(parents) if method == "mean" else fusion.ties(state("base"), parents) | head
    torch.testing.assert_close(merged, expected)

    label, own = "Fused: " + printed.out.rpartition("Fused: ")[2].partition("  ")[0], []
    for index, half in enumerate(order):
        outputs, labels = logits(merged, **{"data.classes": HALVES[half]})
        column = index + (config == "base")
        assert row(printed, label)[column] == shown(outputs, labels + 5 * index)[0]
        assert row(printed, label, "Given")[column] == shown(outputs[:, 5 * index : 5 * index + 5], labels)[0]
        own.append(shown(*logits(state(half), **{"data.classes": HALVES[half]}))[0])
    assert row(printed, "Ensemble", "Given")[-4:-2] == own
    if config == "base":
        assert row(printed, label)[0] == shown(*logits(merged))[0]
        assert row(printed, "1. low") == ["–", own[0], "–", "–", "–"]


def test_batchnorm_is_estimated_anew_in_a_convolutional_net(fuse):
    settings = {"model.name": "tests.toys:normalised_convnet", "model.width": None, "output.keep_clients": True}
    run = toys.run("convnet", settings, {"rounds": 1, "barrier.calibration_examples": 120})
    clients, experiment = toys.client_weights(run), Experiment(run.config)
    merged, _ = fuse(
        "convnet/clients/client-0.safetensors convnet/clients/client-1.safetensors --method ties --scale 2", "convnet"
    )
    model = experiment.seeded_model()
    model.load_state_dict(fusion.ties(model.state_dict(), [clients[0], clients[1]], scale=2))
    fusion.reestimate_batchnorm(model, experiment.data.batches("train", 120))
    torch.testing.assert_close(merged, dict(model.state_dict()))


def test_regression_is_searched_and_compared_by_its_loss(fuse, tmp_path):
    settings = tables.regression(tmp_path) | {"data.validation": 20, "rounds": 1, "output.keep_clients": True}
    toys.run("numbers", settings)
    both = "numbers/clients/client-0.safetensors numbers/clients/client-1.safetensors"
    printed = fuse(f"{both} --method task-arithmetic --scale 0,0.5,50", "numbers")[1]
    assert "best loss" in printed.out and "Chosen: scale 0.5" in printed.out
    losses = [float(row(printed, f"{index + 1}. {path}")[0]) for index, path in enumerate(both.split())]
    assert float(row(printed, "Ensemble")[0]) < sum(losses) / 2
    fuse(f"{both} --set output.report=true", "numbers")


def test_adapters_are_merged_as_their_products_on_the_named_base(fuse):
    peft = pytest.importorskip("peft")
    products = []
    for seed, name in enumerate(["first", "second"]):
        model = Experiment(toys.config(SMALL)).seeded_model()
        model.load_state_dict(state("a"))
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(
            model, peft.LoraConfig(r=seed + 1, lora_alpha=0.5, target_modules=["fc1"], init_lora_weights=False)
        )
        adapted.save_pretrained(name)
        products.append(adapted.merge_and_unload().state_dict())
    merged, _ = fuse("first second --base a --method ties --scale 0.5")
    torch.testing.assert_close(merged, fusion.ties(state("a"), products, scale=0.5))

    for name in ("first", "second"):
        file = Path(name, "adapter_config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": f"org/{name}-base"}))
    with pytest.raises(InputError, match="first is an adapter for first-base and second is an adapter for second-base"):
        fuse("first second --method ties", config="a")


def count_tensors(deltas, weights):
    """Notes the most first-layer matrices that are alive while another tensor is merged."""
    if deltas[0].shape == (10,):
        alive = [one for one in gc.get_objects() if isinstance(one, torch.Tensor) and one.shape == (16, 784)]
        count_tensors.alive = len({one.data_ptr() for one in alive})
    return deltas[0]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_eight_models_take_no_more_memory_than_two(fuse):
    alive = []
    for copies in (1, 4):
        gc.collect()
        fuse(f"{'a b ' * copies} --base base --scale 1 --method {__name__}:count_tensors")
        alive.append(count_tensors.alive)
    assert alive[0] >= alive[1] > 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a stranger --base base --method ties", "stranger was not trained from base"),
        ("a stranger --base base --method dare --align weight", "stranger was not trained from base"),
        ("a b --method ties --set seed=5", "a was not trained from the first weights of seed 5"),
        ("a low --base base --method ties", "low has 5 classes and --config has 10; .* --data"),
        ("a b --base base --method ties --set model.width=8", r"base.*'fc1.weight' has shape"),
        ("a b --base nowhere --method ties", "nowhere: cannot be read"),
        ("low low --data low --data low", "none of the models has the class"),
        ("a b --data low", "2 models need --data 2 times"),
        ("a b --data a --data blobs.toml", "one model cannot take both"),
        ("a b --method tise", "did you mean 'ties'"),
        ("a b --method torch:nothing", "has no 'nothing'"),
        ("a b --method math:sqrt", "should be a function of"),
        ("a b --scale 0.5", "mean has no use for --scale"),
        ("a b --method task-arithmetic --density 0.5", "no use for --density"),
        ("a b --method ties --ridge 0.5", "no use for --ridge"),
        ("a b --method ties --density 20", "density is the share"),
        ("a b --method ties --scale big", "--scale should be numbers"),
        ("a b --method ties --scale nan", "must be finite"),
        ("a b --method regmean --ridge -1", "ridge must be"),
        ("a b --method regmean --weights 1,-1", "not negative"),
        ("a b --method ties --soup", "leave out --method"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(fuse, line, message):
    Path("blobs.toml").write_text(dump_config(toys.config()))
    before = set(Path().iterdir())
    with pytest.raises(InputError, match=message):
        fuse(line)
    assert set(Path().iterdir()) == before


def test_the_manuals_recipes(page, capsys):  # noqa: F811
    for command in (one for one in page("fusion.md") if {"runs/low", "runs/high"} & set(one)):
        succeed(command, "barrier.every=0")
    assert re.findall(r"Fused: ([\w:]+)", capsys.readouterr().out) == ["ties"] * 2 + ["my_merge:median"] * 2


@pytest.mark.parametrize("method", ["dare-ties --scale 1,2 --density 0.5", "regmean --ridge 1"])
def test_a_gpu_gives_the_cpus_model(fuse, card, method):
    line = f"low high --data low --data high --method {method} --align weight --repair"
    line += " --base base" * ("dare" in method)
    torch.testing.assert_close(fuse(f"{line} --set engine.device=cuda")[0], fuse(line)[0], rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore:model.(width|heads|depth) does nothing")
def test_lora_runs_of_two_text_tasks_merge_on_their_pretrained_model(fuse):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=12, **sizes)).save_pretrained("bert")
    settings = {"model.name": "huggingface", "model.pretrained": texts.save_tokeniser("bert"), "model.lora_rank": 2}
    settings |= {"data.name": "table", "data.text_column": "text", "rounds": 1, "partition.name": "iid"}
    for seed, (name, labels) in enumerate({"pets": ["cat", "dog"], "verbs": ["on", "ran", "sat"]}.items()):
        columns = {"text": [f"{'the ' * seed}a {label}" for label in labels * 15], "label": labels * 15}
        toys.run(name, settings, {"data.root": str(tables.write_csv(Path(f"{name}.csv"), columns)), "seed": seed})
    merged, printed = fuse("pets verbs --data pets --data verbs --method task-arithmetic --scale 1", "pets")
    assert description_with(Path("out.safetensors")).classes == ["cat", "dog", "on", "ran", "sat"]
    parents, layer = [state("pets"), state("verbs")], "bert.encoder.layer.0.attention.self.value"
    products = [one[f"{layer}.lora_B.default.weight"] @ one[f"{layer}.lora_A.default.weight"] for one in parents]
    delta = merged[f"{layer}.weight"] - parents[0][f"{layer}.base_layer.weight"]
    torch.testing.assert_close(delta, sum(products), rtol=0, atol=sum(products).abs().max().item() / 50)
    torch.testing.assert_close(merged["classifier.weight"], torch.cat([one["classifier.weight"] for one in parents]))
    assert "Accuracy on verbs" in printed.out


@pytest.mark.filterwarnings("ignore:model.(width|heads|depth) does nothing")
def test_a_language_model_keeps_its_head_tied(fuse):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=7, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt2")
    settings = {"model.name": "huggingface", "model.pretrained": "gpt2", "data.name": "tests.texts:counting"}
    toys.run(
        "lm",
        texts.GPT,
        settings,
        {"data.validation": 0.2, "data.tokens": True, "rounds": 1, "output.keep_clients": True},
    )
    for method in ("dare --scale 0.5,1 --density 0.5", "regmean --ridge 0.1,1"):
        merged, printed = fuse(
            f"lm/clients/client-0.safetensors lm/clients/client-1.safetensors --method {method}", "lm"
        )
        assert torch.equal(merged["lm_head.weight"], merged["transformer.wte.weight"])
        assert "best loss" in printed.out and "test tokens" in printed.out
