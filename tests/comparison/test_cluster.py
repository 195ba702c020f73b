"""Comparisons on a real Ray cluster, on loopback. Each must give the bytes that one machine does."""

import json
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
from filelock import FileLock

from fedalign.cli import main
from fedalign.comparison import compare
from fedalign.errors import InputError
from fedalign.simulation.engines.flower import quiet_environment
from fedalign.simulation.result import load_run
from tests import toys
from tests.comparison.test_training import is_gone
from tests.processes import config_file, family, wait_until

pytestmark = [
    pytest.mark.runtime,
    pytest.mark.usefixtures("undrawn"),
    pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="forks the command"),
]

SETTINGS = {"local.name": "tests.comparison.on_nodes:Pauses", "output.checkpoint_seconds": 0, "engine.workers": "auto"}
# Each line of input adds a node. The frequent health check only finds a killed node sooner; a slow one is as safe.
RAY_CLUSTER = """
import json, signal, sys, ray.cluster_utils
signal.signal(signal.SIGINT, signal.SIG_IGN)  # as in a script's background job
checks = {"health_check_period_ms": 200, "health_check_initial_delay_ms": 0}
options = {"num_gpus": 2, "include_dashboard": False, "_system_config": checks}
cluster = ray.cluster_utils.Cluster(True, head_node_args=options)
print("answer", cluster.address, flush=True)
for line in sys.stdin:
    node = cluster.add_node(**json.loads(line))
    print("answer", node.all_processes["raylet"][0].process.pid, flush=True)
"""


class Cluster:
    """A head with one core, which claims two GPUs."""

    def __init__(self, members):
        self._process = members.start([sys.executable, "-c", RAY_CLUSTER], stdin=-1)
        self.address = self._answer()

    @contextmanager
    def node(self, **options):
        """Another node with one core. Yields a function that kills it, and its first process."""
        print(json.dumps(options), file=self._process.stdin, flush=True)
        raylet = psutil.Process(int(self._answer()))

        def kill():
            for process in [] if is_gone(raylet) else [raylet, *raylet.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

        try:
            yield kill, raylet
        finally:
            kill()

    def _answer(self):
        return next(line.split()[1] for line in self._process.stdout if line.startswith("answer "))


@pytest.fixture(scope="module")
def shared_cluster():
    # Ray's socket paths must be short, and pytest's folders are not.
    with tempfile.TemporaryDirectory(prefix="ft", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("RAY_ADDRESS", raising=False)
            environment = quiet_environment(Path(scratch)) | {"CUDA_VISIBLE_DEVICES": "98,99"}
        with family(environment) as members:
            yield Cluster(members)


@pytest.fixture
def cluster(shared_cluster, tmp_path, monkeypatch):
    assert shared_cluster.address.startswith("127.0.0.1:")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_ADDRESS", shared_cluster.address)
    monkeypatch.setenv("FEDALIGN_TEST", "seen")
    Path("seen").mkdir()
    return shared_cluster


@contextmanager
def command(*arguments):
    """`fedalign compare`, forked to spare its imports. It writes its messages to the file "stderr"."""

    def start():
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.argv, sys.stderr = ["fedalign", "compare", *map(str, arguments)], Path("stderr").open("w", buffering=1)  # noqa: SIM115
        os.dup2(sys.stderr.fileno(), 2)
        main()

    Path("stderr").write_text("")
    process = multiprocessing.get_context("fork").Process(target=start)
    process.start()
    try:
        yield process
    finally:
        process.kill()


def said():
    return Path("stderr").read_text()


def await_while_running(process, condition):
    wait_until(lambda: condition() or not process.is_alive(), 300)
    assert condition(), said()


def paused_cells(process, count):
    await_while_running(process, lambda: len(list(Path("seen").glob("pid-*"))) == count)
    return [psutil.Process(int(file.name[4:])) for file in Path("seen").glob("pid-*")]


def assert_same_as_one_machine(monkeypatch, config, **options):
    monkeypatch.delenv("RAY_ADDRESS")
    monkeypatch.delenv("FEDALIGN_TEST")
    compare(config, out="alone", **options)
    names = sorted(cell.name for cell in Path("alone/cells").iterdir())
    assert sorted(cell.name for cell in Path("out/cells").iterdir()) == names
    for name in names:
        toys.assert_same(load_run(f"out/cells/{name}"), load_run(f"alone/cells/{name}"))
    assert Path("out/paper.md").read_bytes() == Path("alone/paper.md").read_bytes()


def test_a_tuned_comparison_outlasts_a_lost_node_and_an_unfit_one(cluster, tmp_path, monkeypatch):
    # With a timeout, each cell also has a worker process of its own.
    config = config_file(tmp_path, SETTINGS, {"strategy.name": "fedpnu", "strategy.timeout": 600})
    arguments = [config.name, "--tune", "client.lr=0.01,0.1", "--tune-steps", 1, "--seeds", 1, "--out", "out"]
    shutil.copytree(toys.ROOT / "fedalign", "other/fedalign", ignore=shutil.ignore_patterns("__pycache__"))
    Path("other/fedalign/newer.py").write_text("RELEASE = 2")
    Path("seen/pause").touch()
    with ExitStack() as stack:
        kill_node, raylet = stack.enter_context(cluster.node())
        process = stack.enter_context(command(*arguments))
        [doomed] = [cell for cell in paused_cells(process, 2) if raylet in cell.parents()]
        [lock] = [file.path for file in doomed.parent().open_files() if file.path.endswith("/.lock")]
        first_round = Path(lock).with_name("metrics.jsonl").read_text()
        stack.enter_context(cluster.node(env_vars={"PYTHONPATH": str(tmp_path / "other")}))
        kill_node()
        # As a network file system keeps a lost machine's lock for a while.
        with FileLock(lock):
            await_while_running(process, lambda: "is left out: it has fedalign 0" in said())
            Path("seen/pause").unlink()
            await_while_running(process, lambda: "Waiting for the lock" in said())
        process.join(300)
    assert process.exitcode == 0, said()
    # The line holds the round's seconds, so it was not trained again.
    assert first_round.count("\n") == 1
    assert Path(lock).with_name("metrics.jsonl").read_text().startswith(first_round)
    assert not list(Path("out").glob(".nodes-*"))
    assert_same_as_one_machine(monkeypatch, config, tune={"client.lr": [0.01, 0.1]}, tune_steps=1, seeds=1)


def test_a_folder_that_a_node_does_not_share_is_refused_before_any_training(cluster, tmp_path):
    (tmp_path / "private").mkdir()
    # Only this process has the folder at this path.
    descriptor = os.open(tmp_path / "private", os.O_RDONLY)
    try:
        with pytest.raises(InputError, match=rf"Ray node .*127.0.0.1.* does not share /proc/self/fd/{descriptor}/out"):
            compare(toys.config(), out=f"/proc/self/fd/{descriptor}/out")
    finally:
        os.close(descriptor)
    assert {file.name for file in (tmp_path / "private/out").iterdir()} <= {".comparison.lock"}


def test_a_machine_with_no_gpu_gives_a_cell_one_of_the_clusters_and_ctrl_c_stops_it(cluster, tmp_path):
    Path("seen/pause").touch()
    with command(config_file(tmp_path, SETTINGS, {"engine.device": "auto"}), "--seeds", 1, "--out", "out") as process:
        [cell] = paused_cells(process, 1)
        # A terminal sends Ctrl-C to the whole group.
        os.killpg(process.pid, signal.SIGINT)
        process.join(120)
    assert process.exitcode == 130, said()
    wait_until(lambda: is_gone(cell), 120)
    assert [load_run(path).summary["status"] for path in Path("out/cells").iterdir()] == ["interrupted"]
    assert Path(f"seen/pid-{cell.pid}").read_text() in ("98", "99")
