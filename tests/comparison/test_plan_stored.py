"""Carrying a comparison on from its folder."""

import shutil
from pathlib import Path

import pytest

from fedalign.cli import main
from fedalign.comparison import compare, load_comparison
from fedalign.errors import InputError
from fedalign.methods import LocalMethod
from tests.comparison.conftest import TINY, flat

RELEASED = Path(__file__).parents[1] / "released"
OPTIONS = {"vary": {"strategy": ["fedavg", "fedpfn"], "client.optimizer": ["sgd", "adam"]}, "target": 0.4}


def script(config):
    return flat(config.client.lr + config.seed / 10, validation_accuracy=0.5 - abs(config.client.lr - 0.06))


def values(comparison):
    return [(arm.row.label, arm.row.baseline, arm.target, arm.values["accuracy"]) for arm in comparison.arms]


def test_more_seeds_give_what_the_whole_command_would_and_train_only_those(searching):
    options = OPTIONS | {"tune": "client.lr", "tune_steps": 1, "tune_rounds": 5, "baseline": "fedpfn"}
    searching(script, **options, seeds=1)
    count = len(searching.trained())
    carried = searching(script, searching.out / "comparison.json", {"engine.workers": 1}, seeds=2)
    whole = searching(script, **options, seeds=2)
    assert values(carried) == values(whole) and len(searching.trained()) == count + 4


def test_what_would_make_it_another_comparison_is_refused(searching):
    searching(script, **OPTIONS, seeds=2)
    plan = (searching.out / "comparison.json").read_bytes()
    for options, message in (
        ({"seeds": 1}, "would drop results"),
        ({"tune": "client.lr"}, "keeps its arms and grids"),
        ({"overrides": {"rounds": 9}}, "--set rounds would change what"),
        ({"overrides": {"client.optimizer": "adamw"}}, "sets or tunes it"),
        ({"out": "elsewhere"}, "carried on in place"),
    ):
        with pytest.raises(InputError, match=message):
            compare(searching.out, **options)
    assert (searching.out / "comparison.json").read_bytes() == plan
    assert [arm.row.baseline for arm in searching(script, searching.out, baseline="fedpfn").arms] == [False, True] * 2


class Idle(LocalMethod):
    pass


def test_objects_are_given_again_and_inputs_may_move_with_the_folder(tmp_path, undrawn):
    (tmp_path / "before").mkdir()
    (tmp_path / "before/split.json").write_text("[[0, 1], [2, 3]]")
    settings = {"rounds": 1, "data.train_size": 6000, "partition.name": "file", "engine.workers": 1}
    settings["partition.file"] = tmp_path / "before/split.json"
    assert not compare(TINY, settings, methods=[Idle], seeds=1, out=tmp_path / "before/out").plan.can_carry_on
    folder = (tmp_path / "before").rename(tmp_path / "after") / "out"
    with pytest.raises(InputError, match="Idle was given as a Python object"):
        compare(folder, seeds=2)
    assert len(compare(folder, methods=[Idle], seeds=2).arms[0].runs) == len(list(folder.glob("cells/*"))) == 2


def test_a_released_comparison_takes_another_seed_by_its_folder(tmp_path, undrawn):
    folder = shutil.copytree(RELEASED / "4f246c3/comparison", tmp_path / "old")
    before, cells = load_comparison(folder), set(folder.glob("cells/*"))
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["compare", str(folder), "--seeds", "3", "--set", "engine.workers=1"])
    after = load_comparison(folder)
    assert [arm.values["accuracy"][:2] for arm in after.arms] == [arm.values["accuracy"] for arm in before.arms]
    assert sorted(cell.name[-5:] for cell in set(folder.glob("cells/*")) - cells) == ["seed2", "seed2"]
    assert [list(arm.runs[2].config.methods) for arm in after.arms] == [[], ["fedprox"]]


def test_a_released_comparison_that_has_not_begun_an_arm_is_refused(tmp_path):
    folder = shutil.copytree(RELEASED / "4f246c3/comparison", tmp_path / "old")
    for run in load_comparison(folder).arms[1].runs:
        shutil.rmtree(run.path)
    with pytest.raises(InputError, match=r"no reported run of strategy\.correction=prox"):
        compare(folder, seeds=3)
