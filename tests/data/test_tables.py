import json
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedalign.config import load_config
from fedalign.config.data import DataSettings, with_client_column
from fedalign.data import Federation, load_data
from fedalign.data.tables.schema import TableSchema
from fedalign.data.tables.source import new_rows, read_new_rows
from fedalign.errors import InputError
from tests.tables import patients, write_csv

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:the data has no test split")
PLAIN = "size,kind,label\n1.5,a,no\n2,b,yes\n-3e1,a,no\n4,b,yes\n"


def load(root, schema=None, **settings):
    return load_data(DataSettings(name="table", root=str(root), **settings), schema)


def text_file(folder, text, name="table.csv", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


def in_source_order(data, split):
    inputs, labels = next(data.batches(split, 10_000))
    order = np.argsort(data.examples(split).rows)
    return inputs[order].numpy(), labels[order].numpy()


def test_columns_are_standardised_by_the_training_rows_alone(tmp_path):
    frame = pd.DataFrame(patients()).assign(year=2_000_000_000 + np.arange(160) % 7, constant=0.1)
    frame.to_csv(tmp_path / "all.csv", index=False)
    data = load(tmp_path, ignore_columns="cost", validation=30)
    trained = frame.iloc[data.examples("train").rows]
    for split in ("train", "validation", "test"):
        rows, (inputs, labels) = frame.iloc[np.sort(data.examples(split).rows)], in_source_order(data, split)
        dose, income, year = (
            (rows[name] - trained[name].mean()) / trained[name].std(ddof=0) for name in ("dose", "income", "year")
        )
        expected = np.c_[dose, income, rows.ward == "east", rows.ward == "west", year, np.zeros(len(rows))]
        np.testing.assert_allclose(inputs, expected, atol=1e-6)
        assert [data.classes[label] for label in labels] == rows.label.tolist()
    assert data.input_shape == (6,)


def test_every_format_gives_the_same_data(tmp_path):
    frame = pd.DataFrame(patients(40)).assign(smokes=lambda rows: rows.client > 1)
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_csv(tmp_path / "a.tsv", index=False, sep="\t")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_json(tmp_path / "a.json", orient="records")
    frame.astype({"ward": "category", "client": float}).to_parquet(tmp_path / "a.parquet")
    loaded = [load(file) for file in tmp_path.iterdir()]
    assert len({(data.fingerprint, data.schema.model_dump_json()) for data in loaded}) == 1
    assert all(data.column("client", "train", np.arange(4))[1] == [0, 1, 2, 3] for data in loaded)


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("\ufeff" + PLAIN.replace("\n", "\r\n"), {}),
        (PLAIN.replace("\n", "\r").rstrip(), {}),
        (PLAIN.replace(",", " , "), {}),
        (PLAIN.replace(",", ";").replace(".", ","), {"decimal": ","}),
        (PLAIN.replace(",", "\t"), {"encoding": "utf-16"}),
        ("\n\n" + PLAIN.replace("no\n", "no\n\n  \n,,\n"), {}),
        (PLAIN.replace("\n", ",,\n"), {}),
        (PLAIN.replace("label", "Label").replace("1.5", '"+1.50"'), {}),
        (PLAIN.replace("4,b", "size,kind,label\n4,b"), {}),
    ],
)
def test_files_as_people_save_them(tmp_path, text, settings):
    data = load(text_file(tmp_path, text, encoding=settings.get("encoding", "utf-8")), normalize=False, **settings)
    values = data.examples("train").images.on(torch.device("cpu"))
    assert values.tolist() == [[1.5, 1, 0], [2, 0, 1], [-30, 1, 0], [4, 0, 1]]
    assert data.classes == ["no", "yes"]


@pytest.mark.parametrize(
    ("old", "new", "settings", "message"),
    [
        ("\n2,", "\n\n,", {}, r"table.csv, row 4: 'size' is missing"),
        ("\n2,", "\nNaN,", {}, "row 3: 'size' is missing"),
        ("\n2,", "\nN/A,", {}, "row 3: 'size' is missing"),
        ("2,b", "2, ", {}, "row 3: 'kind' is missing"),
        ("2,b,yes", "2,b,", {}, "row 3: 'label' is missing"),
        ("2,b,yes", "2,b,?", {}, r"row 3: 'label' is \?"),
        ("2,b,yes", "2,b,#DIV/0!", {}, "row 3: 'label' is #DIV/0!"),
        ("2,b,yes", "2,#REF!,yes", {}, "row 3: .* is #REF!"),
        ("\n2,", "\ninf,", {}, "row 3: 'size' is infinite"),
        ("\n2,", "\ntwo,", {}, "row 3: 'size' should be a plain number, not 'two'"),
        ("\n2,", '\n"2,5",', {}, "row 3: .*'2,5'.*data.decimal"),
        ("", "", {"decimal": ","}, "row 2: .*'1.5'.*data.decimal"),
        ("2,b,yes", "2,b,yes,more", {}, "row 3, has 4 cell"),
        ("size,", "Patients\nsize,", {}, "row 2, has 3 cell.*should name the columns"),
        ("2,b", '2,"b', {}, "row 3: a cell opens with a double quote"),
        ("kind", "size", {}, "two columns called 'size'"),
        ("", "", {"label_column": "lable"}, "no column 'lable'; did you mean 'label'"),
        ("label", "outcome", {}, "its first row names 'size', 'kind', 'outcome'.*data.label_column"),
        ("", "", {"ignore_columns": "weight"}, "no column 'weight'.*data.ignore_columns"),
        ("", "", {"text_column": "words"}, "no column 'words'.*data.text_column"),
        ("", "", {"client_column": "site"}, "no column 'site'.*partition.column"),
        ("", "", {"label_column": "size"}, "row 2: 'size' is 1.5.*regression"),
        ("", "", {"task": "regression"}, "row 2: 'label' should be a plain number"),
        ("", "", {"augment": "flip"}, "data.augment is for images"),
        ("2,b", "2,é", {"encoding": "ascii"}, "line 3, is not ascii.*data.encoding"),
        ("yes", "no", {}, "only one class"),
    ],
)
def test_a_fault_is_named_with_its_row(tmp_path, old, new, settings, message):
    with pytest.raises(InputError, match=message):
        load(text_file(tmp_path, PLAIN.replace(old, new)), **settings)


@pytest.mark.parametrize("form", ["{}%", "${}", "{},5", "{} kg", "1,00{}"])
def test_numbers_in_another_form_do_not_pass_for_categories(tmp_path, form):
    write_csv(tmp_path / "a.csv", {"price": [form.format(row % 2) for row in range(20)], "label": [0, 1] * 10})
    with pytest.raises(InputError, match="row 2: 'price' should be a plain number"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"label": 1}', "line 4: 'x' is missing"),
        ('{"x": [1, null], "label": 1}', "line 4: 'x' is missing"),
        ('{"x": [1], "label": 1}', "line 4: 'x' has 1 values, where most rows have 2"),
        ('{"x": [1, 2], "label": 1, "y": 5}', "line 4: there is a value for 'y', which 2 other rows lack"),
        ('{"x": [1, 2], "label": 1', "line 4, is not one whole JSON object"),
        ("[1, 2]", "line 4, should be a JSON object"),
    ],
)
def test_a_fault_in_json_lines_is_named_with_its_line(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        load(text_file(tmp_path, f'{{"x": [1, 2], "label": 0}}\n\n{{"x": [3, 4], "label": 1}}\n{line}', "a.jsonl"))


def test_numbered_classes_go_by_value_and_lookalikes_are_told(tmp_path):
    labels = ["10", "-1", "2.0", "2E+00", "1.000000000000000000e+01", "-1.0"]
    assert load(write_csv(tmp_path / "a.csv", {"x": range(6), "label": labels})).classes == ["-1", "2", "10"]
    with pytest.warns(UserWarning, match="both 'Yes' and 'yes'"):
        load(text_file(tmp_path, PLAIN + "5,a,Yes\n"))
    with pytest.warns(UserWarning, match="row 42: no other row has the class 'yse'"):
        load(write_csv(tmp_path / "a.csv", {"x": range(41), "label": ["no", "yes"] * 20 + ["yse"]}))


def test_what_would_give_the_label_away_or_swamp_the_features(tmp_path):
    frame = pd.DataFrame(patients(50))[["dose", "label"]]
    frame.to_csv(tmp_path / "a.csv")
    with pytest.warns(UserWarning, match="'Unnamed: 0' is left out"):
        assert load(tmp_path).input_shape == (1,)
    frame.assign(note=[f"note {row}" for row in range(50)]).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match=r"'note' is not numbers.*data\.text_column"):
        load(tmp_path)
    frame.assign(label=range(50)).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match=r"50 classes in 50 rows.*regression"):
        load(tmp_path)


@pytest.mark.parametrize("names", [("train", "test"), ("eye_test-train", "eye_test-test"), ("train/a", "dev/a")])
def test_train_and_test_files(tmp_path, names):
    train, test = patients(30), patients(10, seed=1)
    for name, columns in zip(names, (train, dict(reversed(test.items()))), strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_csv(tmp_path / f"{name}.csv", columns)
    data = load(tmp_path)
    assert (data.size("train"), data.size("test")) == (30, 10)
    dose = (np.array(test["dose"]) - np.mean(train["dose"])) / np.std(train["dose"])
    np.testing.assert_allclose(in_source_order(data, "test")[0][:, 0], dose, atol=1e-6)
    both = pd.concat([pd.DataFrame(train).assign(split="train"), pd.DataFrame(test).assign(split="Test")])
    both.to_csv(tmp_path / "both.csv", index=False)
    assert load(tmp_path / "both.csv").fingerprint == data.fingerprint


def test_unusable_splits(tmp_path):
    columns = patients(30)
    write_csv(tmp_path / "train.csv", columns)
    write_csv(tmp_path / "test.csv", columns | {"label": [-1] * 30})
    write_csv(tmp_path / "val.csv", patients(7))
    with pytest.warns(UserWarning, match="test.csv has no labels"):
        assert load(tmp_path).size("test") == 7
    write_csv(tmp_path / "test.csv", {name: columns[name] for name in ("dose", "label")})
    with pytest.raises(InputError, match=r"test\.csv has no column 'income'"):
        load(tmp_path)
    write_csv(tmp_path / "train_small.csv", columns)
    with pytest.raises(InputError, match="several files could be the train split"):
        load(tmp_path)


def test_the_partition_s_column_is_no_feature(tmp_path):
    write_csv(tmp_path / "a.csv", patients())
    for name in ("natural", "iid"):
        config = load_config(
            {"data": {"name": "table", "root": tmp_path}, "partition": {"name": name, "column": "Ward"}}
        )
        data = load_data(with_client_column(config.data, config.partition))
        assert [feature.column for feature in data.schema.features] == ["dose", "income", "cost"]
        names = Federation(data, config.partition, config.stream, 0).client_names
        assert names == (["east", "west"] if name == "natural" else None)


@given(st.lists(st.text('ab ,;\t"\nNé', min_size=1).filter(str.strip), min_size=4, max_size=8), st.sampled_from(",;\t"))
def test_any_text_comes_back_as_it_was_written(tmp_path_factory, texts, delimiter):
    columns = {"first": texts, "second": ["NA", *texts[1:]], "label": [row % 2 for row in range(len(texts))]}
    path = write_csv(tmp_path_factory.mktemp("texts") / "a.csv", columns, delimiter=delimiter)
    rows = read_new_rows(path, TableSchema(text_columns=["first", "second"]))
    assert rows.texts == [columns["first"], columns["second"]]


def test_texts_with_stray_quotes(tmp_path):
    path = text_file(tmp_path, 'text\tlabel\tclient\n"ab\t0\tx\nb\t1\tx\na"b\t0\ty\nba\t1\ty\n', "a.tsv")
    with pytest.raises(InputError, match=r"row 2.*data\.quoted = false"):
        load(path, text_column="text")
    data = load(path, text_column="text", quoted=False)
    stored = data.examples("train").images.on(torch.device("cpu"))[:, 0].tolist()
    spelled = ["".join(data.tokens.alphabet[token] for token in row if token != data.tokens.pad) for row in stored]
    assert (spelled, data.columns) == (['"ab', "b", 'a"b', "ba"], ["client"])


def test_new_rows_are_read_as_the_training_rows_were(tmp_path):
    frame = pd.DataFrame(patients(40))
    frame.to_csv(tmp_path / "a.csv", index=False)
    data = load(tmp_path / "a.csv", ignore_columns="cost")
    schema, rows = TableSchema.model_validate(json.loads(data.schema.model_dump_json())), data.examples("train").rows
    expected, new = next(data.batches("train", 40))[0].numpy(), frame.iloc[rows][["ward", "income", "dose"]]
    new.to_parquet(tmp_path / "new.parquet")
    assert np.array_equal(read_new_rows(tmp_path / "new.parquet", schema).features, expected)
    for form in (new, new.to_dict("list"), new[["dose", "income", "ward"]].to_numpy()):
        assert np.array_equal(new_rows(form, schema).features, expected)
    assert schema.answers(torch.tensor([[0.0, 1.0], [1.0, 0.0]])) == ["low", "high"]
    with pytest.warns(UserWarning, match="index 0: no training row has 'north'"):
        assert new_rows([[0.005, 1, "north"]], schema).features[0, 2:].tolist() == [0, 0]
    frame[:20].to_csv(tmp_path / "b.csv", index=False)
    again = load(tmp_path / "b.csv", schema)
    assert torch.equal(*(one.examples("train").images.on(torch.device("cpu"))[:20] for one in (data, again)))


def leaf_file(path, users):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = {"users": list(users), "num_samples": [len(one["y"]) for one in users.values()], "user_data": users}
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("inputs", "labels", "shape", "classes"),
    [
        ([[1.0, 200.0], [2.0, 100.0]], [0.0, 1.0], (2,), ["0", "1"]),
        ([[0.0] * 784, [1.0] * 784], [0, 2], (1, 28, 28), ["0", "1", "2"]),
        (["to be", "or no"], [" ", "?"], (5,), [" ", "?"]),
        ([["1", "Mon", "NO_QUERY", "me", "sad"], ["2", "Tue", "NO_QUERY", "me", "glad"]], [0, 1], (4,), ["0", "1"]),
    ],
)
def test_leaf_has_a_client_for_each_user(tmp_path, inputs, labels, shape, classes):
    one, two = {"x": inputs, "y": labels}, {"x": inputs * 2, "y": labels * 2}
    leaf_file(tmp_path / "data/train/all_data_0_train_9.json", {"u2": two})
    leaf_file(tmp_path / "data/train/all_data_1_train_9.json", {"u1": one})
    leaf_file(tmp_path / "data/test/all_data_0_test_9.json", {"u1": two, "u2": one})
    config = load_config({"data": {"name": "leaf", "root": tmp_path}, "partition.name": "natural"})
    with warnings.catch_warnings(action="ignore"):
        data = load_data(config.data)
    federation = Federation(data, config.partition, config.stream, 0)
    assert (data.input_shape, data.classes, federation.client_names) == (shape, classes, ["u1", "u2"])
    assert (federation.client_sizes(0).tolist(), federation.held_out_sizes("test", 0).tolist()) == ([2, 4], [4, 2])
    found, answers = in_source_order(data, "train")
    assert answers.tolist() == [0, len(classes) - 1] * 3
    assert np.array_equal(found[0], found[2]) and not np.array_equal(found[0], found[1])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"x": [[1], [None]], "y": [0, 1]}, "user 'b', example 2: 'x' is missing"),
        ({"x": [[1], [2]], "y": [None, 1]}, "user 'b', example 1: 'y' is missing"),
        ({"x": [["1"], ["one"]], "y": [0, 1]}, "user 'b', example 2: 'x' should be a plain number"),
        ({"x": [[1]], "y": [0, 1]}, "user 'b' has 1 inputs and 2 labels"),
        ({"x": ["001.jpg"], "y": [0]}, "CelebA"),
    ],
)
def test_a_fault_in_leaf_is_named_with_its_user(tmp_path, second, message):
    leaf_file(tmp_path / "all_data/a.json", {"a": {"x": [[1], [2], [3]], "y": [0, 1, 0]}, "b": second})
    with pytest.raises(InputError, match=message):
        load_data(DataSettings(name="leaf", root=str(tmp_path)))


def test_arrays_in_different_units_keep_their_shape_and_are_warned_of(tmp_path):
    rows, labels = pd.DataFrame(patients(20))[["dose", "income"]].to_numpy(), np.arange(20) % 2
    for name, values in (("raw", rows), ("scaled", rows / rows.std(0))):
        np.savez(tmp_path / f"{name}.npz", x_train=values, y_train=labels, x_test=values, y_test=labels)
    with pytest.warns(UserWarning, match="different units.*column 0"):
        assert load_data(DataSettings(name="npz", root=str(tmp_path / "raw.npz"))).input_shape == (1, 1, 2)
    load_data(DataSettings(name="npz", root=str(tmp_path / "scaled.npz")))
