"""An export is whole and right, or is not there at all."""

import errno

import pytest
import torch
from filelock import FileLock
from safetensors import SafetensorError

from fedalign.fusion import load_checkpoint
from fedalign.runs.experiment import Experiment
from tests import toys
from tests.models import zoo
from tests.models.zoo import MLP, transformers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return toys.run(tmp_path_factory.mktemp("export"), {"rounds": 1})


def refusal(capsys, run, out, *flags):
    assert zoo.command("export", run.path, "--out", out, *flags) == 2
    assert not out.exists()
    return capsys.readouterr().err


def test_a_merged_mixture_of_experts_keeps_its_experts(tmp_path):
    pytest.importorskip("peft")
    experts = {"num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    saved = zoo.language(
        tmp_path / "model", "Qwen2MoeForCausalLM", MLP | experts | {"shared_expert_intermediate_size": 8}
    )
    settings = zoo.BASE | zoo.notes(tmp_path / "data")[0] | saved
    run, ids = toys.run(tmp_path / "run", settings, {"model.lora_rank": 2}), torch.arange(4, 12)[None]
    assert zoo.command("export", run.path, "--out", tmp_path / "out", "--merge") == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(exported(ids).logits, run.model()(ids).logits, atol=1e-4, rtol=0)
    folded = load_checkpoint(run.path, Experiment(toys.config(settings)).seeded_model())
    torch.testing.assert_close(folded, dict(exported.state_dict()))


def test_an_export_that_gives_other_logits_is_refused(tmp_path, capsys, monkeypatch):
    run = toys.run(tmp_path / "run", zoo.BASE, zoo.photos(tmp_path / "data")[0], zoo.vit(tmp_path / "model"))
    save = transformers.ViTForImageClassification.save_pretrained

    def save_otherwise(model, folder):
        model.config.hidden_act = "tanh"
        save(model, folder)

    monkeypatch.setattr(transformers.ViTForImageClassification, "save_pretrained", save_otherwise)
    assert "does not repeat the run's logits" in refusal(capsys, run, tmp_path / "out")


def test_what_a_killed_export_left_does_not_block_the_next_and_a_running_export_does(tmp_path, capsys, run):
    (tmp_path / ".out.export/model.partial").mkdir(parents=True)
    (tmp_path / ".out.export/model.partial/stale").touch()
    with FileLock(tmp_path / ".out.export/lock"):
        assert "another export is writing" in refusal(capsys, run, tmp_path / "out")
    assert zoo.command("export", run.path, "--out", tmp_path / "out") == 0
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["model.json", "model.safetensors", "out"]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), SafetensorError("No space left")])
def test_a_full_disk_is_a_plain_error(tmp_path, capsys, monkeypatch, run, error):
    def fail(*_):
        raise error

    monkeypatch.setattr("safetensors.torch.save_file", fail)
    assert f"cannot write {tmp_path / 'out'}: No space left" in refusal(capsys, run, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_permuted_stream_is_not_exported(tmp_path, capsys):
    run = toys.run(tmp_path / "run", {"rounds": 1, "stream.name": "permuted"})
    assert "permuted stream" in refusal(capsys, run, tmp_path / "out")
