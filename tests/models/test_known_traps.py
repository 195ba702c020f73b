"""Ways in which someone else's model can give a wrong number without an error. Each has its right value here."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy

import fedalign
from fedalign.cli.merging.model_set import ModelSet
from fedalign.data import limits
from fedalign.errors import InputError
from fedalign.fusion import load_checkpoint
from fedalign.models.head import kept_names
from fedalign.runs.experiment import Experiment, trainable
from tests import texts, toys
from tests.models import zoo
from tests.models.zoo import MLP, SIZES, transformers

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LORA = {"model.lora_rank": 2}
BERT_HEAD = ("RobertaModel", MLP), ("DistilBertModel", SIZES | {"hidden_dim": 8})


def run(folder, *settings):
    return toys.run(folder, zoo.BASE, *settings)


def experiment(*settings):
    return Experiment(toys.config(zoo.BASE, *settings))


def own(name):
    return {"model.name": f"{__name__}:{name}"}


class Encoder(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True)
        self.head = nn.Linear(36, num_classes)

    def forward(self, images):
        return self.head(self.layer(images[:, 0]).flatten(1))


def test_adapters_on_pytorchs_encoder_layer_count_in_scoring(tmp_path):
    result = run(tmp_path / "run", own("Encoder"), LORA, {"client.lr": 0.1})
    assert zoo.command("export", result.path, "--out", tmp_path / "adapter") == 2
    assert zoo.command("export", result.path, "--out", tmp_path / "out", "--merge") == 0
    # Weight by weight, and in training mode, which takes no fused path.
    saved, model = toys.weights(result), Encoder(3)
    merged = {name.replace(".base_layer", ""): one for name, one in saved.items() if ".lora_" not in name}
    for name in (name for name in saved if ".lora_A." in name):
        layer = name.partition(".lora_")[0].replace(".base_layer", "")
        key = f"{layer}.in_proj_weight" if layer.endswith("self_attn") else f"{layer}.weight"
        merged[key] = merged[key] + saved[name.replace("lora_A", "lora_B")] @ saved[name]
    model.load_state_dict(merged)
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), merged)
    [(inputs, labels)] = Experiment(result.config).data.batches("test", 60)
    assert cross_entropy(model(inputs), labels).item() == pytest.approx(result.metrics[-1]["loss"], rel=1e-5)


class Shortcut(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(36, num_classes)

    def forward(self, images):
        return super().forward(images.flatten(1)) * (1 if torch.is_grad_enabled() else 2)


class Detached(Shortcut):
    def forward(self, images):
        return nn.Linear.forward(self, images.flatten(1)).detach()


@pytest.mark.parametrize(("name", "message"), [("Shortcut", "without gradients than"), ("Detached", "no weight")])
def test_a_model_that_scores_or_trains_otherwise_than_it_seems_is_refused(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        run(tmp_path / "run", own(name))


def test_a_weight_without_a_gradient_is_named(tmp_path):
    with pytest.warns(UserWarning, match="may never train: unused"):
        run(tmp_path / "run", {"model.name": "tests.toys:Awkward"})


def loaded_body(num_classes):
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, num_classes))
    model[1].load_state_dict({"weight": torch.linspace(-1, 1, 288).view(8, 36), "bias": torch.ones(8)})
    return model


def test_whatever_a_factory_draws_trains_under_lora():
    names = set(trainable(experiment(own("loaded_body"), LORA).seeded_model()))
    assert names == {"1.lora_A.default.weight", "1.lora_B.default.weight", "2.weight", "2.bias", "4.weight", "4.bias"}


@pytest.mark.parametrize(
    ("saved", "head"),
    list(zip(BERT_HEAD, [("classifier.dense", "classifier.out_proj"), ("pre_classifier", "classifier")], strict=True)),
)
def test_the_whole_head_trains_under_lora_and_stays_local_under_fedper(tmp_path, saved, head):
    made = experiment(zoo.reviews(tmp_path / "data")[0], zoo.language(tmp_path / "model", *saved), LORA)
    model, expected = made.seeded_model(), {f"{layer}.{part}" for layer in head for part in ("weight", "bias")}
    assert {name for name in trainable(model) if ".lora_" not in name} == expected
    assert set(kept_names(["fedper"], model, made.example_inputs())) == expected


def test_a_model_that_sees_its_targets_is_refused(tmp_path):
    settings = zoo.notes(tmp_path / "data")[0] | zoo.language(tmp_path / "model", "BertForMaskedLM", MLP)
    with pytest.raises(InputError, match="sees the tokens that it is to predict"):
        run(tmp_path / "run", settings)
    assert run(tmp_path / "run", settings, {"model.args.is_decoder": True}).summary["status"] == "completed"


ROWS = [
    {"input_ids": [2, 4, 3, 5, 3], "attention_mask": [1, 1, 1, 1, 1], "token_type_ids": [0, 0, 0, 1, 1], "label": 0},
    {"input_ids": [2, 6, 3, 3, 3], "attention_mask": [1, 1, 1, 0, 0], "token_type_ids": [0, 0, 1, 0, 0], "label": 1},
]


def masked_rows():
    return ROWS * 4, ROWS


def test_end_tokens_that_are_also_the_padding_stay_and_so_do_token_types(tmp_path):
    saved = zoo.language(tmp_path / "model", "BertForSequenceClassification", MLP | {"pad_token_id": 3})
    made = experiment(saved, {"data.name": f"{__name__}:masked_rows", "data.tokens": True, "data.pad_token": 3})
    [(inputs, labels)] = made.data.batches("test", 2)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    given = {key: torch.tensor([row[key] for row in ROWS]) for key in ROWS[0] if key != "label"}
    torch.testing.assert_close(made.seeded_model().eval()(inputs).logits, theirs(**given).logits[labels])


def test_a_loaded_head_follows_the_names_of_the_classes(tmp_path):
    data, images, _ = zoo.photos(tmp_path / "data", ["day", "night"])
    saved = zoo.vit(tmp_path / "model", id2label={0: "Night", 1: "Day"})
    result = run(tmp_path / "run", data, saved, {"client.lr": 1e-9})
    theirs = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "model")
    inputs = transformers.AutoImageProcessor.from_pretrained(tmp_path / "model")(images, return_tensors="pt")
    torch.testing.assert_close(result.predict(images), theirs(**inputs).logits.flip(1), atol=0.02, rtol=0)


def test_a_processor_that_is_bgr_and_does_not_normalise(tmp_path):
    (data, images, _), options = zoo.photos(tmp_path / "data"), {"size": {"shortest_edge": 10}, "crop_size": 10}
    saved = zoo.vision(tmp_path / "model", "ViTModel", MLP | {"image_size": 10}, "MobileViTImageProcessor", options)
    made = experiment(data, saved).data
    [(inputs, _)], order = made.batches("test", 6), made.examples("test").rows
    theirs = transformers.AutoImageProcessor.from_pretrained(tmp_path / "model")(images, return_tensors="pt")
    torch.testing.assert_close(inputs, theirs.pixel_values[order])


def test_a_processor_that_does_more_than_we_can_is_refused(tmp_path, monkeypatch):
    settings = zoo.photos(tmp_path / "data")[0] | zoo.vit(tmp_path / "model")
    kind = type(transformers.AutoImageProcessor.from_pretrained(tmp_path / "model"))
    plain = kind.preprocess
    monkeypatch.setattr(kind, "preprocess", lambda self, image, **options: plain(self, image.rotate(180), **options))
    with pytest.raises(InputError, match="does more to an image"):
        run(tmp_path / "run", settings)


def test_position_embeddings_are_interpolated_to_another_size(tmp_path):
    made = experiment(
        zoo.photos(tmp_path / "data")[0], zoo.vit(tmp_path / "model", num_labels=3), {"model.args.image_size": 24}
    )
    inputs, theirs = made.example_inputs(), transformers.ViTForImageClassification.from_pretrained(tmp_path / "model")
    assert inputs.shape[2:] == (24, 24)
    expected = theirs(inputs, interpolate_pos_encoding=True).logits
    torch.testing.assert_close(made.seeded_model().eval()(inputs).logits, expected)


def test_a_run_keeps_its_alphabet_for_a_text_with_fewer_characters(tmp_path):
    first = texts.run(tmp_path, "first", {"rounds": 6})
    (tmp_path / "new.txt").write_text("the cat sat. " * 40)
    new = {"data.name": "text", "data.root": str(tmp_path / "new.txt"), "model.init": str(first.path), "rounds": 1}
    second = texts.run(tmp_path, "second", new, {"client.lr": 1e-9})
    assert Experiment(second.config).data.tokens.alphabet == "".join(sorted(set(texts.PLAY)))
    assert second.metrics[-1]["perplexity"] < 1.5 * first.metrics[-1]["perplexity"]
    (tmp_path / "new.txt").write_text("the ox sat. " * 40)
    with pytest.raises(InputError, match="alphabet lacks: 'x'"):
        texts.run(tmp_path, "third", new)


def test_a_run_keeps_its_class_names_for_data_that_orders_them_otherwise(tmp_path):
    data, images, _ = zoo.photos(tmp_path / "data", ["Zenith", "dusk", "night"])
    first = run(tmp_path / "first", data, {"model.width": 8})
    for split in ("train", "test"):
        (tmp_path / "data" / split / "Zenith").rename(tmp_path / "data" / split / "zenith")
    second = run(tmp_path / "second", data, {"model.width": 8, "model.init": str(first.path), "client.lr": 1e-9})
    assert second.partition()["classes"] == ["dusk", "night", "zenith"]
    torch.testing.assert_close(second.predict(images), first.predict(images)[:, [1, 2, 0]])


def test_centring_leaves_an_adapter_its_rank(tmp_path):
    saved = toys.weights(
        toys.run(
            tmp_path,
            LORA,
            {"model.lora_rank": 6, "model.width": 6, "local.name": ["centre"], "local.centre.weights": True},
        )
    )
    name = min(name for name in saved if ".lora_A." in name)
    product = saved[name.replace("lora_A", "lora_B")] @ saved[name]
    assert product.sum(1).abs().max() < 1e-5 < product.sum(0).abs().max()
    assert torch.linalg.matrix_rank(product, rtol=1e-5) == 6


def test_fedbn_finds_a_llamas_norms_and_refuses_frozen_ones(tmp_path):
    settings = zoo.notes(tmp_path / "data")[0] | zoo.language(tmp_path / "model", "LlamaForCausalLM", MLP)
    made = experiment(settings)
    kept = kept_names(["fedbn"], made.seeded_model(), made.example_inputs())
    assert [name.split(".")[-2] for name in kept] == ["input_layernorm", "post_attention_layernorm", "norm"]
    with pytest.raises(InputError, match="all that fedbn would keep local is frozen"):
        run(tmp_path / "run", settings, LORA, {"strategy.name": "fedbn"})


def test_logit_adjustment_with_more_logits_than_ids(tmp_path):
    saved = zoo.language(tmp_path / "model", "LlamaForCausalLM", MLP | {"vocab_size": 20})
    settings = zoo.notes(tmp_path / "data")[0] | saved | {"client.optimizer": "sgd", "client.steps": 1}
    first = load_file(tmp_path / "model/model.safetensors")["lm_head.weight"]
    plain, adjusted = (
        (toys.weights(run(tmp_path / name, settings, {"local.name": name}))["lm_head.weight"] - first)[12:].norm()
        for name in ("none", "logit-adjust")
    )
    # The spare logits count as absent classes, which training then has no need to push down.
    assert 0 < adjusted < plain / 50


def test_two_lora_runs_are_fused_by_their_products(tmp_path):
    settings = zoo.photos(tmp_path / "data")[0] | zoo.vit(tmp_path / "model") | LORA | {"model.lora_alpha": 4}
    runs = [run(tmp_path / str(seed), settings, {"seed": seed, "client.lr": 0.1}) for seed in (0, 1)]
    states, members = list(map(toys.weights, runs)), ModelSet(runs[0].config, [one.path for one in runs]).members
    layers = [name.partition(".lora_")[0] for name in states[0] if ".lora_A." in name]
    assert len(layers) == 6
    for state, member in zip(states, members, strict=True):
        for layer in layers:
            product = state[f"{layer}.lora_B.default.weight"] @ state[f"{layer}.lora_A.default.weight"]
            torch.testing.assert_close(
                member.state[f"{layer}.weight"], state[f"{layer}.base_layer.weight"] + 2 * product
            )
    # An export is the same model again, whether it is an adapter or whole.
    for flags in ([], ["--merge"]):
        out = tmp_path / f"out{len(flags)}"
        assert zoo.command("export", runs[1].path, "--out", out, *flags) == 0
        torch.testing.assert_close(ModelSet(runs[0].config, [out]).members[0].state, members[1].state)


def test_folders_that_transformers_and_peft_have_saved_are_read(tmp_path):
    made = experiment(zoo.photos(tmp_path / "data")[0], zoo.vit(tmp_path / "model", num_labels=3))
    theirs = transformers.ViTForImageClassification.from_pretrained(tmp_path / "model")
    model, inputs = made.seeded_model().eval(), made.example_inputs()
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, modules_to_save=["classifier"])
    adapted = peft.get_peft_model(theirs, config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    expected = adapted(inputs).logits
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    for folder in ("adapter", "merged"):
        model.load_state_dict(load_checkpoint(tmp_path / folder, made.seeded_model()))
        torch.testing.assert_close(model(inputs).logits, expected, atol=1e-4, rtol=0)


def test_thirty_short_texts_are_thirty_clients(tmp_path):
    for at in range(30):
        (tmp_path / f"{at}.txt").write_text(f"a short note, number {at}")
    made = Experiment(
        toys.config(texts.GPT, {"data.name": "text", "data.root": str(tmp_path), "partition.name": "natural"})
    )
    assert (
        len(made.federation.client_sizes(0)) == 30 and made.federation.client_sizes(0).all() and made.data.size("test")
    )


def test_what_cannot_fit_is_refused_before_it_is_made(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="GB of memory"):
        fedalign.run(toys.config(LORA, {"model.width": 65_536, "model.depth": 1_000}), out=tmp_path / "run")
    monkeypatch.setattr(limits, "MAX_MEMORY_BYTES", 1_000)
    (tmp_path / "long.txt").write_bytes(b"\xff" * 1_000)  # unreadable, had it been read
    with pytest.raises(InputError, match="GiB of memory to read"):
        toys.run(tmp_path / "run", texts.GPT, {"data.name": "text", "data.root": str(tmp_path / "long.txt")})
