"""Tiny random models as their libraries save them, and raw texts and photos for them."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from fedalign.cli import main
from tests import tables, texts

transformers = pytest.importorskip("transformers")

CLASSES = ["day", "dusk", "night"]
BASE = {"rounds": 1, "model.width": None, "partition.name": "iid", "partition.clients": 2, "partition.alpha": 0.5}
BASE |= {"client.steps": 3, "client.batch_size": 4, "client.weight_decay": 0.0}
BASE |= {"client.optimizer": "adam", "client.lr": 0.02}
# Large first weights make the logits depend on every detail of the input.
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.4}
MLP = SIZES | {"intermediate_size": 8}
WORDS = {"vocab_size": len(texts.WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
SWIN = {"img_size": 16, "embed_dim": 4, "depths": [1], "num_heads": [1], "window_size": 2, "mlp_ratio": 1}


def language(folder, kind, config, tokeniser=None):
    """`kind` is a class of transformers, and `config` what its config gets."""
    torch.manual_seed(0)
    made = getattr(transformers, kind)
    made(made.config_class(**WORDS | config)).save_pretrained(folder)
    texts.save_tokeniser(folder, **tokeniser or {})
    return {"model.name": "huggingface", "model.pretrained": str(folder)}


def vision(folder, kind, config, processor, options):
    torch.manual_seed(0)
    made = getattr(transformers, kind)
    made(made.config_class(**config)).save_pretrained(folder)
    getattr(transformers, processor)(**options).save_pretrained(folder)
    return {"model.name": "huggingface", "model.pretrained": str(folder)}


def vit(folder, **config):
    config = MLP | {"image_size": 16, "patch_size": 4} | config
    return vision(folder, "ViTForImageClassification", config, "ViTImageProcessor", {"size": 16})


def from_timm(folder, architecture, arguments, **preprocessing):
    timm = pytest.importorskip("timm", minversion="1.0.16")
    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=5, **arguments)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    settings = model.pretrained_cfg | {"input_size": [3, 16, 16], "num_classes": 5} | preprocessing
    settings = {key: value for key, value in settings.items() if key not in ("url", "hf_hub_id")}
    config = {"architecture": architecture, "num_classes": 5, "model_args": arguments, "pretrained_cfg": settings}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), folder / "model.safetensors")
    return {"model.name": "timm", "model.pretrained": str(folder)}


def sentences(count, seed):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(texts.WORDS[4:], 2 + at % 5)) for at in range(count)]


def reviews(folder, *, pairs=False):
    """Settings for a table of texts, with the columns of its test rows and their labels."""
    folder.mkdir()
    for split, count in (("train", 18), ("test", 6)):
        columns = {name: sentences(count, count + at) for at, name in enumerate(["text", "reply"][: 1 + pairs])}
        tables.write_csv(folder / f"{split}.csv", columns | {"label": [CLASSES[at % 3] for at in range(count)]})
    settings = {"data.name": "table", "data.root": str(folder), "data.text_column": list(columns)}
    return settings, list(columns.values()), torch.arange(6) % 3


def notes(folder):
    """Settings for a folder of texts that each fit one window, with those texts."""
    folder.mkdir()
    for at, text in enumerate(written := sentences(20, 0)):
        (folder / f"{at:02}.txt").write_text(text)
    return {"data.name": "text", "data.root": str(folder), "data.context": 8, "data.test_share": 0.3}, written


def photos(folder, classes=CLASSES):
    """Settings for class folders, with the test images and their labels."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 4), ("test", 2)):
        for label, name in enumerate(classes):
            (folder / split / name).mkdir(parents=True)
            for at in range(count):
                pixels = rng.integers(150, size=(10, 10, 3)) + 100 * np.eye(3)[label]
                Image.fromarray(pixels.astype(np.uint8)).save(folder / split / name / f"{at}.png")
    images = [Image.open(file).convert("RGB") for file in sorted(folder.glob("test/*/*"))]
    return {"data.name": "folder", "data.root": str(folder)}, images, torch.arange(len(classes)).repeat_interleave(2)


def command(*arguments):
    """Run the command line, and return its exit status."""
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code
