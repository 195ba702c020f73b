"""Flower's real runtimes, on loopback. Each must give the embedded engine's bytes."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from fedalign import load_run
from fedalign.simulation.engines.flower import quiet_environment
from fedalign.training.cpu import library
from tests import toys
from tests.engines.stripes import CNN
from tests.methods.examples import paths
from tests.processes import FEDALIGN, config_file, family, free_port, listening, rounds_logged, wait_until

pytestmark = pytest.mark.runtime

EXAMPLES = toys.ROOT / "examples/deployment"
SMALL = toys.DEMANDING | {"rounds": 2, "eval.every": 0} | paths("Shift", "Remembering")
RAY_CLUSTER = """
import sys, ray.cluster_utils
cluster = ray.cluster_utils.Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False})
cluster.add_node(num_cpus=1, num_gpus=1)
print("address", cluster.address, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def flower(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    # Ray's socket paths must be short, and pytest's folders are not.
    with tempfile.TemporaryDirectory(prefix="ft", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        environment = quiet_environment(Path(scratch)) | {
            "FLWR_HOME": f"{scratch}/flwr",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()),
        }
        with family(environment) as members:
            yield members


def assert_same_as_embedded(folder, *changes):
    embedded, other = toys.run(folder.with_name("embedded"), *changes), load_run(folder)
    assert other.summary["status"] == "completed"
    assert other.model_path.read_bytes() == embedded.model_path.read_bytes()
    assert toys.without_times(other.metrics) == toys.without_times(embedded.metrics)


def test_flwr_run_chooses_experiment_and_strategy(tmp_path, flower):
    # The built-in CNN, so that the C kernels must reach the server through the app's bundle.
    settings = (
        SMALL | CNN | {"local.name": ["scaffold"], "barrier.every": 2, "barrier.pairs": 1, "barrier.to_global": 1}
    )
    file = config_file(tmp_path, settings, {"strategy.name": "fedavg"})
    choice = f"experiment='{file}' strategy='fedpnu' set='seed=3 output.report=true' out='{tmp_path / 'run'}'"
    _, output = flower.finish(["flwr", "run", ".", "--stream", "--run-config", choice], cwd=toys.ROOT)
    assert (tmp_path / "run/report.html").exists(), output
    assert load_run(tmp_path / "run").summary["kernels"] == ("pytorch" if library.fault() else "c")
    assert_same_as_embedded(tmp_path / "run", settings, {"seed": 3})


def test_the_flower_engine_survives_a_kill_and_leaves_nothing_behind(tmp_path, flower):
    settings = SMALL | {"rounds": 12, "output.checkpoint_seconds": 0, "engine.workers": 1}
    # There `bytes_up` is the length of the arrays that arrived, so this also holds the embedded engine's count.
    settings |= {"strategy.name": "fedpfn", "upload.name": "top-k", "upload.share": 0.1}
    command = [*FEDALIGN, "run", config_file(tmp_path, settings), "--set", "engine.name=flower", "--out", "run"]
    process = flower.start(command, cwd=tmp_path)
    wait_until(lambda: rounds_logged(tmp_path / "run") >= 2 or process.poll() is not None)
    assert process.poll() is None, process.stdout.read()
    process.kill()
    wait_until(lambda: not flower.alive(), 60)
    assert load_run(tmp_path / "run").summary["status"] == "running"
    status, output = flower.finish([*command, "--resume"], cwd=tmp_path)
    assert status == 0, output
    wait_until(lambda: not flower.alive(), 5)
    assert_same_as_embedded(tmp_path / "run", settings)


def test_the_flower_engine_outlasts_a_dead_worker_and_passes_on_a_failure(tmp_path, flower):
    (tmp_path / "fault").write_text("die")
    flower.environment["TOY_FAULT"] = str(tmp_path / "fault")
    settings = {"model.name": "tests.toys:Faulty", "engine.name": "flower"} | paths("FailsInRoundTwo")
    status, output = flower.finish([*FEDALIGN, "run", config_file(tmp_path, settings), "--out", tmp_path / "run"])
    assert (tmp_path / "fault.taken").exists()
    assert status == 1
    assert "in round 2" in output
    assert 'examples.py", line' in output
    assert load_run(tmp_path / "run").summary["rounds"] == 1
    wait_until(lambda: not flower.alive(), 5)


def test_a_ray_cluster_whose_second_node_does_the_work_and_has_the_gpu(tmp_path, flower):
    flower.environment |= {"TOY_CARDS": str(tmp_path / "cards"), "CUDA_VISIBLE_DEVICES": "99"}
    settings = SMALL | paths("Shift", "NotesItsCards") | {"strategy.name": "fedpfn"}
    cluster = flower.start([sys.executable, "-c", RAY_CLUSTER], stdin=-1)
    address = next(line.split()[1] for line in cluster.stdout if line.startswith("address "))
    assert address.startswith("127.0.0.1:")
    flower.environment["RAY_ADDRESS"] = address
    file = config_file(tmp_path, settings, {"engine.name": "flower", "engine.device": "auto", "engine.workers": "auto"})
    status, output = flower.finish([*FEDALIGN, "run", file, "--out", tmp_path / "run"])
    assert status == 0, output
    assert cluster.poll() is None
    # Ray hands out the card that the node claims, though PyTorch finds none behind it.
    assert (tmp_path / "cards").read_text() == "['99']"
    assert load_run(tmp_path / "run").summary["hardware"]["device"] == "cpu"
    assert_same_as_embedded(tmp_path / "run", settings)


def test_a_superlink_with_two_supernodes_of_which_one_is_replaced_while_it_scores(tmp_path, flower):
    settings = SMALL | {"partition.clients": 2, "strategy.fraction": 1.0, "eval.every": 1, "reset.every": 2}
    settings |= {"model.name": "tests.engines.stalling:convnet"}
    port, home = free_port(), Path(flower.environment["FLWR_HOME"])
    home.mkdir()
    (home / "config.toml").write_text((EXAMPLES / "config.toml").read_text().replace("9091", str(port)))
    app = tmp_path / "app"
    shutil.copytree(toys.ROOT / "fedalign", app / "fedalign", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(toys.ROOT / "pyproject.toml", app)

    def start(name, script, *arguments):
        with (tmp_path / f"{name}.log").open("w") as log:
            return flower.start(["bash", EXAMPLES / script, *arguments], stdout=log)

    def start_node(name, partition):
        return start(name, "supernode.sh", port, free_port(), partition, 2)

    def logged(name):
        return (tmp_path / f"{name}.log").read_text()

    flower.environment["TOY_STALL"] = str(tmp_path / "stalled")
    start("link", "superlink.sh", port)
    wait_until(lambda: listening(port), 120)
    first, _ = start_node("first", 0), start_node("second", 1)
    choice = f"experiment='{config_file(tmp_path, settings)}' out='{tmp_path / 'run'}'"
    run = flower.start(["flwr", "run", app, "mine", "--stream", "--run-config", choice])
    wait_until(lambda: (tmp_path / "stalled").exists() or run.poll() is not None)
    start_node("replacement", 0)
    wait_until(lambda: "SuperNode ID" in logged("replacement"), 120)
    first.terminate()
    output, _ = run.communicate(timeout=900)
    assert "pieces of scoring are sent again" in output, output + logged("link") + logged("first")
    assert "train message" in logged("replacement"), output + logged("replacement")
    assert_same_as_embedded(tmp_path / "run", settings)


def test_ray_does_not_upload_the_working_directory_under_uv():
    script = "import fedalign, ray; print(ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV)"
    with family({name: value for name, value in os.environ.items() if not name.startswith("RAY_")}) as members:
        assert members.finish([sys.executable, "-c", script]) == (0, "False\n")
