"""Models that read their inputs in different ways are converted or refused. The oracle is each model's `predict`."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fedalign
from fedalign.cli import build_app
from fedalign.cli.merging.model_set import ModelSet
from fedalign.errors import InputError
from tests import tables, toys

ONE_CLIENT = {"rounds": 1, "partition.name": "iid", "partition.clients": 1, "client.lr": 0.05, "client.epochs": 2}


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line):
        capsys.readouterr()
        build_app()(line.split(), standalone_mode=False)
        return capsys.readouterr().out

    return run


def site(name, centre, order, wards, *, missing=False, settings=()):
    """Train on a table of its own. Returns the test rows' labels."""
    rng, is_regression = np.random.default_rng(centre), "data.task" in settings
    Path(f"{name}-data").mkdir()
    for split in ("train", "test"):
        age = rng.normal(centre, centre / 5, 60).round(1)
        cells = {
            "age": age.tolist(),
            "dose": rng.normal(5, 1, 60).round(2).tolist(),
            "ward": rng.choice(wards, 60).tolist(),
        }
        if missing:
            cells["age"][::4] = [""] * 15
        labels = 2 * age if is_regression else (age > 55).astype(int)
        tables.write_csv(
            Path(f"{name}-data/{split}.csv"), {key: cells[key] for key in order} | {"label": labels.tolist()}
        )
    toys.run(name, ONE_CLIENT, {"data.name": "table", "data.root": f"{name}-data"}, dict(settings))
    return labels


def predicted(command, model, rows):
    return np.array([float(row[1]) for row in list(csv.reader(command(f"predict {model} {rows}").splitlines()))[1:]])


@pytest.mark.parametrize("settings", [{}, {"model.norm": "batch"}, {"data.task": "regression"}])
def test_two_sites_keep_their_functions_whatever_their_scaling_columns_and_categories(command, settings):
    site("a", 50, ["age", "dose", "ward"], ["x", "y"], settings=settings)
    site("b", 62, ["ward", "dose", "age"], ["w", "y"], missing=True, settings=settings)
    models = ModelSet(
        fedalign.load_config("a"), [Path("a"), Path("b")], [(one, fedalign.load_config(one)) for one in "ab"]
    )
    for member in models.members:
        for data in models.datasets:
            found = torch.cat([logits for logits, _ in models.outputs(member.state, data.batches("test"))]).double()
            mean, std = models.description.table.target or (0, 1)
            expected = fedalign.load_run(member.name).predict(f"{data.name}-data/test.csv")[data.examples("test").rows]
            torch.testing.assert_close(found * std + mean, expected.double(), rtol=1e-4, atol=1e-4)


def test_the_printed_scores_are_what_the_fused_file_predicts_and_exports(command):
    labels = {
        "a": site("a", 50, ["age", "dose", "ward"], ["x", "y"]),
        "b": site("b", 62, ["ward", "dose", "age"], ["w", "y"]),
    }
    out = command("fuse a b --config a --data a --data b --out fused.safetensors")
    printed = re.findall(r"([\d.]+)%", re.search("Fused: mean.*", out)[0])[:2]
    right = [(predicted(command, "fused.safetensors", f"{name}-data/test.csv") == labels[name]).mean() for name in "ab"]
    assert printed == [f"{100 * share:.2f}" for share in right]
    command("export fused.safetensors --out exported")
    torch.testing.assert_close(load_file("exported/model.safetensors"), load_file("fused.safetensors"))
    with pytest.raises(InputError, match="could not record the new model's inputs"):
        command("fuse a b --config a --out fused.pt")
    with pytest.raises(InputError, match="does not say how its model is built"):
        command("predict a/model.json a-data/test.csv")


def test_other_columns_are_named(command):
    site("a", 50, ["age", "dose"], ["x"])
    site("b", 50, ["age", "ward"], ["x", "y"])
    with pytest.raises(InputError, match="a and b read different columns: only one of them has 'dose'"):
        command("barrier a b --config a --json")


@pytest.mark.parametrize("model", [{}, {"model.name": "tests.toys:normalised_convnet", "model.width": None}])
def test_images_of_another_scaling_are_converted(command, model):
    runs = [toys.run(name, ONE_CLIENT, model, {"data.normalize": name == "a"}) for name in "ab"]
    for line in ("a b --config a", "a b --config b"):
        found = json.loads(command(f"barrier {line} --json"))["models"]
        assert [one["loss"] for one in found] == pytest.approx([run.metrics[-1]["loss"] for run in runs], abs=1e-4)


def padded(num_classes):
    return torch.nn.Sequential(
        torch.nn.Conv2d(1, 2, 3, padding=1), torch.nn.Flatten(), torch.nn.Linear(72, num_classes)
    )


def test_a_padded_convolution_takes_the_first_models_scaling_and_refuses_another(command):
    model = {"model.name": f"{__name__}:padded", "model.width": None}
    plain, _ = (toys.run(name, ONE_CLIENT, model, {"data.normalize": name == "b"}) for name in "ab")
    found = json.loads(command("barrier a a --config b --json"))["models"][0]
    assert found["loss"] == pytest.approx(plain.metrics[-1]["loss"], abs=1e-5)
    with pytest.raises(InputError, match=r"b was trained with images scaled by the mean.*data.normalize"):
        command("barrier a b --config b --json")


def test_padded_convolutions_with_other_classes_and_validation_examples_merge(command):
    for name, classes in (("a", [0, 1]), ("b", [1, 2])):
        model = {"model.name": f"{__name__}:padded", "model.width": None}
        toys.run(name, ONE_CLIENT, model, {"data.classes": classes, "data.validation": 0.2})
    command("fuse a b --config a --data a --data b --method ties --density 1 --scale 0.5,1 --out both.safetensors")
    assert len(load_file("both.safetensors")["2.bias"]) == 3


def test_an_architecture_that_is_only_spelt_differently_is_accepted(command):
    run = toys.run("a", ONE_CLIENT, {"model.norm": "none"})
    toys.run("b", ONE_CLIENT, {"model.depth": 2, "data.interpolation": "bilinear"})
    assert json.loads(command("barrier a b --config b --json"))["models"][0]["accuracy"] == run.metrics[-1]["accuracy"]
    toys.run("c", ONE_CLIENT, {"data.interpolation": "nearest"})
    with pytest.raises(InputError, match=r"c was trained with data.interpolation = nearest, not bilinear"):
        command("barrier a c --config a --json")


@pytest.mark.parametrize("adapters", [{}, {"model.lora_rank": 2, "model.init": "a"}])
def test_an_export_keeps_its_activation(command, adapters):
    if adapters:
        pytest.importorskip("peft")
    toys.run("a", ONE_CLIENT, {"model.activation": "tanh"})
    run = toys.run("b", ONE_CLIENT, {"model.activation": "tanh"}, adapters)
    command("export b --out exported")
    found = json.loads(command("barrier exported a --config a --json"))["models"][0]
    assert found["loss"] == pytest.approx(run.metrics[-1]["loss"], abs=1e-5)
    with pytest.raises(InputError, match=r"exported was trained with model.activation = tanh, not relu"):
        command("barrier exported a --config a --set model.activation=relu --json")


def test_vectors_that_were_scaled_as_a_whole_are_not_read_column_by_column(command):
    rows, labels = np.random.default_rng(0).normal([0, 50], [1, 9], (40, 2)), np.arange(40) % 2
    np.savez("rows.npz", x_train=rows, y_train=labels, x_test=rows, y_test=labels)
    data = {"data.name": "npz", "data.root": "rows.npz"}
    toys.run("a", ONE_CLIENT, data)
    toys.run("b", ONE_CLIENT, data, {"data.mean": [25.0], "data.std": [25.0]})
    for line in ("a b --config a", "a b --config b", "b a --config a"):
        with pytest.raises(InputError, match=r"scaled one by one.*data\.mean"):
            command(f"barrier {line} --json")


def language_model(folder, words, *, lower=False, **changes):
    """The same function of text in any order of `words`, saved as transformers saves it."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    tokeniser = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "?"))
    tokeniser.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if lower:
        tokeniser.normalizer = tokenizers.normalizers.Lowercase()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokeniser).save_pretrained(folder)
    sizes = {
        "vocab_size": 5,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, initializer_range=0.3, **changes))
    for layer in (model.model.embed_tokens, model.lm_head):
        layer.weight.data = layer.weight.data[np.argsort(np.argsort(words))]
    model.save_pretrained(folder)


@pytest.mark.parametrize(
    ("words", "changes", "message"),
    [
        ("?bcad", {}, None),
        ("?abcd", {"max_position_embeddings": 64}, None),
        ("?abce", {}, "other has another tokeniser.*only one has 'd'"),
        ("?abcd", {"lower": True}, "splits text in another way"),
        ("?abcd", {"hidden_act": "gelu"}, "other was trained with hidden_act = gelu, not silu"),
    ],
)
def test_a_librarys_folder_is_read_with_its_own_tokeniser_and_config(command, words, changes, message):
    language_model("first", list("?abcd"))
    language_model("other", list(words), **changes)
    Path("text.txt").write_text("a b c d d a c " * 40)
    Path("c.toml").write_text(
        'data = {name = "text", root = "text.txt", context = 8}\nmodel = {name = "huggingface", pretrained = "first"}\n'
        'partition.name = "iid"\nengine.device = "cpu"\nbarrier.points = 3'
    )
    if message:
        with pytest.raises(InputError, match=message):
            command("barrier first other --config c.toml --json")
    else:
        losses = json.loads(command("barrier first other --config c.toml --json"))["curve"]["loss"]
        assert losses == pytest.approx([losses[0]] * 3, abs=1e-6)
