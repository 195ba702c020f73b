import argparse
import json
import os
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from fedalign.errors import InputError
from fedalign.fusion import load_checkpoint


def make(width=4):
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width))


class Settings(dict):
    """As Lightning keeps its hyperparameters."""


class History(list):
    pass


BOOKKEEPING = {
    "args": argparse.Namespace(lr=0.1, output=Path("runs")),
    "metric": np.float64(0.5),
    "rng": np.random.RandomState(0).get_state(),
    "hyper_parameters": Settings(width=4, device=torch.device("cpu"), dtype=torch.float16),
    "history": History([1, 2]),
    "seen": defaultdict(list, {Path("a"): {1, 2}}),
    "loss": nn.CrossEntropyLoss(torch.ones(3)),
}


def prefixed(prefix):
    return lambda state: {prefix + name: value for name, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        dict,
        prefixed("module."),
        prefixed("_orig_mod.module."),
        prefixed("learner.student.module."),
        lambda state: {"state_dict": prefixed("net.")(state), "pytorch-lightning_version": "2.5.0"},
        lambda state: {"state_dict": state, "state_dict_ema": make().state_dict()} | BOOKKEEPING,
        lambda state: {"model": Settings(state)},
        lambda state: list(state.values()),
        lambda state: {name.replace(".", "._orig_mod."): value for name, value in state.items()},
        lambda state: {"state_dict": prefixed("model.")(state), "epoch": 3, "best": torch.tensor(0.5)},
        lambda state: {"model": state, "optimizer": {"state": {}}},
        lambda state: {name: value.half() for name, value in state.items()},
        lambda state: {name: value.bfloat16() for name, value in state.items() if "num_batches" not in name},
    ],
)
def test_usual_wrappings(tmp_path, wrap):
    state = make().bfloat16().half().float().state_dict()
    torch.save(wrap(state), tmp_path / "weights.pt")
    torch.testing.assert_close(load_checkpoint(tmp_path / "weights.pt", make()), dict(state), rtol=0, atol=0)


def test_a_folder_with_tied_weights(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    untied = {name: value.clone() for name, value in model.state_dict().items()}
    model[1].weight = model[0].weight
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    torch.testing.assert_close(load_checkpoint(tmp_path, model), dict(model.state_dict()))
    torch.save(untied, tmp_path / "untied.pt")
    with pytest.raises(InputError, match="ties them"):
        load_checkpoint(tmp_path / "untied.pt", model)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make(5).state_dict(), r"'0.weight' has shape \(5, 3\), the model's \(4, 3\)"),
        (make()[:1].state_dict(), "lacks the model's tensor '1.weight'"),
        (make().state_dict() | {"spare": torch.ones(2)}, "'spare', which the model lacks"),
        (make().append(nn.PReLU()).state_dict(), "'2.weight', which the model lacks"),
        (nn.ModuleDict({"body": make(), "head": nn.Linear(4, 2)}).state_dict(), "'head.weight', which the model lacks"),
        (nn.ModuleDict({"net": make(), "ema": make()}).state_dict(), "under both 'ema.' and 'net.'"),
        (nn.ModuleDict({"a": make()[:1], "b": make()[1:]}).state_dict(), "lacks the model's tensor '0.weight'"),
        ({"model": make(), "epoch": 1}, "Python object .*Sequential"),
        (make().state_dict() | {"0.bias": torch.full((4,), torch.nan)}, "'0.bias' has values that are not finite"),
        (make(), "Python object .*Sequential"),
        ([1, 2], "holds a list"),
        ({"epoch": 1}, "no weights.*'epoch'"),
    ],
)
def test_wrong_content_is_named(tmp_path, content, message):
    torch.save(content, tmp_path / "bad.pt")
    with pytest.raises(InputError, match=f"bad.pt: .*{message}"):
        load_checkpoint(tmp_path / "bad.pt", make())


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_missing_and_truncated_files(tmp_path, save):
    file = tmp_path / "weights"
    with pytest.raises(InputError, match="cannot be read"):
        load_checkpoint(file, make())
    save(make().state_dict(), file)
    for length in (file.stat().st_size - 30, 5, 0):
        file.write_bytes(file.read_bytes()[:length])
        with pytest.raises(InputError, match="cut short"):
            load_checkpoint(file, make())


@pytest.mark.parametrize("call", [Path.mkdir, os.makedirs, os.mkdir])
def test_a_call_that_pytorch_always_refuses_is_never_run(tmp_path, call):
    class Hook:
        def __reduce__(self):
            return call, (tmp_path / "made",)

    torch.save({"hook": Hook(), "state_dict": make().state_dict()}, file := tmp_path / "last.pth.tar")
    with pytest.raises(InputError, match="could run code"):
        load_checkpoint(file, make())
    assert not (tmp_path / "made").exists()


def test_a_hook_that_gets_a_stand_in_is_never_run(tmp_path):
    class Hook:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "made"))

    state, before = make().state_dict(keep_vars=True), torch.serialization.get_safe_globals()
    torch.save({"hook": Hook(), "state_dict": state} | BOOKKEEPING, tmp_path / "last.pth.tar")
    torch.testing.assert_close(load_checkpoint(tmp_path / "last.pth.tar", make()), dict(state), rtol=0, atol=0)
    assert not (tmp_path / "made").exists() and set(torch.serialization.get_safe_globals()) == set(before)


def test_a_protocol_that_pytorch_cannot_load_safely_is_named(tmp_path):
    torch.save(make().state_dict(), tmp_path / "a.pt", pickle_protocol=4)
    with pytest.raises(InputError, match="pickle_protocol"):
        load_checkpoint(tmp_path / "a.pt", make())


@pytest.mark.parametrize("name", ["weights", "a.bin", "a.safetensors", "a.npz"])
def test_a_file_loads_under_any_name(tmp_path, name):
    state, file = dict(make().state_dict()), tmp_path / name

    def save_arrays(state, file):
        with file.open("wb") as stream:
            np.savez(stream, **state)

    for save in (torch.save, safetensors.torch.save_file, save_arrays):
        save(state, file)
        torch.testing.assert_close(load_checkpoint(file, make()), state, rtol=0, atol=0)


def test_the_format_before_zip_may_hold_only_weights(tmp_path):
    torch.save({"model": make().state_dict()} | BOOKKEEPING, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match=r"Python object \(argparse\.Namespace\)"):
        load_checkpoint(tmp_path / "old.pt", make())


def test_counters_are_left_out_by_name(tmp_path):
    state = make().state_dict()
    counters = {"total_ops": torch.zeros(1), "0.total_params": torch.tensor(16)}
    torch.save(prefixed("net.")(state | counters), tmp_path / "profiled.pt")
    with pytest.warns(UserWarning, match=r"left out .*: net\.total_ops, net\.0\.total_params$"):
        torch.testing.assert_close(load_checkpoint(tmp_path / "profiled.pt", make()), dict(state))


def test_arrays_as_flower_saves_them(tmp_path):
    # More than ten arrays of one shape, so that arr_10 must not come before arr_2.
    saved, model = (nn.Sequential(*(nn.Linear(2, 2) for _ in range(6)), nn.BatchNorm1d(2)) for _ in range(2))
    arrays = {name: value.double().numpy() for name, value in saved.state_dict().items()}
    np.savez(tmp_path / "round-3.npz", *arrays.values())
    np.savez_compressed(tmp_path / "named.npz", **dict(reversed(arrays.items())))
    for name in ("round-3.npz", "named.npz"):
        torch.testing.assert_close(load_checkpoint(tmp_path / name, model), dict(saved.state_dict()), rtol=0, atol=0)
    with pytest.raises(InputError, match=r"17 arrays without names, .* has 7 tensors"):
        load_checkpoint(tmp_path / "round-3.npz", make())


def test_shards_with_their_index(tmp_path):
    state, index = make().state_dict(), tmp_path / "model.safetensors.index.json"
    places = {name: f"model-0000{int(name[0]) + 1}-of-00002.safetensors" for name in state}
    for shard in set(places.values()):
        safetensors.torch.save_file({name: state[name] for name in state if places[name] == shard}, tmp_path / shard)
    index.write_text(json.dumps({"metadata": {}, "weight_map": places}))
    for path in (tmp_path, index):
        torch.testing.assert_close(load_checkpoint(path, make()), dict(state), rtol=0, atol=0)
    for shard, message in [
        (places["1.bias"], "00002.safetensors lacks tensor '0.bias'"),
        ("gone.safetensors", "gone.safetensors is missing"),
        ("../other.safetensors", "a file in the same folder"),
    ]:
        index.write_text(json.dumps({"weight_map": places | {"0.bias": shard}}))
        with pytest.raises(InputError, match=message):
            load_checkpoint(tmp_path, make())


def test_a_prefix_before_a_child_called_model_and_settings_under_that_word(tmp_path):
    model = torch.nn.ModuleDict({"model": torch.nn.Linear(2, 3), "head": torch.nn.Linear(3, 2)})
    state = dict(model.state_dict())
    for content in ({f"net.{name}": one for name, one in state.items()}, {"model": {"name": "mlp"}, "net": state}):
        torch.save(content, tmp_path / "a.pt")
        torch.testing.assert_close(load_checkpoint(tmp_path / "a.pt", model), state)
