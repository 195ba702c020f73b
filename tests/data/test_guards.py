import io
import os
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image

from fedalign.data import limits
from fedalign.data.readers.pickles import load_plain
from fedalign.errors import InputError
from tests.data import layouts
from tests.data.layouts import load, npz


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("file", ["data_batch_2", "batches.meta"])
def test_a_batch_cannot_run_code(tmp_path, file):
    (layouts.cifar10_python(tmp_path) / file).write_bytes(pickle.dumps({"data": MakesFolder(tmp_path / "ran")}))
    with pytest.raises(InputError, match=f"{file}.*mkdir"):
        load("cifar10", tmp_path)
    assert not (tmp_path / "ran").exists()


def test_arrays_of_objects_are_refused(tmp_path):
    objects = np.array([MakesFolder(tmp_path / "ran")])
    with pytest.raises(InputError, match="x_train holds Python objects"):
        load("npz", npz(tmp_path / "a.npz", x_train=objects))
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match="only plain arrays"):
        load_plain(pickle.dumps({"data": np.array([None])}), "batch")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_arrays_survive_any_memory_order(protocol):
    cube = np.arange(24).reshape(2, 3, 4)
    arrays = {"c": cube, "f": np.asfortranarray(cube), "turned": cube.transpose(1, 0, 2), "big": cube.astype(">f4")}
    loaded = load_plain(pickle.dumps(arrays, protocol), "batch")
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name], array)


@pytest.mark.parametrize("kind", ["tar", "zip", "link"])
@pytest.mark.parametrize("absolute", [False, True])
def test_an_archive_cannot_write_outside(tmp_path, kind, absolute):
    name = str(tmp_path / "escaped") if absolute else "../escaped"
    path = layouts.archived(layouts.cifar10_python(tmp_path / "data"), "zip" if kind == "zip" else "tar")
    if kind == "zip":
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(name, "")
    else:
        member = tarfile.TarInfo(name if kind == "tar" else "link")
        if kind == "link":
            member.type, member.linkname = tarfile.SYMTYPE, name
        with tarfile.open(path, "a") as archive:
            archive.addfile(member, io.BytesIO())
    with pytest.raises(InputError, match="is unsafe"):
        load("cifar10", path)
    assert set(tmp_path.rglob("*")) == {path.parent, path}


def test_reading_writes_nothing_beside_the_data(tmp_path):
    path = layouts.archived(layouts.cifar10_python(tmp_path), "gztar")
    load("cifar10", tmp_path)
    assert list(tmp_path.iterdir()) == [path]


def test_postscript_is_never_interpreted(tmp_path):
    Image.new("RGB", (32, 32)).save(layouts.class_folders(tmp_path) / "train/cat/x.png", "EPS")
    with pytest.raises(InputError, match="not an image in one of"):
        load("folder", tmp_path)


@pytest.mark.parametrize(
    ("limit", "value", "name", "make", "message"),
    [
        ("MAX_FILE_PIXELS", 1_000, "folder", layouts.class_folders, "000.png is over the limit of 1,000 pixels"),
        ("MAX_MEMORY_BYTES", 9_000, "npz", lambda parent: npz(parent / "a.npz"), "a.npz needs .* memory"),
        ("MAX_MEMORY_BYTES", 9_000, "cifar10", layouts.cifar10_python, "data_batch_1 needs .* memory"),
        ("MAX_DISK_BYTES", 90_000, "folder", layouts.class_folders, "train.*once decoded"),
        ("MAX_DISK_BYTES", 9_000, "folder", lambda p: layouts.archived(layouts.class_folders(p), "zip"), "zip needs"),
        ("MAX_ARCHIVE_MEMBERS", 9, "folder", lambda p: layouts.archived(layouts.class_folders(p), "tar"), "9 files"),
    ],
)
def test_data_past_a_limit_is_refused(tmp_path, monkeypatch, limit, value, name, make, message):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(InputError, match=message):
        load(name, make(tmp_path))


def test_a_huge_resize_is_refused_before_any_resizing():
    settings = {"name": "fashion-mnist-sample", "root": ".", "resize": 90}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="once decoded"):
        patch.setattr(limits, "MAX_DISK_BYTES", 2**22)
        patch.setattr(Image.Image, "resize", lambda *_: pytest.fail("resized"))
        load(**settings)
