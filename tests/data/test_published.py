import pickle
import shutil

import numpy as np
import pytest

from fedalign.config.data import DataSettings
from fedalign.data import load_data
from fedalign.errors import InputError
from tests.data import layouts
from tests.data.layouts import CIFAR10, TEST, TRAIN, archived, assert_holds, examples, load, planes, png, write

CIFAR10_FORMS = {
    "python2": lambda parent: layouts.cifar10_python(parent, "python2"),
    **{f"protocol{n}": lambda parent, n=n: layouts.cifar10_python(parent, n) for n in (2, 3, 4, 5)},
    "binary": layouts.cifar10_binary,
    "tar.gz": lambda parent: archived(layouts.cifar10_python(parent, "python2"), "gztar"),
    "binary tar": lambda parent: archived(layouts.cifar10_binary(parent), "tar"),
    "folders": layouts.class_folders,
    "numbered folders": lambda parent: layouts.class_folders(parent, "0123456789"),
    "zipped folders": lambda parent: archived(layouts.class_folders(parent), "zip"),
    "parquet": layouts.parquet,
    "parquet in another class order": lambda parent: layouts.parquet(parent, CIFAR10[::-1], lambda labels: 9 - labels),
    "parquet of names": lambda parent: layouts.parquet(parent, None, lambda labels: [CIFAR10[n] for n in labels]),
}
DIGITS = examples(20, 10, (28, 28, 1)), examples(10, 10, (28, 28, 1), seed=1)


def test_the_python2_fixture_is_a_real_pickle():
    batch = pickle.loads(layouts.python2_pickle(planes(TEST[0]), TEST[1]), encoding="bytes")
    np.testing.assert_array_equal(batch[b"data"], planes(TEST[0]))


@pytest.mark.parametrize("form", CIFAR10_FORMS)
def test_every_form_of_cifar10_gives_the_same_data(tmp_path, form):
    own = CIFAR10_FORMS[form](tmp_path / "data")
    reference = load("npz", layouts.npz(tmp_path / "reference.npz"))
    for root in (own, own.parent):
        data = load("cifar10", root)
        assert_holds(data)
        assert (data.classes, data.input_shape, data.root) == (CIFAR10, (3, 32, 32), str(root))
        assert data.fingerprint == reference.fingerprint


@pytest.mark.parametrize("form", ["python", "binary", "folders", "parquet"])
def test_cifar100_uses_fine_labels(tmp_path, form):
    train, test, names = examples(100, 100), examples(4, 100, seed=1), [f"name{n:02}" for n in range(100)]
    folder = tmp_path / f"cifar-100-{form}"
    for split, (images, labels) in (("train", train), ("test", test)):
        if form == "python":
            batch = {"data": planes(images), "fine_labels": labels, "coarse_labels": labels // 5}
            write(folder / split, pickle.dumps(batch))
            write(folder / "meta", pickle.dumps({"fine_label_names": names}))
        elif form == "binary":
            write(folder / f"{split}.bin", np.uint8(np.column_stack([labels // 5, labels, planes(images)])).tobytes())
            write(folder / "fine_label_names.txt", "\n".join(names).encode())
    if form == "folders":
        layouts.class_folders(tmp_path, names, train, test, folder.name)
    elif form == "parquet":
        layouts.parquet(tmp_path, names, train=train, test=test, columns=("img", "fine_label")).rename(folder)
    layouts.cifar10_python(tmp_path)
    data = load("cifar100", tmp_path)
    assert_holds(data, train, test)
    assert data.classes == names


@pytest.mark.parametrize("form", ["published", "zip", "sorted", "sorted without list", "sorted bare", "parquet"])
def test_every_form_of_tiny_imagenet_gives_the_same_labels(tmp_path, form):
    train, test, wnids = examples(6, 3, (64, 64, 3)), examples(3, 3, (64, 64, 3), seed=1), ["n01", "n02", "n03"]
    train[0][0] = train[0][0, ..., :1]
    if form == "parquet":
        root = layouts.parquet(tmp_path, wnids[::-1], lambda labels: 2 - labels, train, test, ("image", "label"))
        assert_holds(load("tiny-imagenet", root.rename(tmp_path / "tiny-imagenet")), train, test)
        return
    folder = tiny_imagenet(tmp_path, train, test, wnids, sorted_val="sorted" in form)
    if form in ("sorted without list", "sorted bare"):
        (folder / "val/val_annotations.txt").unlink()
    if form == "sorted bare":
        (folder / "wnids.txt").unlink()
    if form == "zip":
        archived(folder, "zip")
    data = load("tiny-imagenet", tmp_path)
    assert_holds(data, train, test)
    assert data.classes == wnids


def tiny_imagenet(parent, train, test, wnids, sorted_val=False):
    folder = parent / "tiny-imagenet-200"
    write(folder / "wnids.txt", "\n".join(wnids[::-1]).encode())
    write(folder / "test/images/test_0.JPEG", png(test[0][0]))
    for index, (image, label) in enumerate(zip(*train, strict=True)):
        write(folder / "train" / wnids[label] / f"images/{index}.JPEG", png(image if index else image[..., :1]))
        write(folder / "train" / wnids[label] / "boxes.txt", b"0 0 1 1")
    lines = []
    for index, (image, label) in enumerate(zip(*test, strict=True)):
        write(folder / "val" / (wnids[label] if sorted_val else "images") / f"val_{index}.JPEG", png(image))
        lines.insert(0, f"val_{index}.JPEG\t{wnids[label]}\t0\t0\t9\t9\r\n")
    write(folder / "val/val_annotations.txt", "".join(lines).encode("utf-8-sig"))
    return folder


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("val/images/val_1.JPEG", "val_1.JPEG is missing"),
        ("val/val_annotations.txt", "no labels"),
        ("train/n02", "no folder for class n02"),
        ("val", "val/ is missing"),
    ],
)
def test_a_part_of_tiny_imagenet_is_refused(tmp_path, lost, message):
    part = examples(3, 3, (64, 64, 3))
    (tiny_imagenet(tmp_path / "data", part, part, ["n01", "n02", "n03"]) / lost).rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match=message):
        load("tiny-imagenet", tmp_path / "data")


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_mnist_and_fashion_mnist_are_told_apart(tmp_path, suffix):
    clothes = examples(20, 10, (28, 28, 1), seed=2), DIGITS[1]
    raw = layouts.idx(tmp_path / "MNIST/raw", *DIGITS, suffix)
    layouts.idx(tmp_path / "FashionMNIST/raw", *clothes, suffix)
    for root in (tmp_path, raw.parent, raw):
        assert_holds(load("mnist", root), *DIGITS)
    assert_holds(load("fashion-mnist", tmp_path), *clothes)
    for root in (raw.parent, raw):
        with pytest.raises(InputError, match="a folder of mnist"):
            load("fashion-mnist", root)


def test_mnist_in_an_unnamed_folder_is_known_by_its_labels(tmp_path):
    train = DIGITS[0][0][:10], [5, 0, 4, 1, 9, 2, 1, 3, 1, 4]
    with pytest.raises(InputError, match="holds mnist"):
        load("fashion-mnist", layouts.idx(tmp_path, train, DIGITS[1]))


def test_fashion_mnist_folders_keep_the_published_order(tmp_path):
    names = ["t-shirt_top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "Ankle_Boot"]
    data = load("fashion-mnist", layouts.class_folders(tmp_path, names, *DIGITS, folder="clothes"))
    images, labels = layouts.contents(data, "test")
    np.testing.assert_array_equal(images[np.argsort(labels)], DIGITS[1][0])


BREAKABLE = [
    ("cifar10", layouts.cifar10_python, "data_batch_3"),
    ("cifar10", layouts.cifar10_binary, "data_batch_3.bin"),
    ("cifar10", layouts.parquet, "plain_text/train-00001-of-00002.parquet"),
    ("mnist", lambda parent: layouts.idx(parent, *DIGITS), "t10k-images-idx3-ubyte"),
    ("mnist", lambda parent: layouts.idx(parent, *DIGITS, ".gz"), "train-labels-idx1-ubyte.gz"),
]


@pytest.mark.parametrize(("name", "make", "file"), BREAKABLE)
@pytest.mark.parametrize("kept", [0, 0.5, 0.97])
def test_a_truncated_file_is_named_even_after_a_good_read(tmp_path, name, make, file, kept):
    path = make(tmp_path) / file
    load(name, tmp_path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=path.name):
        load(name, tmp_path)


@pytest.mark.parametrize(("name", "make", "file"), BREAKABLE)
def test_a_missing_file_is_an_error_and_not_a_download(tmp_path, name, make, file):
    (make(tmp_path) / file).unlink()
    with pytest.raises(InputError, match=f"{file.removesuffix('.gz')} is missing|one of 2 files, but 1"):
        load(name, tmp_path)


@pytest.mark.parametrize("form", ["gztar", "zip"])
def test_a_truncated_archive_is_named(tmp_path, form):
    path = archived(layouts.cifar10_python(tmp_path), form)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=f"{path.name} is damaged"):
        load("cifar10", tmp_path)


def test_a_wrong_root_is_an_error_and_not_a_download(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        load("cifar10", tmp_path / "typo")
    with pytest.raises(InputError, match="neither a folder nor"):
        load("cifar10", write(tmp_path / "notes.txt", b""))
    write(tmp_path / "CIFAR-100/unknown.h5", b"")
    with pytest.raises(InputError, match="CIFAR-100 holds no layout"):
        load("cifar100", tmp_path)
    folder = layouts.class_folders(tmp_path)
    for split in ("train", "test"):
        shutil.rmtree(folder / split / "cat")
    with pytest.raises(InputError, match="9 classes, but cifar10 has 10"):
        load("cifar10", tmp_path)


def test_the_default_root_is_the_environment_variable(tmp_path, monkeypatch):
    layouts.cifar10_binary(tmp_path)
    layouts.class_folders(tmp_path, train=TEST, test=TRAIN, folder="CIFAR-10-C")
    monkeypatch.setenv("FEDALIGN_DATA", str(tmp_path))
    assert_holds(load_data(DataSettings(name="cifar10")))


def test_the_embedded_sample_is_balanced_fashion_mnist():
    data = load_data(DataSettings(name="fashion-mnist-sample"))
    assert (data.input_shape, data.root, data.classes[9]) == ((1, 28, 28), None, "Ankle boot")
    images, labels = layouts.contents(data, "train")
    assert np.bincount(labels).tolist() == [600] * 10
    assert np.bincount(data.examples("test").labels).tolist() == [100] * 10
    assert labels[:10].tolist() == [9, 0, 0, 3, 0, 2, 7, 2, 5, 5]
    assert images.mean() / 255 == pytest.approx(0.286, abs=0.002)
