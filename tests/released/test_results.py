"""Today's code gives the results of each release, and carries on what that release wrote."""

import json
import shutil
from functools import cache

import pandas
import pytest
import torch
from safetensors.torch import load_file

import fedalign
from fedalign.comparison import compare, load_comparison
from fedalign.comparison.export import write_results
from fedalign.config.training import PERSONALISED
from fedalign.errors import InputError
from fedalign.report import write_run_report
from fedalign.runs.migrations.settings import migrated_config, old_defaults
from fedalign.runs.record import read_json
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


def uncalibrated(figures):
    """`figures` without those that the releases fitted on training examples."""
    if isinstance(figures, dict):
        return {key: uncalibrated(value) for key, value in figures.items() if not key.startswith("calibrat")}
    return list(map(uncalibrated, figures)) if isinstance(figures, list) else figures


def keeps_layers(settings):
    return settings.get("strategy.name") in PERSONALISED


def assert_as_recorded(result, release, case, settings):
    exactly, saved = rounds_alike(release, required(case)), load_file(ROOT / release / "models.safetensors")
    expected = {key.partition("|")[2]: tensor for key, tensor in saved.items() if key.startswith(f"{case}|")}
    assert_agree(recording.models_of(result), expected, settings, exactly)
    line, released = toys.without_times(result.metrics)[-1], METRICS[release]["last"][case]
    if "barrier" in released:
        line, released = (one | {"barrier": uncalibrated(one["barrier"])} for one in (line, released))
    same = released.keys() if exactly else ["round", "clients", "lr", "bytes_down", "bytes_up"]
    if "client_accuracy" in released and keeps_layers(settings):
        # Its scores were those of the clients' averaged model, which nobody uses.
        assert line["accuracy"] == line["client_accuracy"]["mean"]
        same = [key for key in same if not key.endswith(("accuracy", "loss")) or key.startswith(("client", "train"))]
    if case == "tied-pruned":
        # Its frozen parameters do not travel: 136 bytes for each of 4 clients.
        released = released | {key: released[key] - 4 * 136 for key in ("bytes_down", "bytes_up")}
    if case in ("tied-pruned", "tied"):
        # Its tied weights were sent down twice: 4,224 bytes for each of 4 clients.
        released = released | {"bytes_down": released["bytes_down"] - 4 * 4224}
    is_masked = settings.get("strategy.name") == "fedpfn" or case in ("own-mask", "own-strategy")
    if is_masked and case != "independent" and release != THIRD:
        # It no longer sends its frozen entries.
        assert line["bytes_up"] < released["bytes_up"]
        released = released | {"bytes_up": line["bytes_up"]}
    assert {key: without_additions(line[key], released[key]) for key in same} == {key: released[key] for key in same}


def in_todays_keys(settings, kernels=None):
    """`settings` as their release would have saved them, migrated."""
    public = {"privacy.public_data": True} if "privacy.noise_multiplier" in settings else {}
    kernels = {"engine.kernels": kernels} if kernels else {}
    return migrated_config(old_defaults() | toys.BASE | settings, ROOT) | public | kernels


@pytest.mark.parametrize(("release", "case"), [(name, case) for name in RELEASES for case in RELEASES[name].CASES])
def test_a_config_gives_the_released_model_and_metrics(tmp_path, monkeypatch, release, case):
    settings = RELEASES[release].CASES[case]
    skip_if_dropout_differs(settings)
    required(case)
    monkeypatch.chdir(ROOT / release)
    assert_as_recorded(toys.run(tmp_path, in_todays_keys(settings, "pytorch")), release, case, settings)


@pytest.mark.parametrize("name", RELEASES[FIRST].FOLDERS)
def test_a_released_run_extends_with_its_clients_state(tmp_path, name):
    settings = RELEASES[FIRST].FOLDERS[name]
    old = fedalign.load_run(shutil.copytree(ROOT / FIRST / name, tmp_path / "old"))
    # That release kept no record of the user's code.
    extended = fedalign.run(old.path, {"rounds": 4}, out=old.path, resume=True, allow_changed_code=True)
    assert uncalibrated(extended.metrics[:2]) == uncalibrated(old.metrics)
    skip_if_dropout_differs(settings)
    fresh = toys.run(tmp_path / "fresh", in_todays_keys(settings, "pytorch"), {"rounds": 4})
    assert_agree(toys.weights(extended), toys.weights(fresh), settings, rounds_alike(FIRST))


@pytest.mark.parametrize(("release", "name"), [(one, name) for one in RELEASES for name in recording.stored_runs(one)])
def test_a_released_run_reports_predicts_and_exports_what_it_did(tmp_path, monkeypatch, undrawn, release, name):
    required(name)
    monkeypatch.chdir(ROOT / release)
    saved = load_file("outputs.safetensors")
    expected = {key.partition("|")[2]: tensor for key, tensor in saved.items() if key.startswith(f"{name}|")}
    torch.testing.assert_close(outputs_of(name, tmp_path / "exported"), expected, rtol=1e-4, atol=1e-5)
    run = fedalign.load_run(name)
    write_run_report([run], tmp_path / "report.html")
    if "accuracy" in run.metrics[-1]:
        assert f"{run.metrics[-1]['accuracy']:.1%}" in (tmp_path / "report.html").read_text(encoding="utf-8")


TRAINED_WRONGLY = {
    (SECOND, "short-texts"): "divided wrongly",
    (SECOND, "flower-partitioner"): "divided wrongly",
    (SECOND, "lora-centre"): "centre cost each of its adapters a rank",
    (SECOND, "lora-llama"): "special tokens.*adapters on a layer that should have none: lm_head",
    (SECOND, "lora-roberta"): "froze weights that should train, such as classifier.dense",
    (SECOND, "bgr-vit"): "data.bgr = True.*other values of classifier",
    (SECOND, "lora-swin"): "data.interpolation = bicubic.*qkv never trained",
    (THIRD, "rows"): "misread",
    (THIRD, "lora-swin"): "data.centre_crop = 0.9",
    (THIRD, "carried-llama"): "special tokens",
    (THIRD, "carried-vit"): "data.bgr = True",
}


def copied(release, name, folder, monkeypatch):
    required(name)
    for part in ("inputs", name):
        shutil.copytree(ROOT / release / part, folder / part)
    monkeypatch.chdir(folder)
    return fedalign.load_run(name)


@pytest.mark.parametrize(
    ("release", "name"),
    [(one, name) for one in (SECOND, THIRD) for name in RELEASES[one].FOLDERS if (one, name) not in TRAINED_WRONGLY],
)
def test_a_released_run_extends_as_its_release_would_have_extended_it(tmp_path, monkeypatch, release, name):
    old = copied(release, name, tmp_path, monkeypatch)
    # Twice, to read back what today's code wrote over the old files.
    # The model of "tied" is in tests/toys.py, which other tests go on editing.
    options = {"resume": True, "allow_changed_code": name == "tied"}
    public = {"privacy.public_data": True} if name == "private" else {}
    *_, extended = [fedalign.run(name, {"rounds": rounds} | public, **options) for rounds in (3, 4)]
    assert extended.path == old.path.resolve() and uncalibrated(extended.metrics[:2]) == uncalibrated(old.metrics)
    assert_as_recorded(extended, release, name, RELEASES[release].FOLDERS[name])


@pytest.mark.parametrize(("release", "name"), TRAINED_WRONGLY)
def test_a_run_that_was_trained_wrongly_is_not_extended(tmp_path, monkeypatch, release, name):
    old = copied(release, name, tmp_path, monkeypatch)
    before = {file: file.read_bytes() for file in old.path.iterdir()}
    with pytest.raises(InputError, match=f"trained it wrongly: .*{TRAINED_WRONGLY[release, name]}"):
        fedalign.run(name, {"rounds": 4}, resume=True)
    assert {file: file.read_bytes() for file in old.path.iterdir()} == before


@pytest.mark.parametrize("name", ["bgr-vit", "lora-llama"])
def test_a_new_run_of_a_wrongly_trained_runs_config_is_right(tmp_path, monkeypatch, name):
    carried = {source: folder for folder, source in RELEASES[THIRD].CARRIED_ON.items()}[f"{SECOND}/{name}"]
    copied(THIRD, carried, tmp_path, monkeypatch)
    again = fedalign.run(carried, {"rounds": 2}, out="again")
    right = toys.run("right", in_todays_keys(RELEASES[SECOND].FOLDERS[name]), {"rounds": 2})
    toys.assert_same(again, right)


def test_a_released_cell_that_was_extended_is_not_taken_for_the_planned_one(tmp_path):
    folder = shutil.copytree(ROOT / THIRD / "comparison", tmp_path / "old")
    [first, _] = load_comparison(folder).arms[1].runs
    file = first.path / "config.toml"
    file.write_text(file.read_text().replace("rounds = 2", "rounds = 3", 1))
    assert [len(arm.runs) for arm in load_comparison(folder).arms] == [2, 1]


@pytest.mark.parametrize("release", RELEASES)
def test_a_released_comparison_opens_and_takes_another_seed(tmp_path, undrawn, release):
    cases, folder = RELEASES[release], shutil.copytree(ROOT / release / "comparison", tmp_path / "old")
    before = {file: file.read_bytes() for file in folder.glob("cells/*/*")}
    opened, seeds = load_comparison(folder), cases.COMPARISON["seeds"]
    if release == FIRST:
        assert [arm.verdict() for arm in opened.arms] == ["baseline", "no claim: one seed"]
    assert [len(arm.runs) for arm in opened.arms] == [seeds] * 2
    config, plan = toys.config(in_todays_keys(cases.COMPARED)), cases.COMPARISON | {"seeds": seeds + 1}
    plan.pop("holm", None)
    if release == THIRD:
        config = toys.config(in_todays_keys(cases.COMPARED), {"local.fedprox.mu": 0.1})
        plan |= {"vary": {"local.name": ["none", "fedprox"]}}
    extended = compare(config, **plan, tune_steps=0, out=folder)
    assert [arm.values["accuracy"][:seeds] for arm in extended.arms] == [arm.values["accuracy"] for arm in opened.arms]
    assert [len(arm.runs) for arm in extended.arms] == [seeds + 1] * 2
    # Runs whose code is unknown are set aside and trained again.
    kept = {file.read_bytes() for file in folder.glob("*/*/*") if file.is_file()}
    assert set(before.values()) <= kept
    reused = [run for arm in opened.arms for run in arm.runs if read_json(run.path / "summary.json")["format"] == 1]
    assert len(reused) == (0 if release == FIRST else 2 * seeds)


@pytest.mark.parametrize("release", [SECOND, THIRD])
def test_a_released_comparison_gives_the_figures_that_it_gave(tmp_path, undrawn, release):
    released = ROOT / release / "comparison"
    folder = shutil.copytree(released, tmp_path / "old", ignore=shutil.ignore_patterns("*.csv"))
    write_results(load_comparison(folder))
    for name in ("table.csv", "seeds.csv"):
        found, expected = (pandas.read_csv(place / name) for place in (folder, released))
        # Intervals are now corrected for their number, and those of equal differences are no longer points.
        columns = [column for column in expected if not column.endswith(("_low", "_high", "holm_p"))]
        pandas.testing.assert_frame_equal(found[columns], expected[columns], rtol=1e-8)
