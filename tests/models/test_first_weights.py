"""A run starts from weights that fit its task, or is refused."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import fedalign
from fedalign.config.model import ModelSettings
from fedalign.errors import InputError
from fedalign.fusion import load_checkpoint
from fedalign.models import build_model
from fedalign.runs.experiment import Experiment
from tests import tables, texts, toys
from tests.models import zoo
from tests.models.zoo import MLP

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def first_weights(*settings):
    experiment = Experiment(toys.config(*settings))
    return experiment.initial_state(experiment.seeded_model())


def test_a_model_of_some_digits_is_not_taken_for_a_model_of_others(tmp_path):
    def digits(*names):
        return zoo.BASE | zoo.photos(tmp_path / "".join(names), names)[0] | {"model.width": 4}

    run = toys.run(tmp_path / "earlier", digits("0", "1"))
    earlier = {"model.init": str(run.path)}
    with pytest.raises(InputError, match=r"has none called '2'.*model\.new_head"):
        first_weights(digits("1", "2"), earlier)
    torch.testing.assert_close(first_weights(digits("no", "yes"), earlier), toys.weights(run))


@pytest.mark.parametrize("classes", [["ant", "bee", "night"], ["ant", "bee"]])
def test_other_classes_are_refused_until_the_head_is_new(tmp_path, classes):
    earlier = toys.run(tmp_path / "earlier", zoo.BASE, zoo.photos(tmp_path / "old")[0], {"model.width": 4})
    settings = zoo.BASE | zoo.photos(tmp_path / "new", classes)[0] | {"model.width": 4, "seed": 1}
    with pytest.raises(InputError, match=r"other classes.*model\.new_head"):
        first_weights(settings, {"model.init": str(earlier.path)})
    head = {name: tensor for name, tensor in first_weights(settings).items() if name.startswith("head.")}
    torch.save(toys.weights(earlier), tmp_path / "bare.pt")
    for init in (earlier.path, tmp_path / "bare.pt"):
        found = first_weights(settings, {"model.init": str(init), "model.new_head": True})
        torch.testing.assert_close(found, toys.weights(earlier) | head, rtol=0, atol=0)


def test_a_tables_model_starts_a_task_with_other_labels(tmp_path):
    settings = tables.classification(tmp_path) | {"rounds": 1}
    earlier = toys.run(tmp_path / "earlier", settings)
    rows = tables.patients(60, seed=1) | {"label": ["x", "y", "z"] * 20}
    new = {"data.root": str(tables.write_csv(tmp_path / "new.csv", rows)), "model.init": str(earlier.path)}
    run = toys.run(tmp_path / "run", settings, new, {"model.new_head": True, "client.lr": 1e-9})
    assert run.partition()["classes"] == ["x", "y", "z"]
    torch.testing.assert_close(toys.weights(run)["fc1.weight"], toys.weights(earlier)["fc1.weight"])


def test_a_class_that_a_pretrained_head_lacks_starts_at_zero(tmp_path):
    saved = zoo.vit(tmp_path / "model", id2label={0: "night", 1: "cat", 2: "dog"})
    found = first_weights(zoo.BASE, zoo.photos(tmp_path / "data")[0], saved)["classifier.weight"]
    night = load_file(tmp_path / "model/model.safetensors")["classifier.weight"][0]
    assert torch.equal(found, torch.stack([0 * night, 0 * night, night]))


def test_a_checkpoint_with_no_record_of_its_alphabet_needs_it_stated(tmp_path):
    earlier = texts.run(tmp_path, "earlier", {"rounds": 1})
    torch.save(toys.weights(earlier), tmp_path / "bare.pt")
    settings = texts.play(tmp_path) | {"model.init": str(tmp_path / "bare.pt")}
    with pytest.raises(InputError, match="no record of its alphabet"):
        first_weights(settings)
    found = first_weights(settings, {"data.alphabet": "".join(sorted(set(texts.PLAY)))})
    torch.testing.assert_close(found, toys.weights(earlier))


def test_a_pretrained_model_that_lacks_part_of_its_body_is_refused(tmp_path):
    settings = zoo.reviews(tmp_path / "data")[0] | zoo.language(tmp_path / "model", "BertModel", MLP)
    state = load_file(file := tmp_path / "model/model.safetensors")
    save_file({name: one for name, one in state.items() if "query.weight" not in name}, file, {"format": "pt"})
    with pytest.raises(InputError, match=r"lacks 1 of the weights .*query\.weight"):
        toys.run(tmp_path / "run", zoo.BASE, settings)


def test_an_adapter_with_no_head_on_a_model_with_none_is_refused(tmp_path):
    peft = pytest.importorskip("peft")
    settings = zoo.BASE | zoo.photos(tmp_path / "data")[0] | zoo.vit(tmp_path / "model")
    model = Experiment(toys.config(settings)).seeded_model
    peft.get_peft_model(
        model(), peft.LoraConfig(target_modules="all-linear", exclude_modules=["classifier"])
    ).save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match=r"holds no classifier\.weight"):
        load_checkpoint(tmp_path / "adapter", model())


def test_lora_on_random_weights_is_refused(tmp_path):
    pytest.importorskip("peft")
    with pytest.raises(InputError, match="would freeze this model at its random first weights"):
        fedalign.run(toys.config({"model.lora_rank": 2}), out=tmp_path)


def on_a_gpu(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.ReLU(), nn.Linear(8, num_classes)).to("cuda")


def test_a_factory_may_put_its_model_on_a_gpu(tmp_path, simulated):
    settings = {"model.name": f"{__name__}:on_a_gpu", "model.width": None, "rounds": 1}
    model = build_model(ModelSettings(name=settings["model.name"]), (1, 6, 6), 3)
    assert {weight.device.type for weight in model.parameters()} == {"cpu"}
    run = toys.run(tmp_path, settings, {"engine.device": "cuda", "strategy.name": "fedper", "local.name": "centre"})
    assert run.summary["status"] == "completed"
