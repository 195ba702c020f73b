import json
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from torchvision.datasets import ImageFolder

from fedalign.errors import InputError
from tests.data import layouts
from tests.data.layouts import contents, examples, load, npz, png

NAMES = ["ant", "bee", "cod"]
IMAGE = np.zeros((4, 4, 3), np.uint8)


def shard(path, labels, names=None):
    table = pyarrow.table({"image": [png(IMAGE)] * len(labels or "ab")} | ({"label": labels} if labels else {}))
    features = {"info": {"features": {"label": {"names": names or []}}}}
    pyarrow.parquet.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), path)


def named(data, split):
    return [data.classes[label] for label in contents(data, split)[1]]


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ([0, 1], ["ant", "cod"]),
        ([2, 0], ["Cod", "Bee", "Ant"]),
        ([0, 1], ["ant", "cod", "unused"]),
        ([0, 2], None),
        (["ant", "cod"], None),
    ],
)
def test_parquet_classes_are_matched_by_name(tmp_path, labels, names, recwarn):
    shard(tmp_path / "train-0.parquet", [0, 1, 2], NAMES)
    shard(tmp_path / "train-1.parquet", [0, 1], ["cod", "bee"])
    shard(tmp_path / "test.parquet", labels, names)
    data = load("folder", tmp_path)
    assert (data.classes, named(data, "train"), named(data, "test")) == (NAMES, [*NAMES, "cod", "bee"], ["ant", "cod"])
    assert not recwarn.list


def test_a_class_without_training_examples_is_named_on_every_load(tmp_path):
    shard(tmp_path / "train.parquet", [2, 2], NAMES)
    shard(tmp_path / "test.parquet", [0, 0, 0, 1], ["cod", "eel"])
    for _ in range(2):
        with pytest.warns(UserWarning, match="no training example of class 'ant', 'bee', 'eel', so 25.0% of the test"):
            assert named(load("folder", tmp_path), "test") == ["cod"] * 3 + ["eel"]
    with pytest.raises(InputError, match="test examples are of class '0', unknown to the training split"):
        load("npz", npz(tmp_path / "from-one.npz", y_train=layouts.TRAIN[1] + 1))


def test_names_that_match_none_are_refused_unless_they_are_the_labels(tmp_path):
    shard(tmp_path / "train.parquet", [0, 1, 2], NAMES)
    shard(tmp_path / "test.parquet", [2, 1], ["0", "1", "2"])
    assert named(load("folder", tmp_path), "test") == ["cod", "bee"]
    shard(tmp_path / "test.parquet", [2, 1], ["Ameise", "Biene", "Dorsch"])
    with pytest.raises(InputError, match="cannot be matched"):
        load("folder", tmp_path)


def test_folders_that_differ_in_case_are_one_class(tmp_path):
    root = layouts.class_folders(tmp_path, NAMES, examples(3, 3, (4, 4, 3)), ([IMAGE, IMAGE], [0, 2]))
    (root / "test/cod").rename(root / "test/Cod")
    with pytest.warns(UserWarning, match="read 'Cod' as 'cod'"):
        data = load("folder", root)
    assert (data.classes, sorted(named(data, "test"))) == (NAMES, ["ant", "cod"])
    (root / "test/Cod").rename(root / "test/cods")
    with pytest.raises(InputError, match="50% of the test examples are of class 'cods'"):
        load("folder", root)


def test_held_out_images_play_no_part_in_the_normalisation(tmp_path):
    images, labels = examples(12, 3, (4, 4, 3))
    root = layouts.class_folders(tmp_path, NAMES, (images, labels), ([IMAGE], [0]))
    with pytest.warns(UserWarning, match="no test split"):
        data = load("folder", root / "train", layout="class", test_share=0.25)
    inputs, _ = next(data.batches("train", 12))
    np.testing.assert_allclose(inputs.mean((0, 2, 3)), 0, atol=1e-5)
    np.testing.assert_allclose(inputs.std((0, 2, 3), correction=0), 1, atol=1e-5)


@pytest.mark.parametrize("withheld", [[-1, -1], [None, None], None])
def test_validation_stands_in_for_an_unlabelled_test_split(tmp_path, withheld):
    shard(tmp_path / "train.parquet", [0, 1, 2], NAMES)
    shard(tmp_path / "test.parquet", withheld, NAMES)
    with pytest.warns(UserWarning) as warned:
        assert load("folder", tmp_path).holds_out_test
    assert any("no test split" in str(warning.message) for warning in warned)
    for labels, expected in ([2, 1], ["cod", "bee"]), ([0], ["ant"]):
        shard(tmp_path / "validation.parquet", labels, NAMES)
        with pytest.warns(UserWarning, match=r"test\.parquet has no labels"):
            assert named(load("folder", tmp_path), "test") == expected


@pytest.mark.parametrize("mended", [False, True])
def test_a_factory_whose_test_folder_lacks_a_class(tmp_path, monkeypatch, mended):
    root = layouts.class_folders(tmp_path, NAMES, examples(3, 3, (4, 4, 3)), ([IMAGE, IMAGE], [0, 2]))
    test = ImageFolder(root / "test", target_transform=[0, 2].__getitem__ if mended else None)
    monkeypatch.setitem(sys.modules, "fish", type(sys)("fish"))
    sys.modules["fish"].make = lambda: (ImageFolder(root / "train"), test)
    assert named(load("fish:make", tmp_path), "test") == ["ant", "cod"]


def test_an_array_s_names_that_differ_in_case_are_one_class(tmp_path):
    images = np.stack([IMAGE] * 2)
    path = npz(tmp_path / "a.npz", (images, np.array(["ant", "bee"])), (images, np.array(["Bee", "ant."])))
    with pytest.warns(UserWarning, match="join_names"):
        data = load("npz", path)
    assert (data.classes, named(data, "test")) == (["ant", "bee"], ["bee", "ant"])
