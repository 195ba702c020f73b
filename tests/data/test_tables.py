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
from fedalign.data.tables import delimited, spool
from fedalign.data.tables.schema import TableSchema
from fedalign.data.tables.source import new_rows, read_new_rows
from fedalign.errors import InputError
from tests.tables import patients, write_csv

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:the data has no test split|.*(under the title|repeats the header|join_names)"
)
PLAIN = "size,kind,label\n1.5,a,no\n2,b,yes\n-3e1,a,no\n4,b,yes\n"
ROWS = PLAIN.partition("\n")[2]


def load(root, schema=None, **settings):
    return load_data(DataSettings(name="table", root=str(root), **settings), schema)


def text_file(folder, text, name="table.csv", encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


def values_of(data):
    return data.examples("train").images.on(torch.device("cpu")).numpy()


def features_in(blocks):
    return np.concatenate([rows.features for rows in blocks])


def columns_of(data):
    return [feature.column for feature in data.schema.features]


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
        (",,\n" + PLAIN, {}),
        ("Label\n\n" + PLAIN, {}),
        ("Patients, 2024;;\n;;\n" + PLAIN.replace(",", ";"), {}),
        (PLAIN.replace("-3e1", "−30"), {}),
        (PLAIN.replace(",", " "), {"separator": " "}),
        (PLAIN.replace("4,b,yes", "4,b.,yes ."), {}),
        (ROWS, {"header": False, "label_column": 2}),
        ("|1x3 Cross validator\n" + ROWS.replace(",", ", ") + "\n", {"header": False, "label_column": 2}),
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
        ("\n2,b,yes", "\n\n2,b,NA", {}, r"table.csv, row 4: 'label' is missing"),
        ("\n2,", "\n?,", {"task": "regression", "label_column": "size"}, "row 3: 'size' is missing"),
        (PLAIN, "7,0,1\n5,1,0\n", {"label_column": 1}, "looks like data.*data.header = false"),
        (PLAIN, "7,0,3\n5,1,0\n", {"label_column": 1}, "row 1, could hold data.*data.header = false"),
        ("size,kind,label\n", "", {"label_column": "no"}, "looks like data.*data.header = false"),
        ("", "", {"header": False}, 'columns are "0" to "2".*data.label_column'),
        ("", "", {"header": False, "label_column": 2}, "row 1: .*data.header = true"),
        ("", "", {"keep_columns": "label"}, "cannot be a feature"),
        ("2,b", "2,é", {"encoding": "cp1252"}, "is UTF-8 text, but data.encoding"),
        ("2,b,yes", "2,b,", {}, "row 3: 'label' is missing"),
        ("2,b,yes", "2,b,?", {}, "row 3: 'label' is missing"),
        ("2,b,yes", "2,b,#DIV/0!", {}, "row 3: 'label' is #DIV/0!"),
        ("2,b,yes", "2,#REF!,yes", {}, "row 3: .* is #REF!"),
        ("\n2,", "\ninf,", {}, "row 3: 'size' is infinite"),
        ("\n2,", "\ntwo,", {}, "row 3: 'size' should be a plain number, not 'two'"),
        ("\n2,", '\n"2,5",', {}, "row 3: .*'2,5'.*data.decimal"),
        ("", "", {"decimal": ","}, "row 2: .*'1.5'.*data.decimal"),
        ("2,b,yes", "2,b,yes,more", {}, "row 3, has 4 cell"),
        ("2,b", '2,"b', {}, "row 3: a cell opens with a double quote"),
        (PLAIN, "a;label\n1;x\n2;y;3\n", {}, "uneven length.*data.separator"),
        ("kind", "size", {}, "two columns called 'size'"),
        ("", "", {"label_column": "lable"}, "no column 'lable'; did you mean 'label'"),
        ("label", "outcome", {}, "its first row names 'size', 'kind', 'outcome'.*data.label_column"),
        ("", "", {"ignore_columns": "weight"}, "no column 'weight'.*data.ignore_columns"),
        ("", "", {"text_column": "words"}, "no column 'words'.*data.text_column"),
        ("", "", {"client_column": "site"}, "no column 'site'.*partition.column"),
        ("", "", {"label_column": "size"}, "row 2: 'size' is 1.5.*regression"),
        ("", "", {"task": "regression"}, "row 2: 'label' should be a plain number"),
        ("", "", {"augment": "flip"}, "data.augment is for images"),
        ("2,b", "2,é", {"encoding": "ascii"}, "is not ascii.*data.encoding"),
        ("yes", "no", {}, "only one class"),
        (PLAIN, PLAIN + ",TOTAL,4\n", {}, "row 6: 'kind' is 'TOTAL', so the row seems to add up"),
        (PLAIN, "text,label\na,0\nb,1\nc,1\nTotal,2\n", {"text_column": "text"}, "row 5: 'text' is 'Total'"),
        (PLAIN, "town,label\na,1\nb,3\nGrand total:,4\n", {"task": "regression"}, "row 4: .* add up"),
    ],
)
def test_a_fault_is_named_with_its_row(tmp_path, old, new, settings, message):
    with pytest.raises(InputError, match=message):
        load(text_file(tmp_path, PLAIN.replace(old, new)), **settings)


@pytest.mark.parametrize("form", ["{}%", "${}", "{},5", "{} kg", "{}kg", "{} mmol/L", "<{}", "1,00{}"])
def test_numbers_in_another_form_do_not_pass_for_categories(tmp_path, form):
    write_csv(tmp_path / "a.csv", {"price": [form.format(row % 2) for row in range(20)], "label": [0, 1] * 10})
    with pytest.raises(InputError, match="row 2: 'price' should be a plain number"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"label": 1}', "line 4: 'x' is missing"),
        ('{"x": [1], "label": 1}', "line 4: 'x' has 1 values, where most rows have 2"),
        ('{"x": [1, 2], "label": 1', "line 4, is not one whole JSON object"),
        ("[1, 2]", "line 4, should be a JSON object"),
    ],
)
def test_a_fault_in_json_lines_is_named_with_its_line(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        load(text_file(tmp_path, f'{{"x": [1, 2], "label": 0}}\n\n{{"x": [3, 4], "label": 1}}\n{line}', "a.jsonl"))


def test_numbered_classes_go_by_value_and_a_lone_class_is_noted(tmp_path):
    labels = ["10", "-1", "2.0", "2E+00", "1.000000000000000000e+01", "-1.0"]
    assert load(write_csv(tmp_path / "a.csv", {"x": range(6), "label": labels})).classes == ["-1", "2", "10"]
    with pytest.warns(UserWarning, match="row 42: no other row has the class 'yse'"):
        load(write_csv(tmp_path / "a.csv", {"x": range(41), "label": ["no", "yes"] * 20 + ["yse"]}))


def test_what_would_give_the_label_away_or_swamp_the_features(tmp_path):
    frame = pd.DataFrame(patients(50))[["dose", "label"]]
    frame.to_csv(tmp_path / "a.csv")
    with pytest.warns(UserWarning, match="'Unnamed: 0' numbers the rows"):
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
    [rows] = read_new_rows(path, TableSchema(text_columns=["first", "second"]), DataSettings())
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
    assert np.array_equal(features_in(read_new_rows(tmp_path / "new.parquet", schema, DataSettings())), expected)
    for form in (new, new.to_dict("list"), new[["dose", "income", "ward"]].to_numpy()):
        assert np.array_equal(features_in(new_rows(form, schema, DataSettings())), expected)
    with pytest.warns(UserWarning, match="index 0: no training row has 'north'"):
        assert features_in(new_rows([[0.005, 1, "north"]], schema, DataSettings()))[0, 2:].tolist() == [0, 0]
    with pytest.warns(UserWarning, match="index 0: 'dose' is missing.*training mean"):
        assert features_in(new_rows([[None, 1, "West."]], schema, DataSettings()))[0, [0, 2, 3]].tolist() == [0, 0, 1]
    frame[:20].to_csv(tmp_path / "b.csv", index=False)
    again = load(tmp_path / "b.csv", schema)
    assert torch.equal(*(one.examples("train").images.on(torch.device("cpu"))[:20] for one in (data, again)))


def leaf_file(path, users):
    path.parent.mkdir(parents=True, exist_ok=True)
    # LEAF overstates the test examples of each user in Shakespeare by 79.
    content = {"users": list(users), "num_samples": [len(one["y"]) + 79 for one in users.values()], "user_data": users}
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("inputs", "labels", "shape", "classes"),
    [
        ([[1.0, 200.0], [2.0, 100.0]], [0.0, 1.0], (2,), ["0", "1"]),
        ([[0.0] * 784, [1.0] * 784], [0, 2], (1, 28, 28), ["0", "1", "2"]),
        (["to be", "or no"], [" ", "?"], (5,), [" ", "?"]),
        ([["1", "Mon", "NO_QUERY", "me", "sad"], ["2", "Tue", "NO_QUERY", "me", "glad"]], [0, 1], (4,), ["0", "1"]),
        ([["1", "Mon", "Q", "me", text, "training"] for text in ("sad", "glad")], [0, 1], (4,), ["0", "1"]),
    ],
)
def test_leaf_has_a_client_for_each_user(tmp_path, inputs, labels, shape, classes):
    one, two = {"x": inputs, "y": labels}, {"x": inputs * 2, "y": labels * 2}
    leaf_file(tmp_path / "data/train/all_data_00_train_9.json", {})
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
        ({"x": [[1], None], "y": [0, 1]}, "user 'b', example 2: 'x' is missing"),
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


def test_leaf_without_a_split_is_read_from_its_last_step(tmp_path):
    user = {"x": [[1, 2], [2, 1], [3, 5]], "y": [0, 1, 0]}
    leaf_file(tmp_path / "data/all_data/data.json", {"a": user, "b": user})
    leaf_file(tmp_path / "data/sampled_data/data_niid_5.json", {"b": user})
    assert load_data(DataSettings(name="leaf", root=str(tmp_path))).source_size == 3


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_an_array_s_columns_are_standardised_one_by_one(tmp_path, dtype):
    rows, labels = (np.random.default_rng(0).random((30, 2)) * [5, 250]).astype(dtype), np.arange(30) % 2
    np.savez(tmp_path / "a.npz", x_train=rows[:20], y_train=labels[:20], x_test=rows[20:], y_test=labels[20:])
    data = load_data(DataSettings(name="npz", root=str(tmp_path), validation=6))
    trained = rows[data.examples("train").rows]
    expected = (rows[20:] - trained.mean(0)) / trained.std(0)
    np.testing.assert_allclose(in_source_order(data, "test")[0], expected, atol=1e-5)
    plain = load_data(DataSettings(name="npz", root=str(tmp_path), normalize=False))
    assert np.array_equal(in_source_order(plain, "test")[0], rows[20:])


@pytest.mark.parametrize("normalize", [True, False])
def test_a_missing_cell_is_filled_from_the_training_rows_and_marked(tmp_path, normalize):
    rng = np.random.default_rng(0)
    ages, is_missing = rng.normal(40, 9, 60).round(1), np.arange(60) % 3 > 0
    written = np.where(is_missing, rng.choice(["?", "", "NA", "n.d."], 60), ages.astype(str))
    write_csv(tmp_path / "a.csv", {"age": written, "port": ["S", "C", "?", ""] * 15, "label": [0, 1] * 30})
    data = load(tmp_path, validation=10, missing="n.d.", normalize=normalize)
    known = ages[[row for row in data.examples("train").rows if not is_missing[row]]]
    filled = np.where(is_missing, known.mean(), ages)
    filled = (filled - known.mean()) / known.std() if normalize else filled
    ports = [[0, 1, 0], [1, 0, 0], [0, 0, 1], [0, 0, 1]] * 15
    np.testing.assert_allclose(values_of(data), np.c_[filled, is_missing, ports], atol=1e-5)


def test_a_marker_never_turns_numbers_into_categories(tmp_path):
    write_csv(tmp_path / "a.csv", {"weight": ["unknown"] * 30 + [50.5, 61, 72] * 2, "label": [0, 1] * 18})
    with pytest.raises(InputError, match=r"row 2: 'weight'.*'unknown'.*data\.missing"):
        load(tmp_path)
    assert load(tmp_path, missing="unknown").input_shape == (2,)
    assert load(tmp_path, category_columns="weight").input_shape == (4,)
    write_csv(tmp_path / "a.csv", {"deck": ["1st", "2nd", "3rd"] * 4, "label": [0, 1] * 6})
    assert load(tmp_path).input_shape == (3,)


@pytest.mark.parametrize(("mark", "decimal"), [(".", "."), (",", ",")])
def test_a_mark_that_could_separate_thousands_needs_a_setting(tmp_path, mark, decimal):
    path = text_file(tmp_path, f"income;label\n987;a\n1{mark}234;b\n12{mark}500;a\n")
    with pytest.raises(InputError, match=r"row 3: .* could be a fraction.*data\.thousands"):
        load(path, decimal=decimal)
    for thousands, expected in (mark, [987, 1234, 12500]), ("", [987, 1.234, 12.5]):
        data = load(path, decimal=decimal, thousands=thousands, normalize=False)
        np.testing.assert_allclose(values_of(data)[:, 0], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("patient", np.arange(40) + 1001),
        ("case", np.arange(40) ** 2),
        ("record", np.r_[np.arange(20) * 7 + 900, np.arange(20) * 9]),
        ("line", np.arange(40) % 20),
        ("shuffled", np.random.default_rng(0).permutation(40)),
        ("patientId", np.arange(40) // 2 * 7),
        ("sample_id", [f"P{row}" for row in range(40)]),
    ],
)
def test_a_row_number_under_any_name_is_left_out(tmp_path, name, numbers):
    ages = np.sort(np.random.default_rng(0).integers(20, 70, 40))
    write_csv(tmp_path / "a.csv", {name: numbers, "age": ages, "label": np.arange(40) // 20})
    with pytest.warns(UserWarning, match=f"'{name}' numbers the rows.*keep_columns"):
        assert columns_of(load(tmp_path)) == ["age"]
    if name != "sample_id":
        assert columns_of(load(tmp_path, keep_columns=name)) == [name, "age"]


@pytest.mark.parametrize(
    ("labels", "settings", "classes"),
    [
        (["Yes", "yes", "yes.", "No", "No", "N o"], {}, ["No", "Yes"]),
        (["Y", "Y", "y", "N", "N", "n"], {}, ["N", "Y"]),
        (["a", "A", "b", "B"], {}, ["A", "B", "a", "b"]),
        (["AA", "Aa", "aa"], {}, ["AA", "Aa", "aa"]),
        (["Yes", "yes", "no"], {"join_names": False}, ["Yes", "no", "yes"]),
    ],
)
def test_labels_that_differ_in_case_spaces_or_a_stop_are_one_class(tmp_path, labels, settings, classes):
    write_csv(tmp_path / "a.csv", {"x": [0.5, 1.5] * len(labels), "label": labels * 2})
    assert load(tmp_path, **settings).classes == classes


def test_a_total_that_is_a_category_is_data(tmp_path):
    assert load(text_file(tmp_path, "loss,label\ntotal,1\npartial,0\npartial,0\ntotal,1\n")).source_size == 4


def test_any_space_separates_thousands(tmp_path):
    path = text_file(tmp_path, "income,label\n1 234,a\n12\xa0500,b\n1\u202f000\u202f000,a\n")
    assert values_of(load(path, thousands=" ", normalize=False))[:, 0].tolist() == [1234, 12500, 1e6]


def test_a_row_of_data_that_equals_the_header_is_kept(tmp_path):
    assert load(text_file(tmp_path, "0,1,2\n0,1,2\n1,1,1\n0,1,2\n2,0,1\n"), label_column=2).source_size == 4
    assert (
        load(text_file(tmp_path, "red,spam\nred,spam\nred,ham\nblue,spam\nblue,ham\n"), label_column="spam").source_size
        == 4
    )


@pytest.mark.parametrize("names", [("adult.data", "adult.test"), ("KDDTrain+.txt", "KDDTest+.txt")])
def test_published_files_with_no_header(tmp_path, names):
    text_file(tmp_path, ROWS, names[0])
    text_file(tmp_path, "|1x3 Cross validator\n2, b, yes.\n1.5, a, no.\n\n", names[1])
    text_file(tmp_path, "Notes", "adult.names")
    with pytest.warns(UserWarning, match="under the title|'yes.' as 'yes'"):
        data = load(tmp_path, header=False, label_column=2)
    assert (data.classes, data.size("train")) == (["no", "yes"], 4)
    inputs, labels = in_source_order(data, "test")
    assert np.array_equal(inputs, values_of(data)[[1, 0]]) and labels.tolist() == [1, 0]
    text_file(tmp_path, "2,b,rich\n1.5,a,poor\n", names[1])
    with pytest.raises(InputError, match=r"100% of the test examples are of class 'poor', 'rich'.*'no', 'yes' instead"):
        load(tmp_path, header=False, label_column=2)


def test_each_named_file_is_a_client(tmp_path):
    for name, copies in ("va.data", 2), ("cleveland.data", 3), ("notes.txt", 0):
        text_file(tmp_path, ROWS * copies, name)
    settings = {"name": "table", "root": tmp_path, "header": False, "label_column": 2, "train_files": "*.data"}
    config = load_config({"data": settings, "partition.name": "natural"})
    data = load_data(with_client_column(config.data, config.partition))
    assert Federation(data, config.partition, config.stream, 0).client_names == ["cleveland.data", "va.data"]
    assert (columns_of(data), data.source_size) == (["0", "1"], 20)
    with pytest.raises(InputError, match=r"va\.data is among both"):
        load(tmp_path, train_files="*.data", test_files="va.data")


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_the_size_of_a_block_changes_nothing(tmp_path, monkeypatch, suffix):
    frame = pd.DataFrame(patients(40)).assign(ward=['a\n\n"b",c', "d"] * 20, late=[None] * 30 + [1, 2.5] * 5)
    path = tmp_path / f"a.{suffix}"
    frame.to_csv(path, index=False) if suffix == "csv" else frame.to_json(path, orient="records", lines=True)
    whole = load(path)
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 1)
    monkeypatch.setattr(delimited, "_BLOCK_LINES", 1)
    monkeypatch.setattr(spool, "_BYTES_IN_MEMORY", 1)
    assert (again := load(path)).fingerprint == whole.fingerprint and np.array_equal(values_of(again), values_of(whole))
    blocks = list(read_new_rows(path, whole.schema, DataSettings()))
    assert len(blocks) > 10 and np.array_equal(features_in(blocks), values_of(whole))
    assert [number for rows in blocks for number in rows.numbers] == list(np.arange(40) + 1 + (suffix == "csv"))


def test_a_site_that_lacks_a_class_keeps_the_model_s_classes(tmp_path):
    schema = load(text_file(tmp_path, PLAIN + "5,a,maybe\n6,b,maybe\n")).schema
    with pytest.warns(UserWarning, match="no training example of class 'maybe'"):
        data = load(text_file(tmp_path, PLAIN.replace("yes", "Yes")), schema)
    assert data.classes == ["maybe", "no", "yes"]
    assert set(data.examples("train").labels) == {1, 2}
