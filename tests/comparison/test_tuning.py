"""Tuning that finds its own values, with scripted figures in place of training."""

import math
import random
import re
import shlex
import shutil

import pytest

from fedalign.cli import main
from fedalign.comparison import compare, load_comparison, schedule
from fedalign.errors import RunError
from tests.comparison.conftest import TINY, flat
from tests.toys import ROOT


def hill(*ratios):
    """Metrics whose validation accuracy is highest where every ratio is 1. The test set prefers the opposite."""
    score = 0.9 / (1 + sum(math.log(ratio) ** 2 for ratio in ratios) / 10)
    return flat(1 - score, validation_accuracy=score)


def tried(arm, key="client.lr"):
    return [trial.candidate.values[key] for trial in arm.tuning.trials]


def test_each_arm_steps_from_the_configs_rate_until_its_best_is_enclosed(searching):
    best = {"fedavg": 0.03, "fedpfn": 0.13, "fedpnu": 0.014}
    comparison = searching(
        lambda config: hill(config.client.lr / best[config.strategy.name]),
        vary={"strategy": list(best)},
        tune="client.lr",
        seeds=1,
    )
    assert list(map(tried, comparison.arms)) == [
        [0.015, 0.03, 0.06],
        [0.015, 0.03, 0.06, 0.12, 0.24],
        [0.0075, 0.015, 0.03, 0.06],
    ]
    assert [arm.runs[0].config.client.lr for arm in comparison.arms] == [0.03, 0.12, 0.015]
    assert len(searching.trained()) == 12 + 3 and not comparison.warnings()


@pytest.mark.parametrize("cores", [1, 3])
def test_an_arm_that_noise_encloses_tries_the_rate_of_a_better_arm_with_the_same_start(searching, cores):
    scores = {
        "fedavg": {0.015: 0.90, 0.03: 0.91, 0.06: 0.93, 0.12: 0.95, 0.24: 0.94},
        "fedpfn": {0.015: 0.89, 0.03: 0.90, 0.06: 0.88, 0.12: 0.94, 0.24: 0.96, 0.48: 0.92},
    }

    def script(config):
        return flat(0.5, validation_accuracy=scores[config.strategy.name][config.client.lr])

    comparison = searching(
        script, TINY, {"engine.workers": cores}, vary={"strategy": list(scores)}, tune="client.lr", seeds=1
    )
    assert [arm.runs[0].config.client.lr for arm in comparison.arms] == [0.12, 0.24]
    assert len(searching.trained()) == 5 + 6 + 2


def test_an_arms_table_and_set_give_the_start(searching):
    arms = [
        {"label": "Bare", "tune": ["client.lr"]},
        {"label": "Set", "set": {"client.lr": 0.4, "strategy": "fedpfn"}, "tune": {"client.lr": []}},
        {"label": "One value", "set": {"strategy": "fedpnu"}, "tune": {"client.lr": 0.01}},
    ]
    comparison = searching(lambda _: hill(), TINY | {"arm": arms}, {"client.lr": 0.1}, seeds=1)
    assert list(map(tried, comparison.arms)) == [[0.05, 0.1, 0.2], [0.2, 0.4, 0.8], [0.005, 0.01, 0.02]]
    assert [arm.runs[0].config.client.lr for arm in comparison.arms] == [0.1, 0.4, 0.01]


@pytest.mark.parametrize(
    ("key", "given", "sign", "steps", "values", "edge"),
    [
        ("client.lr", [0.01, 0.03], 1, 2, [0.01, 0.03, 0.06, 0.12], "highest"),
        ("client.lr", [1, 3], -1, None, [2.0**power for power in range(-8, 1)] + [3], "lowest"),
        ("client.momentum", [], 1, 2, [0.8, 0.9, 0.95, 0.975], "highest"),
        ("client.epochs", [5], -1, None, [1, 2, 5, 10], None),
        ("client.epochs", [], 1, None, [1, 2, 4, 8], "highest"),
        ("client.weight_decay", [0, 0.001], -1, None, [0, 0.001], None),
        ("strategy.fraction", [], 1, None, [0.5, 1], None),
    ],
)
def test_steps_keep_to_the_limit_and_to_the_settings_own_range(searching, key, given, sign, steps, values, edge):
    def script(config):
        table, name = key.split(".")
        return flat(0.5, validation_accuracy=0.5 + sign * getattr(getattr(config, table), name) / 100)

    [arm] = searching(script, tune={key: given}, tune_steps=steps, seeds=1).arms
    assert tried(arm, key) == values
    assert arm.tuning.edges() == ([(key, edge)] if edge else [])


def test_each_optimiser_finds_its_own_rate_and_a_tie_goes_to_the_lower_loss(searching):
    def script(config):
        best = {"sgd": 0.03, "adam": 0.002}[config.client.optimizer]
        return flat(0.5, validation_accuracy=0.5, validation_loss=abs(config.client.lr - best) + best)

    [arm] = searching(script, tune=["client.lr", "client.optimizer=sgd,adam"], seeds=1).arms
    assert tried(arm) == [0.0005, 0.001, 0.002, 0.004, 0.015, 0.03, 0.06]
    assert arm.tuning.chosen.values == {"client.lr": 0.002, "client.optimizer": "adam"}


def test_several_keys_end_enclosed_alike_on_any_cores_and_after_a_resume(searching):
    def script(config):
        rate, decay = config.client.lr, config.client.weight_decay
        noise = math.exp(random.Random(f"{rate} {decay}").gauss(0, 0.3))
        return hill(noise * rate / 0.12, decay / 1.25e-4)

    def breaking(config):
        if config.client.lr > 0.1:
            raise RunError("the power failed")
        return script(config)

    options = {"tune": ["client.lr", "client.weight_decay"], "seeds": 1}
    [alone] = searching(script, TINY, {"engine.workers": 1}, **options).arms
    scores = {tuple(trial.candidate.values.values()): trial.score for trial in alone.tuning.trials}
    rate, decay = alone.tuning.chosen.values.values()
    around = [(rate * 2, decay), (rate / 2, decay), (rate, decay * 2), (rate, decay / 2)]
    assert all(scores[point] < scores[rate, decay] for point in around) and len(scores) > 5
    shutil.rmtree(searching.out)
    assert searching(breaking, TINY, {"engine.workers": 3}, **options).arms[0].verdict() == "tuning failed"
    assert searching(script, searching.out).arms[0].tuning.trials == alone.tuning.trials
    count = len(searching.trained())
    assert searching(script, **options).arms[0].tuning.trials == alone.tuning.trials
    assert len(searching.trained()) == count


@pytest.mark.parametrize(("start", "by"), [(0.64, "accuracy"), (0.64, "f1"), (10.24, "accuracy")])
def test_a_start_that_is_far_too_high_is_left_behind(searching, start, by):
    def script(config):
        # At these rates the model collapses, and chance favours the middle one.
        collapsed = {0.32: 0.00098, 0.64: 0.0011, 1.28: 0.00099}
        score = collapsed.get(config.client.lr) or hill(config.client.lr / 0.16)[0]["validation_accuracy"]
        return None if config.client.lr > 2 else flat(0.5, f1=0.5, validation_accuracy=score, validation_f1=score)

    [arm] = searching(script, TINY, {"eval.by": by}, tune={"client.lr": start}, seeds=1).arms
    assert arm.tuning.chosen.values == {"client.lr": 0.16}


def test_a_diverged_candidate_trains_on_no_further_seed(searching):
    def script(config):
        return None if config.client.lr > 0.03 else hill(config.client.lr / 0.03)

    [arm] = searching(script, TINY, {"engine.workers": 1}, tune="client.lr", tune_seeds=3, seeds=1).arms
    assert [trial.status for trial in arm.tuning.trials] == ["completed", "completed", "diverged"]
    assert len(searching.trained()) == 3 + 3 + 1 + 1


def test_a_value_that_cannot_run_is_named_and_not_tried(scripted):
    def script(config):
        return flat(0.5, validation_accuracy=config.partition.clients / 200)

    comparison = scripted(script, tune={"partition.clients": 80}, tune_steps=1, seeds=1)
    assert tried(comparison.arms[0], "partition.clients") == [40, 80]
    assert "tuning did not try partition.clients=160 (" in comparison.warnings()[0]


def test_changing_what_is_measured_trains_only_the_reported_runs_again(searching, tmp_path, monkeypatch):
    def script(config):
        return hill(config.client.lr / 0.06)

    monkeypatch.chdir(tmp_path)
    searching.out = None
    first = searching(script, tune="client.lr", seeds=1)
    measures = {"barrier.every": 2, "diagnostics.every": 1, "eval.every": 2, "eval.metrics": "f1", "eval.clients": True}
    second = searching(script, TINY, measures, tune="client.lr", seeds=1)
    assert second.path == first.path and second.arms[0].runs[0].config.eval.metrics == ["f1"]
    assert searching(script, tune="client.lr", seeds=1).arms[0].runs[0].path == first.arms[0].runs[0].path
    assert len(searching.trained()) == 4 + 1 + 1


@pytest.mark.parametrize(("by", "best"), [("accuracy", 0.03), ("f1", 0.06), ("loss", 0.015)])
def test_tuning_goes_by_eval_by(searching, by, best):
    def script(config):
        away = {name: abs(config.client.lr - at) for name, at in (("accuracy", 0.03), ("f1", 0.06), ("loss", 0.015))}
        scores = {name: value if name == "loss" else 1 - value for name, value in away.items()}
        return [scores | {f"validation_{name}": value for name, value in scores.items()}] * 5

    [arm] = searching(script, TINY, {"eval.by": by}, tune="client.lr", seeds=1).arms
    assert arm.tuning.chosen.values == {"client.lr": best}


def test_an_undefined_score_rules_a_candidate_out_and_is_named_if_all_have_it(searching):
    [arm] = searching(lambda config: hill() if config.client.lr < 0.04 else flat(0.5), tune="client.lr", seeds=1).arms
    assert arm.tuning.chosen.values == {"client.lr": 0.03}
    shutil.rmtree(searching.out)
    assert "no candidate has a validation accuracy" in searching(lambda _: flat(0.5), tune="client.lr").warnings()[-1]


def test_under_patience_a_candidate_counts_at_its_best_round(tmp_path, undrawn):
    settings = {"rounds": 30, "data.validation": 0.25, "eval.patience": 2, "eval.by": "loss", "engine.workers": 1}
    [arm] = compare(TINY, settings, tune={"client.lr": [0.2, 0.4]}, tune_steps=0, seeds=1, out=tmp_path).arms
    losses = [[line["validation_loss"] for line in outcome.run.metrics] for outcome in arm.tuning.outcomes]
    assert [trial.score for trial in arm.tuning.trials] == list(map(min, losses))
    assert all(len(one) < 30 and one[-1] > min(one) for one in losses)


def test_real_tuning_runs_score_only_validation_at_the_end_and_stop_when_they_blow_up(tmp_path, undrawn, monkeypatch):
    options = {"tune": {"client.lr": [0.03, 1e12]}, "tune_steps": 0, "seeds": 1, "out": tmp_path}
    settings = {"rounds": 10, "client.steps": 1, "engine.workers": 1}
    [arm] = compare(TINY, settings, **options).arms
    sound, blown = arm.tuning.outcomes
    assert [line["round"] for line in sound.run.metrics if "validation_accuracy" in line] == [9, 10]
    assert not any("accuracy" in line for line in sound.run.metrics)
    assert (blown.status, blown.error.split(":")[0]) == ("diverged", "the model blew up in round 1")
    closing = [line["validation_accuracy"] for line in sound.run.metrics[-2:]]
    assert load_comparison(tmp_path).arms[0].tuning.trials[0].score == sum(closing) / 2

    # A run that is under way when its candidate diverges on another seed ends with its round.
    monkeypatch.setattr("signal.signal", lambda *_: None)
    path = blown.path.with_name("other")
    job = schedule.CellJob("other", sound.run.config, path, 1, tuning_seeds=[blown.path.name, "other"])
    assert "another seed diverged" in schedule._train(job)
    assert len((path / "metrics.jsonl").read_text().splitlines()) == 1


def test_the_manuals_commands_run(searching, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/compare.md").read_text(encoding="utf-8")
    (tmp_path / "arms.toml").write_text(re.findall(r"```toml\n(.*?)```", page, re.DOTALL)[0])
    searching.install(lambda _: hill())
    for command in re.findall(r"^fedalign (.*)", page, re.MULTILINE):
        with pytest.raises(SystemExit, match=r"^0$"):
            main([*shlex.split(command), *["--seeds", "1"] * ("--seeds" not in command)])
    assert [len(arm.runs) for arm in load_comparison("runs/masks").arms] == [5, 5]
    assert [len(arm.tuning.trials) for arm in load_comparison("runs/arms-compare").arms] == [3, 5] * 2
