import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedalign.data import cache
from fedalign.errors import InputError
from tests.data import layouts
from tests.data.layouts import TEST, TRAIN, assert_holds, load, npz


@pytest.fixture(autouse=True)
def builds(tmp_path, monkeypatch):
    """An empty cache, and a list that grows with every decoding."""
    monkeypatch.setenv("FEDALIGN_CACHE", str(tmp_path / ".cache"))
    calls, write = [], cache.write_decoded
    monkeypatch.setattr(cache, "write_decoded", lambda *given, **named: (calls.append(1), write(*given, **named)))
    return calls


def test_a_source_is_decoded_once_for_any_selection(tmp_path, builds):
    folder = layouts.cifar10_python(tmp_path)
    load("cifar10", tmp_path, train_size=5, classes=[1, 2, 3], validation=1)
    assert_holds(load("cifar10", folder))
    assert len(builds) == 1


def test_a_change_that_keeps_size_and_date_is_noticed(tmp_path):
    path = npz(tmp_path / "a.npz")
    old, before = load("npz", path), path.stat()
    changed = 255 - TRAIN[0], TRAIN[1]
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(npz(path, changed), ns=(before.st_atime_ns, before.st_mtime_ns))
    new = load("npz", path)
    assert_holds(new, changed)
    assert_holds(old)
    assert new.fingerprint != old.fingerprint
    assert len(list(tmp_path.rglob("about.json"))) == 1


def test_an_image_moved_to_another_class_is_noticed(tmp_path):
    folder = layouts.class_folders(tmp_path)
    load("folder", folder)
    (folder / "test/airplane/000.png").rename(folder / "test/automobile/000.png")
    assert_holds(load("folder", folder), TRAIN, (TEST[0], TEST[1].clip(1)))


@pytest.mark.parametrize("file", ["about.json", "train-images", "test-labels"])
def test_a_damaged_cache_is_rebuilt(tmp_path, file):
    path = npz(tmp_path / "a.npz")
    load("npz", path)
    os.truncate(next(tmp_path.rglob(file)), 16)
    assert_holds(load("npz", path))


def test_a_killed_build_is_not_trusted(tmp_path):
    path = npz(tmp_path / "a.npz")
    load("npz", path)
    entry = next(tmp_path.rglob("about.json")).parent
    entry.rename(entry.with_name("partial")).joinpath("train-images").write_bytes(bytes(TRAIN[0].size))
    assert_holds(load("npz", path))


def test_simultaneous_runs_build_once(tmp_path, builds):
    folder, together = layouts.class_folders(tmp_path), threading.Barrier(4)

    def run(_):
        together.wait()
        return load("folder", folder)

    with ThreadPoolExecutor(4) as pool:
        for data in pool.map(run, range(4)):
            assert_holds(data)
    assert len(builds) == 1


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_decoding_shows_progress_only_on_a_terminal(tmp_path, monkeypatch, capsys, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    load("folder", layouts.class_folders(tmp_path))
    printed = capsys.readouterr()
    assert not printed.out
    assert "Decoding images" in printed.err if terminal == "1" else not printed.err


def test_an_unwritable_cache_names_the_variable(tmp_path, monkeypatch):
    path = npz(tmp_path / "a.npz")
    monkeypatch.setenv("FEDALIGN_CACHE", str(path))
    with pytest.raises(InputError, match="set FEDALIGN_CACHE"):
        load("npz", path)
