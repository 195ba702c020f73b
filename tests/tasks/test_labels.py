"""Several labels and masks, from files and Datasets to batches."""

import numpy as np
import pytest
import torch
from PIL import Image

import fedalign
from fedalign.cli import main
from fedalign.errors import InputError
from tests import tables, toys
from tests.tasks import samples

MASKS = {"data.task": "segmentation"}
PAIR = []


def pair():
    return PAIR


def load(*changes):
    return fedalign.load_federation(toys.config(*changes))


def in_source_order(data, split="test"):
    inputs, labels = next(data.batches(split, 1_000))
    order = data.examples(split).rows.argsort()
    return inputs[order], labels[order].numpy()


@pytest.mark.parametrize("pad_mode", ["zeros", "reflect"])
def test_augmentation_moves_the_mask_with_its_image(tmp_path, pad_mode):
    masks = np.random.default_rng(0).integers(0, 5, (40, 9, 14), np.uint8)
    # Each pixel spells its class, and no pixel is black, as zero padding is.
    images = np.stack([masks + 1] * 3, -1)
    changes = {"data.augment": ["crop", "flip"], "data.pad_mode": pad_mode, "data.normalize": False}
    source = samples.save(tmp_path / "a.npz", (images, masks), (images, masks))
    data = load(source, MASKS, changes, {"data.ignore_label": 4}).data
    batches = list(data.training_batches(16, np.random.default_rng(0)))
    inputs, labels = map(torch.cat, zip(*batches, strict=True))
    spelt = (inputs[:, 1] * 255).round().long() - 1
    assert torch.equal(labels, torch.where((spelt == -1) | (spelt == 4), -100, spelt))
    assert bool((spelt == -1).any()) == (pad_mode == "zeros")
    assert sum(any(np.array_equal(one, mask) for mask in masks) for one in spelt.numpy()) < 5


@pytest.mark.parametrize("side", [6, 100])
def test_a_mask_is_resized_by_the_nearest_pixel(tmp_path, side):
    changes = {"data.resize": side, "data.channels": 3}
    inputs, labels = in_source_order(load(samples.segmentation(tmp_path), changes).data)
    masks = [Image.fromarray(mask).resize((side, side), Image.NEAREST) for mask in samples.painted(10, 1)[1]]
    assert inputs.shape == (10, 3, side, side)
    assert np.array_equal(np.where(labels == -100, 255, labels), masks)


@pytest.mark.parametrize(
    "form",
    [
        lambda image, mask: (Image.fromarray(image), Image.fromarray(mask).convert("P")),
        lambda image, mask: (torch.tensor(image)[None], torch.tensor(mask)[None].float()),
        lambda image, mask: {"image": image, "mask": mask[..., None].astype(np.int64)},
        lambda image, mask: (image, np.where(mask == 255, -100, mask.astype(int))),
    ],
)
def test_a_dataset_gives_the_masks_that_an_npz_does(tmp_path, form):
    changes = samples.segmentation(tmp_path)
    PAIR[:] = [list(map(form, *split)) for split in (samples.painted(32, 0), samples.painted(10, 1))]
    ours, theirs = (load(changes, source).data for source in ({"data.name": f"{__name__}:pair"}, {}))
    for split in ("train", "test"):
        torch.testing.assert_close(list(ours.batches(split, 7)), list(theirs.batches(split, 7)), rtol=0, atol=0)


def test_a_table_and_a_dataset_give_the_labels_that_an_npz_does(tmp_path):
    changes, splits = samples.multi_label(tmp_path), (samples.tagged(96, 0), samples.tagged(40, 1))
    PAIR[:] = [list(zip(*map(torch.tensor, split), strict=True)) for split in splits]
    (tmp_path / "table").mkdir()
    for name, (rows, labels) in zip(("train", "test"), splits, strict=True):
        columns = dict(zip("abcde", rows.T.tolist(), strict=True)) | dict(zip(samples.LABELS, labels.T, strict=True))
        tables.write_csv(tmp_path / "table" / f"{name}.csv", columns)
    table = {"data.name": "table", "data.root": str(tmp_path / "table"), "data.label_columns": samples.LABELS}
    plain = load(changes).data
    assert plain.classes == samples.LABELS and np.array_equal(in_source_order(plain)[1], splits[1][1])
    for source in (table, {"data.name": f"{__name__}:pair"}):
        torch.testing.assert_close(
            list(load(changes, source).data.batches("train", 9)), list(plain.batches("train", 9))
        )
    chosen = load(changes, {"data.classes": ["blue", "red"]}).data
    assert chosen.classes == ["red", "blue"] and np.array_equal(in_source_order(chosen)[1], splits[1][1][:, [0, 2]])
    assert chosen.fingerprint != plain.fingerprint


@pytest.mark.parametrize(
    ("values", "changes", "classes", "labels"),
    [
        ([0, 255, 0, 255], {}, ["0", "255"], [0, 1, 0, 1]),
        ([1, 2, 3, 3], {}, ["1", "2", "3"], [0, 1, 2, 2]),
        ([0, 1, -1, 1], {"data.ignore_label": -1}, ["0", "1"], [0, 1, -100, 1]),
        ([0, 128, 255, 7], {"data.classes": [0, 128, 255]}, ["0", "128", "255"], [0, 1, 2, -100]),
    ],
)
def test_the_values_in_masks_become_classes(tmp_path, values, changes, classes, labels):
    split = np.zeros((8, 2, 2), np.uint8), np.tile(np.reshape(values, (2, 2)), (8, 1, 1))
    data = load(samples.save(tmp_path / "a.npz", split, split), MASKS, changes).data
    assert data.classes == classes
    assert in_source_order(data)[1][0].flatten().tolist() == labels


def test_a_named_class_that_is_ignored_has_no_logit(tmp_path):
    images, masks = samples.painted(16, 0)
    split = images, masks % 255
    source = samples.save(tmp_path / "a.npz", split, split, classes=samples.SHAPES)
    federation = load(source, MASKS, {"data.ignore_label": 0})
    assert (federation.data.classes, federation.num_classes) == (["bright", "dark"], 2)
    pixels = sum(federation.client_class_counts(client, 0) for client in range(4))
    assert pixels.tolist() == [(masks == 1).sum(), (masks == 2).sum()]


def test_dirichlet_skews_by_the_rarest_label_and_says_so(tmp_path, capsys):
    changes = samples.multi_label(tmp_path) | {"partition.name": "dirichlet", "partition.alpha": 0.3}
    federation, (_, labels) = load(changes), samples.tagged(96, 0)
    train = federation.data.examples("train")
    rarest = [next((name for name in (2, 1, 0) if row[name]), 3) for row in labels[train.rows]]
    assert federation.group_names(0) == [*samples.LABELS, "no label"] and train.labels.tolist() == rarest
    assert (federation.class_counts(0) == 0).any()
    (tmp_path / "a.toml").write_text(fedalign.config.dump_config(toys.config(changes)))
    with pytest.raises(SystemExit, match="0"):
        main(["partition", str(tmp_path / "a.toml"), "--out", str(tmp_path / "page.html")])
    assert "a class stands for an example's rarest label" in " ".join(capsys.readouterr().out.split())


def test_masks_are_grouped_by_the_class_that_is_most_over_represented(tmp_path):
    masks = np.array([[[0, 0], [0, 1]], [[0, 0], [0, 0]], [[0, 1], [1, 1]], [[0, 0], [0, 2]], [[9, 9], [9, 9]]])
    split = np.zeros(masks.shape, np.uint8), masks
    data = load(samples.save(tmp_path / "a.npz", split, split), MASKS, {"data.ignore_label": 9}).data
    train = data.examples("train")
    # The totals are 11, 4 and 1, so the first mask holds 3/11 of class 0 and only 1/4 of class 1.
    assert [data.groups[label] for label in train.labels[train.rows.argsort()]] == ["0", "0", "1", "2", "no label"]


IMAGES = np.zeros((8, 5, 6), np.uint8)
SOME = np.arange(IMAGES.size).reshape(IMAGES.shape) % 3


@pytest.mark.parametrize(
    ("task", "labels", "message"),
    [
        ("classification", SOME, 'for masks, set data.task = "segmentation"'),
        ("classification", SOME[:, 0] % 2, 'set data.task = "multi-label"'),
        ("multi-label", SOME[:, 0], "0 or 1, not 2"),
        ("multi-label", np.where(SOME[:, 0], 1, np.nan), "0 or 1, not nan"),
        ("multi-label", SOME[:, 0, 0], "two or more labels"),
        ("multi-label", 0 * SOME[:, 0], "nothing to learn"),
        ("segmentation", SOME[:, :4], "should be 5×6, as its image is"),
        ("segmentation", np.stack([SOME] * 3, -1), "and not 5×6×3"),
        ("segmentation", SOME / 255, "do not scale masks"),
        ("segmentation", SOME + 2**16, "up to 32,767"),
        ("segmentation", SOME[:7], "8 images but 7×5×6 labels"),
        ("segmentation", 0 * SOME, "needs at least two"),
        ("segmentation", np.where(SOME == 2, 255, SOME), "If 255 marks pixels that do not count"),
        ("segmentation", SOME - 1, "If -1 marks pixels that do not count"),
    ],
)
def test_labels_of_another_kind_are_refused(tmp_path, task, labels, message):
    with pytest.raises(InputError, match=message):
        load(samples.save(tmp_path / "a.npz", (IMAGES, labels), (IMAGES, labels)), {"data.task": task})


def test_the_splits_must_have_the_same_labels(tmp_path):
    (rows, labels), task = samples.tagged(20, 0), {"data.task": "multi-label"}
    with pytest.raises(InputError, match=r"y_test has 2 labels, but .* has 3"):
        load(samples.save(tmp_path / "a.npz", (rows, labels), (rows, labels[:, :2])), task)
    with pytest.raises(InputError, match="names 2 labels, and gives each example 3"):
        load(samples.save(tmp_path / "b.npz", (rows, labels), (rows, labels), classes=["a", "b"]), task)
    with pytest.raises(InputError, match="the masks hold 255, and the data names the classes 0 to 2"):
        load(samples.segmentation(tmp_path), {"data.ignore_label": None})


@pytest.mark.parametrize("task", ["multi-label", "segmentation"])
@pytest.mark.parametrize(
    "setting",
    [("local.name", "ntd"), ("local.name", "logit-adjust"), ("stream.name", "shuffled")],
)
def test_what_needs_classes_is_refused_by_name(task, setting):
    with pytest.raises(InputError, match=f'{setting[0]} = "{setting[1]}" needs one class for each example.*"{task}"'):
        toys.config({"data.task": task}, dict([setting]))


def test_a_source_or_columns_of_another_task_are_refused():
    with pytest.raises(InputError, match=r'"cifar10" holds no labels for data.task = "segmentation"; use "npz" or'):
        toys.config(MASKS, {"data.name": "cifar10"})
    several = toys.config({"data.name": "table", "data.task": "multi-label", "data.label_columns": samples.LABELS})
    with pytest.raises(InputError, match=r'data.label_columns needs data.task = "multi-label"'):
        fedalign.load_config(several, {"data.task": "classification", "data.label_column": "red"})


def test_load_federation_loads_what_the_run_does(tmp_path):
    columns = tables.patients()
    columns["site"] = columns.pop("client")
    changes = {"data.root": str(tables.write_csv(tmp_path / "sites.csv", columns)), "partition.column": "site"}
    with pytest.warns(UserWarning, match="no test split"):
        run = toys.run(tmp_path / "run", tables.BASE, changes, {"rounds": 1})
        federation = fedalign.load_federation(run.path)
    assert [feature.column for feature in federation.data.schema.features] == ["dose", "income", "ward", "cost"]
    loss = fedalign.fusion.score(run.model(), federation.data.batches("test", 64)).loss
    assert loss == pytest.approx(run.metrics[-1]["loss"])


@pytest.mark.filterwarnings("ignore:the data has no test split")
def test_a_text_has_one_digest_in_tables_of_any_width(tmp_path):
    def digests(name, last):
        columns = {"text": [*("ab" * n for n in range(1, 12)), last], "label": [0, 1] * 6}
        keys = {"data.name": "table", "data.root": str(tables.write_csv(tmp_path / name, columns))}
        return load(keys, {"data.text_column": "text"}).data.example_digests()

    assert len(digests("narrow.csv", "b") & digests("wide.csv", "b" * 40)) >= 10
