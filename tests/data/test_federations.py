"""Clients that the data names, and partitions and data sets from other libraries."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import fedalign
from fedalign.config.data import DataSettings, PartitionSettings, StreamSettings, with_client_column
from fedalign.data import Federation, load_data
from fedalign.errors import InputError
from tests import toys
from tests.data.layouts import load, png, write

pytestmark = pytest.mark.filterwarnings("ignore:the data has no test split")

# Every pixel of an image is its row's number.
ROWS = np.arange(120)
WRITERS, LETTERS = np.array(["f10", "f2", "g", "h"])[ROWS // 12 % 4], ROWS % 3
IMAGES = np.broadcast_to(ROWS.astype(np.uint8)[:, None, None, None], (120, 4, 4, 1))


def femnist(folder, split="train", rows=ROWS, declared=True, **more):
    columns = {"image": [{"bytes": png(IMAGES[row]), "path": None} for row in rows], "writer_id": WRITERS[rows]}
    table = pyarrow.table(columns | {"hsf_id": rows % 2, "character": LETTERS[rows]} | more)
    features = {"character": {"names": list("abc"), "_type": "ClassLabel"}, "image": {"_type": "Image"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if declared else None
    folder.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table.replace_schema_metadata(metadata), folder / f"{split}-00000-of-00001.parquet")
    return folder


def federation(data, seed=0, **partition):
    return Federation(data, PartitionSettings(**{"name": "natural"} | partition), StreamSettings(), seed)


def rows_of(examples):
    return sorted(examples.images.on(toys.torch.device("cpu"))[examples.rows, 0, 0, 0].tolist())


def trained_rows(federation, client):
    inputs, _ = next(federation.client_batches(client, 0, batch_size=999, steps=1, rng=np.random.default_rng(0)))
    return sorted((inputs[:, 0, 0, 0] * 255).round().int().tolist())


def assert_natural(data):
    clients = federation(data)
    assert clients.client_names == ["f10", "f2", "g", "h"] and data.classes == ["a", "b", "c"]
    for client, name in enumerate(clients.client_names):
        held = trained_rows(clients, client) + rows_of(clients.client_test_examples(client, 0))
        assert sorted(held) == ROWS[name == WRITERS].tolist()
    test = data.examples("test")
    assert test.labels.tolist() == [LETTERS[rows_of(test[[place]])[0]] for place in range(len(test))]


def test_a_lone_train_split_with_its_own_column_names(tmp_path):
    with pytest.warns(UserWarning, match="no test split, so 10% of it is held out"):
        data = load("folder", femnist(tmp_path), normalize=False)
    assert_natural(data)
    assert np.bincount(data.examples("test").labels).tolist() == [4, 4, 4]
    other = load("folder", tmp_path, test_share=0.25, validation=0.2)
    assert sorted(row for split in ("train", "validation", "test") for row in rows_of(other.examples(split))) == [*ROWS]
    assert other.size("test") == 30


def test_keys_name_the_columns(tmp_path):
    assert len(load("folder", femnist(tmp_path / "a", declared=False)).classes) == 3
    folder = femnist(tmp_path / "b", declared=False, site=ROWS % 5)
    with pytest.raises(InputError, match=r"it has image, writer_id, hsf_id, character, site.*data\.label_column"):
        load("folder", folder)
    assert [len(load("folder", folder, label_column=name).classes) for name in ("site", "character")] == [5, 3]
    data = load("folder", folder, label_column="character")
    assert federation(data, column="site").client_names == list("01234")
    with pytest.raises(InputError, match="among writer_id, hsf_id, character, site"):
        federation(data, column="hospital")
    with pytest.raises(InputError, match=r"no column named picture.*data\.image_column"):
        load("folder", folder, label_column="site", image_column="picture")


def test_test_rows_go_to_their_writers_or_else_by_label(tmp_path):
    femnist(tmp_path, "train", ROWS[:96])
    assert_natural(load("folder", femnist(tmp_path, "test", ROWS[96:]), normalize=False))
    strangers = federation(load("folder", femnist(tmp_path, "test", ROWS[96:], writer_id=["new"] * 24)))
    with pytest.warns(UserWarning, match="no client has test rows"):
        assert strangers.held_out_sizes("test", 0).tolist() == [6] * 4


def test_a_sample_of_clients_follows_the_seed(tmp_path):
    data = load("folder", femnist(tmp_path), normalize=False)
    samples = [federation(data, seed, max_clients=2) for seed in (0, 0, 1, 2, 3)]
    assert samples[0].client_names == samples[1].client_names and len({str(one.client_names) for one in samples}) > 1
    assert {WRITERS[row] for row in trained_rows(samples[0], 1)} == {samples[0].client_names[1]}


@pytest.mark.parametrize("layout", ["client/class", "class/client", "client/split/class", "Split / Client / Class"])
def test_clients_from_folders(tmp_path, layout):
    for row in ROWS:
        names = {"client": WRITERS[row], "class": "abc"[LETTERS[row]], "split": "test" if row >= 96 else "train"}
        write(
            tmp_path.joinpath(*(names[part.strip()] for part in layout.lower().split("/")), f"{row}.png"),
            png(IMAGES[row]),
        )
    assert_natural(load("folder", tmp_path, layout=layout, normalize=False))
    for wrong, message in (
        ("client", "should list class"),
        ("client/split/class" if layout.count("/") < 2 else "split/class/client/x", "layout"),
    ):
        with pytest.raises(InputError, match=message):
            load("folder", tmp_path, layout=wrong)


def test_data_without_clients_is_explained():
    with pytest.raises(InputError, match="needs data that names its clients"):
        toys.run(None, {"partition.name": "natural", "partition.clients": 20})


def test_a_natural_run_records_its_clients_and_notices_new_owners(tmp_path):
    settings = {"data.name": "folder", "data.root": str(femnist(tmp_path / "data")), "partition.name": "natural"}
    settings |= {"partition.clients": 20, "eval.clients": True, "output.report": True}
    run = toys.run(tmp_path / "run", settings)
    assert run.partition()["clients"] == ["f10", "f2", "g", "h"] and run.metrics[0]["clients"] == 4
    assert sum(run.metrics[-1]["by_client"]["examples"]) == 12
    femnist(tmp_path / "data", writer_id=WRITERS[::-1])
    with pytest.raises(InputError, match="has changed"):
        fedalign.run(run.path, {"rounds": 4}, resume=True)


def test_hugging_face_folders_and_caches(tmp_path):
    import datasets

    features = datasets.Features(
        image=datasets.Image(), writer_id=datasets.Value("string"), character=datasets.ClassLabel(names=list("abc"))
    )
    columns = {
        "image": [Image.fromarray(image[..., 0]) for image in IMAGES],
        "writer_id": WRITERS,
        "character": LETTERS,
    }
    whole = datasets.Dataset.from_dict(columns, features)
    whole.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=whole.select(range(96)), validation=whole.select(range(96, 120))).save_to_disk(
        tmp_path / "two"
    )
    whole.to_parquet(tmp_path / "hub/snapshots/abc/data/train-00000-of-00001.parquet")
    write(tmp_path / "hub/refs/main", b"abc")
    # What the library leaves in its own cache, from which it also serves a name when it is offline.
    built = datasets.load_dataset(str(tmp_path / "hub/snapshots/abc"), cache_dir=tmp_path / "built")
    [folder] = {toys.Path(file["filename"]).parent for file in built["train"].cache_files}
    shutil.copytree(folder.parents[2], tmp_path / "cache" / "lab___abc")
    for root in ("one", "two", "hub", folder):
        assert_natural(load("huggingface", tmp_path / root, normalize=False))
    assert_natural(load("huggingface", tmp_path / "cache", dataset="lab/abc", normalize=False))
    for settings, message in (
        ({"dataset": "lab/other"}, "cannot load the data set lab/other"),
        ({}, "needs data.dataset"),
    ):
        with pytest.raises(InputError, match=message):
            load_data(DataSettings(name="huggingface", **settings))


def test_a_flower_partitioner_gives_its_own_partition(tmp_path):
    from datasets import Dataset
    from flwr_datasets.partitioner import DirichletPartitioner

    data, path = load("folder", femnist(tmp_path), normalize=False), "flwr_datasets.partitioner:"
    train = data.examples("train")
    theirs = DirichletPartitioner(3, "label", 2.0, seed=7)
    theirs.dataset = Dataset.from_dict({"label": train.labels, "row": train.rows})
    ours = federation(data, name=path + "DirichletPartitioner", clients=3, alpha=2.0, args={"seed": 7})
    assert [trained_rows(ours, one) for one in range(3)] == [
        sorted(theirs.load_partition(one)["row"]) for one in range(3)
    ]
    seeded = [federation(data, seed, name=path + "DirichletPartitioner", clients=3) for seed in (0, 0, 1)]
    assert trained_rows(seeded[0], 0) == trained_rows(seeded[1], 0) != trained_rows(seeded[2], 0)
    by_writer = federation(data, name=path + "NaturalIdPartitioner", args={"partition_by": "writer_id"})
    assert [set(WRITERS[trained_rows(by_writer, one)]) for one in range(4)] == [{"f10"}, {"f2"}, {"g"}, {"h"}]
    with pytest.raises(InputError, match=r"partition\.alpha does nothing"):
        federation(data, name=path + "IidPartitioner", alpha=0.1)
    with pytest.raises(InputError, match="cannot make ShardPartitioner"):
        federation(data, name=path + "ShardPartitioner", args={"shards": 2})


@pytest.mark.parametrize("rival", [{"category_id": ROWS % 2}, {"target": ROWS / 2}])
def test_a_label_column_with_a_rival_is_not_guessed(tmp_path, rival):
    with pytest.raises(InputError, match=r"data\.label_column"):
        load_data(DataSettings(name="folder", root=str(femnist(tmp_path, declared=False, **rival))))


def test_a_test_split_without_labels_gives_way_to_a_held_out_share(tmp_path):
    femnist(femnist(tmp_path), "test", ROWS[:9], character=np.full(9, -1))
    data = load_data(DataSettings(name="folder", root=str(tmp_path)))
    assert (data.size("train"), data.size("test")) == (108, 12)


@pytest.mark.parametrize("form", ["parquet", "folders"])
def test_a_class_that_only_the_test_split_has_comes_last(tmp_path, form):
    for split, names in (("train", ["bee", "cod"]), ("test", ["ant", "bee", "cod", "cod"])):
        if form == "parquet":
            femnist(tmp_path, split, ROWS[: len(names)], declared=False, label=names)
        else:
            for number, name in enumerate(names):
                write(tmp_path / split / name / f"{number}.png", png(IMAGES[0]))
    with pytest.warns(UserWarning, match="no training example of class 'ant'"):
        data = load_data(DataSettings(name="folder", root=str(tmp_path)))
    assert (data.classes, sorted(data.examples("test").labels)) == (["bee", "cod", "ant"], [0, 1, 1, 2])


def test_each_client_may_name_its_splits_in_its_own_way(tmp_path):
    for client, splits in {"a": ("train", "test"), "b": ("train", "val"), "c": ("training", "testing")}.items():
        for split in splits:
            for label in "xy":
                write(tmp_path / client / split / label / "1.png", png(IMAGES[0]))
    clients = federation(load_data(DataSettings(name="folder", root=str(tmp_path), layout="client/split/class")))
    assert clients.client_sizes(0).tolist() == clients.held_out_sizes("test", 0).tolist() == [2, 2, 2]


def test_versions_in_a_hugging_face_cache_are_never_mixed(tmp_path):
    datasets = pytest.importorskip("datasets")
    for rows in (ROWS[:30], ROWS[:60]):
        source = femnist(femnist(tmp_path / "toy", rows=rows), "test", ROWS[100:])
        loaded = datasets.load_dataset(str(source), cache_dir=str(tmp_path / "cache"))
    with pytest.raises(InputError, match=r"choose one with data\.subset"):
        load_data(DataSettings(name="huggingface", root=str(tmp_path / "cache" / "toy")))
    newest = Path(loaded["train"].cache_files[0]["filename"]).parent
    data = load_data(DataSettings(name="huggingface", root=str(newest)))
    assert (data.size("train"), data.size("test")) == (60, 20)


@pytest.mark.parametrize("name", ["eye_test", "train_tickets"])
def test_a_data_set_s_own_name_puts_no_file_in_a_split(tmp_path, name):
    import datasets

    source = femnist(femnist(tmp_path / name, rows=ROWS[:100]), "test", ROWS[100:])
    cached = datasets.load_dataset(str(source), cache_dir=str(tmp_path / "cache"))
    cached["test"].filter(lambda row: row["hsf_id"])  # which leaves a file of its own there
    for file in source.iterdir():
        file.rename(source / f"{name}-{file.name.partition('-')[0]}.parquet")
    for kind, root in (("huggingface", tmp_path / "cache" / name), ("folder", source)):
        data = load(kind, root)
        assert (data.size("train"), data.size("test")) == (100, 20)
    with pytest.raises(InputError, match="is in both the train and the test split"):
        load("huggingface", source)


@pytest.mark.parametrize(
    ("name", "args"), [("Iid", {}), ("Linear", {}), ("Size", {"partition_sizes": [50, 30, 28]})], ids=str
)
def test_a_partitioner_that_takes_no_seed_follows_the_run_s(tmp_path, name, args):
    femnist(tmp_path)
    data = load("folder", tmp_path, normalize=False)
    settings = {"name": f"flwr_datasets.partitioner:{name}Partitioner", "args": args} | ({} if args else {"clients": 3})
    first, again, other = (federation(data, seed, **settings) for seed in (0, 0, 1))
    assert trained_rows(first, 0) == trained_rows(again, 0) != trained_rows(other, 0)
    assert sorted(row for one in range(3) for row in trained_rows(other, one)) == rows_of(data.examples("train"))


def test_a_partitioner_divides_by_the_partition_s_column(tmp_path):
    data, name = load("folder", femnist(tmp_path), normalize=False), "flwr_datasets.partitioner:NaturalIdPartitioner"
    halves = federation(data, name=name, column="hsf_id")
    assert [{row % 2 for row in trained_rows(halves, one)} for one in range(2)] == [{0}, {1}]
    writers = federation(data, name=name)
    assert [set(WRITERS[trained_rows(writers, one)]) for one in range(4)] == [{"f10"}, {"f2"}, {"g"}, {"h"}]
    with pytest.raises(InputError, match=r"partition\.column does nothing"):
        federation(data, name=name.replace("NaturalId", "Iid"), column="hsf_id")
    with pytest.raises(InputError, match="among writer_id"):
        federation(data, name=name, column="hospital")


def test_holding_out_leaves_every_client_an_example(tmp_path):
    femnist(tmp_path, writer_id=[f"w{min(row, 59)}" for row in ROWS])
    settings = DataSettings(name="folder", root=str(tmp_path), validation=20)
    settings = with_client_column(settings, PartitionSettings(name="natural"))
    data = load_data(settings)
    assert (len(federation(data).client_names), data.size("validation"), data.size("test")) == (60, 20, 12)
    assert sorted(row for split in ("train", "validation", "test") for row in rows_of(data.examples(split))) == [*ROWS]
    with pytest.raises(InputError, match=r"data\.validation holds out 60 .* only 48 can be spared"):
        load_data(settings.model_copy(update={"validation": 60}))
