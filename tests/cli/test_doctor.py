import json

import pytest
import torch
from torch import nn

from fedalign.cli import main
from fedalign.cli.doctor import checks
from fedalign.errors import InputError
from fedalign.training.cpu import library
from fedalign.training.hardware import resolve_device


class CountsItsCopies(nn.Linear):
    """Its results depend on how many have been built, so on the lanes."""

    built = 0

    def __init__(self, num_classes):
        super().__init__(3 * 32 * 32, num_classes)
        CountsItsCopies.built += 1
        self.scale = 1 / CountsItsCopies.built

    def forward(self, images):
        return self.scale * super().forward(images.flatten(1))


@pytest.fixture
def doctor(monkeypatch, capsys):
    monkeypatch.setattr(checks, "_TRAIN", 24)
    for device in checks.SIZES:
        small = {"rounds": 2, "partition.clients": 2, "data.train_size": 24, "client.epochs": 1}
        monkeypatch.setitem(checks.SIZES, device, small)

    def examine(*options, models=None):
        if models:
            monkeypatch.setattr(checks, "MODELS", models)
        with pytest.raises(SystemExit) as stop:
            main(["doctor", *options])
        return stop.value.code, capsys.readouterr().out

    return examine


def test_a_sound_machine_passes_with_one_digest_for_each_model(doctor):
    status, printed = doctor("--json")
    found = json.loads(printed)
    assert (status, found["passed"]) == (0, True)
    trained = [check for check in found["checks"] if check["mode"] not in ("on the CPU", "without the C kernels")]
    on_c = {check["model"] for check in trained if check["kernels"] == "c"}
    assert on_c == (set() if library.fault() or torch.cuda.is_available() else {"MLP", "Plain CNN"})
    without = {(one["model"], one["kernels"]) for one in found["checks"] if one["mode"] == "without the C kernels"}
    assert without == {(model, "pytorch") for model in on_c}
    assert {check["mode"] for check in trained} >= {"eager", "many lanes", "resumed"}
    assert [check["lanes"] for check in trained if check["mode"] == "many lanes"] == [2] * 5
    assert len({(check["model"], check["digest"]) for check in trained}) == len({one["digest"] for one in trained}) == 5


def test_a_mismatch_and_a_crash_are_named_and_exit_with_1(doctor):
    mlp = checks.MODELS["MLP"]
    models = {
        "Unsteady": mlp | {"model.name": f"{__name__}:CountsItsCopies"},
        "Absent": mlp | {"model.name": "no:such"},
    }
    status, printed = doctor(models=models)
    assert status == 1
    assert "- Unsteady, many lanes: its model differs from that of eager steps" in printed
    assert "- Absent, eager: model.name" in printed


def test_a_gpu_is_held_to_the_cpu_and_a_fallback_is_no_failure(doctor, simulated, monkeypatch):
    by_path = {"model.width": 4, "client.optimizer": "torch.optim:SGD"}
    status, printed = doctor(models={"MLP": checks.MODELS["MLP"] | by_path})
    assert status == 0
    assert printed.startswith("Simulated;") and printed.endswith("All 5 checks passed.\n")
    assert "- MLP, captured: its steps ran eagerly: an optimiser given by path is not captured" in printed
    gpu, cpu = (checks.Check("MLP", "", loss=loss) for loss in (2.0, 2.1))
    assert checks._near(gpu, cpu).problem == "its test loss is 2.1000, and that of eager steps is 2.0000"


def test_a_gpu_that_pytorch_cannot_use_is_named_with_the_cause(doctor, monkeypatch):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    for name, answer in {"is_available": lambda: False, "device_count": lambda: 1, "init": refuse}.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(checks, "MODELS", {})
    status, printed = doctor()
    assert status == 1 and "cannot use: The NVIDIA driver on your system is too old" in printed
    with pytest.warns(UserWarning, match="Running on the CPU: this machine has a GPU.*too old"):
        assert resolve_device("auto").type == "cpu"
    with pytest.raises(InputError, match="too old"):
        resolve_device("cuda")
