"""The commands of docs/tasks.md run, on tiny made-up data."""

import re
import shlex
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import fedalign
from fedalign.cli import main
from tests import tables
from tests.tasks import samples
from tests.toys import ROOT

SHORT = ["rounds=1", "engine.workers=0", "barrier.points=3", "barrier.pairs=1", "barrier.to_global=0"]


@pytest.fixture
def follow(tmp_path, monkeypatch, undrawn):
    """Saves the page's files, and gives a function that runs the commands which hold a word."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    text = (ROOT / "docs/tasks.md").read_text(encoding="utf-8")
    for content, file in re.findall(r"```\w+\n(# (\w+\.\w+)\n.*?)```", text, re.DOTALL):
        (tmp_path / file).write_text(content, encoding="utf-8")

    def run(word, *settings):
        for line in re.findall(rf"^fedalign (.*{word}.*)", text, re.MULTILINE):
            changes = [part for setting in (*SHORT, *settings) for part in ("--set", setting)]
            with pytest.raises(SystemExit, match="0"):
                main(shlex.split(line) + (changes if line.startswith("run") else []))

    return run


@pytest.mark.filterwarnings("ignore:the data has no test split")
def test_the_multi_label_table(follow, tmp_path, capsys):
    rows, labels = samples.tagged(120, 0)
    columns = dict(zip(["a", "b", "c", "d", "e", "fever", "cough", "rash"], [*rows.T, *labels.T], strict=True))
    tables.write_csv(tmp_path / "patients.csv", columns)
    follow("symptoms", "barrier.every=0", "output.report=false")
    assert "row,prediction,p(fever),p(cough),p(rash)" in capsys.readouterr().out
    assert 0 < fedalign.load_run("runs/weighted").metrics[-1]["auroc"] <= 1


def test_the_u_net_s_dice_is_scikit_learn_s(follow, tmp_path):
    metrics = pytest.importorskip("sklearn.metrics")
    shutil.copytree(ROOT / "examples/segmentation", tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("isbi"))
    folder, (images, _) = tmp_path / "isbi/data/membrane/train", samples.painted(15, 0, 64, 64)
    for kind, pictures in (("image", images), ("label", np.where(images > 170, 0, 255).astype(np.uint8))):
        (folder / kind).mkdir(parents=True)
        for number, picture in enumerate(pictures):
            Image.fromarray(picture).save(folder / kind / f"{number}.png")
    follow(
        "membranes",
        "data.train_size=12",
        "data.test_size=3",
        "partition.name=iid",
        "partition.clients=2",
        "model.args.width=2",
    )
    run = fedalign.load_run("runs/membranes")
    truth, predicted = (images[12:] > 170).ravel(), run.predict(images[12:]).argmax(1).numpy().ravel()
    expected = [metrics.f1_score(truth, predicted), metrics.jaccard_score(truth, predicted)]
    assert 0 < expected[0] < 1 and [run.metrics[-1][name] for name in ("dice", "iou")] == pytest.approx(expected)
    assert Image.open("masks/14.png").size == (64, 64)
    assert "Calibrated barriers are left out" in (run.path / "report.html").read_text(encoding="utf-8")
