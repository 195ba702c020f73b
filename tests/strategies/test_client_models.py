"""The weights that a client starts from under `model.init`, and the files that it leaves."""

import pytest
import torch
from torch import nn

from fedalign.cli import main
from fedalign.errors import InputError
from fedalign.fusion import load_checkpoint
from fedalign.runs.experiment import Experiment
from tests import toys

KEPT = {"output.keep_clients": True, "rounds": 1}


def frozen_body(num_classes):
    body = nn.Linear(36, 16).requires_grad_(False)
    return nn.Sequential(nn.Flatten(), body, nn.ReLU(), nn.Linear(16, num_classes))


def test_independent_starts_draw_only_what_the_init_lacks(tmp_path):
    pytest.importorskip("peft")
    base = toys.run(tmp_path / "base", {"rounds": 1})
    settings = KEPT | {"model.init": str(base.path), "client.independent_init": True, "client.lr": 1e-9}
    with pytest.raises(InputError, match="gives all of them"):
        toys.run(tmp_path / "refused", settings)
    result = toys.run(tmp_path / "lora", settings, {"model.lora_rank": 2})
    assert result.metrics[0]["loss"] == pytest.approx(base.metrics[0]["loss"], rel=1e-5)
    first, second = (toys.client_weights(result)[client] for client in (0, 1))
    drawn = {name for name in first if not torch.allclose(first[name], second[name], atol=1e-6)}
    assert drawn == {name for name in first if "lora_A" in name} != set()
    assert not any("base_layer" in name for name in first)


@pytest.mark.parametrize("case", ["plain", "init", "independent"])
def test_a_kept_client_holds_what_it_alone_has_and_commands_read_it(tmp_path, case):
    settings = KEPT | {"model.name": f"{__name__}:frozen_body", "client.independent_init": case == "independent"}
    if case == "init":
        settings["model.init"] = str(toys.run(tmp_path / "base", settings, {"seed": 1}).path)
    result = toys.run(tmp_path / "run", settings)
    saved, model = toys.client_weights(result), Experiment(result.config).seeded_model()
    assert ("1.weight" in saved[0]) == (case == "independent")
    files = [result.path / f"clients/client-{client}.safetensors" for client in range(4)]
    sizes = Experiment(result.config).federation.client_sizes(0) / 120
    states = [load_checkpoint(file, model) for file in files]
    mean = {name: sum(size * state[name] for size, state in zip(sizes, states, strict=True)) for name in states[0]}
    torch.testing.assert_close(mean, toys.weights(result))
    for command in ("barrier", "fuse") if case == "init" else ():
        arguments = [*map(str, files[:2]), "--config", str(result.path), "--out", str(tmp_path / command)]
        with pytest.raises(SystemExit, match="0"):
            main([command, *arguments])
