"""Make inputs/: a few texts and photos, and tiny models as their own libraries save them."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

SIZES = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 4}
SIZES |= {"initializer_range": 0.5}
TEXTS = {"ann": "the cat sat on a dog . " * 9, "bo": "a dog ran on the cat . " * 7}
# So short that the test split takes all of some.
TEXTS |= {f"note-{at}": "a cat ." for at in range(6)}


def write(folder: Path):
    torch.manual_seed(0)
    for part in (_texts, _photos, _llama, _roberta, _vit, _swin):
        part(folder / part.__name__.lstrip("_"))


def _texts(folder):
    folder.mkdir(parents=True)
    for name, text in TEXTS.items():
        (folder / f"{name}.txt").write_text(text)


def _photos(folder):
    rng = np.random.default_rng(0)
    for split, count in (("train", 4), ("test", 2)):
        for name, tint in (("day", (120, 90, 0)), ("night", (0, 20, 90))):
            (folder / split / name).mkdir(parents=True)
            for at in range(count):
                pixels = rng.integers(120, size=(5, 5, 3)) + tint
                Image.fromarray(pixels.astype(np.uint8)).save(folder / split / name / f"{at}.png")


def _llama(folder):
    """Its tokeniser begins a text with a token."""
    import tokenizers
    import transformers

    words = ["<s>", "</s>", *sorted({word for text in TEXTS.values() for word in text.split()})]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "</s>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    wrapped.save_pretrained(folder)
    config = transformers.LlamaConfig(vocab_size=len(words), bos_token_id=0, eos_token_id=1, **SIZES)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def _roberta(folder):
    """It has no classifier, so both of that one's layers are drawn."""
    import transformers

    config = transformers.RobertaConfig(vocab_size=7, max_position_embeddings=12, eos_token_id=1, **SIZES)
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0
    transformers.RobertaModel(config, add_pooling_layer=False).save_pretrained(folder)


def _vit(folder):
    """Its labels are in another order than the photos' folders, and its processor is MobileViT's."""
    import transformers

    config = transformers.ViTConfig(image_size=8, patch_size=4, id2label={0: "night", 1: "day"}, **SIZES)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    processor = transformers.MobileViTImageProcessor(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    processor.save_pretrained(folder)


def _swin(folder):
    """It resizes bicubically, and its attention reads the weight of `qkv` without calling the layer."""
    import timm

    arguments = {"img_size": 8, "embed_dim": 4, "depths": [1], "num_heads": [1], "window_size": 2, "mlp_ratio": 1}
    arguments |= {"drop_path_rate": 0.0}
    model = timm.create_model("swinv2_tiny_window8_256", num_classes=2, **arguments)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.3 * torch.randn_like(weight)
    settings = model.pretrained_cfg | {"input_size": [3, 8, 8], "num_classes": 2}
    settings = {key: value for key, value in settings.items() if key not in ("url", "hf_hub_id")}
    config = {"architecture": "swinv2_tiny_window8_256", "num_classes": 2, "model_args": arguments}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": settings}) + "\n")
    save_file(model.state_dict(), folder / "model.safetensors")
