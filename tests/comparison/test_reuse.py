"""What a comparison does with the folder and the cells of an earlier one."""

import json
from dataclasses import replace

import pytest
import tomli_w

import fedalign
from fedalign import load_config
from fedalign.comparison import compare, load_comparison, schedule
from fedalign.config.keys import flatten, nest
from fedalign.errors import InputError
from fedalign.methods import LocalMethod
from fedalign.runs.plugins import plugin_globals
from tests.comparison.conftest import TINY, flat

pytestmark = pytest.mark.usefixtures("unchecked")

FIRST = {
    "vary": {"strategy.name": ["fedavg", "fedpnu"]},
    "tune": {"client.lr": [0.1, 0.2]},
    "tune_steps": 0,
    "seeds": 2,
}
DIFFERENT = [
    ({"vary": {"strategy.name": ["fedavg", "fedpfn"]}}, "its candidate fedpnu, client.lr=0.1"),
    ({"seeds": 1}, "its run of fedavg, client.lr=0.2, seed 1"),
    ({"tune": {"client.lr": [0.2, 0.3]}}, "its candidate fedavg, client.lr=0.1"),
    ({"overrides": {"client.epochs": 2}}, "its candidate fedavg, client.lr=0.1"),
]


def script(config):
    return flat(0.5, validation_accuracy=config.client.lr)


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_different_comparison_is_refused_a_folder_with_tables_and_a_larger_one_carries_on(scripted):
    scripted(script, **FIRST)
    (scripted.out / "table.csv").write_text("mine")
    before = files(scripted.out)
    for change, missing in DIFFERENT:
        with pytest.raises(InputError, match=f"different comparison.*lacks {missing}"):
            scripted(script, **FIRST | change)
    assert files(scripted.out) == before
    larger = {"vary": {"strategy.name": ["fedavg", "fedpnu", "fedpfn"]}, "tune": {"client.lr": [0.05, 0.1, 0.2]}}
    scripted(script, **larger, seeds=3, baseline="fedpnu")
    assert len(scripted.trained()) == 3 * (3 + 3)


def test_an_arm_that_keeps_layers_local_joins_a_finished_comparison(scripted):
    def by_client(config):
        means = {"client_accuracy": {"mean": 0.6}, "client_validation_accuracy": {"mean": config.client.lr}}
        return flat(0.5, validation_accuracy=config.client.lr, **means)

    options = {"tune": FIRST["tune"], "seeds": 1}
    scripted(script, vary=FIRST["vary"], **options)
    (scripted.out / "table.csv").write_text("mine")
    with pytest.raises(InputError, match="lacks its candidate fedpnu"):
        scripted(by_client, vary={"strategy.name": ["fedavg", "fedper"]}, **options)
    larger = scripted(by_client, vary={"strategy.name": ["fedavg", "fedpnu", "fedper"]}, **options)
    assert [arm.values["accuracy"] for arm in larger.arms] == [[0.6]] * 3


def test_by_default_each_comparison_finds_its_own_folder(scripted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scripted.out = None
    first, second = {"vary": {"strategy.name": ["fedavg", "fedpnu"]}}, {"vary": {"client.lr": [0.01, 0.02]}}
    requests = [(first, 1), (second, 1), (second, 2), (first, 2)]
    folders = [scripted(script, **grid, seeds=seeds).path.name for grid, seeds in requests]
    assert folders == ["experiment-compare", "experiment-compare-2", "experiment-compare-2", "experiment-compare"]
    assert len(scripted.trained()) == 8


def test_a_cell_is_known_by_its_settings_and_not_by_its_name(scripted):
    def by_strategy(config):
        return flat({"fedavg": 0.25, "fedpnu": 0.75}[config.strategy.name])

    options = {"vary": {"strategy.name": ["fedavg", "fedpnu"]}, "seeds": 1}
    first, second = (arm.runs[0].path for arm in scripted(by_strategy, **options).arms)
    spare = first.rename(first.with_name("spare"))
    second.rename(first)
    spare.rename(second)
    assert [arm.values["accuracy"] for arm in scripted(by_strategy, **options).arms] == [[0.25], [0.75]]
    assert len(scripted.trained()) == 2


def test_a_cell_that_was_trained_wrongly_is_trained_again_and_kept(scripted, monkeypatch):
    scripted(lambda config: flat(0.25), TINY, seeds=1)
    monkeypatch.setattr("fedalign.runs.identity.training_faults", lambda path, _: ["it froze the head"] * path.exists())
    comparison = scripted(lambda config: flat(0.75), TINY, seeds=1)
    assert comparison.arms[0].values["accuracy"] == [0.75] and len(list(scripted.out.glob("outdated/*"))) == 1
    assert "1 run had to be trained again, since the earlier training was faulty (it froze" in comparison.warnings()[0]


def test_a_secret_in_a_stored_plan_is_not_shown(scripted):
    file = scripted(script, seeds=1).path / "comparison.json"
    plan = json.loads(file.read_text()) | {"format": 1, "signatures": {}, "notes": ["model.args.token=hunter2 is set"]}
    plan["rows"][0] |= {"arm": "model.args.token=hunter2", "group": "data.args.password=hunter2"}
    plan["rows"][0]["candidates"][0]["values"] = {"model.args.token": "hunter2"}
    file.write_text(json.dumps(plan))
    opened = load_comparison(scripted.out)
    assert "hunter2" not in opened.plan.model_dump_json() and opened.arms[0].row.arm == "model.args.token=***"


SCALE = 1


class Scaled(LocalMethod):
    def loss(self, step, loss):
        return SCALE * loss


def test_a_cell_fails_where_its_worker_sees_another_value_of_a_global(scripted, monkeypatch):
    train = schedule.train_on
    monkeypatch.setattr(schedule, "train_on", lambda job, worker: train(replace(job, plugin_globals=other), worker))
    monkeypatch.setattr("fedalign.runs.plugins._first_globals", {})
    config = load_config(TINY, {"local.name": f"{__name__}:Scaled"})
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "SCALE", 2)
        other = plugin_globals(config)
    [warning] = scripted(script, config, seeds=1).warnings()
    assert "SCALE has another value in a worker" in warning and not scripted.trained()


@pytest.mark.parametrize(
    ("key", "first", "second"),
    [
        ("clock.file", "slowness\n1\n2\n3\n", "slowness\n1\n2\n9\n"),
        ("protocol.graph_file", "0 1\n1 2\n", "0 2\n1 2\n"),
    ],
)
def test_a_file_of_devices_or_edges_lies_beside_the_config_and_is_known_by_its_content(
    tmp_path, undrawn, key, first, second
):
    file, config = tmp_path / "input.txt", tmp_path / "study.toml"
    settings = {"rounds": 1, "partition.clients": 3, "protocol.name": "gossip", "engine.workers": 1, key: file.name}
    config.write_text(tomli_w.dumps(nest(flatten(TINY) | settings)))
    file.write_text(first)
    [run] = compare(config, seeds=1, out=tmp_path / "out").arms[0].runs
    moved = file.rename(tmp_path / "moved.txt")
    assert compare(config, {key: moved}, seeds=1, out=tmp_path / "out").arms[0].runs[0].path == run.path
    file.write_text(second)
    with pytest.raises(InputError, match=f"the file in {key} has changed"):
        fedalign.run(run.path, {"rounds": 2}, resume=True)
    with pytest.raises(InputError, match=f"the file in {key} has changed"):
        compare(config, seeds=1, out=tmp_path / "out")
