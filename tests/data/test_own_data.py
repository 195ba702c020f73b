import sys
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from fedalign.config.data import DataSettings
from fedalign.data import load_data
from fedalign.errors import InputError
from tests.data import layouts
from tests.data.layouts import TEST, TRAIN, assert_holds, contents, examples, load, npz, write

SMALL = examples(6, 3, (8, 8, 3)), examples(3, 3, (8, 8, 3), seed=1)


@pytest.fixture
def pets(tmp_path):
    return layouts.class_folders(tmp_path, ["ant", "bee", "cow"], *SMALL, folder="pets")


def test_clutter_changes_nothing(pets):
    for junk in (".DS_Store", "__MACOSX/ant/x.png", ".ipynb_checkpoints/x.png", "ant/._000.png", "ant/notes.txt"):
        write(pets / "train" / junk, b"junk")
    write(pets / "train/bee/.ipynb_checkpoints/002-checkpoint.png", (pets / "train/bee/002.png").read_bytes())
    write(pets.parent / "__MACOSX/pets/train/ant/._000.png", b"junk")
    (pets / "train/ant/000.png").rename(pets / "train/ant/000.PNG")
    for root in (pets, pets.parent):
        assert_holds(load("folder", root), *SMALL)
    assert_holds(load("folder", layouts.archived(pets, "zip")), *SMALL)


def test_a_class_missing_from_the_test_split_shifts_no_label(pets):
    (pets / "test/ant").rename(pets.parent / ".gone")
    assert_holds(load("folder", pets), SMALL[0], [part[1:] for part in SMALL[1]])


def test_val_stands_in_for_an_unlabelled_test_folder(pets):
    (pets / "test").rename(pets / "Val")
    write(pets / "test/images/1.png", layouts.png(SMALL[0][0][0]))
    assert_holds(load("folder", pets), *SMALL)


def test_numbered_classes_go_by_value_and_accents_by_meaning(tmp_path):
    assert load("folder", layouts.class_folders(tmp_path, ["2", "10", "1"], *SMALL, "a")).classes == ["1", "2", "10"]
    folder = layouts.class_folders(tmp_path, ["a", "b", "é"], *SMALL, "b")
    (folder / "test/é").rename(folder / "test" / unicodedata.normalize("NFD", "é"))
    assert_holds(load("folder", folder), *SMALL)


@pytest.mark.parametrize(
    ("image", "suffix", "colour"),
    [
        (Image.new("L", (8, 8), 70), "png", (70, 70, 70)),
        (Image.new("LA", (8, 8), (70, 255)), "png", (70, 70, 70)),
        (Image.new("RGBA", (8, 8), (1, 2, 3, 128)), "png", (128, 128, 129)),
        (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPG", (0, 255, 255)),
        (Image.new("RGB", (8, 8), (9, 99, 199)).quantize(), "gif", (9, 99, 199)),
        (Image.new("RGB", (31, 5), (9, 99, 199)), "bmp", (9, 99, 199)),
    ],
)
def test_any_mode_and_size_becomes_the_common_one(pets, image, suffix, colour, caplog):
    image.save(pets / f"train/ant/0.{suffix}")
    images, _ = contents(load("folder", pets), "train")
    np.testing.assert_allclose(images[0], np.broadcast_to(colour, (8, 8, 3)), atol=1 if suffix == "JPG" else 0)
    assert ("Resized 1 image" in caplog.text) == (image.size != (8, 8))


def test_a_photograph_is_turned_upright(pets):
    upright, exif = SMALL[0][0][0], Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(pets / "train/ant/000.png", exif=exif)
    assert_holds(load("folder", pets), *SMALL)


def test_grey_folders_keep_one_channel(tmp_path):
    grey = examples(4, 2, (5, 7, 1))
    assert_holds(load("folder", layouts.class_folders(tmp_path, "ab", grey, grey)), grey, grey)


def test_resize_gives_files_and_arrays_the_same_pixels(pets, tmp_path):
    expected = [
        (np.stack([Image.fromarray(image).resize((5, 5), Image.Resampling.BILINEAR) for image in images]), labels)
        for images, labels in SMALL
    ]
    assert_holds(load("folder", pets, resize=5), *expected)
    assert_holds(load("npz", npz(tmp_path / "a.npz", *SMALL), resize=5), *expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda pets: write(pets / "train/bee/bad.jpg", b"<html>"), "bad.jpg is damaged"),
        (lambda pets: write(pets / "test/bee/cut.png", layouts.png(TEST[0][0])[:900]), "cut.png is damaged"),
        (lambda pets: (pets / "train/bee/gone.png").symlink_to("nowhere"), "gone.png: No such file"),
        (lambda pets: (pets / "train/bee/loop").symlink_to("."), "link lead back"),
        (lambda pets: (pets / "train/dog").mkdir(), "dog holds no images"),
        (lambda pets: (pets / "test").rename(pets / "other"), "none in test/ or val/"),
        (lambda pets: (pets / "train").rename(pets / "other"), "expected train/CLASS/"),
    ],
)
def test_a_fault_in_class_folders_is_named(pets, damage, message):
    damage(pets)
    with pytest.raises(InputError, match=message):
        load("folder", pets)


def test_two_data_sets_under_the_root_are_ambiguous(pets):
    layouts.class_folders(pets.parent, "abc", *SMALL)
    with pytest.raises(InputError, match="several data sets"):
        load("folder", pets.parent)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, y: (x.transpose(0, 3, 1, 2), y),
        lambda x, y: (np.asfortranarray(x.astype(">i4")), y.astype(np.float32)),
        lambda x, y: (x, np.uint8(y)[:, None]),
        lambda x, y: (x, np.eye(10)[y]),
        lambda x, y: (x, np.array(layouts.CIFAR10)[y]),
    ],
)
def test_forms_of_arrays_give_the_same_data(tmp_path, change):
    npz(tmp_path / "mine.npz", change(*TRAIN), change(*TEST))
    assert_holds(load("npz", tmp_path))


def test_other_array_names_and_class_names(tmp_path):
    arrays = {"train_images": TRAIN[0], "train_labels": TRAIN[1], "X_test": TEST[0], "Y_test": TEST[1]}
    np.savez_compressed(tmp_path / "a.npz", classes=layouts.CIFAR10, **arrays)
    data = load("npz", tmp_path / "a.npz")
    assert_holds(data)
    assert data.classes == layouts.CIFAR10


def test_float_features_keep_their_values(tmp_path):
    part = np.random.default_rng(0).normal(5, 3, (6, 2_000)), np.arange(6) % 2
    path = npz(tmp_path / "a.npz", part, part)
    data = load("npz", path, normalize=False)
    inputs, _ = next(data.batches("test", 6))
    assert data.input_shape == (2_000,)
    np.testing.assert_array_equal(inputs.flatten(1), np.float32(part[0])[data.examples("test").rows])
    inputs, _ = next(load("npz", path).batches("train", 6))
    assert (inputs.mean().item(), inputs.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-5)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y_train": TRAIN[1][:-1]}, "20 images but 19 labels"),
        ({"y_train": TRAIN[1] - 1}, "label -1"),
        ({"y_test": TEST[1] + 0.5}, "label 0.5"),
        ({"y_test": TEST[1] * np.nan}, "label nan"),
        ({"y_test": TEST[1] * 10**12}, "label 1000000000000"),
        ({"y_train": TRAIN[1] * 0, "y_test": TEST[1] * 0}, "only one class"),
        ({"classes": ["a", "b"]}, "label 2 is not a whole number from 0 to 1"),
        ({"x_train": TRAIN[0] * np.nan}, "not finite"),
        ({"x_test": TEST[0] / 255}, "float32, but"),
        ({"x_test": TEST[0][:, :8]}, "8×32×3"),
        ({"x_test": TEST[0][:0], "y_test": TEST[1][:0]}, "no test examples"),
        ({"x_train": np.zeros((20, 3, 3, 3))}, "which axis"),
        ({"x_train": np.zeros(20)}, "1 to 3 dimensions"),
        ({"x_train": np.zeros((20, 2, 1_025), np.uint8)}, "limit of 1,024"),
        ({"train_x": TRAIN[0]}, "several arrays"),
    ],
)
def test_bad_arrays_are_explained(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        load("npz", npz(tmp_path / "a.npz", **arrays))


def test_a_wrong_npz_file_is_explained(tmp_path):
    np.savez(tmp_path / "a.npz", TRAIN[0])
    with pytest.raises(InputError, match=r"no array x_train.* has arr_0"):
        load("npz", tmp_path)
    with pytest.raises(InputError, match=r"b\.npz is damaged"):
        load("npz", write(tmp_path / "b.npz", b"PK"))
    with pytest.raises(InputError, match=r"2 \.npz files"):
        load("npz", tmp_path)


@pytest.fixture
def from_factory(monkeypatch):
    def build(factory, **settings):
        monkeypatch.setitem(sys.modules, "my_data", type(sys)("my_data"))
        sys.modules["my_data"].make = factory
        return load_data(DataSettings(name="my_data:make", **settings))

    return build


@pytest.mark.parametrize(
    "item",
    [
        lambda x, y: (Image.fromarray(x), int(y)),
        lambda x, y: (torch.from_numpy(x).permute(2, 0, 1), torch.tensor(y)),
        lambda x, y: {"image": x, "label": y},
    ],
)
def test_a_factory_may_give_pictures_tensors_or_arrays(from_factory, item):
    assert_holds(from_factory(lambda: [list(map(item, *part)) for part in SMALL]), *SMALL)


def test_a_factory_is_seeded_and_never_stale(from_factory, tmp_path):
    def make(root, shift=0):
        assert root == str(tmp_path)
        whole = torch.utils.data.TensorDataset(torch.randn(10, 3, 4, 4) + shift, torch.arange(10) % 2)
        whole.classes = ["no", "yes"]
        return torch.utils.data.random_split(whole, [8, 2])

    state = torch.get_rng_state()
    first = from_factory(make, root=str(tmp_path))
    assert torch.equal(state, torch.get_rng_state())
    assert (first.classes, first.input_shape, first.size("train")) == (["no", "yes"], (3, 4, 4), 8)
    torch.rand(1)
    assert from_factory(make, root=str(tmp_path)).fingerprint == first.fingerprint
    assert from_factory(lambda root: make(root, 1), root=str(tmp_path)).fingerprint != first.fingerprint


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: None, "should return"),
        (lambda: ([torch.zeros(3)], []), r"example 0 should be an \(image, label\) pair"),
        (lambda: ([(torch.zeros(3), 0), (torch.zeros(4), 1)], []), "example 1 is 1×4×1"),
        (lambda: ([(torch.zeros(3), "cat")], []), "whole numbers"),
    ],
)
def test_a_bad_factory_is_explained(from_factory, factory, message):
    with pytest.raises(InputError, match=message):
        from_factory(factory)


@pytest.mark.parametrize("name", ["folder", "npz"])
def test_images_are_resized_with_the_chosen_filter(tmp_path, name):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)
    for folder in ("train/a", "train/b", "test/a"):
        (tmp_path / folder).mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / folder / "0.png")
    np.savez(tmp_path / "mine.npz", x_train=[pixels] * 2, y_train=[0, 1], x_test=[pixels], y_test=[0])
    for chosen, pillow in ((None, Image.Resampling.BILINEAR), ("bicubic", Image.Resampling.BICUBIC)):
        data = load_data(DataSettings(name=name, root=str(tmp_path), resize=5, interpolation=chosen))
        stored = data.examples("test").images.on(torch.device("cpu"))[0]
        assert np.array_equal(stored, Image.fromarray(pixels).resize((5, 5), pillow))
