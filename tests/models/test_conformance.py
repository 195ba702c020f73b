"""Each model is held to its own library: the logged loss, the weights that train, the export and the predictions."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from fedalign.runs.experiment import Experiment, trainable
from tests import toys
from tests.models import zoo
from tests.models.zoo import MLP, SIZES, transformers

peft = pytest.importorskip("peft")
pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"]),
]

LLAMA = MLP | {"num_key_value_heads": 1, "tie_word_embeddings": True, "pad_token_id": None}
BART = {"d_model": 8, "init_std": 0.4, "decoder_start_token_id": 3, "max_position_embeddings": 16}
BART |= {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in (("layers", 1), ("ffn_dim", 8))}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
# The class that is saved, its config, its tokeniser, and the layers to adapt.
CLASSIFIERS = {
    "bert-pairs": ("BertForMaskedLM", MLP, {"types": True}, ["query", "value"]),
    "roberta": ("RobertaForMaskedLM", MLP, {}, ["query", "value"]),
    "distilbert": ("DistilBertModel", SIZES | {"hidden_dim": 8}, {}, ["q_lin", "lin1"]),
    "gpt2-pad-is-eos": ("GPT2LMHeadModel", SIZES | {"pad_token_id": 3}, {"pad": "</s>"}, ["c_attn"]),
    "xlnet-pads-left": ("XLNetModel", SIZES | {"d_inner": 8, "d_head": 4}, {"padding_side": "left"}, ["layer_1"]),
    "bart": ("BartModel", BART, {}, ["q_proj"]),
}
LANGUAGE_MODELS = {
    "llama": ("LlamaForCausalLM", LLAMA, {"pad": None, "single": "<s> $A"}, ["q_proj", "v_proj"]),
    "neox-wider": ("GPTNeoXForCausalLM", MLP | {"vocab_size": 16}, {"single": "$A </s>"}, ["query_key_value"]),
}
VIT, SQUARE = MLP | {"image_size": 16, "patch_size": 4}, {"height": 16, "width": 16}
STAGES = {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1], "initializer_range": 0.4}
STAGES |= {"layer_scale_init_value": 1.0}
MOBILE = {"image_size": 32, "hidden_sizes": [4] * 3, "neck_hidden_sizes": [8] * 7, "num_attention_heads": 1}
MOBILE |= {"expand_ratio": 1.0, "initializer_range": 0.4}
CROPPED = {"size": {"shortest_edge": 16}, "crop_pct": 0.83}
BGR = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
# The class, its config, its processor with that one's options, and the layers to adapt.
VISION = {
    "vit": ("ViTModel", VIT, "ViTImageProcessor", {"size": SQUARE, "image_mean": [0.2, 0.4, 0.7]}, "all-linear"),
    "convnext": ("ConvNextModel", STAGES, "ConvNextImageProcessor", CROPPED, ["pwconv1"]),
    "mobilevit-bgr": ("MobileViTForImageClassification", MOBILE, "MobileViTImageProcessor", BGR, ["value"]),
}
TIMM = {
    "resnet": ("test_resnet", {"channels": [4, 4, 8, 8], "stem_width": 4}, "bicubic", ["conv2"]),
    "vit": ("test_vit", {"img_size": 16, "patch_size": 4, "embed_dim": 8, "depth": 1}, "bilinear", ["qkv"]),
    "swinv2": ("swinv2_tiny_window8_256", zoo.SWIN | {"drop_path_rate": 0.0}, "nearest", ["qkv", "fc1"]),
}


def trained(tmp_path, layers, *settings):
    adapters = {"model.lora_rank": 2, "model.lora_alpha": 6, "model.lora_layers": layers} if layers else {}
    return toys.run(tmp_path / "run", zoo.BASE, *settings, adapters)


def exported(run, *flags):
    out = run.path.with_name(f"out{len(flags)}")
    assert zoo.command("export", run.path, "--out", out, *flags) == 0
    return out


def check_what_trains(run, model, drawn, layers, loss, task=None):
    """`model` is the library's own, with the weights `drawn` at random, and `loss` is that of some examples on it."""
    if layers:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=layers, task_type=task))
    theirs = {}
    for name, weight in model.named_parameters():
        name = name.removeprefix("base_model.model.").replace("modules_to_save.default.", "")
        # peft puts adapters on a head that it does not know of, where fedalign trains it whole.
        is_on_head = ".lora_" in name and f"{name.partition('.lora_')[0]}.weight" in drawn
        if "original_module" not in name and not is_on_head:
            plain = name.replace(".base_layer", "")
            theirs |= {plain: weight.requires_grad_()} if weight.requires_grad or plain in drawn else {}
    first, last = trainable(Experiment(run.config).seeded_model()), toys.weights(run)
    assert first.keys() == theirs.keys()
    loss(model).backward()
    learning = {name for name, one in theirs.items() if one.grad is not None and one.grad.abs().max() > 1e-3}
    learning |= {name for name in theirs if ".lora_" in name}
    assert learning and not [name for name in learning if torch.equal(first[name], last[name])]


def check_transformers(run, auto, layers, prepare, labels, *, task=None, raw=None, tolerance=1e-5):
    """`prepare` makes the model's arguments with the tokeniser or processor in a folder."""
    source, logged = run.config.model.pretrained, run.metrics[-1]["loss"]
    options = {} if task == "CAUSAL_LM" else {"num_labels": 3, "ignore_mismatched_sizes": True}
    model, report = auto.from_pretrained(source, output_loading_info=True, **options)
    drawn = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    check_what_trains(run, model, drawn, layers, lambda one: one(**prepare(source), labels=labels).loss, task)
    models = [auto.from_pretrained(out := exported(run, "--merge"))]
    if layers:
        config = transformers.AutoConfig.from_pretrained((out := exported(run)) / "base")
        name = peft.PeftConfig.from_pretrained(out).base_model_name_or_path
        # Training moves BatchNorm's statistics, which an adapter does not hold.
        assert name == (str(out / "base") if "MobileViT" in type(model).__name__ else source)
        base = auto.from_pretrained(name, config=config, ignore_mismatched_sizes=True)
        models.append(peft.PeftModel.from_pretrained(base, out))
    for model in models:
        for folder in (source, out):
            output = model(**prepare(folder), labels=labels)
            assert output.loss.item() == pytest.approx(logged, rel=tolerance)
        if raw:
            assert list(model.config.id2label.values()) == zoo.CLASSES
            torch.testing.assert_close(run.predict(raw), output.logits, rtol=0, atol=10 * tolerance)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_text_classifier(tmp_path, name, lora):
    *saved, layers = CLASSIFIERS[name]
    data, columns, labels = zoo.reviews(tmp_path / "data", pairs="pairs" in name)
    run = trained(tmp_path, lora and layers, data, zoo.language(tmp_path / "model", *saved))

    def prepare(folder):
        return transformers.AutoTokenizer.from_pretrained(folder)(*columns, padding=True, return_tensors="pt")

    auto, raw = transformers.AutoModelForSequenceClassification, list(zip(*columns, strict=True))
    check_transformers(run, auto, lora and layers, prepare, labels, task="SEQ_CLS", raw=raw)


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_language_model(tmp_path, name, lora):
    *saved, layers = LANGUAGE_MODELS[name]
    data, written = zoo.notes(tmp_path / "data")
    run = trained(tmp_path, lora and layers, data, zoo.language(tmp_path / "model", *saved))
    held_out = [written[row] for row in Experiment(run.config).data.examples("test").rows]

    def prepare(folder):
        tokeniser = transformers.AutoTokenizer.from_pretrained(folder, pad_token="[PAD]")
        return tokeniser(held_out, padding=True, return_tensors="pt")

    inputs = prepare(tmp_path / "model")
    labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
    check_transformers(run, transformers.AutoModelForCausalLM, lora and layers, prepare, labels, task="CAUSAL_LM")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out1")
    ids = torch.tensor([[2] * (name == "llama") + [4, 5]])
    torch.testing.assert_close(run.predict(["the cat"]), model(ids).logits[:, -1], rtol=0, atol=1e-4)
    assert model.config.use_cache and model.generate(ids, max_new_tokens=1)[0, -1] == run.predict(["the cat"]).argmax()


@pytest.mark.parametrize("name", VISION)
def test_a_hugging_face_image_classifier(tmp_path, name, lora):
    *saved, layers = VISION[name]
    data, images, labels = zoo.photos(tmp_path / "data")
    run = trained(tmp_path, lora and layers, data, zoo.vision(tmp_path / "model", *saved))

    def prepare(folder):
        return transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")

    # A processor resizes through torchvision, which rounds a few pixels otherwise than Pillow does.
    auto = transformers.AutoModelForImageClassification
    check_transformers(run, auto, lora and layers, prepare, labels, raw=images, tolerance=2e-3)


@pytest.mark.parametrize("name", TIMM)
def test_a_timm_model(tmp_path, capsys, name, lora):
    timm = pytest.importorskip("timm")
    architecture, arguments, interpolation, layers = TIMM[name]
    data, images, labels = zoo.photos(tmp_path / "data")
    saved = zoo.from_timm(tmp_path / "model", architecture, arguments, interpolation=interpolation, crop_pct=0.83)
    run = trained(tmp_path, lora and layers, data, saved)

    def load(folder, **options):
        model = timm.create_model(f"local-dir:{folder}", pretrained=True, **options).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return model, torch.stack(list(map(transform, images)))

    model, inputs = load(tmp_path / "model", num_classes=3)
    drawn = {name for name, one in model.named_parameters() if len(one) == 3}
    check_what_trains(run, model, drawn, lora and layers, lambda one: cross_entropy(one(inputs), labels))
    model, own_inputs = load(exported(run, "--merge"))
    assert torch.equal(inputs, own_inputs) and model.pretrained_cfg["label_names"] == zoo.CLASSES
    models = [model]
    if lora and name == "swinv2":
        assert zoo.command("export", run.path, "--out", tmp_path / "refused") == 2
        assert "pass over its adapter" in capsys.readouterr().err and not list(tmp_path.glob("*refused*"))
    elif lora:
        models.append(peft.PeftModel.from_pretrained(load((out := exported(run)) / "base")[0], out))
    for model in models:
        assert cross_entropy(model(inputs), labels).item() == pytest.approx(run.metrics[-1]["loss"], rel=1e-5)
        torch.testing.assert_close(run.predict(tmp_path / "data/test"), model(inputs), rtol=0, atol=1e-4)
