import json

import datasets
import pytest

from fedalign.config.data import DataSettings
from fedalign.data.tables.schema import TableSchema
from fedalign.data.tables.source import read_table
from fedalign.errors import InputError
from tests.tables import write_csv

FLAGS = [[1, 0], [0, 0], [1, 1], [0, 1]]
SIZES = [0.5, 2.5, 1.5, 0.25]


def read(root, kept=None, **settings):
    return read_table(root, DataSettings(name="table", task="multi-label", **settings), kept)


def lists(path, values):
    rows = [{"size": size, "labels": labels} for size, labels in zip(SIZES, values, strict=True)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(("no", "yes"), [(0, 1), ("0.0", "1.0"), ("FALSE", "True"), (" No", "yes ")])
def test_label_columns_are_flags_and_no_features(tmp_path, no, yes):
    columns = {name: [(no, yes)[row[at]] for row in FLAGS] for at, name in enumerate(["wet", "cold"])}
    stored = read(write_csv(tmp_path / "t.csv", {"size": SIZES, **columns}), label_columns=["wet", "Cold"])
    assert (stored.classes, stored.train.labels.tolist()) == (["wet", "cold"], FLAGS)
    assert [feature.column for feature in stored.schema.features] == ["size"]
    kept = TableSchema(features=stored.schema.features, classes=["cold", "wet"])
    again = read(tmp_path / "t.csv", kept, label_columns=["wet", "cold"])
    assert (again.classes, again.train.labels.tolist()) == (["cold", "wet"], [row[::-1] for row in FLAGS])


@pytest.mark.parametrize(("cell", "message"), [(2, "row 4: 'cold' should be 0 or 1"), ("", "row 4: 'cold' is missing")])
def test_any_other_cell_is_refused_with_its_row(tmp_path, cell, message):
    file = write_csv(tmp_path / "t.csv", {"size": SIZES, "wet": [1, 0, 1, 0], "cold": [0, 1, cell, 1]})
    with pytest.raises(InputError, match=message):
        read(file, label_columns=["wet", "cold"])
    with pytest.raises(InputError, match=r"data\.label_columns"):
        read(file, label_column="wet")


@pytest.mark.parametrize(
    ("values", "classes"),
    [([["a"], [], ["b", "a"], ["b"]], ["a", "b"]), ([[2], [], [10, 2], [10]], ["2", "10"]), (FLAGS, ["0", "1"])],
)
def test_lists_hold_names_numbers_or_flags(tmp_path, values, classes):
    lists(tmp_path / "train.jsonl", values)
    lists(tmp_path / "test.jsonl", values[::-1])
    stored = read(tmp_path)
    assert (stored.classes, stored.train.labels.tolist(), stored.test.labels.tolist()) == (classes, FLAGS, FLAGS[::-1])


def test_a_missing_list_is_not_an_empty_list(tmp_path):
    with pytest.raises(InputError, match="line 2: 'labels' is missing"):
        read(lists(tmp_path / "t.jsonl", [["a"], None, ["b"], ["a"]]))


def test_lists_take_the_names_that_a_parquet_file_declares(tmp_path):
    kinds = {"size": datasets.Value("float64"), "labels": datasets.List(datasets.ClassLabel(names=["wet", "cold"]))}
    rows = datasets.Dataset.from_dict({"size": SIZES, "labels": [[0], [], [1, 0], [1]]}, datasets.Features(kinds))
    rows.to_parquet(tmp_path / "t.parquet")
    stored = read(tmp_path / "t.parquet")
    assert (stored.classes, stored.train.labels.tolist()) == (["wet", "cold"], FLAGS)
