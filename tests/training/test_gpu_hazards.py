"""What goes wrong only on a GPU: its memory, its own generator, and the lifetime of its graphs."""

import pytest
import torch

from fedalign import seeding
from fedalign.codecs import Codec, CodecContext
from fedalign.codecs.assembly import CheckedCodec
from fedalign.errors import RunError
from fedalign.methods import Needs
from fedalign.seeding import derive_seed, seeded_globals
from fedalign.training.step import Step
from tests import texts, toys
from tests.training.test_captured import CUDA, eagerly

TEXT = {"data.name": "tests.texts:ragged", "data.tokens": True, "partition.name": "iid", "partition.clients": 2}


def text_classifier(num_classes, vocabulary, pad_token, family):
    import transformers

    sizes = {"vocab_size": vocabulary, "num_labels": num_classes, "pad_token_id": pad_token}
    sizes |= {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 8}
    sizes |= {"llama": {"intermediate_size": 8}, "distilbert": {"hidden_dim": 8}}[family]
    config = transformers.AutoConfig.for_model(family, **sizes)
    return transformers.AutoModelForSequenceClassification.from_config(config)


@pytest.mark.parametrize("family", ["llama", "distilbert"])
def test_a_hugging_face_text_model_is_captured(tmp_path, request, family):
    pytest.importorskip("transformers")
    # Its annotations need the real CUDA classes.
    text_classifier(2, 7, 6, family)
    card = request.getfixturevalue("simulated")
    settings = CUDA | TEXT | {"model.name": f"{__name__}:text_classifier", "model.args.family": family}
    settings |= {"model.width": None, "rounds": 1, "client.steps": 3, "client.batch_size": 10}
    captured = toys.run(tmp_path / "captured", settings)
    used = captured.summary["hardware"]
    assert (used.get("eager_because"), used["lanes"]) == (None, 2) and card.replays
    toys.assert_same(captured, eagerly(tmp_path / "eager", settings))


def test_texts_are_scored_a_few_training_batches_at_a_time(tmp_path, simulated):
    sizes = []
    settings = CUDA | TEXT | texts.GPT | {"rounds": 1, "client.steps": 1, "client.batch_size": 2}
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda layer, inputs: sizes.append(len(inputs[0])) if type(layer).__name__ == "Linear" else None
    ):
        toys.run(tmp_path, settings, {"engine.capture": False})
    # The test set has 20 texts.
    assert max(sizes) == 8


class Dithered(Codec):
    """Loses nothing if both sides draw alike."""

    needs = Needs()

    def encode(self, update, context):
        return {"values": update + self.noise(update)}

    def decode(self, encoded, context):
        return encoded["values"] - self.noise(encoded["values"])

    def noise(self, like):
        # A real GPU's draws differ from the CPU's under one seed, and the simulated GPU's do not.
        return torch.rand_like(like) + (like.device.type == "cuda")


def test_a_codec_draws_alike_on_both_sides_when_the_server_is_on_the_cpu(tmp_path, card):
    settings = CUDA | {"strategy.aggregator": "median", "rounds": 1, "engine.capture": False}
    coded = toys.run(tmp_path / "coded", settings, {"upload.name": f"{__name__}:Dithered"})
    torch.testing.assert_close(toys.weights(coded), toys.weights(toys.run(tmp_path / "plain", settings)))


def test_a_server_without_the_clients_gpu_refuses_to_decode(simulated, monkeypatch):
    codec, context = CheckedCodec(Dithered()), CodecContext(1, 0, 2, {"weight": 2}, 0)
    encoded = codec.encode(torch.ones(2, device="cuda"), context)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Another")
    with pytest.raises(RunError, match=r"encoded on cuda \(Simulated\).*cpu=True"):
        codec.decode(encoded, context)


def test_an_interrupt_frees_the_graphs_though_its_traceback_is_kept(tmp_path, simulated, monkeypatch):
    note = Step.note

    def interrupt(*arguments):
        if len(simulated.graphs) > 1:
            raise KeyboardInterrupt
        note(*arguments)

    monkeypatch.setattr(Step, "note", interrupt)
    with pytest.raises(KeyboardInterrupt) as kept:
        toys.run(tmp_path, CUDA)
    assert kept.tb and not simulated.graphs


def test_draws_on_the_gpu_follow_the_seed_and_leave_the_callers_alone(card):
    def drawn(seed):
        torch.rand(1, device="cuda")
        before = torch.cuda.get_rng_state("cuda")
        with seeded_globals(seed, "init"):
            values = torch.rand(3, device="cuda").tolist()
        assert torch.equal(torch.cuda.get_rng_state("cuda"), before)
        return values

    assert drawn(1) == drawn(1) != drawn(2)


def test_before_cuda_starts_its_seed_is_left_for_it(monkeypatch):
    seeds = []
    monkeypatch.setattr(seeding, "_has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    with seeded_globals(1), seeded_globals(2):
        pass
    assert seeds == [derive_seed(1), derive_seed(2), derive_seed(1), torch.initial_seed()]
