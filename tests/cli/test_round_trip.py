"""`predict` gives back every row and every column as it came."""

import csv
import datetime
import gzip
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from dubiety import BayesianRegressor
from dubiety.cli import predicting

ADDED = 7  # columns
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
# Control characters but for tabs and line ends are in no format's text.
TEXT = st.text(
    st.characters(exclude_categories=["Cc", "Cs", "Cn"]) | st.sampled_from('\t\n",; '), max_size=12
)
TIMES = st.datetimes(datetime.datetime(1950, 1, 1), datetime.datetime(2200, 1, 1))
SIMPLE = {
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.float64(): FLOATS,
    pa.string(): TEXT | st.sampled_from(["Total", "Average", "NA", "007", "1e5", "tbd"]),
    pa.bool_(): st.booleans(),
}
RICH = SIMPLE | {
    pa.float32(): st.floats(width=32, allow_nan=False),
    pa.binary(): st.binary(max_size=8),
    pa.date32(): st.dates(),
    pa.timestamp("us", "Europe/Paris"): TIMES,
    pa.duration("us"): st.timedeltas(datetime.timedelta(-9), datetime.timedelta(9)),
    pa.decimal128(20, 4): st.decimals(-(10**15), 10**15, places=4),
    pa.list_(pa.float64()): st.lists(FLOATS, max_size=3),
    pa.struct({"a": pa.int64(), "b": pa.string()}): st.fixed_dictionaries(
        {"a": st.integers(0, 9), "b": TEXT}
    ),
}
# What a workbook can hold: 15 digits, whole seconds, and no text that is only spaces.
SHEET = {
    pa.int64(): st.integers(-(10**15), 10**15),
    pa.float64(): st.floats(-1e9, 1e9).map(
        lambda value: float(f"{value:.14g}") if abs(value) > 1e-300 else 0.5
    ),
    pa.string(): TEXT.filter(lambda text: text.strip() == text != "" and text[0] not in "=#"),
    pa.bool_(): st.booleans(),
    pa.date32(): TIMES.map(datetime.datetime.date),
}
examples = settings(max_examples=15, derandomize=True, deadline=None, database=None)


@st.composite
def tables(draw, kinds):
    """The model's columns x and z, in any place among others. The last row has a cell."""
    rows = draw(st.integers(1, 8))

    def cells(values):
        return draw(st.lists(st.none() | values, min_size=rows, max_size=rows))

    numbers = st.integers(-300, 300).map(lambda n: n / 100)
    columns = {
        "x": pa.array([*cells(numbers)[1:], 0.5]),
        "z": pa.array(cells(numbers), pa.float64()),
    }
    for i, kind in enumerate(draw(st.lists(st.sampled_from(list(kinds)), max_size=4))):
        columns[draw(st.sampled_from(["id", "Größe  m²", "20", "a,b "])) + str(i)] = pa.array(
            cells(kinds[kind]), kind
        )
    return pa.table({name: columns[name] for name in draw(st.permutations(list(columns)))})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("round_trip")


@pytest.fixture(scope="module")
def predict(folder):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["x", "z"])
    model = BayesianRegressor("map", [], "quick").fit(frame, frame["x"] - frame["z"])
    model.save(folder / "model.dub")

    def predict(source, result, table=None):
        """The result's path. Each row's prediction is checked against that for its own cells."""
        wanted = predicting.Wanted(0.9, [], [])
        predicting.predict(folder / "model.dub", folder / source, wanted, None, folder / result, {})
        if table is not None:
            found = parquet.read_table(folder / result)["prediction"]
            np.testing.assert_allclose(found, model.predict(table.select(["x", "z"])), atol=1e-5)
        return folder / result

    return predict


def own(path):
    table = parquet.read_table(path)
    return table.select(table.column_names[:-ADDED])


def lines(path, separator):
    with path.open(newline="", encoding="utf-8") as file:
        return [row[:-ADDED] for row in csv.reader(file, delimiter=separator)]


@examples
@given(table=tables(RICH))
def test_parquet(folder, predict, table):
    parquet.write_table(table, folder / "in.parquet")
    assert own(predict("in.parquet", "out.parquet", table)).equals(
        parquet.read_table(folder / "in.parquet")
    )
    names, *rows = lines(predict("in.parquet", "out.csv"), ",")
    records = json.loads(predict("in.parquet", "out.json").read_text())
    assert (names, len(rows), len(records)) == (table.column_names, len(table), len(table))
    for place, (name, kind) in enumerate(zip(names, table.schema.types, strict=True)):
        parse = {pa.int64(): int, pa.float64(): float, pa.binary(): bytes.fromhex}
        parse |= {pa.decimal128(20, 4): Decimal, pa.date32(): datetime.date.fromisoformat}
        parse |= {pa.timestamp("us", "Europe/Paris"): datetime.datetime.fromisoformat}
        parse |= {pa.list_(pa.float64()): json.loads}
        for value, row, record in zip(table[name].to_pylist(), rows, records, strict=True):
            if kind in parse and value is not None and not row[place].startswith("'"):
                assert parse[kind](row[place]) == value
            if kind in SIMPLE or pa.types.is_nested(kind):
                assert record[name] == value


@examples
@given(
    table=tables(SIMPLE),
    form=st.sampled_from([("csv", ","), ("csv", ";"), ("tsv", "\t"), ("csv.gz", ",")]),
)
def test_text(folder, predict, table, form):
    (suffix, separator), source = form, f"in.{form[0]}"
    rows = [["" if v is None else str(v) for v in row.values()] for row in table.to_pylist()]
    with (gzip.open if suffix == "csv.gz" else open)(
        folder / source, "wt", newline="", encoding="utf-8"
    ) as file:
        csv.writer(file, delimiter=separator).writerows([table.column_names, *rows])
    found = own(predict(source, "out.parquet", table))
    assert (found.column_names, [list(r.values()) for r in found.to_pylist()]) == (
        table.column_names,
        rows,
    )
    written = lines(predict(source, "out.tsv"), "\t")[1:]
    for row, back in zip(rows, written, strict=True):
        assert all(new in (old, f"'{old}") for old, new in zip(row, back, strict=True))


@examples
@given(table=tables(SIMPLE))
def test_json_lines(folder, predict, table):
    (folder / "in.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
    assert own(predict("in.jsonl", "out.parquet", table)).to_pylist() == table.to_pylist()


@examples
@given(table=tables(SHEET))
def test_workbooks(folder, predict, table):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [table.column_names, *(list(row.values()) for row in table.to_pylist())]:
        book.active.append(row)
    book.save(folder / "in.xlsx")
    found = own(predict("in.xlsx", "out.parquet", table)).to_pylist()
    assert [
        {name: None if v == "" else v for name, v in r.items()} for r in found
    ] == table.to_pylist()


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("x,z\n,\n1,2\n\n,\n3,4\n,\n,\n", 4),
        ("firm,x,z\nShell,1,0\nBP,2,1\nTotal,3,1\n", 3),
        ("firm,x,z\nShell,1,0\nBP,2,1\nEni,4,1\nTotal,7,2\n", 3),
        ("grade,x,z\nPoor,1,0\nFair,2,1\nGood,3,2\nAverage,2,1\n", 4),
        ("firm,x,z\nShell,1,0\nBP,2,1\nEni\nOMV,,\n", 4),
        ("firm,x,z,size\nShell,,,n.k.\nBP,2,1,7\nEni,2,1,9\n", 3),
        ("x,z\n1,0\n2,1\nTotal,1\nSource: a survey\n", 2),
    ],
)
def test_what_is_a_row(folder, predict, content, rows):
    (folder / "in.csv").write_text(content)
    assert len(pd.read_csv(predict("in.csv", "out.csv"))) == rows


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([7, 3]),
        pd.RangeIndex(5, 7),
        pd.period_range("2024Q1", periods=2, freq="Q", name="q"),
    ],
)
def test_a_frames_index_and_dtypes_come_back(folder, predict, index):
    frame = pd.DataFrame(
        {"x": [1, 2], "z": 0.0, "grade": pd.Categorical(["b", "a"], ["b", "a"], True)}, index
    )
    frame.to_parquet(folder / "in.parquet")
    pd.testing.assert_frame_equal(
        pd.read_parquet(predict("in.parquet", "out.parquet"))[list(frame)], frame
    )
    if index.name:
        assert pd.read_csv(predict("in.parquet", "out.csv"))["q"].tolist() == ["2024Q1", "2024Q2"]
