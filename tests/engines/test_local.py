import psutil
import pytest
import torch
from flwr.app import Error, Message
from flwr.common.constant import ErrorCode

import fedalign
from fedalign.errors import RunError
from fedalign.simulation.engines.worker import answer_all
from tests import toys

FAULTY = {"model.name": "tests.toys:Faulty", "engine.workers": 2, "strategy.name": "scaffold"}


def test_any_number_of_workers_gives_the_same_bytes(tmp_path):
    children = psutil.Process().children()
    runs = [toys.run(tmp_path / str(n), toys.DEMANDING, {"engine.workers": n, "barrier.every": 2}) for n in (0, 1, 3)]
    assert len({run.model_path.read_bytes() for run in runs}) == 1
    assert toys.without_times(runs[0].metrics) == toys.without_times(runs[2].metrics)
    assert psutil.Process().children() == children


def test_the_saved_config_gives_the_same_model(tmp_path):
    first = toys.run(tmp_path / "a", toys.DEMANDING)
    second = fedalign.run(first.path / "config.toml", out=tmp_path / "b")
    assert first.model_path.read_bytes() == second.model_path.read_bytes()
    assert (
        toys.run(tmp_path / "c", toys.DEMANDING, {"seed": 1}).model_path.read_bytes() != first.model_path.read_bytes()
    )


@pytest.fixture
def plant(tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_FAULT", str(tmp_path / "fault"))
    return (tmp_path / "fault").write_text


def test_a_worker_that_dies_is_replaced_with_the_same_result(tmp_path, plant):
    healthy = toys.run(tmp_path / "a", FAULTY)
    plant("die")
    survivor = toys.run(tmp_path / "b", FAULTY)
    assert (tmp_path / "fault.taken").exists()
    assert survivor.model_path.read_bytes() == healthy.model_path.read_bytes()
    assert toys.without_times(survivor.metrics) == toys.without_times(healthy.metrics)


def test_a_client_that_hangs_is_left_out(tmp_path, plant):
    plant("hang")
    first, *later = toys.run(tmp_path / "run", FAULTY, {"strategy.timeout": 4, "engine.lanes": 3}).metrics
    assert [line["clients"] for line in (first, *later)] == [3, 4, 4]
    assert "strategy.timeout" in first["rejected"][0]["reason"]


@pytest.mark.parametrize(
    ("fault", "engine", "told"),
    [
        ("raise", {"engine.workers": 2}, "ValueError: a fault in the model"),
        ("raise", {"engine.workers": 0, "engine.lanes": 3}, "ValueError: a fault in the model"),
        ("memory", {"engine.workers": 0}, "allocate"),
    ],
)
def test_an_error_in_a_client_fails_the_run_with_its_traceback_and_loses_nothing(tmp_path, plant, fault, engine, told):
    settings = FAULTY | engine
    toys.run(tmp_path / "run", settings, {"rounds": 1})
    plant(fault)
    with pytest.raises(RunError, match=told) as caught:
        toys.run(tmp_path / "run", settings, resume=True)
    summary = fedalign.load_run(tmp_path / "run").summary
    assert (summary["status"], summary["rounds"], summary["error"]) == ("failed", 1, str(caught.value))
    assert "trained in round 2" in summary["error"].splitlines()[0]
    assert "in _commit_fault" in summary["error"]
    toys.assert_same(toys.run(tmp_path / "run", settings, resume=True), toys.run(tmp_path / "whole", settings))


@pytest.mark.parametrize("code", [ErrorCode.NODE_UNAVAILABLE, ErrorCode.CLIENT_APP_CRASHED])
def test_a_lost_node_is_tolerated_and_a_crashed_client_is_not(tmp_path, monkeypatch, code):
    def lose_client_one(batch):
        lost = batch[0].metadata.group_id == "1/1"
        return [Message(Error(code, "gone"), reply_to=batch[0])] if lost else answer_all(batch)

    monkeypatch.setattr("fedalign.simulation.engines.local.answer_all", lose_client_one)
    if code == ErrorCode.NODE_UNAVAILABLE:
        assert [line["clients"] for line in toys.run(tmp_path).metrics] == [3, 4, 4]
    else:
        with pytest.raises(RunError, match="a client failed: gone"):
            toys.run(tmp_path)


def test_bfloat16_stays_near_float32(tmp_path):
    exact = toys.weights(toys.run(tmp_path / "a", {"strategy.name": "fedpfn"}))
    rough = toys.weights(toys.run(tmp_path / "b", {"strategy.name": "fedpfn", "engine.precision": "bfloat16"}))
    assert not torch.equal(rough["head.weight"], exact["head.weight"])
    torch.testing.assert_close(rough, exact, rtol=0, atol=0.02)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda), "mps"])
def test_an_accelerator_agrees_with_the_cpu(tmp_path, device):
    if not torch.get_device_module(device).is_available():
        pytest.skip(f"needs {device}")
    settings = {"strategy.name": "fedpnu", "local.name": "scaffold", "barrier.every": 3, "reset.name": "snr"}
    on_cpu = toys.run(tmp_path / "a", settings)
    on_device = toys.run(tmp_path / "b", settings, {"engine.device": device, "engine.workers": "auto"})
    torch.testing.assert_close(toys.weights(on_device), toys.weights(on_cpu), rtol=1e-3, atol=1e-4)
