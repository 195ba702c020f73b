import csv
import io

import numpy as np
import pytest

from fedalign.cli import build_app
from fedalign.config.data import DataSettings
from fedalign.data.tables import delimited
from fedalign.data.tables.schema import Feature, TableSchema
from fedalign.data.tables.source import read_new_rows
from fedalign.errors import InputError
from tests import toys

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# Each class, and the cell that stands for it.
WRITTEN = {name: name for name in ("می\u200cرود", "東京\u3000本店", 'a, "b"\nc', "-1", "+")}
WRITTEN |= {"=SUM(A1)": "'=SUM(A1)", "-ve": "'-ve"}
KINDS = ["café", "thé", "eau", "lait", "jus", "vin", "bière"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A model that has learnt the class of each kind from a file in UTF-16."""
    folder = tmp_path_factory.mktemp("drinks")
    with (folder / "drinks.csv").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file).writerows([("kind", "label"), *list(zip(KINDS, WRITTEN, strict=True)) * 20])
    data = {"data.name": "table", "data.root": str(folder / "drinks.csv"), "data.encoding": "utf-16"}
    training = {"rounds": 4, "partition.name": "iid", "client.optimizer": "adam", "client.lr": 0.1}
    return toys.run(folder / "run", data, training, {"strategy.name": "fedavg", "barrier.every": 0})


def predict(*arguments):
    build_app()(["predict", *map(str, arguments)], standalone_mode=False)


def test_json_is_utf_8_and_names_are_written_as_they_are(run, tmp_path, capsys):
    (tmp_path / "new.jsonl").write_text("".join(f'{{"kind": "{kind}"}}\n' for kind in KINDS), encoding="utf-8")
    capsys.readouterr()
    predict(run.path, tmp_path / "new.jsonl")
    rows = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert [row["prediction"] for row in rows] == list(WRITTEN.values())


def test_a_bad_row_in_a_later_block_leaves_no_output(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 1)
    (tmp_path / "new.csv").write_text("kind\n" + "eau\n" * 300 + "#REF!\n", encoding="utf-16")
    capsys.readouterr()
    for out in [], ["--out", tmp_path / "out.csv"]:
        with pytest.raises(InputError, match="row 302"):
            predict(run.path, tmp_path / "new.csv", *out)
    assert not capsys.readouterr().out
    assert [file.name for file in tmp_path.iterdir()] == ["new.csv"]


def test_with_no_header_a_column_may_not_slip_into_the_label_s_place(tmp_path):
    schema = TableSchema(features=[Feature(column="1")], mean=[1], std=[2])
    settings = DataSettings(header=False, label_column="0", ignore_columns=["2"])
    (tmp_path / "new.csv").write_text("5,9\n")
    with pytest.raises(InputError, match="all the training file's columns"):
        list(read_new_rows(tmp_path / "new.csv", schema, settings))
    (tmp_path / "new.csv").write_text(",5,9\n")
    [rows] = read_new_rows(tmp_path / "new.csv", schema, settings)
    assert np.array_equal(rows.features, [[2]])
