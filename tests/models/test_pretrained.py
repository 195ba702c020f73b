"""Tiny, randomly initialised stand-ins for pretrained models. Nothing is downloaded."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import cross_entropy, interpolate
from torchvision.models import GoogLeNetOutputs

from fedalign import load_run
from fedalign.errors import InputError
from fedalign.fusion import load_checkpoint
from fedalign.resets.step import Draws
from fedalign.runs.checkpoint import read_checkpoint
from fedalign.runs.experiment import Experiment
from fedalign.seeding import numpy_rng
from tests import texts, toys

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:model.(width|heads|depth) does nothing")
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
LORA = {"model.lora_rank": 2, "strategy.name": "fedpfn"}


@pytest.fixture
def vit(tmp_path):
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=12, patch_size=4, num_labels=5, **SIZES)
    transformers.ViTForImageClassification(config).bfloat16().save_pretrained(tmp_path / "vit")
    processor = transformers.ViTImageProcessor(size=12, image_mean=[0.1, 0.2, 0.3], image_std=[0.5, 0.5, 0.25])
    processor.save_pretrained(tmp_path / "vit")
    return {"model.name": "huggingface", "model.pretrained": str(tmp_path / "vit")}


def test_a_model_gets_its_own_size_colours_and_normalisation(vit):
    plain, _ = next(Experiment(toys.config({"data.normalize": False})).data.batches("test", 9))
    inputs, _ = next(Experiment(toys.config(vit)).data.batches("test", 9))
    mean, std = torch.tensor([[0.1, 0.2, 0.3], [0.5, 0.5, 0.25]])[..., None, None]
    torch.testing.assert_close(inputs, (interpolate(plain, 12, mode="bilinear") - mean) / std, atol=0.02, rtol=0)


def test_only_what_trains_travels_and_the_model_file_is_whole(tmp_path, vit):
    more = {"barrier.every": 1, "eval.ema": 0.5, "output.keep_clients": True, "reset.name": "head"}
    result = toys.run(tmp_path / "run", vit, LORA, more)
    model = Experiment(result.config).seeded_model()
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    assert {"lora_" in name or name.startswith("classifier") for name in trained} == {True}
    first, final = model.state_dict(), toys.weights(result)
    assert {name for name in first if not torch.equal(first[name], final[name])} == trained
    assert load_file(result.path / "ema.safetensors").keys() == first.keys()
    own = toys.client_weights(result)[0]
    assert own.keys() == trained
    shutil.copy(result.path / "clients/client-0.safetensors", tmp_path)
    for folder in (result.path / "clients", tmp_path):
        torch.testing.assert_close(load_checkpoint(folder / "client-0.safetensors", model), first | own, rtol=0, atol=0)
    assert read_checkpoint(result.path / "checkpoint.safetensors").parts["model"].keys() == trained
    line = result.metrics[0]
    assert line["bytes_up"] < line["bytes_down"] == 4 * sum(first[name].nbytes + 128 for name in trained)
    toys.run(tmp_path / "resumed", vit, LORA, more, {"rounds": 1, "engine.lanes": 2})
    toys.assert_same(result, toys.run(tmp_path / "resumed", vit, LORA, more, {"engine.workers": 2}, resume=True))


def frozen_body(num_classes):
    body = nn.Linear(36, 16).requires_grad_(False)
    return nn.Sequential(nn.Flatten(), body, nn.ReLU(), nn.Linear(16, num_classes))


def test_leaving_the_backbone_out_changes_no_result_and_a_checkpoint_with_it_resumes(tmp_path, monkeypatch):
    settings = {"model.name": f"{__name__}:frozen_body", "strategy.aggregator": "fedadam", "barrier.every": 3}
    lean = toys.run(tmp_path / "lean", settings)
    with monkeypatch.context() as patch:
        patch.setattr("fedalign.models.backbone.keeps_backbone_local", lambda config: False)
        whole = toys.run(tmp_path / "whole", settings)
        toys.run(tmp_path / "old", settings, {"rounds": 1})
    assert whole.metrics[0]["bytes_up"] > 5 * lean.metrics[0]["bytes_up"]
    for other in (whole, toys.run(tmp_path / "old", settings, resume=True)):
        assert other.model_path.read_bytes() == lean.model_path.read_bytes()
        assert other.metrics[-1]["barrier"] == lean.metrics[-1]["barrier"]


def test_a_resume_refuses_another_backbone(tmp_path, vit):
    toys.run(tmp_path / "run", vit, LORA, {"rounds": 1})
    file = tmp_path / "vit/model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(file).items()}, file, {"format": "pt"})
    with pytest.raises(InputError, match=r"model\.pretrained, .* has changed"):
        toys.run(tmp_path / "run", vit, LORA, resume=True)
    assert load_run(tmp_path / "run").summary["status"] == "completed"


def test_adapters_go_on_a_model_of_ones_own(tmp_path):
    base = texts.run(tmp_path, "base")
    tuned = texts.run(tmp_path, "tuned", LORA, {"model.init": str(base.path), "seed": 1, "client.lr": 1e-9})
    assert tuned.metrics[-1]["loss"] == pytest.approx(base.metrics[-1]["loss"], rel=1e-5)


def test_a_language_model_and_a_text_classifier(tmp_path):
    config = transformers.GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "gpt2")
    transformers.BertModel(transformers.BertConfig(vocab_size=9, **SIZES)).save_pretrained(tmp_path / "bert")
    settings = texts.GPT | {"model.name": "huggingface", "data.tokens": True, "barrier.every": 3}
    counting = {"model.pretrained": str(tmp_path / "gpt2"), "data.name": "tests.texts:counting"}
    lines = toys.run(tmp_path / "run", settings, counting, LORA).metrics
    assert lines[-1]["perplexity"] < lines[0]["perplexity"]
    for name in ("gpt2", "bert"):
        ragged = {"model.pretrained": str(tmp_path / name), "data.name": "tests.texts:ragged"}
        model = Experiment(toys.config(settings, ragged)).seeded_model().eval()
        torch.testing.assert_close(model(torch.tensor([[1, 2, 6, 6]])).logits, model(torch.tensor([[1, 2]])).logits)


def test_a_timm_model(tmp_path):
    pytest.importorskip("timm")
    settings = {"model.name": "timm", "model.pretrained": "timm/test_resnet.r160_in1k", "model.args.pretrained": False}
    assert Experiment(toys.config(settings)).data.input_shape == (3, 160, 160)
    assert toys.run(tmp_path, settings, {"data.resize": 16, "rounds": 1}).metrics[0]["update_norm"] > 0
    with pytest.raises(InputError, match=r"model\.pretrained: cannot load nonesuch"):
        Experiment(toys.config(settings, {"model.pretrained": "nonesuch"}))


class TwoHeads(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body, self.main, self.side = nn.Linear(36, 8), nn.Linear(8, num_classes), nn.Linear(8, num_classes)

    def forward(self, images):
        hidden = self.body(images.flatten(1)).relu()
        return GoogLeNetOutputs(self.main(hidden), None, self.side(hidden)) if self.training else self.main(hidden)


def test_an_auxiliary_head_trains_at_googlenets_weight(tmp_path):
    settings = {"model.name": f"{__name__}:TwoHeads", "partition.clients": 1, "rounds": 1, "client.steps": 1}
    result = toys.run(tmp_path, settings, {"client.lr": 1.0, "client.weight_decay": 0.0})
    experiment = Experiment(result.config)
    model, rng = experiment.seeded_model(), numpy_rng(0, "batches", 1, 0)
    [(inputs, labels)] = experiment.federation.client_batches(0, 0, batch_size=8, steps=1, rng=rng)
    main, _, side = model(inputs)
    (cross_entropy(main, labels) + 0.3 * cross_entropy(side, labels)).backward()
    torch.testing.assert_close(toys.weights(result), {name: w - w.grad for name, w in model.named_parameters()})


def test_a_reset_draws_anew_what_a_factory_loads():
    trained = {"weight": 5 + torch.rand(3, 100), "bias": torch.arange(3.0)}

    def make():
        model = nn.Sequential(nn.Linear(2, 100), nn.LayerNorm(100), nn.Linear(100, 3))
        model[2].load_state_dict(trained)
        return model

    draws = Draws(make, seed=0)
    first, again, other = (draws.model(address)[2].weight for address in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other) and first.abs().max() <= 0.1


@pytest.mark.parametrize("sides", [(6, 6), (6, 7)])
def test_small_images_are_enlarged_by_the_batch_unless_their_sizes_differ(tmp_path, sides):
    from PIL import Image

    pixels = np.random.default_rng(0).integers(256, size=(7, 7), dtype=np.uint8)
    for split in ("train", "test"):
        for label, side in enumerate(sides):
            (tmp_path / split / str(label)).mkdir(parents=True)
            Image.fromarray(pixels[:side, :side]).save(tmp_path / split / str(label) / "a.png")
    settings = {"data.name": "folder", "data.root": str(tmp_path), "data.resize": 96, "data.normalize": False}
    data = Experiment(toys.config(settings, {"partition.clients": 1})).data
    assert data.batcher.stored_shape[1] == (6 if sides == (6, 6) else 96)
    [(inputs, labels)] = data.batches("test", 2)
    expected = np.asarray(Image.fromarray(pixels[:6, :6]).resize((96, 96), Image.Resampling.BILINEAR)) / 255
    np.testing.assert_allclose(inputs[labels == 0][0, 0], expected, atol=1 / 255)
