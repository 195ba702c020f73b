import pytest
import safetensors.torch
import torch
from torch import nn

from fedalign.errors import InputError
from fedalign.fusion import load_checkpoint


def make(width=4):
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width))


def prefixed(prefix):
    return lambda state: {prefix + name: value for name, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        dict,
        prefixed("module."),
        prefixed("_orig_mod.module."),
        lambda state: {name.replace(".", "._orig_mod."): value for name, value in state.items()},
        lambda state: {"state_dict": prefixed("model.")(state), "epoch": 3, "best": torch.tensor(0.5)},
        lambda state: {"model": state, "optimizer": {"state": {}}},
        lambda state: {name: value.half() for name, value in state.items()},
        lambda state: {name: value.bfloat16() for name, value in state.items() if "num_batches" not in name},
    ],
)
def test_usual_wrappings(tmp_path, wrap):
    state = make().bfloat16().half().float().state_dict()
    torch.save(wrap(state), tmp_path / "weights.pt")
    torch.testing.assert_close(load_checkpoint(tmp_path / "weights.pt", make()), dict(state), rtol=0, atol=0)


def test_a_folder_with_tied_weights(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    untied = {name: value.clone() for name, value in model.state_dict().items()}
    model[1].weight = model[0].weight
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    torch.testing.assert_close(load_checkpoint(tmp_path, model), dict(model.state_dict()))
    torch.save(untied, tmp_path / "untied.pt")
    with pytest.raises(InputError, match="ties them"):
        load_checkpoint(tmp_path / "untied.pt", model)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make(5).state_dict(), r"'0.weight' has shape \(5, 3\), the model's \(4, 3\)"),
        (make()[:1].state_dict(), "lacks the model's tensor '1.weight'"),
        (make().state_dict() | {"spare": torch.ones(1)}, "'spare', which the model lacks"),
        (make().state_dict() | {"0.bias": torch.full((4,), torch.nan)}, "'0.bias' has values that are not finite"),
        (make(), "Python object .*Sequential"),
        ([1, 2], "holds a list"),
        ({"epoch": 1}, "no weights.*'epoch'"),
    ],
)
def test_wrong_content_is_named(tmp_path, content, message):
    torch.save(content, tmp_path / "bad.pt")
    with pytest.raises(InputError, match=f"bad.pt: .*{message}"):
        load_checkpoint(tmp_path / "bad.pt", make())


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_missing_and_truncated_files(tmp_path, save):
    file = tmp_path / "weights"
    with pytest.raises(InputError, match="cannot be read"):
        load_checkpoint(file, make())
    save(make().state_dict(), file)
    for length in (file.stat().st_size - 30, 5, 0):
        file.write_bytes(file.read_bytes()[:length])
        with pytest.raises(InputError, match="cut short"):
            load_checkpoint(file, make())
