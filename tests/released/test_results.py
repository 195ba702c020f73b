"""Today's code gives the results of release 3b8e727, and carries on what that release wrote."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fedalign
from fedalign.comparison import compare, load_comparison
from tests import toys
from tests.released import cases

RELEASE = Path(__file__).with_name("3b8e727")
METRICS = json.loads((RELEASE / "metrics.json").read_bytes())


@cache
def rounds_alike():
    return cases.arithmetic() == METRICS["arithmetic"]


def assert_agree(found, expected, rough=False):
    """Bit for bit on a machine that rounds as the recording one did, and closely on any other."""
    tolerance = 0 if rounds_alike() else 3e-2 if rough else 1e-3
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def skip_if_dropout_differs(settings):
    has_dropout = "model.dropout" in settings or settings.get("model.name") == cases.CONVNET["model.name"]
    if has_dropout and cases.dropout_draws() != METRICS["dropout"]:
        pytest.skip("this PyTorch drops other units than the recording one did")


def without_additions(found, released):
    """`found` without the keys, at any depth, that the release did not write."""
    if isinstance(found, dict) and isinstance(released, dict):
        return {key: without_additions(value, released[key]) for key, value in found.items() if key in released}
    if isinstance(found, list) and isinstance(released, list) and len(found) == len(released):
        return list(map(without_additions, found, released))
    return found


@pytest.mark.filterwarnings("ignore:diagnostics leave out")
@pytest.mark.parametrize("case", cases.CASES)
def test_a_config_gives_the_released_model_and_metrics(tmp_path, case):
    skip_if_dropout_differs(cases.CASES[case])
    result, saved = toys.run(tmp_path, cases.CASES[case]), load_file(RELEASE / "models.safetensors")
    expected = {key.partition("|")[2]: tensor for key, tensor in saved.items() if key.startswith(f"{case}|")}
    # Adam and its kin magnify rounding wherever a gradient is zero but for noise.
    assert_agree(toys.weights(result), expected, rough=case in ("bfloat16", "demanding", "adam-dropout"))
    line, released = toys.without_times(result.metrics)[-1], METRICS["last"][case]
    same = released.keys() if rounds_alike() else ["round", "clients", "lr", "bytes_down", "bytes_up"]
    if case == "tied-pruned":
        # Its frozen parameters do not travel: 136 bytes for each of 4 clients.
        released = released | {key: released[key] - 4 * 136 for key in ("bytes_down", "bytes_up")}
    assert {key: without_additions(line[key], released[key]) for key in same} == {key: released[key] for key in same}


@pytest.mark.filterwarnings("ignore:.*no record of its code")
@pytest.mark.parametrize("name", cases.FOLDERS)
def test_a_released_run_extends_with_its_clients_state(tmp_path, name):
    old = fedalign.load_run(shutil.copytree(RELEASE / name, tmp_path / "old"))
    extended = fedalign.run(old.path, {"rounds": 4}, out=old.path, resume=True)
    assert extended.metrics[:2] == old.metrics
    skip_if_dropout_differs(cases.FOLDERS[name])
    fresh = toys.run(tmp_path / "fresh", cases.FOLDERS[name], {"rounds": 4})
    assert_agree(toys.weights(extended), toys.weights(fresh), rough=name == "scaffold")


def test_a_released_comparison_opens_and_takes_another_seed(tmp_path, undrawn):
    folder = shutil.copytree(RELEASE / "comparison", tmp_path / "old")
    before = {file: file.read_bytes() for file in folder.glob("cells/*/*")}
    opened = load_comparison(folder)
    assert [arm.verdict() for arm in opened.arms] == ["baseline", "no claim: one seed"]
    extended = compare(toys.config(cases.COMPARED), **cases.COMPARISON, seeds=2, out=folder)
    assert [arm.values["accuracy"][:1] for arm in extended.arms] == [arm.values["accuracy"] for arm in opened.arms]
    assert [len(arm.runs) for arm in extended.arms] == [2, 2]
    assert len(list(folder.glob("cells/*"))) == 8
    assert all(file.read_bytes() == content for file, content in before.items())
