"""`fedalign predict` and `Run.predict` give new inputs what the run gave its own."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from fedalign import load_run
from fedalign.errors import InputError
from tests import tables, texts, toys
from tests.models import zoo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ONE = {"rounds": 1}


def predicted(capsys, *arguments):
    capsys.readouterr()
    assert zoo.command("predict", *arguments) == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def refusal(capsys, *arguments):
    assert zoo.command(*arguments) == 2
    return capsys.readouterr().err


def assert_repeats(run, inputs, labels):
    assert cross_entropy(run.predict(inputs), labels).item() == pytest.approx(run.metrics[-1]["loss"], rel=1e-5)


@pytest.mark.parametrize("size", [None, 7, 96])
def test_images_as_files_pictures_and_arrays(tmp_path, capsys, size):
    data, images, labels = zoo.photos(tmp_path / "data")
    run = toys.run(tmp_path / "run", zoo.BASE, data, {"data.resize": size, "model.width": 4, "client.lr": 1e-3})
    arrays, folder = np.stack(images), shutil.move(tmp_path / "data/test", tmp_path / "new")
    shutil.rmtree(tmp_path / "data")
    np.save(tmp_path / "new.npy", arrays)
    files = sorted(folder.glob("*/*"))
    for inputs in (folder, files, images, arrays, torch.tensor(arrays).permute(0, 3, 1, 2), tmp_path / "new.npy"):
        assert_repeats(run, inputs, labels)
    rows, shares = predicted(capsys, run.path, folder, "--probabilities"), run.predict(folder).softmax(1)
    assert [row["file"] for row in rows] == list(map(str, files))
    assert [row["prediction"] for row in rows] == [zoo.CLASSES[label] for label in shares.argmax(1)]
    assert [float(row["p(dusk)"]) for row in rows] == pytest.approx(shares[:, 1].tolist(), abs=1e-6)
    large = images[0].resize((33, 20)).convert("RGBA")
    alike = large.resize((size or 10,) * 2, Image.Resampling.BILINEAR)
    torch.testing.assert_close(run.predict(large), run.predict([alike]))


def test_inputs_on_another_scale_or_of_another_shape_are_refused(tmp_path):
    run = toys.run(tmp_path / "bytes", ONE)
    for inputs, message in [
        (torch.rand(2, 1, 6, 6), "whole numbers from 0 to 255"),
        (np.zeros((2, 6, 7), np.uint8), "6×6×1 images"),
        (Image.new("I;16", (6, 6)), "deeper than 8 bits"),
        ([], "nothing to predict"),
        (tmp_path / "absent", "does not exist"),
        (run.path, "holds no images"),
        (run.path / "config.toml", "not an image"),
    ]:
        with pytest.raises(InputError, match=message):
            run.predict(inputs)
    rows, labels = np.random.default_rng(0).normal(size=(40, 5)), np.arange(40) % 2
    np.savez(tmp_path / "a.npz", x_train=rows, y_train=labels, x_test=rows, y_test=labels)
    run = toys.run(tmp_path / "floats", ONE, {"data.name": "npz", "data.root": str(tmp_path / "a.npz")})
    assert_repeats(run, rows, torch.tensor(labels))
    with pytest.raises(InputError, match="trained on floats"):
        run.predict(Image.new("L", (5, 1)))


def test_rows_are_read_by_name_and_standardised_as_in_training(tmp_path, capsys):
    (tmp_path / "data").mkdir()
    new = tables.patients(20, seed=1)
    for split, columns in (("train", tables.patients()), ("test", new)):
        tables.write_csv(tmp_path / f"data/{split}.csv", columns)
    root = {"data.root": str(tmp_path / "data")}
    run = toys.run(tmp_path / "classes", tables.classification(tmp_path), root, ONE)
    assert_repeats(run, new, torch.tensor([label == "low" for label in new["label"]]).long())
    run = toys.run(tmp_path / "numbers", tables.regression(tmp_path), root, ONE)
    file = tables.write_csv(tmp_path / "new.tsv", {key: new[key] for key in ("ward", "income", "dose")}, delimiter="\t")
    assert zoo.command("predict", run.path, file, "--out", tmp_path / "out.csv") == 0
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [int(row["row"]) for row in rows] == list(range(2, 22))
    errors = np.array([float(row["prediction"]) for row in rows]) - new["cost"]
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(run.metrics[-1]["rmse"], rel=1e-5)
    assert "never overwritten" in refusal(capsys, "predict", run.path, file, "--out", tmp_path / "out.csv")
    assert "needs classes" in refusal(capsys, "predict", run.path, file, "--probabilities")
    assert "model.width cannot change" in refusal(capsys, "predict", run.path, file, "--set", "model.width=3")
    file.write_text("ward;income;dose\neast;1,5;much\n")
    assert "row 2: 'dose' should be a plain number" in refusal(
        capsys, "predict", run.path, file, "--set", "data.decimal=,"
    )
    assert zoo.command("export", run.path, "--out", tmp_path / "out") == 0
    mean, std = json.loads((tmp_path / "out/model.json").read_text())["table"]["target"]
    assert f"multiply its output by {std!r} and add {mean!r}" in capsys.readouterr().out


def test_texts_in_a_table_or_one_on_a_line(tmp_path, capsys):
    data, [written], labels = zoo.reviews(tmp_path / "data")
    for file in (tmp_path / "data").iterdir():
        file.write_text(file.read_text().replace("day", "-1").replace("dusk", "=SUM(A1)"))
    run = toys.run(tmp_path / "run", zoo.BASE, texts.GPT, data)
    (tmp_path / "lines.txt").write_text("\n\n".join(written))
    shutil.copy(tmp_path / "data/test.csv", tmp_path / "table.txt")
    column = pytest.importorskip("pandas").Series(written)
    for inputs in (written, column, tmp_path / "data/test.csv", tmp_path / "lines.txt", tmp_path / "table.txt"):
        assert_repeats(run, inputs, labels)
    rows, shown = predicted(capsys, run.path, tmp_path / "lines.txt"), ["-1", "'=SUM(A1)", "night"]
    expected = [(str(1 + 2 * at), shown[label]) for at, label in enumerate(run.predict(written).argmax(1))]
    assert [(row["row"], row["prediction"]) for row in rows] == expected
    with pytest.warns(UserWarning, match="1 of 1 texts were cut"):
        assert run.predict(["a cat " * 50]).shape == (1, 3)


def test_a_language_model_names_the_next_token(tmp_path, capsys):
    run = texts.run(tmp_path, "run", {"rounds": 8})
    (tmp_path / "new.txt").write_text("a dog ran, a dog ran, a do\nAnn:\n")
    assert [row["prediction"] for row in predicted(capsys, run.path, tmp_path / "new.txt")] == ["g", "\\n"]


def test_token_ids_from_a_factory(tmp_path):
    run = toys.run(tmp_path, texts.GPT, ONE, {"data.name": "tests.texts:ragged", "data.tokens": True})
    rows, labels = zip(*texts.ragged()[1], strict=True)
    assert_repeats(run, rows, torch.tensor(labels))
    for inputs, message in ((["a cat"], "not text"), ([[9]], "ids from 0 to 6"), ([[1] * 7], "takes 1 to 6")):
        with pytest.raises(InputError, match=message):
            run.predict(inputs)


def test_a_factorys_model_comes_back_as_a_module_and_as_a_state_dict(tmp_path, capsys):
    run = toys.run(tmp_path / "run", ONE, {"model.name": "tests.toys:Awkward"})
    state = torch.get_rng_state()
    model = load_run(run.path).model()
    assert isinstance(model, toys.Awkward) and not model.training and torch.equal(state, torch.get_rng_state())
    assert zoo.command("export", run.path, "--out", tmp_path / "out") == 0
    for found in (model.state_dict(), load_file(tmp_path / "out/model.safetensors")):
        torch.testing.assert_close(dict(found), toys.weights(run), rtol=0, atol=0)
    assert "never overwritten" in refusal(capsys, "export", run.path, "--out", tmp_path / "out")
    run.model_path.unlink()
    assert "model.safetensors is missing" in refusal(capsys, "export", run.path, "--out", tmp_path / "other")


def test_an_adapter_on_weights_of_ones_own_takes_them_along(tmp_path):
    peft = pytest.importorskip("peft")
    data, columns, labels = zoo.reviews(tmp_path / "data")
    settings = zoo.BASE | data | zoo.language(tmp_path / "model", "BertModel", zoo.MLP)
    first = toys.run(tmp_path / "first", settings)
    run = toys.run(tmp_path / "run", settings, {"model.init": str(first.path), "model.lora_rank": 2})
    shutil.rmtree(first.path)
    moved = shutil.move(tmp_path / "model", tmp_path / "moved")
    assert zoo.command("export", run.path, "--out", tmp_path / "out", "--set", f"model.pretrained={moved}") == 0
    config = zoo.transformers.AutoConfig.from_pretrained(tmp_path / "out/base")
    base = zoo.transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out/base", config=config)
    inputs = zoo.transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(
        *columns, padding=True, return_tensors="pt"
    )
    loss = peft.PeftModel.from_pretrained(base, tmp_path / "out")(**inputs, labels=labels).loss
    assert loss.item() == pytest.approx(run.metrics[-1]["loss"], rel=1e-5)
    assert peft.PeftConfig.from_pretrained(tmp_path / "out").base_model_name_or_path == str(tmp_path / "out/base")


def test_a_permuted_stream_is_refused(tmp_path):
    with pytest.raises(InputError, match="permuted stream"):
        toys.run(tmp_path, ONE, {"stream.name": "permuted"}).predict(np.zeros((1, 6, 6), np.uint8))
