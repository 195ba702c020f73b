"""Today's code gives the results of each release, and carries on what that release wrote."""

import json
import re
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

import fedalign
from fedalign.comparison import compare, load_comparison
from fedalign.comparison.columns import Column
from fedalign.comparison.export import write_results
from fedalign.errors import InputError
from fedalign.report.text import MISSING
from tests import toys
from tests.released import recording
from tests.released.predicting import outputs_of
from tests.released.recording import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FIRST, SECOND, THIRD = "3b8e727", "fd8f702", "4f246c3"
RELEASES = {release: recording.cases_of(release) for release in (FIRST, SECOND, THIRD)}
METRICS = {release: json.loads((ROOT / release / "metrics.json").read_bytes()) for release in RELEASES}
arithmetic = cache(recording.arithmetic)


def rounds_alike(release, needs=()):
    has_libraries = not needs or recording.libraries() == METRICS[release]["libraries"]
    return arithmetic() == METRICS[release]["arithmetic"] and has_libraries


def required(case):
    """The optional libraries that a case runs on. It is skipped without them."""
    needs = (RELEASES[SECOND].NEEDS | RELEASES[THIRD].NEEDS).get(case, [])
    for library in needs:
        pytest.importorskip(library, minversion="1.0.16" if library == "timm" else None)
    return needs


def assert_agree(found, expected, settings, exactly):
    """Bit for bit on a machine that rounds as the recording one did, and closely on any other."""
    # Adam and its kin magnify rounding wherever a gradient is zero but for noise.
    is_rough = settings.keys() & {"client.optimizer", "engine.precision"} or "fedadam" in settings.values()
    tolerance = 0 if exactly else 3e-2 if is_rough else 1e-3
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def skip_if_dropout_differs(settings):
    has_dropout = "model.dropout" in settings or settings.get("model.name") == "tests.toys:normalised_convnet"
    if has_dropout and recording.dropout_draws() != METRICS[FIRST]["dropout"]:
        pytest.skip("this PyTorch drops other units than the recording one did")


def without_additions(found, released):
    """`found` without the keys, at any depth, that the release did not write."""
    if isinstance(found, dict) and isinstance(released, dict):
        return {key: without_additions(value, released[key]) for key, value in found.items() if key in released}
    if isinstance(found, list) and isinstance(released, list) and len(found) == len(released):
        return list(map(without_additions, found, released))
    return found


def assert_as_recorded(result, release, case, settings):
    exactly, saved = rounds_alike(release, required(case)), load_file(ROOT / release / "models.safetensors")
    expected = {key.partition("|")[2]: tensor for key, tensor in saved.items() if key.startswith(f"{case}|")}
    assert_agree(recording.models_of(result), expected, settings, exactly)
    line, released = toys.without_times(result.metrics)[-1], METRICS[release]["last"][case]
    same = released.keys() if exactly else ["round", "clients", "lr", "bytes_down", "bytes_up"]
    if case == "tied-pruned":
        # Its frozen parameters do not travel: 136 bytes for each of 4 clients.
        released = released | {key: released[key] - 4 * 136 for key in ("bytes_down", "bytes_up")}
    is_masked = settings.get("strategy.name") == "fedpfn" or case in ("own-mask", "own-strategy")
    if is_masked and case != "independent" and release != THIRD:
        # It no longer sends its frozen entries.
        assert line["bytes_up"] < released["bytes_up"]
        released = released | {"bytes_up": line["bytes_up"]}
    assert {key: without_additions(line[key], released[key]) for key in same} == {key: released[key] for key in same}


@pytest.mark.parametrize(("release", "case"), [(name, case) for name in RELEASES for case in RELEASES[name].CASES])
def test_a_config_gives_the_released_model_and_metrics(tmp_path, monkeypatch, release, case):
    settings = RELEASES[release].CASES[case]
    skip_if_dropout_differs(settings)
    required(case)
    monkeypatch.chdir(ROOT / release)
    assert_as_recorded(toys.run(tmp_path, settings), release, case, settings)


@pytest.mark.parametrize("name", RELEASES[FIRST].FOLDERS)
def test_a_released_run_extends_with_its_clients_state(tmp_path, name):
    settings = RELEASES[FIRST].FOLDERS[name]
    old = fedalign.load_run(shutil.copytree(ROOT / FIRST / name, tmp_path / "old"))
    extended = fedalign.run(old.path, {"rounds": 4}, out=old.path, resume=True)
    assert extended.metrics[:2] == old.metrics
    skip_if_dropout_differs(settings)
    fresh = toys.run(tmp_path / "fresh", settings, {"rounds": 4})
    assert_agree(toys.weights(extended), toys.weights(fresh), settings, rounds_alike(FIRST))


@pytest.mark.parametrize(("release", "name"), [(one, name) for one in RELEASES for name in recording.stored_runs(one)])
def test_a_released_run_predicts_and_exports_what_it_did(tmp_path, monkeypatch, release, name):
    required(name)
    monkeypatch.chdir(ROOT / release)
    saved = load_file("outputs.safetensors")
    expected = {key.partition("|")[2]: tensor for key, tensor in saved.items() if key.startswith(f"{name}|")}
    torch.testing.assert_close(outputs_of(name, tmp_path / "exported"), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("release", "name"), [(one, name) for one in (SECOND, THIRD) for name in RELEASES[one].FOLDERS]
)
def test_a_released_run_extends_as_its_release_would_have_extended_it(tmp_path, monkeypatch, release, name):
    needs = required(name)
    for part in ("inputs", name):
        shutil.copytree(ROOT / release / part, tmp_path / part)
    monkeypatch.chdir(tmp_path)
    old = fedalign.load_run(name)
    try:
        # Twice, since the folder must still say how the run began once today's code has written to it.
        *_, extended = [fedalign.run(name, {"rounds": rounds}, resume=True) for rounds in (3, 4)]
    except InputError as error:
        if "frozen weights have changed" in str(error) and not rounds_alike(release, needs):
            pytest.skip("its frozen weights were drawn at random, and are drawn otherwise here")
        raise
    assert extended.path == old.path.resolve() and extended.metrics[:2] == old.metrics
    assert_as_recorded(extended, release, name, RELEASES[release].FOLDERS[name])


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_comparison_opens_and_takes_another_seed(tmp_path, undrawn, release):
    cases, folder = RELEASES[release], shutil.copytree(ROOT / release / "comparison", tmp_path / "old")
    before = {file: file.read_bytes() for file in folder.glob("cells/*/*")}
    opened, seeds = load_comparison(folder), cases.COMPARISON["seeds"]
    if release == FIRST:
        assert [arm.verdict() for arm in opened.arms] == ["baseline", "no claim: one seed"]
    extended = compare(toys.config(cases.COMPARED), **cases.COMPARISON | {"seeds": seeds + 1}, out=folder)
    assert [arm.values["accuracy"][:seeds] for arm in extended.arms] == [arm.values["accuracy"] for arm in opened.arms]
    assert [len(arm.runs) for arm in extended.arms] == [seeds + 1] * 2
    assert len(list(folder.glob("cells/*"))) == len({file.parent for file in before}) + 2
    assert all(file.read_bytes() == content for file, content in before.items())


def test_a_released_comparison_gives_the_tables_that_it_gave(tmp_path, undrawn, monkeypatch):
    # The table for papers has gained columns of differences, and nothing else may change.
    monkeypatch.setattr("fedalign.comparison.paper.difference_column", lambda name: Column("", lambda arm: MISSING))
    released = ROOT / SECOND / "comparison"
    tables = [file for file in released.iterdir() if file.suffix in (".csv", ".md", ".tex")]
    folder = shutil.copytree(released, tmp_path / "old", ignore=lambda *_: [file.name for file in tables])
    write_results(load_comparison(folder))
    assert len(tables) > 3
    for file in tables:
        assert rounded((folder / file.name).read_bytes()) == rounded(file.read_bytes()), file.name


def rounded(table):
    """The last digits of a statistic depend on SciPy's release."""
    return re.sub(r"\d\.\d{10,}", lambda number: f"{float(number[0]):.8f}", table.decode())
