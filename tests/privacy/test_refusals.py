"""Every part is inside the guarantee, or refused by name before any training."""

import re
import sys

import numpy as np
import pytest

import fedalign
from fedalign.config.local import LOCAL_METHODS
from fedalign.config.plasticity import RESETS
from fedalign.config.training import AGGREGATORS, STRATEGIES
from fedalign.errors import InputError
from fedalign.models.checkpoints.files import description_with
from fedalign.simulation.launch import check
from tests import tables, texts, toys
from tests.models.first_weights import with_first_weights
from tests.privacy.parts import PRIVATE, SECRET

pytest.importorskip("dp_accounting")

PARTS = "tests.privacy.parts"
# A new built-in part is refused until it is shown to be safe, and listed here and in docs/privacy.md.
COVERED = {
    "strategy.name": {"fedavg", "fedpfn", "fedpnu", "anchored", "fedprox", "fedacg"},
    "strategy.aggregator": {"mean", "fedavgm", "fedadam", "fedyogi", "nesterov"},
    "local.name": {
        "none",
        "logit-adjust",
        "centre",
        "ntd",
        "sam",
        "moon",
        "fedacg",
        "fedprox",
        "l2",
        "l2-init",
        "wasserstein",
    }
    | {"ffa-lora", "rolora", "fedrot"},
    "reset.name": {"none", "shrink-perturb", "head"},
}
BUILT_IN = dict(zip(COVERED, (STRATEGIES, AGGREGATORS, LOCAL_METHODS, RESETS), strict=True))


def checked(*changes):
    return check(with_first_weights(toys.config(PRIVATE, *changes)))


def assert_refused(words, *changes):
    with pytest.raises(InputError, match=rf"(?s)\[privacy\].*{re.escape(words)}"):
        checked(*changes)


@pytest.mark.parametrize(("key", "name"), [(key, name) for key, names in BUILT_IN.items() for name in names])
def test_each_built_in_part(key, name):
    settings = {key: name, "model.norm": "layer"}
    if name in ("ffa-lora", "rolora", "flexlora", "fedrot"):
        pytest.importorskip("peft")
        settings["model.lora_rank"] = 2
    if name in COVERED[key]:
        checked(settings)
    else:
        assert_refused(f'"{name}"', settings)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("strategy.name", f"{PARTS}:OwnMask", "OwnMask"),
        ("strategy.name", "flwr.serverapp.strategy:FedAvg", 'strategy.name = "flwr.serverapp.strategy:FedAvg"'),
        ("strategy.aggregator", "flwr.serverapp.strategy:Krum", "Krum"),
        ("strategy.aggregator", f"{PARTS}:OwnMean", 'OwnMean" does not declare'),
        ("local.name", f"{PARTS}:Undeclared", 'Undeclared" does not declare'),
        ("local.name", f"{PARTS}:Collecting", 'Collecting" collects'),
        ("reset.name", f"{PARTS}:reset", f"{PARTS}:reset"),
        ("client.mods", "flwr.clientapp.mod:fixedclipping_mod", "fixedclipping_mod"),
        ("attack.name", "sign-flip", "sign-flip"),
        ("strategy.keep_local", "head", "strategy.keep_local"),
        ("strategy.min_replies", 1, "strategy.min_replies"),
        ("strategy.timeout", 60, "strategy.timeout"),
        ("partition.name", "shared", "shared"),
        ("model.norm", "batch", "running_mean"),
        ("model.name", f"{PARTS}:Counting", "writes to trace"),
        ("privacy.delta", 0.25, "published whole; set it well under 0.25"),
        ("privacy.delta", 1e-10, "under 1e-09"),
        ("data.normalize", True, "data.mean and data.std"),
    ],
)
def test_what_else_is_refused(key, value, words):
    assert_refused(words, {key: value})


@pytest.mark.parametrize(("method", "words"), [("Keeping", "exact mean"), ("Personal", "own models")])
def test_a_users_personal_method_is_refused_whatever_it_declares(method, words):
    assert_refused(words, {"local.name": f"{PARTS}:{method}", "local.personal": True})


@pytest.mark.parametrize(
    "settings",
    [
        {"local.name": f"{PARTS}:Declared"},
        {"reset.name": "redo", "reset.redo.select": "random"},
        {"model.name": "tests.toys:Awkward"},
        {"data.normalize": True, "data.mean": 0.5, "data.std": 0.3},
        {"data.normalize": True, "data.name": "fashion-mnist-sample"},
    ],
    ids=str,
)
def test_what_else_is_covered(settings):
    assert checked(settings).config.privacy.is_on


@pytest.mark.filterwarnings("ignore:the data has no test split")
def test_nothing_is_fitted_to_a_table(tmp_path):
    table = tables.regression(tmp_path)
    assert_refused("the column 'ward'", table)
    table |= {"data.ignore_columns": ["label", "ward"]}
    assert_refused("data.normalize standardises", table, {"data.normalize": True})
    schema = checked(table).data.schema
    assert (schema.mean, schema.std, schema.target) == ([0, 0], [1, 1], (0, 1))


@pytest.mark.filterwarnings("ignore:the data has no test split", "ignore:.*trained for other classes")
def test_a_table_may_take_only_the_scaling_that_its_first_weights_have(tmp_path):
    public, private = tmp_path / "public", tmp_path / "private"
    for folder in (public, private):
        folder.mkdir()
    earlier = toys.run(tmp_path / "run", tables.regression(public), {"rounds": 1}).path
    table = tables.regression(private) | {"data.normalize": True, "model.init": str(earlier)}
    tables.write_csv(private / "patients.csv", tables.patients(seed=1))
    assert checked(table).data.schema == description_with(earlier).table
    # As after a run on classes, which scaled no labels.
    description = description_with(earlier)
    description.table = description.table.model_copy(update={"target": None})
    (earlier / "model.json").write_text(description.to_json())
    assert_refused("data.normalize standardises", table)


@pytest.mark.filterwarnings("ignore:the data has no test split")
def test_no_missing_cell_is_filled_from_the_clients(tmp_path):
    (tmp_path / "rows.csv").write_text("a,label\n" + "".join(f"{at % 7 / 3 or '?'},{at % 2}\n" for at in range(40)))
    assert_refused("missing cells", {"data.name": "table", "data.root": str(tmp_path / "rows.csv")})


def test_no_vocabulary_is_read_from_the_clients(tmp_path):
    (tmp_path / "play.txt").write_text(texts.PLAY)
    text = texts.GPT | {"data.name": "text", "data.root": str(tmp_path / "play.txt"), "data.context": 8}
    assert_refused("data.alphabet", text)
    checked(text, {"data.alphabet": "".join(sorted(set(texts.PLAY)))})
    tokens = texts.GPT | {"data.name": "tests.texts:counting", "data.tokens": True}
    assert_refused("data.vocabulary", tokens)
    checked(tokens, {"data.vocabulary": 50})


@pytest.mark.parametrize(
    ("key", "value"),
    [("output.keep_clients", True), ("eval.clients", True), ("diagnostics.every", 1), ("data.validation", 10)],
)
def test_figures_of_clients_need_public_data(key, value):
    checked({key: value})
    with pytest.raises(InputError, match=rf"{key} would write .* privacy\.public_data"):
        check(toys.config(SECRET, {key: value}))


def test_no_round_is_timed_for_weights_and_biases():
    pytest.importorskip("wandb")
    checked({"output.wandb": True})
    with pytest.raises(InputError, match=r"output\.wandb would send"):
        check(toys.config(SECRET, {"output.wandb": True}))


@pytest.mark.filterwarnings("ignore:the data has no test split", "ignore:.*texts were cut")
def test_no_client_decides_the_classes_or_the_length_of_the_inputs(tmp_path):
    rows = [f"{'ab' * (1 + at % 5)},{'xyz'[at % 3]}\n" for at in range(30)]
    for name, lines in (("train.csv", rows), ("test.csv", rows[:2])):
        (tmp_path / name).write_text("text,label\n" + "".join(lines))
    table = {"data.name": "table", "data.root": str(tmp_path), "data.text_column": "text", "data.alphabet": "ab"}
    table |= texts.GPT
    with pytest.raises(InputError, match=r"(?s)list them in data\.classes.*set data\.context"):
        check(toys.config(SECRET, table))
    check(toys.config(SECRET, table, {"data.classes": ["x", "y", "z"], "data.context": 8}))
    # Now the public test file names every class.
    (tmp_path / "test.csv").write_text("text,label\n" + "".join(rows[:3]))
    check(toys.config(SECRET, table, {"data.context": 8}))


@pytest.mark.filterwarnings("ignore:the data has no test split")
def test_the_data_of_first_weights_is_known_by_content(tmp_path):
    rows = [f"{a:.4f},{b:.4f},{int(a > 0)}\n" for a, b in np.random.default_rng(0).normal(size=(200, 2))]

    def table(name, lines):
        (tmp_path / name).write_text("a,b,label\n" + "".join(lines))
        return {"data.name": "table", "data.root": str(tmp_path / name), "rounds": 1}

    first = {"model.init": str(toys.run(tmp_path / "first", table("a.csv", rows[:100]), {"data.train_size": 60}).path)}
    same = "model.init was trained on this same data"
    # Some of its rows, in another order and another file, scaled or not.
    assert_refused(same, table("b.csv", rows[130:70:-1]), first)
    assert_refused(same, table("b.csv", rows[130:70:-1]), first, {"data.normalize": True})
    # The run that saw the rows is two steps back.
    second = {"model.init": str(toys.run(tmp_path / "second", table("c.csv", rows[100:150]), first).path)}
    checked(table("d.csv", rows[150:]), second)
    assert_refused(same, table("b.csv", rows[:50]), second)
    # The earlier run's file has moved.
    (tmp_path / "a.csv").unlink()
    assert_refused(same, table("moved.csv", rows[:100]), first)
    checked(table("d.csv", rows[150:]), first)


def test_a_run_cannot_start_from_one_on_the_same_data(tmp_path):
    toys.run(tmp_path, PRIVATE, {"rounds": 1})
    assert_refused("model.init was trained on this same data", {"model.init": str(tmp_path)})


@pytest.mark.filterwarnings("ignore:.*trained for other classes")
def test_nor_from_one_on_some_of_its_classes(tmp_path):
    sample = {"data.name": "fashion-mnist-sample", "data.train_size": 80, "data.test_size": 20}
    toys.run(tmp_path, sample, {"rounds": 1, "data.classes": [0, 1]})
    sample |= {"model.init": str(tmp_path), "model.new_head": True}
    assert_refused("model.init was trained on this same data", sample, {"data.classes": [1, 2]})
    checked(sample, {"data.classes": [2, 3]})


def test_slips_in_the_table_itself(tmp_path):
    with pytest.raises(InputError, match="set only one"):
        checked({"privacy.epsilon": 1})
    with pytest.raises(InputError, match=r"privacy\.clip does nothing"):
        fedalign.run(toys.config({"rounds": 1}), {"privacy.clip": 0.5}, out=tmp_path)


def test_a_missing_accountant_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    with pytest.raises(InputError, match="pip install dp-accounting"):
        checked()
