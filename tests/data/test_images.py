"""Transparency, loose files, and images on a GPU."""

import io

import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image

from fedalign.config.data import DataSettings
from fedalign.data import load_data
from fedalign.errors import InputError
from tests.data.layouts import contents, examples, in_memory, load, png, write
from tests.data.test_depth import folder, tiff

LAYERS = np.random.default_rng(0).integers(256, size=(5, 7, 4), dtype=np.uint8)


def saved(image, **options):
    content = io.BytesIO()
    image.save(content, "PNG", **options)
    return content.getvalue()


def loaded(root, content, suffix="png"):
    return contents(load("folder", folder(root, [content] * 2, suffix)), "test")[0][0]


def laid_on(ground, content):
    image = Image.open(io.BytesIO(content)).convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, ground), image))[..., :3]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB", "L"])
def test_transparent_parts_are_laid_on_white(tmp_path, mode):
    image = Image.fromarray(LAYERS).convert(mode)
    content = saved(image, **{"transparency": image.getpixel((0, 0))} if mode in ("RGB", "L") else {})
    found = loaded(tmp_path, content)
    np.testing.assert_allclose(found, laid_on("white", content)[..., : found.shape[2]].astype(int), atol=1)


def test_a_white_drawing_is_laid_on_black(tmp_path):
    content = png(np.dstack([np.full((5, 7, 3), 255, np.uint8), LAYERS[..., 3]]))
    np.testing.assert_array_equal(loaded(tmp_path, content), laid_on("black", content))


def test_deep_transparent_parts_are_laid_on_white(tmp_path):
    deep, expected = LAYERS.astype(np.uint16) * 257, laid_on("white", png(LAYERS)) / 255
    premultiplied = np.dstack([deep[..., :3] * (deep[..., 3:] / 65_535), deep[..., 3]]).astype(np.uint16)
    files = [
        (imagecodecs.png_encode(deep), "png"),
        (imagecodecs.png_encode(deep[..., [0, 3]].copy()), "png"),
        (tiff(deep, photometric="rgb", extrasamples=["unassalpha"]), "tif"),
        (tiff(premultiplied, photometric="rgb", extrasamples=["assocalpha"]), "tif"),
    ]
    for place, (content, suffix) in enumerate(files):
        found = loaded(tmp_path / str(place), content, suffix)
        np.testing.assert_allclose(found, expected[..., [0, 0, 0]] if place == 1 else expected, atol=1 / 255)


@pytest.mark.parametrize("split", ["train", "test"])
def test_an_image_in_no_class_folder_is_refused(tmp_path, split):
    write(folder(tmp_path, [png(LAYERS)] * 2, "png") / split / "stray.png", png(LAYERS))
    with pytest.raises(InputError, match=r"stray\.png is in no class folder"):
        load("folder", tmp_path)


def test_enlarged_images_go_to_a_gpu_once(simulated):
    data = in_memory(examples(4, 2, (6, 6, 1)), examples(2, 2, (6, 6, 1)), resize=96, interpolation="bicubic")
    [(inputs, _)] = data.batches("train", 4, device="cuda")
    assert inputs.shape == (4, 1, 96, 96)
    assert list(map(str, data.examples("train").images._copies)) == ["cpu", "cuda"]


def tokens_on_a_gpu():
    ids = torch.tensor([[1, 2, 3], [3, 2, 0]]).to("cuda")
    rows = [{"input_ids": row, "attention_mask": row > 0, "label": row[0] // 2} for row in ids]
    return rows, [(ids[0], ids[0, 0] - 1), (ids[1, :2], ids[0, 0])]


def test_token_tensors_may_be_on_a_gpu(simulated):
    data = load_data(DataSettings(name=f"{__name__}:tokens_on_a_gpu", tokens=True))
    for split in ("train", "test"):
        ids, labels = contents(data, split)
        assert (ids[:, 0].tolist(), labels.tolist()) == ([[1, 2, 3], [3, 2, 4]], [0, 1])
