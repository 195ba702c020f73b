"""What a cluster's nodes are checked for, and how cells are handed to them. Ray is left out, to keep these quick."""

import os
import pickle
import socket
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from filelock import FileLock

import fedalign
from fedalign.comparison import compare
from fedalign.comparison.cluster import node as _node
from fedalign.comparison.cluster import ray_calls
from fedalign.comparison.cluster.node import check_inputs, read_inputs, releases
from fedalign.comparison.folder import CellOutcome, Outcomes
from fedalign.errors import InputError, RunError
from fedalign.runs.plugins import forget_edited_plugins
from tests import toys
from tests.processes import free_port

pytestmark = pytest.mark.usefixtures("undrawn")

AUTO = {"engine.workers": "auto", "rounds": 1}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    with mock.patch.dict(os.environ):
        os.environ.pop("RAY_ADDRESS", None)
        yield


def write_code(variant):
    Path("own_net.py").write_text(f"from tests.toys import Awkward\nVARIANT = {variant}")
    forget_edited_plugins()
    return {"model.name": "own_net:Awkward"}


def write_data(variant):
    images, labels = np.random.default_rng(variant).normal(size=(40, 4, 4)).astype(np.float32), np.arange(40) % 2
    np.savez("data.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    return {"data.name": "npz", "data.root": "data.npz"}


def write_init(variant):
    toys.run(f"run{variant}", {"seed": variant, "rounds": 1}).model_path.replace("init.safetensors")
    return {"model.init": "init.safetensors"}


def write_pretrained(variant):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(variant)
    config = transformers.GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt2")
    text = {"data.name": "tests.texts:counting", "data.tokens": True, "partition.name": "iid"}
    return text | {"model.name": "huggingface", "model.pretrained": "gpt2"}


@pytest.mark.parametrize(
    ("write", "named"),
    [
        (write_code, "the code of own_net"),
        (write_data, "the data set npz"),
        (write_init, "model.init, .*init.safetensors,"),
        (write_pretrained, "the pretrained model gpt2"),
    ],
)
def test_another_version_of_an_input_is_named(write, named):
    inputs = read_inputs([toys.config(write(1))])
    check_inputs(inputs)
    write(2)
    with pytest.raises(InputError, match=f"^{named} differs"):
        check_inputs(inputs)


def serve(*, expected=None, inputs=(), directory=None, uses_gpus=False, environment=None):
    Path("roll").mkdir(exist_ok=True)
    study = _node.Study(Path("roll").absolute(), directory or Path.cwd(), environment or {}, None, uses_gpus, inputs)
    _node.serve("node", True, expected or releases(), pickle.dumps(study), pickle.dumps(None))


@pytest.mark.skipif(torch.cuda.is_available(), reason="forks")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"expected": {"torch": "1.0"}}, r"it has torch 2.*, and this machine has 1\.0"),
        ({"directory": Path("/no/such/folder")}, "lacks the working directory, /no/such/folder"),
        ({"inputs": [(toys.config({"model.name": "absent:Net"}), {})]}, "model.name: cannot import 'absent'"),
        ({"uses_gpus": True}, "PyTorch finds none"),
    ],
)
def test_an_unfit_node_says_why_and_is_not_admitted(fault, message):
    with pytest.raises(InputError, match=message):
        serve(**fault)
    assert not Path("roll/node").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="forks")
def test_a_fit_node_is_admitted_and_keeps_its_own_variables():
    os.environ["FEDALIGN_DATA"] = "own"
    serve(environment={"FEDALIGN_DATA": "given", "HF_OTHER": "given"})
    assert Path("roll/node").exists()
    assert [os.environ[name] for name in ("FEDALIGN_DATA", "HF_OTHER", "CUDA_VISIBLE_DEVICES")] == ["own", "given", ""]


def test_a_lock_that_is_never_freed_fails_the_cell_and_is_not_broken(tmp_path, monkeypatch):
    monkeypatch.setattr(_node, "_LOCK_MINUTES", 0)
    with FileLock(tmp_path / ".lock"):
        assert _node._await_lock(tmp_path).endswith(f"delete {tmp_path / '.lock'}")
        assert (tmp_path / ".lock").exists()


@pytest.mark.parametrize(
    ("address", "message"),
    [("127.0.0.1:{port}", "Connection refused"), ("ray://127.0.0.1:{port}", "HOST:PORT"), ("head", "HOST:PORT")],
)
def test_a_bad_address_is_refused(address, message):
    os.environ["RAY_ADDRESS"] = address.format(port=free_port())
    with pytest.raises(InputError, match=f"RAY_ADDRESS=.*{message}"):
        compare(toys.config(), out="out")
    assert not Path("out/comparison.json").exists()


@pytest.mark.runtime
def test_a_listener_that_is_not_ray_is_given_up(monkeypatch):
    monkeypatch.setattr("fedalign.comparison.cluster.connection._JOIN_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        os.environ |= {
            "RAY_ADDRESS": f"127.0.0.1:{listener.getsockname()[1]}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        with pytest.raises(InputError, match="Ray did not connect within 1 seconds"):
            compare(toys.config(), out="out")


class PretendRay:
    """Stands in for the connection. Each wait ends the oldest task that fits a node, by training it here."""

    def __init__(self):
        self.sizes, self.tasks, self.started, self.withdrawn = {"a": 4, "b": 4}, [], [], []
        self.most_cores, self.after_start = 0, lambda: None

    def call(self, function, *arguments):
        return getattr(self, function.__name__)(*arguments)

    def join(self):
        self.checks = []

    def close(self):
        pass

    def nodes(self):
        return {name: ray_calls.RayNode(name, cores, 0) for name, cores in self.sizes.items()}

    def share(self, search_path, releases, study):
        self.study = pickle.loads(study)

    def check(self, node):
        self.checks.append(ray_calls.Answer(node, node))

    def train(self, job, gpus, avoided):
        self.tasks.append(job)
        self.started.append(job.config.engine.workers)
        self.most_cores = max(self.most_cores, sum(job.cores for job in self.tasks))
        self.after_start()

    def withdraw(self, names):
        self.tasks = [job for job in self.tasks if job.name not in names]
        self.withdrawn += names

    def answers(self):
        if self.checks:
            return [self.checks.pop()]
        if self.withdrawn:
            return [ray_calls.Answer(self.withdrawn.pop(), was_withdrawn=True)]
        job = self.tasks[0]
        if not (fitting := [name for name, cores in self.sizes.items() if cores >= job.cores]):
            return []
        node = fitting[job.config.seed % len(fitting)]
        with mock.patch("fedalign.training.hardware.describe", lambda device: {"cpu": f"CPU {node}", "gpus": []}):
            fedalign.run(self.tasks.pop(0).config, {"engine.workers": 0}, out=job.path)
        return [ray_calls.Answer(job.name, node)]


@pytest.fixture
def pretend(monkeypatch):
    connection = PretendRay()
    os.environ["RAY_ADDRESS"] = "auto"
    monkeypatch.setattr("fedalign.comparison.cluster.cells.Connection", lambda address: connection)
    monkeypatch.setattr("fedalign.comparison.cluster.cells._NO_NODE_MINUTES", 0.02)
    monkeypatch.setattr("fedalign.comparison.launch.write_results", lambda comparison: None)
    return connection


@pytest.mark.parametrize(("workers", "first", "most"), [("auto", [2, 2, 2], 8), (2, [0, 0], 2)])
def test_few_cells_share_the_cores_within_engine_workers(pretend, workers, first, most):
    compare(toys.config(AUTO, {"engine.workers": workers}), seeds=3, out="out")
    assert pretend.started[: len(first)] == first
    assert pretend.most_cores <= most


def test_a_cell_that_was_sized_for_a_lost_node_is_sized_again(pretend):
    pretend.sizes = {"large": 8, "small": 2}
    pretend.after_start = lambda: pretend.sizes.pop("large", None)
    assert len(compare(toys.config(AUTO), seeds=1, out="out").arms[0].runs) == 1
    assert pretend.started == [8, 2]


def test_a_cluster_with_no_node_left_is_given_up(pretend):
    pretend.after_start = pretend.sizes.clear
    with pytest.raises(RunError, match="no node could run a cell"):
        compare(toys.config(AUTO), seeds=1, out="out")


def test_nodes_with_different_cpus_are_named_in_the_warnings(pretend):
    assert not any("CPU" in text for text in compare(toys.config(AUTO), seeds=1, out="out").warnings())
    assert any("CPU a; CPU b" in text for text in compare(toys.config(AUTO), seeds=2, out="out").warnings())


def test_a_cell_whose_files_show_late_has_not_failed(pretend, monkeypatch):
    read, stale = Outcomes._read, iter(range(2))

    def read_late(outcomes, name):
        outcome = read(outcomes, name)
        return CellOutcome(outcome.path, "unfinished") if outcome.run and next(stale, None) is not None else outcome

    monkeypatch.setattr(Outcomes, "_read", read_late)
    assert compare(toys.config(AUTO), seeds=1, out="out").plan.failures == {}
    assert pretend.started == [4]


@pytest.mark.parametrize(
    ("device", "message"), [("cuda", "cluster has no GPU"), ("mps", "cannot run on a Ray cluster")]
)
def test_a_device_that_the_cluster_lacks_is_refused(pretend, device, message):
    with pytest.raises(InputError, match=message):
        compare(toys.config({"engine.device": device}), out="out")


def test_settings_in_variables_reach_the_nodes_but_secrets_do_not(pretend):
    os.environ |= {"WANDB_PROJECT": "study", "WANDB_API_KEY": "secret", "HF_TOKEN": "secret"}
    compare(toys.config(AUTO), seeds=1, out="out")
    assert pretend.study.environment["WANDB_PROJECT"] == "study"
    assert "secret" not in pretend.study.environment.values()


def test_a_notebooks_own_code_is_refused(pretend, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "Net", toys.Awkward, raising=False)
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    with pytest.raises(InputError, match="__main__:Net from a notebook"):
        compare(toys.config({"model.name": "__main__:Net"}), out="out")


def test_a_finished_comparison_needs_no_cluster():
    compare(toys.config(AUTO), seeds=1, out="out")
    os.environ["RAY_ADDRESS"] = f"127.0.0.1:{free_port()}"
    assert len(compare(toys.config(AUTO), seeds=1, out="out", target=0.5).arms[0].runs) == 1


def test_cells_on_flowers_runtime_start_from_this_machine_as_before(scripted):
    os.environ["RAY_ADDRESS"] = f"127.0.0.1:{free_port()}"
    scripted(lambda config: [{"accuracy": 0.5}] * 5, overrides=["engine.name=flower"], seeds=2)
    assert [workers for _, workers in scripted.trained()] == ["2", "2"]
