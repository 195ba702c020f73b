"""A pretrained model gets images and texts as its own library prepares them: in a run, in `predict` and exported."""

import numpy as np
import pytest
import torch
from PIL import Image

from fedalign.data.description import StoredImages
from fedalign.data.images.new_images import ImagePreparer
from fedalign.errors import InputError
from fedalign.models.processors import processor_like
from fedalign.runs.experiment import Experiment
from tests import tables, texts, toys
from tests.models import zoo
from tests.models.zoo import MLP, transformers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# The model's side, and the images' sizes. Only small images of one size are enlarged by the batch.
SIZES = {"as read": (16, [(16, 16), (40, 21), (23, 50), (9, 12)]), "by the batch": (96, [(20, 31)] * 4)}


def experiment(*settings):
    return Experiment(toys.config(zoo.BASE, *settings))


def photos(folder, sizes):
    noise = np.random.default_rng(0).integers(256, size=(len(sizes), 6, 6, 3), dtype=np.uint8)
    images = [Image.fromarray(pixels).resize(size) for pixels, size in zip(noise, sizes, strict=True)]
    for split in ("train", "test"):
        for at, image in enumerate(images):
            (folder / split / str(at // 2)).mkdir(parents=True, exist_ok=True)
            image.save(folder / split / str(at // 2) / f"{at}.png")
    return {"data.name": "folder", "data.root": str(folder)}, images


def assert_prepared_as(made, images, expected, tolerance):
    [(inputs, _)] = made.data.batches("test", len(images))
    torch.testing.assert_close(inputs, expected[made.data.examples("test").rows], rtol=0, atol=tolerance)
    preparer = ImagePreparer(
        StoredImages.model_validate_json(made.description.images.model_dump_json()), has_scale=True
    )
    for pixels in (
        preparer.pictures(images),
        (one for image in images for one in preparer.arrays(np.asarray(image)[None], "x")),
    ):
        torch.testing.assert_close(torch.cat(list(preparer.batches(pixels, 8))), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("stored", SIZES)
@pytest.mark.parametrize("mode", ["center", "squash"])
def test_timms_crop(tmp_path, stored, mode):
    timm, (side, sizes) = pytest.importorskip("timm"), SIZES[stored]
    data, images = photos(tmp_path / "data", sizes)
    own = {"input_size": [3, side, side], "crop_pct": 0.83, "crop_mode": mode, "interpolation": "bicubic"}
    saved = zoo.from_timm(tmp_path / "model", "test_resnet", {"channels": [4] * 4, "stem_width": 4}, **own)
    transform = timm.data.create_transform(**own, mean=(0.5,) * 3, std=(0.5,) * 3)
    expected = torch.stack(list(map(transform, images)))
    assert_prepared_as(experiment(data, saved), images, expected, 1e-6 if stored == "as read" else 0.02)


@pytest.mark.parametrize("stored", SIZES)
@pytest.mark.parametrize("kind", ["ConvNext", "CLIP", "DeiT"])
def test_a_hugging_face_processors_crop(tmp_path, stored, kind):
    side, sizes = SIZES[stored]
    options = {
        "ConvNext": {"size": {"shortest_edge": side}, "crop_pct": 0.83},
        "CLIP": {"size": {"shortest_edge": side}, "crop_size": side},
        "DeiT": {"size": {"height": side + 7, "width": side + 7}, "crop_size": side},
    }[kind]
    data, images = photos(tmp_path / "data", sizes)
    processor = getattr(transformers, f"{kind}ImageProcessor")(**options, image_std=[1, 1, 1])
    processor.save_pretrained(tmp_path / "model/v2")
    saved = {"model.name": "huggingface", "model.pretrained": str(tmp_path / "model"), "model.args.subfolder": "v2"}
    made, expected = experiment(data, saved), processor(images, return_tensors="pt").pixel_values
    assert_prepared_as(made, images, expected, 3 / 255)
    # At another size, the exported processor keeps the same share.
    made = experiment(data, saved, {"data.resize": 12})
    exported = processor_like(made.config.model, made.description.images.settings, (3, 12, 12))
    assert_prepared_as(made, images, exported(images, return_tensors="pt").pixel_values, 3 / 255)


def test_pixels_in_another_range_are_refused_until_their_scale_is_given(tmp_path):
    pixels, labels = np.random.default_rng(0).uniform(0, 255, (8, 16, 16, 3)), np.arange(8) % 2
    np.savez(tmp_path / "a.npz", x_train=pixels, y_train=labels, x_test=pixels, y_test=labels)
    settings = zoo.vit(tmp_path / "model") | {
        "data.name": "npz",
        "data.root": str(tmp_path / "a.npz"),
        "data.channels": 3,
    }
    with pytest.raises(InputError, match=r"expects pixels from 0 to 1, and these go from .* to 255"):
        toys.run(tmp_path / "run", zoo.BASE, settings)
    run = toys.run(tmp_path / "run", zoo.BASE, settings, {"data.mean": 127.5, "data.std": 127.5})
    assert zoo.command("export", run.path, "--out", tmp_path / "out") == 0
    assert not (tmp_path / "out/preprocessor_config.json").exists()


@pytest.mark.parametrize(
    ("kind", "options", "length"),
    [("BertModel", {}, 150), ("RobertaModel", {}, 149), ("BertModel", {"model_max_length": 140}, 140)],
)
def test_a_text_is_cut_at_the_models_own_length(tmp_path, kind, options, length):
    saved = zoo.language(tmp_path / "model", kind, MLP | {"max_position_embeddings": 150}, options)
    file = tables.write_csv(tmp_path / "a.csv", {"text": ["a cat " * 90] * 20, "label": ["a", "b"] * 10})
    made = experiment(saved, {"data.name": "table", "data.root": str(file), "data.text_column": "text"})
    assert made.data.input_shape == (length,)
    assert made.seeded_model()(made.example_inputs()).logits.shape == (4, 2)


def test_a_tokeniser_may_list_ids_past_the_embedding_that_no_text_uses(tmp_path):
    saved = zoo.language(tmp_path / "model", "LlamaForCausalLM", MLP, {"pad": "<pad>", "extra_special_tokens": ["<x>"]})
    for name, data in (("notes", zoo.notes(tmp_path / "n")[0]), ("reviews", zoo.reviews(tmp_path / "r")[0])):
        run = toys.run(tmp_path / name, zoo.BASE, saved, data)
        assert run.predict(["a cat"]).shape == (1, len(texts.WORDS) if name == "notes" else 3)
        with pytest.raises(InputError, match=r"text 2 has the token '<x>'.* past the model's 12 embeddings"):
            run.predict(["a cat", "a <x>"])


def test_the_revision_and_the_subfolder_reach_the_tokeniser(tmp_path, monkeypatch):
    # A repository as the Hub's cache keeps it, with nothing on its main branch.
    repository, commit = tmp_path / "hub/models--owner--tiny", "a" * 40
    zoo.language(repository / "snapshots" / commit / "v2", "LlamaForCausalLM", MLP, {"single": "$A </s>"})
    (repository / "refs").mkdir()
    (repository / "refs/old").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    saved = {
        "model.name": "huggingface",
        "model.pretrained": "owner/tiny",
        "model.args.revision": "old",
        "model.args.subfolder": "v2",
    }
    run = toys.run(tmp_path / "run", zoo.BASE, zoo.notes(tmp_path / "data")[0], saved, {"model.lora_rank": 2})
    assert zoo.command("export", run.path, "--out", tmp_path / "out") == 0
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("the cat").input_ids == [4, 5, 3]
    assert (tmp_path / "out/base/model.safetensors").is_file()
